package ptx

import (
	"math"
	"math/bits"
)

// A warp runs together the lanes that are at the same instruction. Of diverged lanes, those furthest back run
// first, so that they meet the others again.
type warp struct {
	grid       *grid
	block      *block
	index      int
	registers  []row
	predicates []uint32
	scratch    row // a result on its way to some lanes of a register

	pcs       [warpSize]int32  // where each lane that is not running stands
	members   [warpSize]uint32 // each lane's mask at its latest collective
	executing int32

	live, atBarrier, atCollective, paused uint32

	polled    bool   // it read memory atomically in this turn, so it may be spinning
	orderedAt uint64 // the block's clock at its latest collective
}

func firstLane(mask uint32) int { return bits.TrailingZeros32(mask) & (warpSize - 1) }

func everyLaneIf(condition bool) uint32 {
	if condition {
		return allLanes
	}
	return 0
}

func (w *warp) thread(lane int) int { return w.index*warpSize + lane }

func (w *warp) row(o *operand) *row {
	if o.fixed != nil {
		return o.fixed
	}
	return &w.registers[o.slot]
}

// commit moves the lanes of mask from scratch to a register.
func (w *warp) commit(o *operand, mask uint32) {
	d := &w.registers[o.slot]
	if mask == allLanes {
		*d = w.scratch
		return
	}
	for ; mask != 0; mask &= mask - 1 {
		d[firstLane(mask)] = w.scratch[firstLane(mask)]
	}
}

func (w *warp) predicate(o *operand) uint32 { return w.predicates[o.slot] ^ o.flip }

func (w *warp) setPredicate(o *operand, value, mask uint32) {
	w.predicates[o.slot] = w.predicates[o.slot]&^mask | value&mask
}

func (w *warp) park(mask uint32, pc int32) {
	for ; mask != 0; mask &= mask - 1 {
		w.pcs[firstLane(mask)] = pc
	}
}

func (w *warp) lanesAt(pc int32) uint32 { return where(func(i int) bool { return w.pcs[i] == pc }) }

func (w *warp) unblocked() uint32 { return w.live &^ (w.atBarrier | w.atCollective) }

func (w *warp) reset(threads int) {
	k := w.grid.kernel
	for _, slot := range k.unwritten {
		w.registers[slot].fill(poisonWord)
	}
	for i := firstPredicate; i < len(w.predicates); i++ {
		w.predicates[i] = poisonWord & allLanes
	}
	clear(w.pcs[:])
	w.live = uint32(uint64(1)<<min(threads-w.index*warpSize, warpSize) - 1)
	w.atBarrier, w.atCollective, w.paused, w.polled = 0, 0, 0, false
}

// turn runs up to budget instructions and returns how many it ran.
func (w *warp) turn(budget int) int {
	left, floor := budget, int32(0)
	if w.polled && w.paused == 0 {
		// Spinning lanes must not starve the lanes ahead of them, which may hold what they wait for.
		floor = w.pcs[w.grid.random.Uint64()%warpSize]
	}
	w.paused, w.polled = 0, false
	for runnable := w.unblocked(); runnable != 0 && left > 0; runnable = w.unblocked() &^ w.paused {
		pc, active, next := w.pick(runnable, floor)
		left, floor = w.runPath(pc, active, next, left), 0
	}
	return budget - left
}

// pick returns the lanes that are furthest back but not before floor, and where the next ones stand.
func (w *warp) pick(runnable uint32, floor int32) (pc int32, active uint32, next int32) {
	pc, next = math.MaxInt32, math.MaxInt32
	for ; runnable != 0; runnable &= runnable - 1 {
		lane := firstLane(runnable)
		switch at := w.pcs[lane]; {
		case at == pc:
			active |= 1 << lane
		case at < floor:
		case at < pc:
			pc, active, next = at, 1<<lane, pc
		default:
			next = min(next, at)
		}
	}
	return pc, active, next
}

// runPath runs the active lanes from pc until they reach next, block or use up the budget, and returns what
// is left of the budget.
func (w *warp) runPath(pc int32, active uint32, next int32, budget int) int {
	code := w.grid.kernel.code
	for pc < next && budget > 0 {
		in := &code[pc]
		w.executing = pc
		pc++
		budget--
		mask := active & w.predicate(&in.guard)
		switch {
		case mask == 0:
		case in.flow == flowCompute && mask == w.live:
			// No other lane will read these registers again, so all may be written.
			in.compute(&w.registers[in.dst[0].slot], w.row(&in.src[0]), w.row(&in.src[1]), w.row(&in.src[2]))
		case in.flow == flowCompute:
			in.compute(&w.scratch, w.row(&in.src[0]), w.row(&in.src[1]), w.row(&in.src[2]))
			w.commit(&in.dst[0], mask)
		case in.flow == flowExec:
			if meter := w.grid.Meter; meter != nil {
				meter.count(w, in, mask) // first, since a load may overwrite its own address
			}
			in.exec(w, in, mask)
		case in.flow == flowBranch && mask == active:
			pc = in.target
		case in.flow == flowBranch:
			w.park(mask, in.target)
			active, next = active&^mask, min(next, in.target)
		case in.flow == flowCollective && w.join(in, mask):
		default:
			w.leave(in, mask)
			active, next = active&^mask, 0
		}
	}
	w.park(active, pc)
	return budget
}

// leave takes lanes off the running path.
func (w *warp) leave(in *instr, mask uint32) {
	switch in.flow {
	case flowBarrier:
		w.arrive(in, mask)
	case flowPause:
		in.exec(w, in, mask)
		w.park(mask, in.pc+1)
		w.paused |= mask
		w.block.steps, w.block.waiting = 0, true
	case flowExit:
		w.live &^= mask
		w.block.live -= bits.OnesCount32(mask)
		w.settle()
		for i := range w.block.barriers {
			w.block.release(&w.block.barriers[i])
		}
	}
}
