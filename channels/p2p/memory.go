package p2p

import (
	"cmp"
	"iter"
	"sync/atomic"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

// maxBytes bounds every size and offset, so that a list of them adds up without overflow.
const maxBytes = 1 << 44

// memory is a buffer or a region of this rank, or a region of a peer.
type memory struct {
	id        uint64 // of a region; no other in the job has it
	owner     int
	size      int
	allocated bool  // by the mesh, so that it can be exported
	dead      error // why it must not be used any more
	uses      int   // chunks on their way to or from it, which keep it in being

	host    []byte // nil if it is on a GPU, or a peer's that is not mapped
	pinned  bool
	gpu     device.Copier
	address uintptr

	// Of this rank's allocated memory.
	allocation link.Region
	exports    map[*conn]link.Inbox

	// Of a peer's allocated memory.
	awaited bool // it has been asked for
	mapping link.Mapping
	lease   *atomic.Uint64 // in the mapping
	leased  uint64
	inbox   []byte
	sender  link.Sender
}

// check says why the memory must not be used.
func (m *memory) check() error {
	if m.dead != nil || m.lease == nil {
		return m.dead
	}
	switch m.lease.Load() {
	case m.leased:
		return nil
	case leaseReleased:
		return releasedBy(m.owner)
	}
	return mesh.Explain(mesh.ErrGone, "rank %d has closed, or given up on this rank", m.owner)
}

// extent is a range of memory that is not empty.
type extent struct {
	*memory
	offset, bytes int
}

func (x extent) slice() []byte { return x.host[x.offset:][:x.bytes] }

// extents is a sequence of bytes that lies in several places.
type extents []extent

func (xs extents) add(x extent) extents {
	if x.bytes == 0 {
		return xs
	}
	if n := len(xs); n > 0 && xs[n-1].memory == x.memory && xs[n-1].offset+xs[n-1].bytes == x.offset {
		xs[n-1].bytes += x.bytes
		return xs
	}
	return append(xs, x)
}

// take removes the first n bytes, and returns them.
func (xs *extents) take(n int) (front extents) {
	for n > 0 {
		x := &(*xs)[0]
		part := min(n, x.bytes)
		front, n = append(front, extent{x.memory, x.offset, part}), n-part
		if x.offset, x.bytes = x.offset+part, x.bytes-part; x.bytes == 0 {
			*xs = (*xs)[1:]
		}
	}
	return front
}

func (xs extents) total() (n int) {
	for _, x := range xs {
		n += x.bytes
	}
	return n
}

func (xs extents) all(test func(*memory) bool) bool {
	for _, x := range xs {
		if !test(x.memory) {
			return false
		}
	}
	return true
}

func isAllocated(m *memory) bool { return m.allocated }
func isOnHost(m *memory) bool    { return m.host != nil }
func isPinned(m *memory) bool    { return m.pinned }

// inOneAllocation reports whether a single inbox covers them all.
func (xs extents) inOneAllocation() bool {
	return len(xs) > 0 && xs.all(func(m *memory) bool { return m.allocated && m == xs[0].memory })
}

func (xs extents) check() (err error) {
	for _, x := range xs {
		err = cmp.Or(err, x.check())
	}
	return err
}

func (xs extents) use(delta int) {
	for _, x := range xs {
		x.uses += delta
	}
}

func (xs extents) places() []place {
	places := make([]place, len(xs))
	for i, x := range xs {
		places[i] = place{x.id, x.offset, x.bytes}
	}
	return places
}

// pairs cuts two sequences of one length into ranges of equal size.
func pairs(a, b extents) iter.Seq2[extent, extent] {
	return func(yield func(extent, extent) bool) {
		for i, j, doneA, doneB := 0, 0, 0, 0; i < len(a) && j < len(b); {
			n := min(a[i].bytes-doneA, b[j].bytes-doneB)
			if !yield(extent{a[i].memory, a[i].offset + doneA, n}, extent{b[j].memory, b[j].offset + doneB, n}) {
				return
			}
			if doneA += n; doneA == a[i].bytes {
				i, doneA = i+1, 0
			}
			if doneB += n; doneB == b[j].bytes {
				j, doneB = j+1, 0
			}
		}
	}
}

// locate finds places among the regions given. It does not check that those are alive.
func locate(places []place, regions map[uint64]*memory, owner int) (xs extents, err error) {
	for _, p := range places {
		m := regions[p.region]
		if m == nil {
			return nil, releasedBy(owner)
		}
		if err := checkRange(p.offset, p.size, m.size); err != nil {
			return nil, err
		}
		xs = xs.add(extent{m, p.offset, p.size})
	}
	return xs, nil
}

func checkRange(offset, bytes, size int) error {
	if offset < 0 || bytes < 0 || offset > size || bytes > size-offset {
		return badInput("%d bytes at offset %d do not lie within the %d that there are", bytes, offset, size)
	}
	return nil
}
