package main

import (
	"fmt"
	"math"

	b "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// How a product p becomes a code. Let c be the power of two at or below |p|, but no less than the smallest normal
// E4M3 value. The float32 c*2^20 has the spacing of the codes around p, so adding p to it rounds as E4M3 does and
// leaves a count of steps, 0 to 16, in the low bits. The code is that count plus 8 for each doubling of c, which one
// VPMADDWD works out from the two halves of the sum and leaves in byte 1. The factor carries an extra 2^lift, which
// makes the exponent of the least sum a multiple of 32, so that no bias reaches that byte.
// No product exceeds 448 by enough to round up, so nothing needs clamping.
const (
	lift        = 19
	leastNormal = (127 - 6 + lift) << 23
	twoTo20     = (127 + 20) << 23
	codeWeights = 16<<16 | 256
	infinity    = 0x7f800000
)

const (
	blockValues = 128
	blockBytes  = 2 * blockValues

	// A block is encoded this many blocks after it is measured, which hides the latency of reducing and dividing.
	lag         = 2
	factorSlots = 4

	quantizeAheadBytes = 2048
)

func quantize(s isa) {
	for _, e := range []element{bf16, f16} {
		(&quantizer{isa: s, element: e}).emit()
	}
}

type quantizer struct {
	isa
	element element

	magnitudes, highWords, exponents, leastNormal, twoTo20, codeWeights, signs vector

	// AVX-512 only.
	codeOrder, signOrder vector
	upperHalf            reg.OpmaskVirtual
}

func (q *quantizer) emit() {
	function(fmt.Sprint("quantize", q.element, q.name), "func(codes []byte, scales []float32, row []uint16, next *uint16, pow2 bool)",
		"quantizes len(scales) whole blocks, and prefetches the start of the row at next, or if that is nil, what follows.")
	factors := b.AllocLocal(2 * 4 * factorSlots) // and as many peaks
	codes, scales, row, blocks := base("codes"), base("scales"), base("row"), length("scales")
	pow2 := b.Load(b.Param("pow2"), b.GP8())
	q.magnitudes = q.splat(0x7fff7fff)
	var bytewise *lookup
	if q.isa == avx2 && q.element == bf16 {
		bytewise = newLookup()
	} else {
		q.loadConstants()
	}

	block, end := counter(), b.GP64()
	b.LEAQ(at(blocks, lag), end)
	ahead, next, turn := b.GP64(), b.Load(b.Param("next"), b.GP64()), b.GP64()
	b.LEAQ(at(row, quantizeAheadBytes), ahead)
	b.LEAQ(at(blocks, -quantizeAheadBytes/blockBytes), turn)
	b.TESTQ(next, next)
	b.CMOVQEQ(end, turn)
	factorOf := func(offset int) operand.Mem {
		slot := b.GP64()
		b.LEAQ(at(block, offset), slot)
		b.ANDQ(operand.U8(factorSlots-1), slot)
		return factors.Idx(slot, 4)
	}

	b.Label("measure")
	b.CMPQ(block, blocks)
	b.JGE(label("encode"))
	b.CMPQ(block, turn)
	b.CMOVQEQ(next, ahead)
	for line := 0; line < blockBytes; line += lineBytes {
		b.PREFETCHT0(at(ahead, line))
	}
	b.ADDQ(operand.U32(blockBytes), ahead)
	scale, factor, peak := scaleAndFactor(q.amax(row), pow2)
	b.VMOVSS(scale, indexed(scales, block, 4))
	slot := factorOf(0)
	b.VMOVSS(factor, slot)
	if bytewise != nil {
		b.VMOVSS(peak, slot.Offset(4*factorSlots))
	}

	b.Label("encode")
	b.CMPQ(block, operand.U8(lag))
	b.JLT(label("next"))
	b.CMPL(indexed(scales, block, 4).Offset(-4*lag), operand.U32(infinity))
	b.JEQ(label("poison"))
	if slot = factorOf(-lag); bytewise != nil {
		bytewise.encodeBlock(at(row, -lag*blockBytes), at(codes, -lag*blockValues), slot.Offset(4*factorSlots), label("next"))
		q.loadConstants()
	}
	broadcast := q.apply(b.VBROADCASTSS, slot)
	for i := 0; i < blockValues; i += q.bytes {
		b.VMOVUPS(q.encode(at(row, 2*i-lag*blockBytes), broadcast), at(codes, i-lag*blockValues))
	}

	b.Label("next")
	b.ADDQ(operand.U32(blockBytes), row)
	b.ADDQ(operand.U32(blockValues), codes)
	b.INCQ(block)
	b.CMPQ(block, end)
	b.JLT(label("measure"))
	finish()

	b.Label("poison")
	nans := q.splat(0x7f7f7f7f)
	for i := 0; i < blockValues; i += q.bytes {
		b.VMOVUPS(nans, at(codes, i-lag*blockValues))
	}
	b.JMP(label("next"))
}

func (q *quantizer) loadConstants() {
	q.signs, q.exponents = q.splat(0x80808080), q.splat(0xff800000)
	q.leastNormal, q.twoTo20, q.codeWeights = q.splat(leastNormal), q.splat(twoTo20), q.splat(codeWeights)
	if q.isa == avx2 {
		return
	}
	q.upperHalf = mask(0xffffffff << 32)
	q.signOrder = q.load(q.byteTable("signOrder", func(i int) int { return 2*i + 1 }))
	q.codeOrder = q.load(q.byteTable("codeOrder"+string(q.element), func(i int) int {
		if i %= 32; q.element == bf16 {
			return i%2*64 + i/2*4 + 1
		}
		return 4*i + 1
	}))
	if q.element == bf16 {
		q.highWords = q.splat(0xffff0000)
	}
}

// amax returns the largest magnitude in the block at row as a float32, and +Inf for NaN.
func (q *quantizer) amax(row reg.Register) vector {
	// The only horizontal instruction finds a minimum, so the magnitudes' bits are complemented.
	var least vector
	for i := 0; i < blockBytes; i += q.bytes {
		v := q.apply(b.VANDNPS, q.magnitudes, q.load(at(row, i)))
		if least != nil {
			b.VPMINUW(least, v, v)
		}
		least = v
	}
	if q.isa == avx512 {
		upper := b.YMM()
		b.VEXTRACTI64X4(operand.U8(1), least, upper)
		b.VPMINUW(least.AsY(), upper, upper)
		least = upper
	}
	top := b.XMM()
	b.VEXTRACTI128(operand.U8(1), least, top)
	b.VPMINUW(least.AsX(), top, top)
	b.VPHMINPOSUW(top, top)
	b.VPXOR(repeated(0x7fff7fff), top, top)
	if q.element == f16 {
		b.VCVTPH2PS(top, top)
	} else {
		b.VPSLLD(operand.U8(16), top, top)
	}
	b.VPMINUD(repeated(infinity), top, top)
	return top
}

// scaleAndFactor also returns the value that the factor takes to 448, whose exponent may be beyond a float32's.
func scaleAndFactor(amax vector, pow2 reg.Register) (scale, factor, peak vector) {
	scale, factor, peak = b.XMM(), b.XMM(), b.XMM()
	b.VMAXSS(repeated(math.Float32bits(1e-4)), amax, amax)
	b.VMULSS(repeated(math.Float32bits(1.0/448)), amax, scale)
	b.VMOVSS(repeated(math.Float32bits(448<<lift)), factor)
	b.VMOVAPS(amax, peak)
	b.TESTB(pow2, pow2)
	b.JEQ(label("divide"))
	b.VPADDD(repeated(0x7fffff), scale, scale)
	b.VPAND(repeated(infinity), scale, scale)
	b.VPADDD(repeated(math.Float32bits(448)-math.Float32bits(1)), scale, peak)
	b.VMOVSS(repeated(math.Float32bits(1<<lift)), factor)
	b.VMOVAPS(scale, amax)
	b.Label("divide")
	b.VDIVSS(amax, factor, factor)
	return scale, factor, peak
}

// encode returns the codes of the two vectors of elements at from.
func (q *quantizer) encode(from operand.Mem, factor vector) vector {
	if q.isa == avx2 {
		return q.encodeAVX2(from, factor)
	}
	var halves [2]vector
	for i := range halves {
		values := q.widen(q.element, from.Offset(i*q.bytes), q.highWords)
		halves[i] = q.round(values[0], factor)
		b.VPERMT2B(q.round(values[1], factor), q.codeOrder, halves[i])
	}
	codes := q.apply(b.VPBLENDMB, halves[1], halves[0], q.upperHalf)
	highBytes := q.load(from)
	b.VPERMT2B(from.Offset(q.bytes), q.signOrder, highBytes)
	b.VPTERNLOGD(operand.U8(0xf8), q.signs, highBytes, codes) // codes | highBytes&signs
	return codes
}

// encodeAVX2 gathers the codes within 128-bit lanes, in the order in which VPACKSSWB leaves the signs.
func (q *quantizer) encodeAVX2(from operand.Mem, factor vector) vector {
	first, codes := q.load(from), q.vector()
	b.VPACKSSWB(from.Offset(q.bytes), first, codes)
	b.VPAND(q.signs, codes, codes)
	for i := range 2 {
		for j, values := range q.magnitudesAVX2(from.Offset(i * q.bytes)) {
			quarter := 2*i + j
			place := q.byteTable(fmt.Sprint("quarter", quarter), func(n int) int {
				if n%16/4 != quarter {
					return 0x80
				}
				return n%4*4 + 1
			})
			b.VPOR(q.apply(b.VPSHUFB, place, q.round(values, factor)), codes, codes)
		}
	}
	return q.apply(b.VPERMQ, operand.U8(0b11_01_10_00), codes)
}

// magnitudesAVX2 widens the first four and the last four elements of each 128-bit lane, without their signs.
func (q *quantizer) magnitudesAVX2(from operand.Mem) [2]vector {
	words := q.and(from, q.magnitudes)
	if q.element == bf16 {
		zero := q.zero()
		return [2]vector{q.apply(b.VPUNPCKLWD, words, zero), q.apply(b.VPUNPCKHWD, words, zero)}
	}
	b.VPERMQ(operand.U8(0b11_01_10_00), words, words)
	upper := b.XMM()
	b.VEXTRACTI128(operand.U8(1), words, upper)
	return [2]vector{q.apply(b.VCVTPH2PS, words.AsX()), q.apply(b.VCVTPH2PS, upper)}
}

// round leaves the code of |values*factor| in byte 1 of each lane. Under AVX2 the values must not be negative.
func (q *quantizer) round(values, factor vector) vector {
	product := q.apply(b.VMULPS, factor, values)
	power := q.and(q.exponents, product)
	if q.isa == avx512 {
		b.VRANGEPS(operand.U8(0b0011), q.leastNormal, power, power) // the larger magnitude, with the sign of power
	} else {
		b.VPMAXSD(q.leastNormal, power, power)
	}
	b.VFMADD231PS(q.twoTo20, power, product) // the multiplication is exact, so fusing changes nothing
	return q.apply(b.VPMADDWD, q.codeWeights, product)
}
