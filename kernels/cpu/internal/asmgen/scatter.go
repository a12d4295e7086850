package main

import (
	"fmt"

	b "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
)

// Every destination gets a few lines in turn, so that their cache misses overlap.
const (
	scatterStepBytes = 128
	streamStepBytes  = 256
)

func scatter(s isa) {
	const signature = "func(dsts []*byte, src []byte, from int)"
	const doc = "copies src[from:], a multiple of %d bytes, to that offset in one or more destinations"
	function("scatter"+s.name, signature, fmt.Sprintf(doc+".", lineBytes))
	s.copyLines(func(v, to operand.Op) { b.VMOVUPS(v, to) }, scatterStepBytes)
	function("stream"+s.name, signature, fmt.Sprintf(doc+",\nwhere each must start a cache line. It bypasses the cache.", lineBytes))
	s.copyLines(b.VMOVNTDQ, streamStepBytes)

	if s == avx2 {
		b.TEXT("storeFence", b.NOSPLIT, "func()")
		b.SFENCE()
		b.RET()
	}
}

func (s isa) copyLines(store func(v, to operand.Op), stepBytes int) {
	dsts, count, src, end := base("dsts"), length("dsts"), base("src"), length("src")
	offset := b.Load(b.Param("from"), b.GP64())
	for _, step := range []int{stepBytes, lineBytes} {
		load, each, done := fmt.Sprint("load", step), fmt.Sprint("store", step), fmt.Sprint("done", step)
		next := b.GP64()
		b.Label(load)
		b.LEAQ(at(offset, step), next)
		b.CMPQ(next, end)
		b.JGT(label(done))
		values := make([]vector, step/s.bytes)
		for i := range values {
			values[i] = s.load(indexed(src, offset, 1).Offset(i * s.bytes))
		}

		k, dst := counter(), b.GP64()
		b.Label(each)
		b.MOVQ(indexed(dsts, k, 8), dst)
		for i, v := range values {
			store(v, indexed(dst, offset, 1).Offset(i*s.bytes))
		}
		b.INCQ(k)
		b.CMPQ(k, count)
		b.JLT(label(each))
		b.MOVQ(next, offset)
		b.JMP(label(load))
		b.Label(done)
	}
	finish()
}
