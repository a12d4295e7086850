package main

import (
	"encoding/binary"
	"fmt"
	"strings"

	b "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const lineBytes = 64

// An isa is an instruction set; its methods hide the differences in spelling between the two.
type isa struct {
	name  string
	bytes int // in a vector
}

var (
	avx2   = isa{"AVX2", 32}
	avx512 = isa{"AVX512", 64}
)

// An element is the type of a row's 16-bit values.
type element string

const (
	bf16 element = "BF16"
	f16  element = "F16"
)

type vector = reg.VecVirtual

func (s isa) vector() vector {
	if s == avx512 {
		return b.ZMM()
	}
	return b.YMM()
}

// apply emits an instruction with a fresh destination, which it returns.
func (s isa) apply(instruction func(...operand.Op), sources ...operand.Op) vector {
	v := s.vector()
	instruction(append(sources, v)...)
	return v
}

func (s isa) load(from operand.Mem) vector { return s.apply(b.VMOVUPS, from) }

func (s isa) and(x, y operand.Op) vector { return s.apply(b.VANDPS, x, y) }

func (s isa) zero() vector {
	v := s.vector()
	b.VXORPS(v, v, v)
	return v
}

// splat returns a register with bits in every 32-bit lane.
func (s isa) splat(bits uint32) vector { return s.apply(b.VPBROADCASTD, repeated(bits)) }

var constants = map[string]operand.Mem{}

// table returns read-only data, which is declared once for each name.
func table(name string, data []byte) operand.Mem {
	if _, ok := constants[name]; !ok {
		constants[name] = b.GLOBL(name, b.RODATA|b.NOPTR)
		for at := 0; at < len(data); at += 8 {
			b.DATA(at, operand.U64(binary.LittleEndian.Uint64(data[at:])))
		}
	}
	return constants[name]
}

// byteTable returns a vector's worth of read-only data whose byte i is at(i).
func (s isa) byteTable(name string, at func(i int) int) operand.Mem {
	data := make([]byte, s.bytes)
	for i := range data {
		data[i] = byte(at(i))
	}
	return table(name+s.name, data)
}

// repeated returns 32 read-only bytes with bits in every 32-bit lane.
func repeated(bits uint32) operand.Mem {
	var data []byte
	for range 8 {
		data = binary.LittleEndian.AppendUint32(data, bits)
	}
	return table(fmt.Sprintf("all%08x", bits), data)
}

// mask returns an AVX-512 mask register.
func mask(bits uint64) reg.OpmaskVirtual {
	scalar, k := b.GP64(), b.K()
	b.MOVQ(operand.U64(bits), scalar)
	b.KMOVQ(scalar, k)
	return k
}

// function starts a routine whose arguments do not escape.
func function(name, signature, doc string) {
	b.TEXT(name, b.NOSPLIT, signature)
	b.Pragma("noescape")
	b.Doc(strings.Split(name+" "+doc, "\n")...)
}

func finish() {
	b.VZEROUPPER()
	b.RET()
}

func base(slice string) reg.Register   { return b.Load(b.Param(slice).Base(), b.GP64()) }
func length(slice string) reg.Register { return b.Load(b.Param(slice).Len(), b.GP64()) }

func counter() reg.GPVirtual {
	r := b.GP64()
	b.XORL(r.As32(), r.As32())
	return r
}

func at(pointer reg.Register, offset int) operand.Mem {
	return operand.Mem{Base: pointer, Disp: offset}
}

func indexed(pointer, index reg.Register, scale uint8) operand.Mem {
	return operand.Mem{Base: pointer, Index: index, Scale: scale}
}

func label(name string) operand.LabelRef { return operand.LabelRef(name) }

// widen returns the float32 values of the vector of elements at from. F16 gives the first half and the second;
// BF16 gives the even elements and the odd, which needs no shuffle. highWords holds 0xffff0000.
func (s isa) widen(e element, from operand.Mem, highWords vector) [2]vector {
	if e == f16 {
		return [2]vector{s.apply(b.VCVTPH2PS, from), s.apply(b.VCVTPH2PS, from.Offset(s.bytes/2))}
	}
	words := s.load(from)
	return [2]vector{s.apply(b.VPSLLD, operand.U8(16), words), s.and(highWords, words)}
}
