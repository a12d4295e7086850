package p2p

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/epmesh/epmesh/internal/device"
)

// pool is the staging memory, in slots of one chunk each. A sender holds its slot while it waits for one
// of the receiver's, so senders may take only half: ranks that send to each other could otherwise deadlock.
type pool struct {
	free       []extent
	forSending int    // how many more senders may take
	bounce     extent // for copies between a GPU and host memory that is not pinned
}

func newPool(m *memory) pool {
	p := pool{bounce: extent{m, 0, chunkBytes}}
	for offset := chunkBytes; offset+chunkBytes <= m.size; offset += chunkBytes {
		p.free = append(p.free, extent{m, offset, chunkBytes})
	}
	p.forSending = len(p.free) / 2
	return p
}

// take returns the first bytes of a slot, or nil if there is none.
func (p *pool) take(bytes int, sending bool) extents {
	if len(p.free) == 0 || sending && p.forSending == 0 {
		return nil
	}
	slot := p.free[len(p.free)-1]
	p.free, p.forSending = p.free[:len(p.free)-1], p.forSending-int(bit(sending))
	return extents{{slot.memory, slot.offset, bytes}}
}

func (p *pool) give(slot extents, sending bool) {
	p.free, p.forSending = append(p.free, slot[0]), p.forSending+int(bit(sending))
}

// replaceSlot makes up for a slot that a failed peer may still write to, which is never used again.
func (e *Endpoint) replaceSlot(lost extent) {
	if lost.memory != e.pool.bounce.memory {
		e.release(lost.memory)
	}
	m, err := e.allocate(chunkBytes)
	if err != nil {
		e.mesh.Logger().Warn("the staging pool has lost a slot", "error", err)
		return
	}
	e.pool.free = slices.Insert(e.pool.free, 0, extent{m, 0, chunkBytes}) // it is not pinned, so it is taken last
}

// copy moves at most a chunk within this process. It fails if either side is dead before or after.
func (e *Endpoint) copy(to, from extents) error {
	err := cmp.Or(to.check(), from.check())
	switch {
	case err != nil:
		return err
	case to.all(isOnHost) && from.all(isOnHost):
		for t, f := range pairs(to, from) {
			copy(t.slice(), f.slice())
		}
	case to.all(isPinned) || from.all(isPinned):
		err = e.copyPinned(to, from)
	default:
		bounce := extents{{e.pool.bounce.memory, e.pool.bounce.offset, from.total()}}
		if err = e.copyPinned(bounce, from); err == nil {
			err = e.copyPinned(to, bounce)
		}
	}
	return cmp.Or(err, e.checkCopy(to, from))
}

// checkCopy says whether a copy that has just been made counts.
func (e *Endpoint) checkCopy(to, from extents) error {
	e.fence.Add(1) // a weakly ordered CPU could otherwise read the leases before the bytes
	return cmp.Or(to.check(), from.check())
}

// copyPinned enqueues each range on its own GPU, and then waits for all of those.
func (e *Endpoint) copyPinned(to, from extents) (err error) {
	var busy []device.Copier
	for t, f := range pairs(to, from) {
		switch {
		case t.gpu != nil:
			err = t.gpu.Upload(t.address+uintptr(t.offset), f.slice())
		case f.gpu != nil:
			err = f.gpu.Download(t.slice(), f.address+uintptr(f.offset))
		default:
			copy(t.slice(), f.slice())
		}
		if gpu := cmp.Or(t.gpu, f.gpu); gpu != nil && !slices.Contains(busy, gpu) {
			busy = append(busy, gpu)
		}
		if err != nil {
			break
		}
	}
	for _, gpu := range busy {
		err = cmp.Or(err, gpu.Wait())
	}
	if err != nil {
		return fmt.Errorf("rank %d cannot copy GPU memory: %w", e.rank, err)
	}
	return nil
}
