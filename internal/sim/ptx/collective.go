package ptx

// memberMask is where an instruction that joins lanes of a warp keeps their mask.
const memberMask = 4

// collective reads the member mask, which comes last. A nil exec is bar.warp.sync.
func (d *decoder) collective(exec execFunc) {
	d.need("sync")
	d.in.src[memberMask] = d.input()
	d.run(flowCollective, exec)
}

// join brings the lanes of mask to a collective, and reports whether they went straight through it.
func (w *warp) join(in *instr, mask uint32) bool {
	named := w.row(&in.src[memberMask])
	var needed uint32
	for rest := mask; rest != 0; rest &= rest - 1 {
		lane := firstLane(rest)
		w.members[lane] = uint32(named[lane])
		needed |= w.members[lane]
		if w.members[lane]>>lane&1 == 0 {
			w.fault(BadSync, in, lane, "the thread is not in its own member mask %#08x", w.members[lane])
		}
	}
	if needed&w.live&^mask == 0 {
		w.complete(in, mask)
		return true
	}
	w.park(mask, in.pc)
	w.atCollective |= mask
	w.settle()
	return false
}

func (w *warp) complete(in *instr, mask uint32) {
	if in.exec != nil {
		in.exec(w, in, mask)
	}
	w.orderedAt = w.block.tick()
}

// settle completes the collectives whose members have all arrived or exited. Lanes meet at any bar.warp.sync,
// but exchange values only at one instruction.
func (w *warp) settle() {
	code := w.grid.kernel.code
	for rest := w.atCollective; rest != 0; {
		in := &code[w.pcs[firstLane(rest)]]
		present := rest & where(func(i int) bool {
			return w.pcs[i] == in.pc || in.exec == nil && code[w.pcs[i]].exec == nil
		})
		rest &^= present
		ready := present & where(func(i int) bool { return w.members[i]&w.live&^present == 0 })
		if ready == 0 {
			continue
		}
		w.complete(in, ready)
		w.atCollective &^= ready
		for ; ready != 0; ready &= ready - 1 {
			w.pcs[firstLane(ready)]++
		}
	}
}

func decodeShuffle(d *decoder) {
	mode := d.need("up", "down", "bfly", "idx")[0]
	d.need("b32")
	d.in.dst[0] = d.output()
	d.in.dst[1] = d.secondOutput()
	d.inputs(3)
	d.collective(func(w *warp, in *instr, mask uint32) {
		a, b, c := w.row(&in.src[0]), w.row(&in.src[1]), w.row(&in.src[2])
		var inRange uint32
		for lane := range warpSize {
			step, segment := int(b[lane]&31), int(c[lane]>>8&31)
			bound := lane&segment | int(c[lane]&31)&^segment
			var from int
			switch mode {
			case 'u':
				from = lane - step
			case 'd':
				from = lane + step
			case 'b':
				from = lane ^ step
			default:
				from = lane&segment | step&^segment
			}
			if mode == 'u' && from >= bound || mode != 'u' && from <= bound {
				inRange |= 1 << lane
			} else {
				from = lane
			}
			w.scratch[lane] = a[from&31]
			if (mask&w.members[lane])>>(from&31)&1 == 0 {
				w.scratch[lane] = poisonWord
			}
		}
		w.commit(&in.dst[0], mask)
		w.setPredicate(&in.dst[1], inRange, mask)
	})
}

func decodeVote(d *decoder) {
	mode := d.need("ballot", "all", "any", "uni")
	if mode == "ballot" {
		d.need("b32")
		d.in.dst[0], d.in.src[0] = d.output(), d.predicate()
		d.collective(func(w *warp, in *instr, mask uint32) {
			ayes := w.predicate(&in.src[0]) & mask
			w.scratch.set(func(i int) uint64 { return uint64(ayes & w.members[i]) })
			w.commit(&in.dst[0], mask)
		})
		return
	}
	d.need("pred")
	d.in.dst[0], d.in.src[0] = d.outputPredicate(), d.predicate()
	d.collective(func(w *warp, in *instr, mask uint32) {
		votes := w.predicate(&in.src[0])
		result := where(func(i int) bool { return mask&w.members[i]&votes != 0 })
		if mode != "any" {
			all := where(func(i int) bool { return mask&w.members[i]&^votes == 0 })
			result = all | ^result&everyLaneIf(mode == "uni")
		}
		w.setPredicate(&in.dst[0], result, mask)
	})
}

func decodeMatch(d *decoder) {
	d.need("any")
	spare := 64 - typeBits[d.need("b32", "b64")]
	d.in.dst[0], d.in.src[0] = d.output(), d.input()
	d.collective(func(w *warp, in *instr, mask uint32) {
		a := w.row(&in.src[0])
		for rest := mask; rest != 0; {
			value := a[firstLane(rest)]
			same := mask & where(func(i int) bool { return (a[i]^value)<<spare == 0 })
			for lanes := same; lanes != 0; lanes &= lanes - 1 {
				w.scratch[firstLane(lanes)] = uint64(same & w.members[firstLane(lanes)])
			}
			rest &^= same
		}
		w.commit(&in.dst[0], mask)
	})
}

func decodeReduce(d *decoder) {
	combine := updates[d.need("add", "min", "max", "and", "or", "xor")+"."+d.need("u32", "s32", "b32")]
	if combine == nil {
		d.unknown()
	}
	d.in.dst[0], d.in.src[0] = d.output(), d.input()
	d.collective(func(w *warp, in *instr, mask uint32) {
		a := w.row(&in.src[0])
		for rest := mask; rest != 0; {
			group := mask & w.members[firstLane(rest)]
			total := a[firstLane(group)]
			for lanes := group & (group - 1); lanes != 0; lanes &= lanes - 1 {
				total = combine(total, a[firstLane(lanes)], 0)
			}
			w.scratch.fill(total)
			w.commit(&in.dst[0], group)
			rest &^= group
		}
	})
}

func decodeActiveMask(d *decoder) {
	d.need("b32")
	d.in.dst[0] = d.output()
	d.run(flowExec, func(w *warp, in *instr, mask uint32) {
		w.scratch.fill(uint64(mask))
		w.commit(&in.dst[0], mask)
	})
}
