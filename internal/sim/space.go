//go:build cudasim

package sim

import (
	"fmt"
	"slices"
	"sort"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/epmesh/epmesh/internal/sim/ptx"
)

type allocationKind int

const (
	deviceAlloc allocationKind = iota
	hostAlloc
	hostRegistered
	mapped // by cuMemMap; it belongs to no context
)

// An allocation is a range of the unified address space. The bytes of device memory lie elsewhere than its
// address, XORed with poison, so that untouched pages are poisoned and cost nothing.
type allocation struct {
	owner
	ptx.Region
	kind       allocationKind
	device     *device
	readers    uint64 // for mapped memory, the devices that have been given access
	imported   bool   // mapped from a shared handle
	overFabric bool   // which was a fabric handle
	forNIC     bool   // created for GPUDirect RDMA
	unflushed  []remoteWrite
	release    func()
}

func (a *allocation) end() uint64 { return a.Start + uint64(len(a.Data)) }

func (a *allocation) onHost() bool { return a.kind == hostAlloc || a.kind == hostRegistered }

func (a *allocation) visibleTo(c *context) bool {
	switch a.kind {
	case deviceAlloc:
		return a.belongsTo(c) || c.peers.Load()&a.device.bit() != 0
	case mapped:
		return a.readers&c.device.bit() != 0
	}
	return true
}

// An addressSpace is changed under both mu and its own lock, so either is enough to read it. Running kernels
// and copies take only its own.
type addressSpace struct {
	sync.RWMutex
	sorted  []*allocation
	version atomic.Uint64
}

var space addressSpace

// after returns the index of the first allocation that ends above address.
func (s *addressSpace) after(address uint64) int {
	return sort.Search(len(s.sorted), func(i int) bool { return s.sorted[i].end() > address })
}

// overlapping returns an allocation that has a byte in the range, or nil.
func (s *addressSpace) overlapping(address, size uint64) *allocation {
	if i := s.after(address); i < len(s.sorted) && s.sorted[i].Start < address+size {
		return s.sorted[i]
	}
	return nil
}

// holding returns the allocation that has all of the range, or nil.
func (s *addressSpace) holding(address, size uint64) *allocation {
	if a := s.overlapping(address, 1); a != nil && size <= a.end()-address {
		return a
	}
	return nil
}

// starting returns the allocation of that kind that starts at address, or nil.
func (s *addressSpace) starting(address uint64, kind allocationKind) *allocation {
	if a := s.overlapping(address, 1); a != nil && a.Start == address && a.kind == kind {
		return a
	}
	return nil
}

func (s *addressSpace) add(a *allocation) {
	s.Lock()
	defer s.Unlock()
	s.sorted = slices.Insert(s.sorted, s.after(a.Start), a)
}

func (s *addressSpace) remove(a *allocation) {
	releaseAll(s.detach(func(other *allocation) bool { return other == a }))
}

// detach takes allocations out of the address space, once no copy is running, and returns them.
func (s *addressSpace) detach(doomed func(*allocation) bool) (detached []*allocation) {
	s.Lock()
	defer s.Unlock()
	s.version.Add(1)
	for _, a := range s.sorted {
		if doomed(a) {
			detached = append(detached, a)
		}
	}
	s.sorted = slices.DeleteFunc(s.sorted, doomed)
	return detached
}

func releaseAll(allocations []*allocation) {
	for _, a := range allocations {
		if a.release != nil {
			a.release()
		}
	}
}

// Find and Version make a context the memory of its kernels.
func (c *context) Find(address uint64) (ptx.Region, error) {
	const near = 1 << 20
	space.RLock()
	defer space.RUnlock()
	a := space.holding(address, 1)
	if a != nil && a.visibleTo(c) {
		return a.Region, nil
	}
	if a != nil {
		return ptx.Region{}, fmt.Errorf("address %#x is memory of device %d, to which device %d has no access",
			address, a.device.ordinal, c.device.ordinal)
	}
	if i := space.after(address); i > 0 && address-space.sorted[i-1].end() < near {
		a = space.sorted[i-1]
		return ptx.Region{}, fmt.Errorf("address %#x is %d bytes past the end of the %d bytes at %#x",
			address, address-a.end(), len(a.Data), a.Start)
	}
	return ptx.Region{}, fmt.Errorf("address %#x is neither device memory nor pinned", address)
}

func (c *context) Version() uint64 { return space.version.Load() }

// pages maps zeroed memory that takes no room until it is touched.
func pages(size uint64, protection int) ([]byte, error) {
	return unix.Mmap(-1, 0, int(size), protection, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
}

// unmap cannot fail on what Mmap returned.
func unmap(mapping []byte) { _ = unix.Munmap(mapping) }

func addressOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

func fill(b []byte, value byte) {
	if len(b) == 0 {
		return
	}
	b[0] = value
	for done := 1; done < len(b); done *= 2 {
		copy(b[done:], b[:done])
	}
}
