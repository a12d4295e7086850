package ep

import "github.com/epmesh/epmesh/internal/device"

// Hold is called by the C library, whose callers have views that outlive a step. It keeps the group's memory
// past Close, until release has been called.
func (g *Group) Hold(device.Key) (release func() error, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.open {
		return nil, errClosed
	}
	g.holds++
	return func() error {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.holds--
		return g.freeIfUnused()
	}, nil
}
