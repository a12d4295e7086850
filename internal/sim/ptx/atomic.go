package ptx

import (
	"sync/atomic"
	"unsafe"
)

// An update gives the new value of a word from its old one and an atomic's operands.
type update func(old, b, c uint64) uint64

var updates = func() map[string]update {
	t := map[string]update{
		"add.f32": func(old, b, _ uint64) uint64 { return bits32(f32(old) + f32(b)) },
		"inc.u32": func(old, b, _ uint64) uint64 {
			if uint32(old) >= uint32(b) {
				return 0
			}
			return old + 1
		},
		"dec.u32": func(old, b, _ uint64) uint64 { return uint64(min(uint32(old)-1, uint32(b))) },
	}
	addArithmeticUpdates[int32](t, "s32")
	addArithmeticUpdates[uint32](t, "u32")
	addArithmeticUpdates[int64](t, "s64")
	addArithmeticUpdates[uint64](t, "u64")
	addBitwiseUpdates[uint32](t, "b32")
	addBitwiseUpdates[uint64](t, "b64")
	return t
}()

func addArithmeticUpdates[T integer](t map[string]update, typ string) {
	t["add."+typ] = func(old, b, _ uint64) uint64 { return old + b }
	t["min."+typ] = func(old, b, _ uint64) uint64 { return uint64(min(T(old), T(b))) }
	t["max."+typ] = func(old, b, _ uint64) uint64 { return uint64(max(T(old), T(b))) }
}

func addBitwiseUpdates[T integer](t map[string]update, typ string) {
	t["and."+typ] = func(old, b, _ uint64) uint64 { return old & b }
	t["or."+typ] = func(old, b, _ uint64) uint64 { return old | b }
	t["xor."+typ] = func(old, b, _ uint64) uint64 { return old ^ b }
	t["exch."+typ] = func(_, b, _ uint64) uint64 { return b }
	t["cas."+typ] = func(old, b, c uint64) uint64 {
		if T(old) == T(b) {
			return c
		}
		return old
	}
}

// decodeAtomic reads atom, and red, which is atom without a result.
func decodeAtomic(d *decoder) {
	op, typ := d.need("add", "min", "max", "inc", "dec", "and", "or", "xor", "exch", "cas"), d.need(wordTypes...)
	next := updates[op+"."+typ]
	d.memoryModifiers(typ, "relaxed", "acquire", "release", "acq_rel")
	if next == nil || d.in.access.elements != 1 {
		d.unknown()
	}
	d.in.access.writes, d.in.access.strong, d.in.access.updates = true, true, true
	if d.mnemonic == "atom" {
		d.in.dst[0], d.in.access.loads = d.output(), true
	} else {
		d.in.dst[0] = d.fresh(64)
	}
	d.address()
	d.in.src[1] = d.input()
	if op == "cas" {
		d.in.src[2] = d.input()
	}
	d.run(flowExec, func(w *warp, in *instr, mask uint32) {
		base, b, c := w.row(&in.src[0]), w.row(&in.src[1]), w.row(&in.src[2])
		w.polled = true
		// Lanes take their turns from a random one, since PTX promises no order.
		later := uint32(allLanes) >> (w.grid.random.Uint64() % warpSize)
		for _, lanes := range [2]uint32{mask &^ later, mask & later} {
			for ; lanes != 0; lanes &= lanes - 1 {
				lane := firstLane(lanes)
				p, key := w.locate(in, lane, in.access.address(base[lane]))
				w.scratch[lane] = modify(p, in.access.size, key, next, b[lane], c[lane])
			}
		}
		w.commit(&in.dst[0], mask)
	})
}

func modify(p unsafe.Pointer, size, key uint64, next update, b, c uint64) uint64 {
	for size == 4 {
		held := atomic.LoadUint32((*uint32)(p))
		if old := uint64(held ^ uint32(key)); atomic.CompareAndSwapUint32((*uint32)(p), held, uint32(next(old, b, c)^key)) {
			return old
		}
	}
	for {
		held := atomic.LoadUint64((*uint64)(p))
		if atomic.CompareAndSwapUint64((*uint64)(p), held, next(held^key, b, c)^key) {
			return held ^ key
		}
	}
}

// enclosingWord returns the aligned 32-bit word around p and the position of p's bits in it.
func enclosingWord(p unsafe.Pointer) (*uint32, uint) {
	within := uint(uintptr(p) & 3)
	return (*uint32)(unsafe.Add(p, -int(within))), within * 8
}

func loadAtomic[T integer](p *T) T {
	if widthOf[T]() == 64 {
		return T(atomic.LoadUint64((*uint64)(unsafe.Pointer(p))))
	}
	word, shift := enclosingWord(unsafe.Pointer(p))
	return T(atomic.LoadUint32(word) >> shift)
}

func storeAtomic[T integer](p *T, value T) {
	if widthOf[T]() == 64 {
		atomic.StoreUint64((*uint64)(unsafe.Pointer(p)), uint64(value))
		return
	}
	word, shift := enclosingWord(unsafe.Pointer(p))
	hole := (uint32(1)<<widthOf[T]() - 1) << shift
	for {
		held := atomic.LoadUint32(word)
		if atomic.CompareAndSwapUint32(word, held, held&^hole|uint32(value)<<shift&hole) {
			return
		}
	}
}
