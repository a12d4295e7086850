// Package reference states the arithmetic of dispatch and combine in the plainest scalar code, to check the kernels
// against. It shares no code with them.
//
// Every operation is float32, rounded to nearest even, never fused, with subnormals kept. Rows are the bits of BF16 or
// F16 values, as an element argument says; any type but F16 means BF16. The functions of one token expect rows of one
// length, and Layer checks its own. Where a result is NaN, its sign and payload are unspecified.
package reference

import (
	"maps"
	"math"
	"slices"
	"sync"

	"github.com/epmesh/epmesh/internal/dtype"
)

// BlockSize is the number of channels that share a scale.
const BlockSize = 128

// Blocks is the number of scales in a row of hidden channels.
func Blocks(hidden int) int { return (hidden + BlockSize - 1) / BlockSize }

var bf16Values, f16Values = tabulate(dtype.FromBF16), tabulate(dtype.FromF16)

func tabulate(widen func(uint16) float32) func() *[1 << 16]float32 {
	return sync.OnceValue(func() *[1 << 16]float32 {
		var table [1 << 16]float32
		for bits := range table {
			table[bits] = widen(uint16(bits))
		}
		return &table
	})
}

var e4m3Values = sync.OnceValue(func() *[1 << 8]float32 {
	var table [1 << 8]float32
	for code := range table {
		table[code] = dtype.FromE4M3(uint8(code))
	}
	return &table
})

func valuesOf(element dtype.Type) *[1 << 16]float32 {
	if element == dtype.F16 {
		return f16Values()
	}
	return bf16Values()
}

func round(value float32, element dtype.Type) uint16 {
	if element == dtype.F16 {
		return dtype.ToF16(value)
	}
	return dtype.ToBF16(value)
}

// Widen sets values to those of row.
func Widen(values []float32, row []uint16, element dtype.Type) {
	valueOf := valuesOf(element)
	for i, bits := range row {
		values[i] = valueOf[bits]
	}
}

// Quantize writes an E4M3 code for each value of row and a scale for each block; pow2 rounds the scales up to powers
// of two. A block that holds NaN or Inf gets the scale +Inf and the code 0x7f throughout.
func Quantize(codes []byte, scales []float32, row []uint16, element dtype.Type, pow2 bool) {
	valueOf := valuesOf(element)
	for block := range Blocks(len(row)) {
		first, end := block*BlockSize, min((block+1)*BlockSize, len(row))
		amax, finite := float32(1e-4), true
		for _, bits := range row[first:end] {
			magnitude := valueOf[bits&0x7fff]
			finite = finite && magnitude <= math.MaxFloat32
			if magnitude > amax {
				amax = magnitude
			}
		}
		if !finite {
			scales[block] = float32(math.Inf(1))
			copy(codes[first:end], slices.Repeat([]byte{0x7f}, BlockSize))
			continue
		}
		scale, factor := amax*float32(1.0/448), 448/amax
		if pow2 {
			if fraction, exponent := math.Frexp(float64(scale)); fraction > 0.5 {
				scale = float32(math.Ldexp(1, exponent))
			}
			factor = 1 / scale
		}
		scales[block] = scale
		for i := first; i < end; i++ {
			codes[i] = dtype.ToE4M3(valueOf[row[i]] * factor)
		}
	}
}

// Dequantize sets each of values to its code times its block's scale.
func Dequantize(values []float32, codes []byte, scales []float32) {
	valueOf := e4m3Values()
	for i, code := range codes {
		values[i] = valueOf[code] * scales[i/BlockSize]
	}
}

// Expert is the stand-in for an expert: it multiplies values, from Widen or Dequantize, by gain and rounds them.
func Expert(output []uint16, values []float32, gain float32, element dtype.Type) {
	if element == dtype.F16 {
		for i, value := range values {
			output[i] = dtype.ToF16(value * gain)
		}
		return
	}
	// This loop takes much of the time of a long batch's check, so it has neither a call nor a test of the type.
	output = output[:len(values)]
	for i, value := range values {
		output[i] = dtype.ToBF16(value * gain)
	}
}

// A Slot is one of a token's choices, with its expert's answer.
type Slot struct {
	Output []uint16 // nil for an empty slot, whose other fields are ignored
	Weight float32
	Rank   int // the owner of the expert; only the local combine reads it
}

// A Combine is one way to sum a token's outputs.
type Combine struct {
	Element dtype.Type
	// Local has each rank sum its own slots into one rounded row, and the token's rank add those in rank order.
	Local bool
	// FP8 quantises each row that returns, as the FP8 wire does. It enters the sum as its codes times their scales.
	FP8 bool
}

// Sum sets dst to the sum from +0 of the rows that return, and then of addend unless that is nil, and rounds it.
// Unless the combine is local, those rows are the slots' outputs, in order and each times its weight.
func (c Combine) Sum(dst []uint16, slots []Slot, addend []uint16) {
	if c.Local {
		slots = c.partials(slots, len(dst))
	}
	sums, values := make([]float32, len(dst)), make([]float32, len(dst))
	add := func(weight float32) {
		for i, value := range values {
			sums[i] += float32(value * weight)
		}
	}
	for _, slot := range slots {
		if slot.Output != nil {
			c.returned(values, slot.Output)
			add(slot.Weight)
		}
	}
	if addend != nil {
		Widen(values, addend, c.Element)
		add(1)
	}
	for i, sum := range sums {
		dst[i] = round(sum, c.Element)
	}
}

// returned sets values to those of a row that has come back to its token.
func (c Combine) returned(values []float32, row []uint16) {
	if !c.FP8 {
		Widen(values, row, c.Element)
		return
	}
	codes, scales := make([]byte, len(row)), make([]float32, Blocks(len(row)))
	Quantize(codes, scales, row, c.Element, false)
	Dequantize(values, codes, scales)
}

// partials returns each rank's rounded sum of its own slots, in rank order.
func (c Combine) partials(slots []Slot, hidden int) (partials []Slot) {
	slotsOf := map[int][]Slot{}
	for _, slot := range slots {
		if slot.Output != nil {
			slotsOf[slot.Rank] = append(slotsOf[slot.Rank], slot)
		}
	}
	for _, rank := range slices.Sorted(maps.Keys(slotsOf)) {
		partial := make([]uint16, hidden)
		CombineExact(partial, slotsOf[rank], nil, c.Element)
		partials = append(partials, Slot{Output: partial, Weight: 1, Rank: rank})
	}
	return partials
}

// CombineExact is the Sum of a Combine that is neither local nor FP8.
func CombineExact(dst []uint16, slots []Slot, addend []uint16, element dtype.Type) {
	Combine{Element: element}.Sum(dst, slots, addend)
}
