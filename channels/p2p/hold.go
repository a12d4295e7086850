package p2p

import "github.com/epmesh/epmesh/internal/device"

// Hold is called by the C library, whose callers have views that outlive a region. It keeps memory from Alloc
// past Release and Close, until release has been called.
func (r *Region) Hold(device.Key) (release func(), err error) {
	e, m := r.endpoint, r.memory
	e.mu.Lock()
	defer e.mu.Unlock()
	if m.dead != nil {
		return nil, wrap(m.dead)
	}
	m.uses++
	return func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		m.uses--
		e.freeReleased()
	}, nil
}
