package ptx

// A touch records who accessed a cell of shared memory, and when by the block's clock.
type touch struct {
	at     uint64
	line   int32
	thread uint16
	strong bool
}

// A cell is the history of the narrowest piece of shared memory that the kernel accesses. Two reads are kept,
// from different warps where possible, so that a later write finds one that is not its own.
type cell struct {
	write touch
	reads [2]touch
}

func (b *block) tick() uint64 {
	b.clock++
	return b.clock
}

// order notes that what the block's threads have done so far happens before whatever they do next.
func (b *block) order() { b.orderedAt = b.tick() }

// races reports whether nothing orders an earlier access before this one.
func (w *warp) races(earlier, now *touch) bool {
	if earlier.at < w.block.orderedAt || earlier.thread == now.thread || earlier.strong && now.strong {
		return false
	}
	return int(earlier.thread/warpSize) != w.index || earlier.at >= w.orderedAt
}

// watch records an access to shared memory, and faults if a barrier is missing before it.
func (w *warp) watch(in *instr, lane int, address uint64) {
	b, a, shift := w.block, &in.access, w.grid.kernel.cellShift
	if a.orders {
		b.order()
	}
	now := touch{b.clock, int32(in.line), uint16(w.thread(lane)), a.strong}
	cells := b.cells[address>>shift : (address+a.size)>>shift]
	for i := range cells {
		c := &cells[i]
		if w.races(&c.write, &now) && !w.storesNothingNew(in, lane, address) {
			w.raceFault(in, lane, address, "wrote", &c.write)
		}
		if !a.writes {
			w.noteRead(c, now)
			continue
		}
		for k := range c.reads {
			if w.races(&c.reads[k], &now) {
				w.raceFault(in, lane, address, "read", &c.reads[k])
			}
		}
		c.write = now
	}
}

func (w *warp) noteRead(c *cell, now touch) {
	first, second := &c.reads[0], &c.reads[1]
	switch ordered := w.block.orderedAt; {
	case first.at < ordered:
		*first = now
	case int(first.thread/warpSize) != w.index:
		*second = now
	case first.at < w.orderedAt:
		*first = now
	case second.at < ordered || int(second.thread/warpSize) == w.index:
		*second = now
	}
}

// storesNothingNew reports whether in is a store of the bytes that are already at address.
func (w *warp) storesNothingNew(in *instr, lane int, address uint64) bool {
	a := &in.access
	if !a.writes || a.updates {
		return false
	}
	each := int(a.size) / a.elements
	for i, held := range w.block.shared[address : address+a.size] {
		if held != byte(w.row(&in.src[1+i/each])[lane]>>(i%each*8)) {
			return false
		}
	}
	return true
}

func (w *warp) raceFault(in *instr, lane int, address uint64, verb string, earlier *touch) {
	w.fault(Race, in, lane, "thread %d %s shared address %#x on line %d, with no barrier since",
		earlier.thread, verb, address, earlier.line)
}
