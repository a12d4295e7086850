package main

import (
	"fmt"

	b "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const (
	// sumStepBytes of every row are added at a time. Longer steps keep fewer rows' cache misses in flight together.
	sumStepBytes = 128
	// Rows are prefetched this far ahead. Much further, and rows that share cache sets evict each other.
	sumAheadBytes = 384
)

func sum(s isa) {
	for _, e := range []element{bf16, f16} {
		(&summer{isa: s, element: e}).emit()
	}
}

type summer struct {
	isa
	element element

	highWords, ones, tie vector
	swapWords            vector            // AVX-512 only
	evenWords, oddWords  reg.OpmaskVirtual // AVX-512 only
}

func (s *summer) emit() {
	function(fmt.Sprint("sum", s.element, s.name), "func(dst []uint16, rows []*uint16, weights []float32)",
		fmt.Sprintf("needs a row, a positive multiple of %d values, and no NaN weight.", sumStepBytes/2))
	dst, end, rows, count, weights := base("dst"), length("dst"), base("rows"), length("rows"), base("weights")
	b.ADDQ(end, end)
	if s.element == bf16 {
		s.loadConstants()
	}

	eachRow("start", rows, count, func(_, row reg.Register) {
		for line := 0; line < sumAheadBytes; line += lineBytes {
			b.PREFETCHT0(at(row, line))
		}
	})

	offset := counter()
	b.Label("step")
	ahead, sums := prefetchOffset(offset, end), s.zeroSums()
	eachRow("add", rows, count, func(k, row reg.Register) {
		for line := 0; line < sumStepBytes; line += lineBytes {
			b.PREFETCHT0(indexed(row, ahead, 1).Offset(line))
		}
		b.ADDQ(offset, row)
		weight := s.apply(b.VBROADCASTSS, indexed(weights, k, 4))
		for i, pair := range sums {
			for j, values := range s.widen(s.element, at(row, i*s.bytes), s.highWords) {
				b.VADDPS(s.apply(b.VMULPS, weight, values), pair[j], pair[j])
			}
		}
	})
	for i, pair := range sums {
		s.store(pair, indexed(dst, offset, 1).Offset(i*s.bytes))
	}
	b.ADDQ(operand.U32(sumStepBytes), offset)
	b.CMPQ(offset, end)
	b.JLT(label("step"))
	finish()
}

// eachRow emits a loop over one or more rows.
func eachRow(name string, rows, count reg.Register, body func(k, row reg.Register)) {
	k, row := counter(), b.GP64()
	b.Label(name)
	b.MOVQ(indexed(rows, k, 8), row)
	body(k, row)
	b.INCQ(k)
	b.CMPQ(k, count)
	b.JLT(label(name))
}

func prefetchOffset(offset, end reg.Register) reg.Register {
	ahead := b.GP64()
	b.LEAQ(at(offset, sumAheadBytes), ahead)
	b.CMPQ(ahead, end)
	b.CMOVQGE(offset, ahead) // what lies past a row would only waste bandwidth
	return ahead
}

// zeroSums returns a pair of sums for each vector of elements in a step.
func (s *summer) zeroSums() [][2]vector {
	sums := make([][2]vector, sumStepBytes/s.bytes)
	for i := range sums {
		sums[i] = [2]vector{s.zero(), s.zero()}
	}
	return sums
}

func (s *summer) loadConstants() {
	s.highWords, s.ones = s.splat(0xffff0000), s.splat(0x00010001)
	if s.isa == avx2 {
		s.tie = s.splat(0x7ffe7ffe)
		return
	}
	s.tie = s.splat(0x80008000)
	s.evenWords, s.oddWords = mask(0x3333333333333333), mask(0xcccccccccccccccc)
	s.swapWords = s.load(s.byteTable("swapWords", func(i int) int { return i%16 ^ 2 }))
}

// store rounds a pair of vectors in widen's layout.
//
// BF16 is rounded on whole vectors of high and low halves: a high half goes up if its low half, with the high half's
// last bit set in it, exceeds 0x8000. That could carry out of a NaN, but only a NaN weight has a low half to pass on.
func (s *summer) store(pair [2]vector, to operand.Mem) {
	if s.element == f16 {
		const nearestEven = operand.U8(0)
		b.VCVTPS2PH(nearestEven, pair[0], to)
		b.VCVTPS2PH(nearestEven, pair[1], to.Offset(s.bytes/2))
		return
	}
	even, odd := pair[0], pair[1]
	if s.isa == avx2 {
		const oddWords = operand.U8(0xaa)
		high, low := s.apply(b.VPSRLD, operand.U8(16), even), s.apply(b.VPSLLD, operand.U8(16), odd)
		b.VPBLENDW(oddWords, odd, high, high)
		b.VPBLENDW(oddWords, low, even, low)
		b.VPOR(s.and(s.ones, high), low, low)
		b.VPAVGW(s.tie, low, low) // sets the top bit from 0x8001 up
		b.VMOVUPS(s.apply(b.VPADDW, s.apply(b.VPSRLW, operand.U8(15), low), high), to)
		return
	}
	high, low, up := s.apply(b.VMOVAPS, odd), even, b.K()
	b.VPSHUFB(s.swapWords, even, s.evenWords, high)
	b.VPSHUFB(s.swapWords, odd, s.oddWords, low)
	b.VPTERNLOGD(operand.U8(0xf8), s.ones, high, low) // low | high&1
	b.VPCMPUW(operand.U8(6), s.tie, low, up)          // low > tie
	b.VPADDW(s.ones, high, up, high)
	b.VMOVUPS(high, to)
}
