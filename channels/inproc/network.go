// Package inproc is a transport for ranks that are goroutines of one process. It needs no cgo,
// and can fail on demand, which makes it the transport for tests.
package inproc

import (
	"sync"

	"github.com/epmesh/epmesh/internal/mesh/link"
)

// Network joins the ranks of one job: give the same one to all of them as their Transport.
// The zero value is ready for use.
type Network struct {
	// Copy makes ranks send each other copies, as over a real network.
	// Otherwise they read each other's windows in place, as on one host.
	Copy bool

	mu      sync.Mutex
	serial  uint64
	drivers map[string]*driver
	regions map[string]*region
	cuts    map[[2]int]bool
}

// NewDriver is called by channels.Connect.
func (n *Network) NewDriver(options link.Options) (link.Driver, error) {
	d := &driver{network: n, rank: options.Rank, name: n.newName(), calls: make(chan *conn), closed: make(chan struct{})}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.drivers == nil {
		n.drivers, n.regions = map[string]*driver{}, map[string]*region{}
	}
	n.drivers[d.name] = d
	return d, nil
}

// Kill makes the others see a rank as they would a killed process: its connections break without a word,
// and nothing more arrives from it. Its own mesh loses every peer, and must still be closed.
// A new mesh may connect under the same number.
func (n *Network) Kill(rank int) {
	n.mu.Lock()
	var victims []*driver
	for _, d := range n.drivers {
		if d.rank == rank {
			victims = append(victims, d)
		}
	}
	n.mu.Unlock()
	for _, d := range victims {
		d.kill()
	}
}

// Cut silently loses all that is sent between two ranks, until Mend. Without Copy they still see each
// other's windows, so only their control messages are lost.
func (n *Network) Cut(a, b int) { n.setCut(a, b, true) }

// Mend undoes Cut for new connections. One that has lost something stays silent.
func (n *Network) Mend(a, b int) { n.setCut(a, b, false) }

func (n *Network) setCut(a, b int, cut bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.cuts == nil {
		n.cuts = map[[2]int]bool{}
	}
	n.cuts[[2]int{min(a, b), max(a, b)}] = cut
}

func (n *Network) isCut(a, b int) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.cuts[[2]int{min(a, b), max(a, b)}]
}
