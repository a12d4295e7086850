package main

import (
	"fmt"
	"math"

	b "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// How a code becomes a float32. With a zero put between its sign and its exponent, a code is the top of the F16 whose
// value is 1/256 of its own. That holds for subnormal codes too, and they widen to normal float32 values, which no
// processor is slow to multiply. The scale is multiplied by 256 to make up for it, so the product is the same.
//
// That fails for a NaN code, and for a scale so large that it overflows, which leaves all of a step's sums non-finite.
// So does a NaN scale or weight, which store cannot round. A routine stops at such a step and leaves it to plain Go.
const (
	codeBitsInF16 = 0xbf80bf80
	codeOverF16   = 256
	doubledNaNs   = 0xfefefefe // either NaN code, added to itself

	sumStepCodes = sumStepBytes / 2
)

func sumFP8(s isa) {
	for _, e := range []element{bf16, f16} {
		(&fp8Summer{summer: summer{isa: s, element: e}}).emit()
	}
}

type fp8Summer struct {
	summer
	codeBits vector
}

func (s *fp8Summer) emit() {
	function(fmt.Sprint("sumFP8", s.element, s.name),
		"func(dst []uint16, rows []*byte, scalesAt int, weights []float32, addend *uint16, from int) int",
		fmt.Sprintf("fills dst[from:], a positive multiple of %d values, and returns where it stopped:\n"+
			"at the end, or before a step of that many which needs sumFP8Go.", sumStepCodes))
	dst, end, rows, count, weights := base("dst"), length("dst"), base("rows"), length("rows"), base("weights")
	scalesAt, addend := b.Load(b.Param("scalesAt"), b.GP64()), b.Load(b.Param("addend"), b.GP64())
	offset := b.Load(b.Param("from"), b.GP64())
	s.codeBits = s.splat(codeBitsInF16)
	skipIfZero := func(r reg.Register, to string) {
		b.TESTQ(r, r)
		b.JEQ(label(to))
	}
	scaleOffset := func(code reg.Register) reg.Register {
		r := b.GP64()
		b.MOVQ(code, r)
		b.SHRQ(operand.U8(7), r)
		b.LEAQ(indexed(scalesAt, r, 4), r)
		return r
	}

	skipIfZero(count, "step")
	eachRow("start", rows, count, func(_, row reg.Register) {
		b.PREFETCHT0(indexed(row, scalesAt, 1))
		for line := 0; line < sumAheadBytes; line += lineBytes {
			b.PREFETCHT0(at(row, line))
		}
	})

	// Add one step of every row.
	b.Label("step")
	sums, largest := s.zeroSums(), s.zero()
	skipIfZero(count, "summed")
	ahead := prefetchOffset(offset, end)
	scaleAt, scaleAhead := scaleOffset(offset), scaleOffset(ahead)
	eachRow("add", rows, count, func(k, row reg.Register) {
		b.PREFETCHT0(indexed(row, ahead, 1))
		b.PREFETCHT0(indexed(row, scaleAhead, 1))
		scale := s.apply(b.VBROADCASTSS, indexed(row, scaleAt, 1))
		s.multiply(math.Float32bits(codeOverF16), scale)
		weight := s.apply(b.VBROADCASTSS, indexed(weights, k, 4))
		b.ADDQ(offset, row)
		for i := 0; i < len(sums); i += 2 {
			from := at(row, i*s.bytes/2)
			codes := s.load(from)
			b.VPMAXUB(s.apply(b.VPADDB, codes, codes), largest, largest)
			s.widenCodes(from, codes, func(pair, member int, values vector) {
				b.VMULPS(scale, values, values)
				b.VMULPS(weight, values, values)
				b.VADDPS(values, sums[i+pair][member], sums[i+pair][member])
			})
		}
	})
	s.stopIfUnusual(sums[0][0], largest)

	// Add the addend and round. AVX2 has no registers to keep these constants in.
	b.Label("summed")
	if s.element == bf16 {
		s.loadConstants()
	}
	skipIfZero(addend, "round")
	for i, pair := range sums {
		for j, values := range s.widen(s.element, indexed(addend, offset, 2).Offset(i*s.bytes), s.highWords) {
			b.VADDPS(values, pair[j], pair[j])
		}
	}
	b.Label("round")
	for i, pair := range sums {
		s.store(pair, indexed(dst, offset, 2).Offset(i*s.bytes))
	}
	b.ADDQ(operand.U32(sumStepCodes), offset)
	b.CMPQ(offset, end)
	b.JLT(label("step"))

	b.Label("stop")
	b.Store(offset, b.ReturnIndex(0))
	finish()
}

// multiply multiplies v by a constant that takes no register.
func (s isa) multiply(bits uint32, v vector) {
	if s == avx512 {
		b.VMULPS_BCST(repeated(bits), v, v)
	} else {
		b.VMULPS(repeated(bits), v, v)
	}
}

// widenCodes passes 1/256 of each value of a vector of codes, loaded from an address, to use: two pairs of vectors in
// widen's layout.
func (s *fp8Summer) widenCodes(from operand.Mem, codes vector, use func(pair, member int, values vector)) {
	for i := range 2 {
		// Each word gets a code with its sign doubled. BF16 takes the even codes and then the odd, with no shuffle.
		var words vector
		switch {
		case s.element == f16:
			words = s.apply(b.VPSLLW, operand.U8(7), s.apply(b.VPMOVSXBW, from.Offset(i*s.bytes/2)))
		case i == 0:
			words = s.apply(b.VPMADDUBSW, codes, s.splat(0x00800080))
		default:
			words = s.apply(b.VPSRAW, operand.U8(1), codes)
		}
		for j, half := range s.halves(s.and(s.codeBits, words)) {
			if values := s.apply(b.VCVTPH2PS, half); s.element == f16 {
				use(i, j, values)
			} else {
				use(j, i, values)
			}
		}
	}
}

func (s isa) halves(v vector) [2]reg.Register {
	if s == avx512 {
		upper := b.YMM()
		b.VEXTRACTI64X4(operand.U8(1), v, upper)
		return [2]reg.Register{v.AsY(), upper}
	}
	upper := b.XMM()
	b.VEXTRACTI128(operand.U8(1), v, upper)
	return [2]reg.Register{v.AsX(), upper}
}

// stopIfUnusual jumps to "stop" if the first of the sums is not finite, or the largest doubled codes include a NaN.
func (s *fp8Summer) stopIfUnusual(sums, largest vector) {
	first := b.GP32()
	b.VMOVD(sums.AsX(), first)
	b.NOTL(first)
	b.TESTL(operand.U32(infinity), first)
	b.JEQ(label("stop"))
	if nans := s.splat(doubledNaNs); s.isa == avx512 {
		found := b.K()
		b.VPCMPEQB(nans, largest, found)
		b.KORTESTQ(found, found)
	} else {
		found := s.apply(b.VPCMPEQB, nans, largest)
		b.VPTEST(found, found)
	}
	b.JNE(label("stop"))
}
