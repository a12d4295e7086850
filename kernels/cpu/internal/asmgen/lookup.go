package main

import (
	"fmt"
	"math"

	b "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// How AVX2 encodes BF16 with no multiplication, 32 values to an instruction. Call the value that a block's factor
// takes to 448 its peak. While codes are normal, doubling a value adds 8 to its code, so a code is 8 times the exponent's
// distance from the peak's, plus a step function of the 7 mantissa bits. That function depends on the peak's mantissa
// alone, and its steps are more than 8 apart. So each run of 8 mantissas has an addend which puts its step, if it has one,
// at a multiple of 16, and one VPSHUFB finds the addends. A block with a subnormal code is done again by multiplying,
// and so are the next few at once, since they are likely to have some too.
const (
	stepBase  = 117 // is taken off the step function, so that the addends fit a byte
	octaves   = 22  // below the peak's exponent and beyond, all codes are 0
	codeBias  = 8*octaves - stepBase
	leastTiny = -24 // the code that half of the least subnormal value would have, if exponents went on down
	tinyCodes = 8 - leastTiny
	pause     = 4 // blocks
)

// unboundedCode is the code of a positive product, in an E4M3 whose exponent has no limits.
func unboundedCode(product float32) int {
	bits := math.Float32bits(product)
	return int((bits+0x7ffff+bits>>20&1)>>20) - 8*(127-7)
}

// addends returns 16 bytes for each mantissa of the peak.
func addends() operand.Mem {
	value := func(mantissa int) float32 { return 1 + float32(mantissa)/128 }
	var data []byte
	for peak := range 128 {
		factor := 448 / value(peak)
		for first := 0; first < 128; first += 8 {
			addend := 0
			for m := first; m < first+8; m++ {
				addend = max(addend, 16*(unboundedCode(value(m)*factor)-stepBase)-m-1)
			}
			for m := first; m < first+8; m++ {
				if addend > 255 || (m+addend+1)/16 != unboundedCode(value(m)*factor)-stepBase {
					panic(fmt.Sprintf("no addend for mantissa %d under a peak of %d", m, peak))
				}
			}
			data = append(data, byte(addend))
		}
	}
	return table("addends", data)
}

func everyByte(value uint8) operand.Mem { return repeated(uint32(value) * 0x01010101) }

// lookup encodes blocks of BF16.
type lookup struct {
	isa
	table, paused             reg.Register
	odd, nibbles, bias, signs vector
}

func newLookup() *lookup {
	l := &lookup{isa: avx2, table: b.GP64(), paused: counter()}
	b.LEAQ(addends(), l.table)
	l.odd, l.nibbles = l.splat(0xff00ff00), l.load(everyByte(0x0f))
	l.bias, l.signs = l.load(everyByte(codeBias)), l.load(everyByte(0x80))
	return l
}

// encodeBlock jumps to done if it has written the block's codes. The peak is a float32 in memory.
func (l *lookup) encodeBlock(from, to, peak operand.Mem, done operand.LabelRef) {
	b.DECQ(l.paused)
	b.JGE(label("multiply"))
	bits := b.GP64()
	b.MOVL(peak, bits.As32())
	b.TESTL(operand.U32(0xffff), bits.As32()) // the least amax is no BF16 value
	b.JNE(label("multiply"))
	b.SHRL(operand.U8(12), bits.As32())
	b.ANDL(operand.U32(127<<4), bits.As32())
	addends, floor := b.YMM(), b.YMM()
	b.VBROADCASTI128(indexed(l.table, bits, 1), addends)
	b.MOVL(peak, bits.As32())
	b.SHRL(operand.U8(23), bits.As32())
	b.SUBL(operand.U8(octaves), bits.As32())
	b.VMOVD(bits.As32(), floor.AsX())
	b.VPBROADCASTB(floor.AsX(), floor)

	order := l.byteTable("evenThenOdd", func(i int) int { return i%8*2 + i%16/8 })
	var least vector // of the codes' distances above leastTiny
	for i := 0; i < blockValues; i += l.bytes {
		// Loads that are one byte off interleave the low bytes of two vectors, and the high bytes.
		at := from.Offset(2 * i)
		low, high := l.load(at), l.load(at.Offset(1))
		b.VPBLENDVB(l.odd, at.Offset(l.bytes-1), low, low)
		b.VPBLENDVB(l.odd, at.Offset(l.bytes), high, high)

		run := l.and(l.nibbles, l.apply(b.VPSRLW, operand.U8(3), low))
		steps := l.apply(b.VPAVGB, low, l.apply(b.VPSHUFB, run, addends)) // with the exponent's lowest bit
		steps = l.and(everyByte(0x1f), l.apply(b.VPSRLW, operand.U8(3), steps))
		exponents := l.apply(b.VPSUBUSB, floor, l.apply(b.VPADDB, high, high))
		biased := l.apply(b.VPADDB, steps, l.apply(b.VPSLLW, operand.U8(3), exponents))

		distance := l.apply(b.VPSUBB, everyByte(codeBias+leastTiny), biased)
		if least != nil {
			b.VPMINUB(least, distance, distance)
		}
		least = distance

		codes := l.apply(b.VORPS, l.and(l.signs, high), l.apply(b.VPSUBUSB, l.bias, biased))
		b.VMOVUPS(l.apply(b.VPERMQ, operand.U8(0b11_01_10_00), l.apply(b.VPSHUFB, order, codes)), to.Offset(i))
	}
	normal := b.GP32()
	b.VPMOVMSKB(l.apply(b.VPADDUSB, everyByte(0x80-tinyCodes), least), normal)
	b.INCL(normal)
	b.JEQ(done)
	b.MOVQ(operand.U32(pause), l.paused)
	b.Label("multiply")
}
