package cpu

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
)

type sumInput struct {
	length  int
	rows    [][]uint16
	weights []float32
}

func (in sumInput) byDefinition(f floatFormat) []uint16 {
	out := make([]uint16, in.length)
	for i := range out {
		var sum float32
		for k, row := range in.rows {
			sum += float32(f.value(row[i]) * in.weights[k])
		}
		out[i] = f.round(sum)
	}
	return out
}

func sumInputs(f floatFormat) map[string]sumInput {
	random, inputs, all := rand.New(rand.NewPCG(3, 4)), map[string]sumInput{}, everyPattern()
	for _, weight := range []float32{
		1, -1, 0, 0.3, 0x1p-9, 0x1p-140, 3e38, float32(math.Inf(-1)),
		1.5, 1 + 0x1p-8, 1 + 0x1p-8 + 0x1p-23, 1 + 0x1p-8 - 0x1p-23, 1 + 0x1p-11, 1 + 0x1p-11 + 0x1p-23, // ties and near ties
		math.Float32frombits(0x7fffffff), math.Float32frombits(0xffffffff), math.Float32frombits(0x7f800001),
	} {
		inputs[fmt.Sprintf("every pattern times %#x", math.Float32bits(weight))] = sumInput{len(all), [][]uint16{all}, []float32{weight}}
	}
	// A fused multiply-add would leave the first product's rounding error.
	inputs["products that cancel"] = sumInput{len(all), [][]uint16{all, all}, []float32{0.3, -0.3}}
	inputs["order matters"] = sumInput{len(all), [][]uint16{all, all, all}, []float32{0x1p20, 0.3, -0x1p20}}

	for _, shape := range [][2]int{
		{0, 0}, {0, 200}, {3, 0}, {1, 1}, {2, 63}, {3, 64}, {5, 65}, {8, 127}, {8, 7168}, {11, 2880}, {64, 508}, {1025, 141},
	} {
		in := sumInput{length: shape[1]}
		for range shape[0] {
			in.rows, in.weights = append(in.rows, f.randomRow(random, in.length)), append(in.weights, float32(random.NormFloat64()))
		}
		inputs[fmt.Sprintf("%d rows of %d", shape[0], shape[1])] = in
	}
	return inputs
}

// withPlainNaNs turns every NaN in row into the one that round gives, since any will do.
func (f floatFormat) withPlainNaNs(row []uint16) []uint16 {
	for i, v := range row {
		if v&^f.sign > f.infinity {
			row[i] = f.sign - 1
		}
	}
	return row
}

func TestSumRowsFollowsTheDefinition(t *testing.T) {
	rowArena, dstArena := newArena(t, 1<<19), newArena(t, 1<<18)
	for _, f := range rowFormats {
		for name, in := range sumInputs(f) {
			want := in.byDefinition(f)
			t.Run(f.name+"/"+name, func(t *testing.T) {
				eachISA(t, func(t *testing.T) {
					for _, gap := range []int{0, 1, 67} {
						memory, _ := guarded[uint16](rowArena, len(in.rows)*in.length, gap)
						copy(memory, slices.Concat(in.rows...))
						dst, intact := guarded[uint16](dstArena, in.length, gap)
						rows := make([]*uint16, len(in.rows))
						for k := range rows {
							rows[k] = unsafe.SliceData(memory[k*in.length:])
						}
						if inPlace := len(rows) / 2; gap == 1 && len(rows) > 0 {
							copy(dst, in.rows[inPlace])
							rows[inPlace] = unsafe.SliceData(dst)
						}
						sumRows(dst, rows, in.weights, f.f16)
						requireSameElements(t, want, f.withPlainNaNs(dst))
						require.True(t, intact(), "wrote out of bounds")
					}
				})
			})
		}
	}
}

const benchTopK = 8

// scatteredRows returns benchTopK copies of values for each token, in random places.
func scatteredRows[E any](b *testing.B, tokens int, values []E) []*E {
	n := tokens * benchTopK * len(values)
	memory, _ := guarded[E](newArena(b, n*int(unsafe.Sizeof(values[0]))), n, 0)
	var rows []*E
	for _, place := range rand.New(rand.NewPCG(5, 6)).Perm(tokens * benchTopK) {
		copy(memory[place*len(values):], values)
		rows = append(rows, &memory[place*len(values)])
	}
	return rows
}

// benchmarkSum times sum on benchTopK copies of row, at each footprint.
func benchmarkSum[E any](b *testing.B, f floatFormat, row []E, sum func(dst []uint16, rows []*E)) {
	for _, footprint := range benchFootprints {
		b.Run(f.name+"/"+footprint.name, func(b *testing.B) {
			rows := scatteredRows(b, footprint.tokens, row)
			dst, _ := guarded[uint16](newArena(b, 2*footprint.tokens*benchHidden), footprint.tokens*benchHidden, 0)
			eachISA(b, func(b *testing.B) {
				b.SetBytes(int64(benchTopK * len(row) * int(unsafe.Sizeof(row[0]))))
				for token := 0; b.Loop(); token = (token + 1) % footprint.tokens {
					sum(dst[token*benchHidden:][:benchHidden], rows[token*benchTopK:][:benchTopK])
				}
			})
		})
	}
}

func BenchmarkSumRows(b *testing.B) {
	weights := slices.Repeat([]float32{0.11}, benchTopK)
	for _, f := range rowFormats {
		row := f.randomRow(rand.New(rand.NewPCG(1, 2)), benchHidden)
		benchmarkSum(b, f, row, func(dst []uint16, rows []*uint16) { sumRows(dst, rows, weights, f.f16) })
	}
}
