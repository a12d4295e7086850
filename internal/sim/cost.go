//go:build cudasim

package sim

import (
	"cmp"
	"errors"
	"slices"

	"github.com/epmesh/epmesh/internal/sim/ptx"
)

// Cost is what some work asked of a GPU, and of the memory of other ranks. See [ptx.Meter] for how accesses count.
type Cost struct {
	Launches                        uint64 // kernels, and also copies and fills
	PeerReadBytes, PeerWrittenBytes uint64
	PeerPolls                       uint64
}

type counter struct {
	Cost
	peers ptx.Ranges
}

// counting is nil except during Count.
var counting *counter

// Count returns the cost of all that runs on any stream of this process while work does. So work must wait for
// what it enqueues, and the other ranks of this process must keep still.
//
// Other ranks' memory is the host memory in peerMappings, and all device memory that has been imported from a
// shared handle by the time of the call, even from this process.
func Count(peerMappings [][]byte, work func() error) (Cost, error) {
	c := &counter{}
	if err := c.start(peerMappings); err != nil {
		return Cost{}, err
	}
	err := work()
	mu.Lock()
	defer mu.Unlock()
	counting = nil
	return c.Cost, err
}

func (c *counter) start(peerMappings [][]byte) error {
	mu.Lock()
	defer mu.Unlock()
	if counting != nil {
		return errors.New("cudasim: a cost is being counted already")
	}
	for _, host := range peerMappings {
		c.peers = append(c.peers, ptx.Range{Start: addressOf(host), End: addressOf(host) + uint64(len(host))})
	}
	for _, a := range space.sorted {
		if a.imported {
			c.peers = append(c.peers, ptx.Range{Start: a.Start, End: a.end()})
		}
	}
	slices.SortFunc(c.peers, func(a, b ptx.Range) int { return cmp.Compare(a.Start, b.Start) })
	counting = c
	return nil
}

func (c *counter) addKernel(m *ptx.Meter) {
	c.Launches++
	c.PeerReadBytes += m.ReadBytes
	c.PeerWrittenBytes += m.WrittenBytes
	c.PeerPolls += m.Polls
}

// addTransfer counts a copy or a fill, unless c is nil.
func (c *counter) addTransfer(o *op) {
	if c == nil {
		return
	}
	c.Launches++
	if c.peers.Contain(o.src.address) {
		c.PeerReadBytes += o.size
	}
	if c.peers.Contain(o.dst.address) {
		c.PeerWrittenBytes += o.size
	}
}
