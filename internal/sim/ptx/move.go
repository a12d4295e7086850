package ptx

import (
	"slices"
	"time"
)

// specials gives the value of each special register in a lane.
var specials = map[string]func(w *warp, lane int) uint64{
	"%tid.x":       func(w *warp, lane int) uint64 { return uint64(w.thread(lane)) },
	"%ntid.x":      func(w *warp, _ int) uint64 { return uint64(w.grid.Threads) },
	"%ctaid.x":     func(w *warp, _ int) uint64 { return uint64(w.block.index) },
	"%nctaid.x":    func(w *warp, _ int) uint64 { return uint64(w.grid.Blocks) },
	"%laneid":      func(_ *warp, lane int) uint64 { return uint64(lane) },
	"%lanemask_eq": func(_ *warp, lane int) uint64 { return 1 << lane },
	"%lanemask_lt": func(_ *warp, lane int) uint64 { return 1<<lane - 1 },
	"%lanemask_le": func(_ *warp, lane int) uint64 { return 2<<lane - 1 },
	"%lanemask_gt": func(_ *warp, lane int) uint64 { return allLanes << lane << 1 },
	"%lanemask_ge": func(_ *warp, lane int) uint64 { return allLanes << lane },
}

// The timer starts at the time of day, as a GPU's does, and never goes back.
var timerOrigin = time.Now()

func readTimer(w *warp, in *instr, mask uint32) {
	w.scratch.fill(uint64(timerOrigin.UnixNano()) + uint64(time.Since(timerOrigin)))
	w.commit(&in.dst[0], mask)
}

func decodeMove(d *decoder) {
	if slices.Contains(d.modifiers, "pred") {
		decodeLogic(d)
		return
	}
	width := typeBits[d.need(wordTypes...)]
	if parts := d.outputVector(); parts > 1 {
		d.in.src[0] = d.input()
		d.run(flowExec, unpack(parts, uint(width/parts)))
		return
	}
	d.comma()
	if special, ok := specials[d.peek()]; ok {
		d.next()
		d.run(flowExec, func(w *warp, in *instr, mask uint32) {
			w.scratch.set(func(lane int) uint64 { return special(w, lane) })
			w.commit(&in.dst[0], mask)
		})
		return
	}
	if d.accept("%globaltimer") {
		d.run(flowPause, readTimer)
		return
	}
	d.operands = 0
	parts := d.vector(d.in.src[:4], d.value)
	shift := uint(width/parts) & 63
	low := uint64(1)<<shift - 1
	switch parts {
	case 1:
		d.in.compute = func(d, a, _, _ *row) { *d = *a }
	case 2:
		d.in.compute = func(d, a, b, _ *row) { d.set(func(i int) uint64 { return a[i]&low | b[i]<<(shift&63) }) }
	default:
		d.run(flowExec, func(w *warp, in *instr, mask uint32) {
			w.scratch.fill(0)
			for part := range uint(parts) {
				a := w.row(&in.src[part])
				w.scratch.set(func(i int) uint64 { return w.scratch[i] | a[i]&low<<(part*shift) })
			}
			w.commit(&in.dst[0], mask)
		})
	}
}

func unpack(parts int, bits uint) execFunc {
	return func(w *warp, in *instr, mask uint32) {
		whole := *w.row(&in.src[0])
		for part := range parts {
			shift := uint(part) * bits & 63
			w.scratch.set(func(i int) uint64 { return whole[i] >> shift })
			w.commit(&in.dst[part], mask)
		}
	}
}

func decodeAddressConversion(d *decoder) {
	toSpace := d.take("to") != ""
	base := spaceBases[spaces[d.need("global", "shared", "shared::cta", "param")]]
	if toSpace {
		base = -base
	}
	d.need("u64")
	d.in.dst[0], d.in.src[0] = d.output(), d.input()
	d.in.compute = func(d, a, _, _ *row) { d.set(func(i int) uint64 { return a[i] + base }) }
}
