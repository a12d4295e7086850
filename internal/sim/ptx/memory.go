package ptx

import "unsafe"

// Memory is the global address space of a launch.
type Memory interface {
	// Find returns the allocation that holds address, or says why the kernel may not touch it.
	Find(address uint64) (Region, error)
	// Version changes whenever a region that Find has returned stops being valid.
	Version() uint64
}

// Region is an allocation. Data must be aligned as Start is, up to 8 bytes.
type Region struct {
	Start uint64
	Data  []byte
	// Key is XORed into every byte on its way to and from Data. With [Poison] as the key, pages that nobody has
	// touched read as poison and still cost nothing.
	Key byte
}

type space uint8

const (
	genericSpace space = iota
	globalSpace
	sharedSpace
	paramSpace
)

var spaces = map[string]space{
	"": genericSpace, "global": globalSpace, "shared": sharedSpace, "shared::cta": sharedSpace, "param": paramSpace,
}

// Generic addresses of shared memory and parameters lie where no host address does.
const (
	sharedBase = 1 << 62
	paramBase  = 1 << 61
)

var spaceBases = [...]uint64{sharedSpace: sharedBase, paramSpace: paramBase}

// access describes how an instruction touches memory. The address is src[0] plus offset.
type access struct {
	offset   uint64
	baseMask uint64 // narrows an address held in a 32-bit register
	size     uint64 // of the whole vector
	elements int
	space    space
	loads    bool // into a register, as ld and atom do
	writes   bool
	updates  bool // reads too, as atom and red do
	strong   bool // atomic on the host
	orders   bool // acquires or releases
}

// A window remembers the region that an instruction touched last.
type window struct {
	start uint64
	span  uint64 // an access fits if it starts less than this far in
	data  unsafe.Pointer
	key   uint64
}

func newWindow(start uint64, data []byte, key byte, size uint64) window {
	return window{
		start: start,
		span:  max(uint64(len(data))+1, size) - size,
		data:  unsafe.Pointer(unsafe.SliceData(data)),
		key:   uint64(key) * 0x0101010101010101,
	}
}

func (a *access) address(base uint64) uint64 { return (base + a.offset) & a.baseMask }

// holds is the whole check of an access that stays in the instruction's window.
func (v *window) holds(address, size uint64) bool {
	return address-v.start < v.span && address&(size-1) == 0
}

func (v *window) at(address uint64) (unsafe.Pointer, uint64) {
	return unsafe.Add(v.data, address-v.start), v.key
}

// locate checks one lane's access and returns where its bytes are, and their key.
func (w *warp) locate(in *instr, lane int, address uint64) (unsafe.Pointer, uint64) {
	g, a := w.grid, &in.access
	v := &g.windows[in.pc]
	if v.holds(address, a.size) {
		return v.at(address)
	}
	if address&(a.size-1) != 0 {
		w.fault(Misaligned, in, lane, "address %#x is not a multiple of %d", address, a.size)
	}
	where, base := a.space, uint64(0)
	if where == genericSpace {
		switch address >> 32 << 32 {
		case sharedBase:
			where, base = sharedSpace, sharedBase
		case paramBase:
			where, base = paramSpace, paramBase
		}
	}
	switch where {
	case sharedSpace:
		return w.locateShared(in, lane, address-base), 0
	case paramSpace:
		*v = newWindow(base, g.params, 0, a.size)
		if a.writes || !v.holds(address, a.size) {
			w.fault(OutOfBounds, in, lane, "%d bytes at offset %d of the %d read-only bytes of parameters",
				a.size, int64(address-base), len(g.params))
		}
	default:
		r := w.findRegion(in, lane, address)
		if *v = newWindow(r.Start, r.Data, r.Key, a.size); !v.holds(address, a.size) {
			w.fault(OutOfBounds, in, lane, "%d bytes at offset %d of an allocation of %d", a.size, address-r.Start, len(r.Data))
		}
	}
	return v.at(address)
}

func (w *warp) findRegion(in *instr, lane int, address uint64) *Region {
	g := w.grid
	for i := range g.regions {
		if r := &g.regions[i]; address-r.Start < uint64(len(r.Data)) {
			return r
		}
	}
	r, err := g.Memory.Find(address)
	if err != nil {
		w.fault(OutOfBounds, in, lane, "%v", err)
	}
	g.regions = append(g.regions, r)
	return &g.regions[len(g.regions)-1]
}

func (w *warp) locateShared(in *instr, lane int, address uint64) unsafe.Pointer {
	declared, size := w.grid.kernel.declared, in.access.size
	if end := uint64(len(declared)); address >= end || address+size > end || !declared[address] || !declared[address+size-1] {
		w.fault(OutOfBounds, in, lane, "%d bytes at shared address %#x lie in no variable", size, address)
	}
	w.watch(in, lane, address)
	return unsafe.Pointer(&w.block.shared[address])
}

// alignedBytes returns n bytes that are aligned for any atomic access.
func alignedBytes(n int) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(&make([]uint64, n/8+1)[0])), n)
}
