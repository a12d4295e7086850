package ptx

import (
	"cmp"
	"math/big"
	"math/bits"
	"slices"
)

// assignSlots maps the kernel's registers, of which nvcc declares thousands, to as few rows as it can. Two
// registers share a row if the stretches of code in which they hold a value that is still needed lie apart.
func (k *Kernel) assignSlots(registers int) {
	type stretch struct{ register, from, to int }
	stretches := make([]stretch, registers)
	for r := range stretches {
		stretches[r] = stretch{r, len(k.code), 0}
	}
	cover := func(r, pc int) {
		stretches[r].from, stretches[r].to = min(stretches[r].from, pc), max(stretches[r].to, pc)
	}
	needed := k.neededRegisters()
	for pc := range k.code {
		eachBit(&needed[pc], func(r int) { cover(r, pc) })
		eachRegister(k.code[pc].dst[:], func(o *operand) { cover(int(o.slot), pc) })
	}

	slices.SortFunc(stretches, func(a, b stretch) int { return cmp.Compare(a.from, b.from) })
	slotOf := make([]int32, registers)
	var busyUntil []int
	for _, s := range stretches {
		slot := slices.IndexFunc(busyUntil, func(until int) bool { return until < s.from })
		if slot < 0 {
			slot, busyUntil = len(busyUntil), append(busyUntil, 0)
		}
		slotOf[s.register], busyUntil[slot] = int32(slot), s.to
	}

	k.slots = len(busyUntil)
	eachBit(&needed[0], func(r int) { k.unwritten = append(k.unwritten, slotOf[r]) })
	rename := func(o *operand) { o.slot = slotOf[o.slot] }
	for pc := range k.code {
		eachRegister(k.code[pc].dst[:], rename)
		eachRegister(k.code[pc].src[:], rename)
	}
}

// neededRegisters returns, for each instruction, the set of registers that a thread standing before it may
// yet read without writing them first.
func (k *Kernel) neededRegisters() []big.Int {
	needed := make([]big.Int, len(k.code))
	var set big.Int
	for changed := true; changed; {
		changed = false
		for pc := len(k.code) - 1; pc >= 0; pc-- {
			in := &k.code[pc]
			certain := in.guard == always
			set.SetInt64(0)
			if !certain || in.flow != flowBranch && in.flow != flowExit {
				set.Set(&needed[pc+1])
			}
			if in.flow == flowBranch {
				set.Or(&set, &needed[in.target])
			}
			if certain {
				eachRegister(in.dst[:], func(o *operand) { set.SetBit(&set, int(o.slot), 0) })
			}
			eachRegister(in.src[:], func(o *operand) { set.SetBit(&set, int(o.slot), 1) })
			if set.Cmp(&needed[pc]) != 0 {
				needed[pc].Set(&set)
				changed = true
			}
		}
	}
	return needed
}

func eachRegister(operands []operand, visit func(*operand)) {
	for i := range operands {
		if operands[i].kind == isRegister {
			visit(&operands[i])
		}
	}
}

func eachBit(set *big.Int, visit func(int)) {
	for i, word := range set.Bits() {
		for ; word != 0; word &= word - 1 {
			visit(i*bits.UintSize + bits.TrailingZeros(uint(word)))
		}
	}
}
