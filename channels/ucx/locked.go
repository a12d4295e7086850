package ucx

import (
	"fmt"

	"github.com/epmesh/epmesh/internal/limits"
)

// checkLocked refuses to register so many more bytes with a NIC if that would leave UCX's pools no room.
func (d *driver) checkLocked(more int) error {
	if len(d.nics) == 0 || d.unready != nil {
		return d.unready
	}
	now := limits.ReadLocked()
	needs := limits.Transport{Workers: d.config.Workers, RDMAPorts: len(d.nics)}
	planned := d.lockedByOthers + needs.Locked(int(d.registered.Load())+more)
	if err := now.Check(max(planned, now.Used+len(d.nics)*more)); err != nil {
		return fmt.Errorf("RDMA on %s %w, or use transport tcp", d.nicNames(), err)
	}
	return nil
}

func (d *driver) CheckReady() error { return d.checkLocked(0) }
