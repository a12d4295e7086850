package cpu

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/dtype"
)

type fp8Row struct {
	codes  []byte
	scales []float32
	weight float32
}

func newFP8Row(length int, weight float32) fp8Row {
	return fp8Row{make([]byte, length), make([]float32, (length+quantizeBlock-1)/quantizeBlock), weight}
}

func (r fp8Row) weighted(weight float32) fp8Row { return fp8Row{r.codes, r.scales, weight} }

func randomFP8Row(f floatFormat, random *rand.Rand, length int) fp8Row {
	row := newFP8Row(length, float32(random.NormFloat64()))
	quantizeGo(row.codes, row.scales, f.randomRow(random, length), f.f16, false)
	return row
}

func scalesOffset(length int) int { return (length + 15) &^ 15 }

// packed returns the row as it travels, with NaN codes for padding.
func (r fp8Row) packed() []byte {
	bytes := slices.Repeat([]byte{nanCode}, scalesOffset(len(r.codes)))
	copy(bytes, r.codes)
	for _, scale := range r.scales {
		bytes = binary.LittleEndian.AppendUint32(bytes, math.Float32bits(scale))
	}
	return bytes
}

type sumFP8Input struct {
	length int
	rows   []fp8Row
}

func (in sumFP8Input) byDefinition(f floatFormat, addend []uint16) []uint16 {
	out := make([]uint16, in.length)
	for i := range out {
		var sum float32
		for _, row := range in.rows {
			sum += float32(float32(dtype.FromE4M3(row.codes[i])*row.scales[i/quantizeBlock]) * row.weight)
		}
		if addend != nil {
			sum += f.value(addend[i])
		}
		out[i] = f.round(sum)
	}
	return out
}

func sumFP8Inputs(f floatFormat) map[string]sumFP8Input {
	random, inputs := rand.New(rand.NewPCG(7, 8)), map[string]sumFP8Input{}
	factors := []float32{
		1, -1, 0, 0.3, 1e-4 / 448, 0x1p-24, 0x1p-126, 0x1.234p-140, 0x1p-149, 0x1.fffffep119, 0x1p120, -3e38,
		1 + 0x1p-8, 1 + 0x1p-8 + 0x1p-23, 1 + 0x1p-8 - 0x1p-23, 1 + 0x1p-11, 1 + 0x1p-11 + 0x1p-23, // ties and near ties
		float32(math.Inf(1)), math.Float32frombits(0x7fffffff), math.Float32frombits(0xff800001), 1.5,
	}

	// Every code meets every factor as its scale. The NaN codes have a block to themselves, since a routine may treat
	// their neighbours differently.
	const span = 3 * quantizeBlock
	all := newFP8Row(span*len(factors), 1)
	for i := range all.codes {
		all.codes[i], all.scales[i/quantizeBlock] = byte(i%span), factors[i/span]
		if all.codes[i]&nanCode == nanCode {
			all.codes[i] = 0
		}
	}
	for i := range factors {
		all.codes[(i+1)*span-1-i], all.codes[(i+1)*span-quantizeBlock+i] = nanCode, 0x80|nanCode
	}
	for _, weight := range factors {
		inputs[fmt.Sprintf("every code times %#x", math.Float32bits(weight))] = sumFP8Input{len(all.codes), []fp8Row{all.weighted(weight)}}
	}
	inputs["products that cancel"] = sumFP8Input{len(all.codes), []fp8Row{all.weighted(0.3), all.weighted(-0.3)}}
	inputs["order matters"] = sumFP8Input{len(all.codes), []fp8Row{all.weighted(0x1p20), all.weighted(0.3), all.weighted(-0x1p20)}}

	poisoned := randomFP8Row(f, random, 500)
	poisoned.scales[1] = float32(math.Inf(1))
	copy(poisoned.codes[quantizeBlock:], slices.Repeat([]byte{nanCode}, quantizeBlock))
	inputs["an infinite scale"] = sumFP8Input{500, []fp8Row{randomFP8Row(f, random, 500), poisoned, randomFP8Row(f, random, 500)}}

	for _, shape := range [][2]int{
		{0, 0}, {0, 200}, {3, 0}, {1, 1}, {2, 63}, {3, 64}, {5, 65}, {8, 127}, {2, 129}, {8, 7168}, {11, 2880}, {64, 508}, {1, 1 << 16},
	} {
		in := sumFP8Input{length: shape[1]}
		for range shape[0] {
			in.rows = append(in.rows, randomFP8Row(f, random, in.length))
		}
		inputs[fmt.Sprintf("%d rows of %d", shape[0], shape[1])] = in
	}
	return inputs
}

func TestSumFP8RowsFollowsTheDefinition(t *testing.T) {
	rowArena, addendArena, dstArena := newArena(t, 1<<18), newArena(t, 1<<18), newArena(t, 1<<18)
	for _, f := range rowFormats {
		for name, in := range sumFP8Inputs(f) {
			var packed []byte
			var starts []int
			var weights []float32
			for _, row := range in.rows {
				starts, weights = append(starts, len(packed)), append(weights, row.weight)
				packed = append(packed, row.packed()...)
			}
			memory, _ := guarded[byte](rowArena, len(packed), 0)
			copy(memory, packed)
			var rows []*byte
			for _, start := range starts {
				rows = append(rows, unsafe.SliceData(memory[start:]))
			}
			values := f.randomRow(rand.New(rand.NewPCG(9, 10)), in.length)
			if all := everyPattern(); in.length == len(all) {
				values = all
			}
			apart, _ := guarded[uint16](addendArena, in.length, 0)
			copy(apart, values)
			plain, added := in.byDefinition(f, nil), in.byDefinition(f, values)

			t.Run(f.name+"/"+name, func(t *testing.T) {
				eachISA(t, func(t *testing.T) {
					for _, gap := range []int{0, 67} {
						dst, intact := guarded[uint16](dstArena, in.length, gap)
						for _, addend := range [][]uint16{nil, apart, dst} {
							want := added
							if addend == nil {
								want = plain
							}
							copy(dst, values)
							sumFP8Rows(dst, rows, scalesOffset(in.length), weights, unsafe.SliceData(addend), f.f16)
							requireSameElements(t, want, f.withPlainNaNs(dst))
							require.True(t, intact(), "wrote out of bounds")
						}
					}
				})
			})
		}
	}
}

func BenchmarkSumFP8Rows(b *testing.B) {
	weights := slices.Repeat([]float32{0.11}, benchTopK)
	for _, f := range rowFormats {
		row := randomFP8Row(f, rand.New(rand.NewPCG(1, 2)), benchHidden).packed()
		row = append(row, make([]byte, -len(row)&63)...)
		benchmarkSum(b, f, row, func(dst []uint16, rows []*byte) { sumFP8Rows(dst, rows, benchHidden, weights, nil, f.f16) })
	}
}
