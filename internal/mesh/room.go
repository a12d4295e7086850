package mesh

import (
	"errors"
	"slices"

	"github.com/epmesh/epmesh/internal/mesh/link"
)

// errNoRoom is for a rank whose limits allow it no further peer.
var errNoRoom = errors.New("no room for a peer")

// checkRoom refuses a rank for which the driver has no room. It must come before either end opens a channel: UCX
// can abort or hang when it has no socket or no locked memory for one.
func (m *Mesh) checkRoom(rank int) error {
	if driver, ok := m.driver.(link.Fallible); ok {
		if err := driver.CheckReady(); err != nil {
			return Explain(errNoRoom, "rank %d cannot connect: %v", m.Rank(), err)
		}
	}

	// A rank that comes late, or comes again, needs room beside the others that are connecting.
	if slices.Contains(m.Members(), rank) && m.Peer(rank) == nil {
		return nil
	}
	connecting := 1
	m.mu.Lock()
	for other, s := range m.slots {
		if other != rank && (s.dialing || s.accepting) {
			connecting++
		}
	}
	m.mu.Unlock()
	if err := m.driver.CheckRoom(connecting); err != nil {
		m.Logger().Warn("refused a rank", "peer", rank, "error", err)
		return Explain(errNoRoom, "rank %d has no room for rank %d: %v", m.Rank(), rank, err)
	}
	return nil
}
