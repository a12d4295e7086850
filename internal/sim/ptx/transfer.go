package ptx

import (
	"math/bits"
	"time"
	"unsafe"
)

// The interpreter has no caches, so these change nothing.
var cacheHints = []string{
	"nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt",
	"L1::no_allocate", "L1::evict_normal", "L1::evict_first", "L1::evict_last", "L1::evict_unchanged",
	"L2::64B", "L2::128B", "L2::256B",
}

var (
	loads = map[string]execFunc{
		"s8": load[int8], "s16": load[int16], "s32": load[int32],
		"8": load[uint8], "16": load[uint16], "32": load[uint32], "64": load[uint64],
	}
	stores = map[string]execFunc{"8": store[uint8], "16": store[uint16], "32": store[uint32], "64": store[uint64]}
)

// memoryModifiers reads the space, ordering, scope and vector length of an access to elements of type typ.
func (d *decoder) memoryModifiers(typ string, orderings ...string) {
	a := &d.in.access
	a.space = spaces[d.take("global", "shared", "shared::cta", "param")]
	ordering := d.take(orderings...)
	a.strong = ordering != "" && ordering != "weak"
	a.orders = ordering == "acquire" || ordering == "release" || ordering == "acq_rel"
	d.take("cta", "gpu", "sys")
	a.elements = map[string]int{"": 1, "v2": 2, "v4": 4}[d.take("v2", "v4")]
	a.size = uint64(a.elements * typeBits[typ] / 8)
	if a.space == sharedSpace || a.space == genericSpace {
		d.kernel.cellShift = min(d.kernel.cellShift, uint(bits.TrailingZeros64(a.size)))
	}
}

// address reads "[base]" or "[base+offset]".
func (d *decoder) address() {
	d.comma()
	d.expect("[")
	d.in.src[0] = d.value()
	d.in.access.baseMask = 1<<d.in.src[0].bits - 1
	if d.accept("+") {
		d.in.access.offset = d.number()
	}
	d.expect("]")
}

func (d *decoder) transferModifiers(ordering string) (typ string) {
	typ = d.need(memoryTypes...)
	d.memoryModifiers(typ, "weak", "volatile", "relaxed", ordering)
	for hint := "nc"; hint != ""; {
		hint = d.take(cacheHints...)
	}
	return typ
}

func (d *decoder) checkElements(n int) {
	if n != d.in.access.elements {
		d.failf("%s has %d elements", d.in.name, n)
	}
}

func decodeLoad(d *decoder) {
	typ := d.transferModifiers("acquire")
	d.in.access.loads = true
	d.checkElements(d.outputVector())
	d.address()
	if loads[typ] == nil {
		typ = typ[1:]
	}
	d.run(flowExec, loads[typ])
}

func decodeStore(d *decoder) {
	typ := d.transferModifiers("release")
	d.in.access.writes = true
	d.address()
	d.checkElements(d.vector(d.in.src[1:], d.value))
	d.run(flowExec, stores[typ[1:]])
}

func load[T integer](w *warp, in *instr, mask uint32) {
	a, base, v := &in.access, w.row(&in.src[0]), &w.grid.windows[in.pc]
	var rows [4]*row
	dst := rows[:a.elements]
	for k := range dst {
		dst[k] = &w.registers[in.dst[k].slot]
	}
	w.polled = w.polled || a.strong
	if in.src[0].kind == isConstant && a.space == paramSpace {
		p, _ := w.locate(in, firstLane(mask), a.address(base[0]))
		for k := range dst {
			w.scratch.fill(uint64(*element[T](p, k)))
			w.commit(&in.dst[k], mask)
		}
		return
	}
	var p unsafe.Pointer
	var key, previous uint64
	for ; mask != 0; mask &= mask - 1 {
		lane := firstLane(mask)
		address := a.address(base[lane])
		if v.holds(address, a.size) {
			p, key = v.at(address)
		} else if p == nil || address != previous || mask&(mask-1) == 0 {
			// Of the lanes that read one shared address, the first and the last are enough to show a race.
			p, key = w.locate(in, lane, address)
		}
		previous = address
		switch key := T(key); {
		case a.strong:
			for k, d := range dst {
				d[lane] = uint64(loadAtomic(element[T](p, k)) ^ key)
			}
		case len(dst) == 4:
			e := (*[4]T)(p)
			dst[0][lane], dst[1][lane] = uint64(e[0]^key), uint64(e[1]^key)
			dst[2][lane], dst[3][lane] = uint64(e[2]^key), uint64(e[3]^key)
		default:
			for k, d := range dst {
				d[lane] = uint64(*element[T](p, k) ^ key)
			}
		}
	}
}

func store[T integer](w *warp, in *instr, mask uint32) {
	a, base, v := &in.access, w.row(&in.src[0]), &w.grid.windows[in.pc]
	var rows [4]*row
	src := rows[:a.elements]
	for k := range src {
		src[k] = w.row(&in.src[1+k])
	}
	w.grid.wrote = w.grid.wrote || a.space != sharedSpace
	for ; mask != 0; mask &= mask - 1 {
		lane := firstLane(mask)
		var p unsafe.Pointer
		var key uint64
		if address := a.address(base[lane]); v.holds(address, a.size) {
			p, key = v.at(address)
		} else {
			p, key = w.locate(in, lane, address)
		}
		switch {
		case a.strong:
			for k, s := range src {
				storeAtomic(element[T](p, k), T(s[lane]^key))
			}
		case len(src) == 4:
			e := (*[4]T)(p)
			e[0], e[1], e[2], e[3] = T(src[0][lane]^key), T(src[1][lane]^key), T(src[2][lane]^key), T(src[3][lane]^key)
		default:
			for k, s := range src {
				*element[T](p, k) = T(s[lane] ^ key)
			}
		}
	}
	if a.orders && w.grid.ReleasePause > 0 {
		time.Sleep(w.grid.ReleasePause)
	}
}

func element[T integer](p unsafe.Pointer, k int) *T {
	return (*T)(unsafe.Add(p, uintptr(k)*unsafe.Sizeof(T(0))))
}
