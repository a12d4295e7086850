package ptx

import "math/bits"

const barriersPerBlock = 16

// Where a barrier instruction keeps its operands.
const (
	barrierID = iota
	barrierThreads
	barrierVote
)

type barrier struct {
	arrived, ayes int
	expected      int // 0 for every thread that has not exited
	waiting       [maxThreads / warpSize]uint32
}

func decodeBarrier(d *decoder) {
	if d.take("warp") != "" {
		d.collective(nil)
		return
	}
	d.take("cta")
	d.in.aligned = d.mnemonic == "bar" || d.take("aligned") != ""
	reduction := ""
	if d.need("sync", "red") == "red" {
		if reduction = d.need("popc", "and", "or"); reduction == "popc" {
			d.need("u32")
			d.in.dst[0] = d.output()
		} else {
			d.need("pred")
			d.in.dst[0] = d.outputPredicate()
		}
	}
	d.in.src[barrierID] = d.input()
	if reduction != "" {
		d.in.src[barrierVote] = d.predicate()
	} else if d.peek() == "," {
		d.in.src[barrierThreads] = d.input()
	}
	d.run(flowBarrier, barrierResults[reduction])
}

// barrierResults hands the outcome of the barrier that is being released to the lanes that waited at it.
var barrierResults = map[string]execFunc{
	"": func(*warp, *instr, uint32) {},
	"popc": func(w *warp, in *instr, mask uint32) {
		w.scratch.fill(uint64(w.block.releasing.ayes))
		w.commit(&in.dst[0], mask)
	},
	"and": func(w *warp, in *instr, mask uint32) {
		w.setPredicate(&in.dst[0], everyLaneIf(w.block.releasing.ayes == w.block.releasing.arrived), mask)
	},
	"or": func(w *warp, in *instr, mask uint32) {
		w.setPredicate(&in.dst[0], everyLaneIf(w.block.releasing.ayes > 0), mask)
	},
}

func (w *warp) arrive(in *instr, mask uint32) {
	lane := firstLane(mask)
	id := uint32(w.row(&in.src[barrierID])[lane])
	if id >= barriersPerBlock {
		w.fault(BadSync, in, lane, "barrier %d is outside 0..%d", id, barriersPerBlock-1)
	}
	bar := &w.block.barriers[id]
	if earlier := bar.waiting[w.index]; in.aligned && earlier != 0 && w.pcs[firstLane(earlier)] != in.pc {
		w.fault(BadSync, in, lane, "thread %d of the same warp waits at another barrier, on line %d",
			w.thread(firstLane(earlier)), w.grid.kernel.code[w.pcs[firstLane(earlier)]].line)
	}
	w.park(mask, in.pc)
	w.atBarrier |= mask
	bar.waiting[w.index] |= mask
	bar.arrived += bits.OnesCount32(mask)
	bar.ayes += bits.OnesCount32(mask & w.predicate(&in.src[barrierVote]))
	bar.expected = int(uint32(w.row(&in.src[barrierThreads])[lane]))
	w.block.release(bar)
}

// release lets the threads at a barrier go on if all have come. Threads that have exited count as come.
func (b *block) release(bar *barrier) {
	if bar.arrived == 0 || bar.arrived < b.live && (bar.expected == 0 || bar.arrived < bar.expected) {
		return
	}
	b.releasing = bar
	for _, w := range b.warps {
		w.atBarrier &^= bar.waiting[w.index]
		for rest := bar.waiting[w.index]; rest != 0; {
			in := &w.grid.kernel.code[w.pcs[firstLane(rest)]]
			together := w.lanesAt(in.pc) & rest
			in.exec(w, in, together)
			w.park(together, in.pc+1)
			rest &^= together
		}
	}
	*bar = barrier{}
	b.order()
}
