package p2p

import (
	"encoding/binary"
	"slices"

	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

// Region is memory that peers may read and write once they have its descriptor.
type Region struct {
	endpoint *Endpoint
	memory   *memory
	host     []byte
}

// Alloc returns a region of zeroed host memory that the transport reaches directly.
// It is the fast path for every kind of transfer, whether or not its descriptor is handed out.
func (e *Endpoint) Alloc(bytes int) (*Region, error) {
	r, err := e.alloc(bytes)
	return r, wrap(err)
}

func (e *Endpoint) alloc(bytes int) (*Region, error) {
	if bytes < 1 || bytes > maxBytes {
		return nil, badInput("a region cannot have %d bytes: the range is 1..%d", bytes, maxBytes)
	}
	if err := hostmem.Check(bytes); err != nil {
		return nil, badInput("the region %v", err)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closing {
		return nil, errClosed
	}
	m, err := e.allocate(bytes)
	if err != nil {
		return nil, err
	}
	return &Region{e, m, m.host}, nil
}

func (e *Endpoint) allocate(bytes int) (*memory, error) {
	allocation, err := e.mesh.Driver().Alloc(e.headBytes + bytes)
	if err != nil {
		return nil, err
	}
	m := &memory{
		id: e.newID(), owner: e.rank, size: bytes, allocated: true, allocation: allocation,
		host: allocation.Bytes()[e.headBytes:][:bytes:bytes], exports: map[*conn]link.Inbox{},
	}
	e.regions[m.id], e.allocations = m, append(e.allocations, m)
	return m, nil
}

// Register makes a region of the caller's own memory, which must stay valid until the region is released.
// This rank makes every copy to and from it, through the staging pool.
func (e *Endpoint) Register(buffer Buffer) (*Region, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closing {
		return nil, wrap(errClosed)
	}
	x, err := e.resolve(buffer)
	if err != nil {
		return nil, wrap(err)
	}
	m := x.memory
	if m.id != 0 {
		return nil, wrap(badInput("the buffer is part of a region already: use that region's descriptor"))
	}
	m.id = e.newID()
	e.regions[m.id] = m
	return &Region{e, m, m.host}, nil
}

// Bytes returns the region's memory, or nil if that is on a GPU.
// Memory from Alloc must not be touched once the region is released or its endpoint closed.
func (r *Region) Bytes() []byte { return r.host }

// Buffer returns a view of the whole region.
func (r *Region) Buffer() Buffer { return Buffer{region: r, size: r.memory.size} }

// Descriptor returns what a peer needs in order to read or write the region.
func (r *Region) Descriptor() Descriptor {
	return Descriptor{rank: r.memory.owner, id: r.memory.id, size: r.memory.size, allocated: r.memory.allocated}
}

// Release ends the region, and waits for no peer. Requests that still need it, on any rank, fail with
// [ErrReleased]; a message does so when it is matched. Registered memory is not touched again, and memory
// from Alloc is freed as soon as no peer can be writing to it. Calling it again does nothing.
func (r *Region) Release() {
	e := r.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	e.release(r.memory)
}

func (e *Endpoint) release(m *memory) {
	if m.dead != nil {
		return
	}
	m.dead = releasedBy(e.rank)
	e.awaitCallersCopies()
	for l := range m.exports {
		e.endLease(m, l.rank, leaseReleased)
		l.post(&frame{kind: frameRevoke, region: m.id})
	}
	e.released = append(e.released, m)
	e.freeReleased()
}

// freeReleased frees the released regions that nothing holds any more.
func (e *Endpoint) freeReleased() {
	e.released = slices.DeleteFunc(e.released, func(m *memory) bool {
		if m.uses > 0 || len(m.exports) > 0 {
			return false
		}
		delete(e.regions, m.id)
		if m.allocated {
			e.allocations = slices.DeleteFunc(e.allocations, func(other *memory) bool { return other == m })
			m.allocation.Close()
		}
		return true
	})
}

// Descriptor names a region to other ranks. It can travel by any means, as [Descriptor.MarshalBinary]
// gives it, and is good for as long as the region.
type Descriptor struct {
	rank, size int
	id         uint64
	allocated  bool
}

// DescriptorBytes is the length of a marshalled descriptor.
const DescriptorBytes = 32

const descriptorMagic = "epr1"

// Rank returns the region's owner.
func (d Descriptor) Rank() int { return d.rank }

// Size returns the region's number of bytes.
func (d Descriptor) Size() int { return d.size }

// MarshalBinary returns [DescriptorBytes] bytes, and never fails.
func (d Descriptor) MarshalBinary() ([]byte, error) {
	packed := binary.LittleEndian.AppendUint32([]byte(descriptorMagic), uint32(d.rank))
	for _, n := range []uint64{d.id, uint64(d.size), bit(d.allocated)} {
		packed = binary.LittleEndian.AppendUint64(packed, n)
	}
	return packed, nil
}

// UnmarshalBinary undoes MarshalBinary.
func (d *Descriptor) UnmarshalBinary(packed []byte) error {
	le := binary.LittleEndian
	if len(packed) != DescriptorBytes {
		return wrap(badInput("a descriptor has %d bytes, not %d", DescriptorBytes, len(packed)))
	}
	if string(packed[:4]) != descriptorMagic || le.Uint64(packed[16:]) > maxBytes || le.Uint64(packed[24:]) > 1 {
		return wrap(badInput("these bytes are not a descriptor"))
	}
	*d = Descriptor{
		rank: int(le.Uint32(packed[4:])), id: le.Uint64(packed[8:]), size: int(le.Uint64(packed[16:])), allocated: packed[24] == 1,
	}
	return nil
}
