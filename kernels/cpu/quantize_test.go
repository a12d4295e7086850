package cpu

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// A floatFormat states a small float type by its definition, in float64, apart from the bit tricks under test.
type floatFormat struct {
	name           string
	f16            bool
	mantissa, bias int
	sign, infinity uint16
}

var (
	formatBF16 = floatFormat{"BF16", false, 7, 127, 0x8000, 0x7f80}
	formatF16  = floatFormat{"F16", true, 10, 15, 0x8000, 0x7c00}
	formatE4M3 = floatFormat{"E4M3", false, 3, 7, 0x80, 0x7e} // saturates
	rowFormats = []floatFormat{formatBF16, formatF16}
)

func (f floatFormat) value(bits uint16) float32 {
	magnitude := bits &^ f.sign
	exponent, steps := int(magnitude>>f.mantissa), int(magnitude)%(1<<f.mantissa)
	if exponent > 0 {
		steps += 1 << f.mantissa
	}
	v := math.Ldexp(float64(steps), max(exponent, 1)-f.bias-f.mantissa)
	switch {
	case magnitude > f.infinity:
		v = math.NaN()
	case magnitude == f.infinity:
		v = math.Inf(1)
	}
	if bits&f.sign != 0 {
		v = -v
	}
	return float32(v)
}

func (f floatFormat) round(value float32) uint16 {
	v := math.Abs(float64(value))
	if math.IsNaN(v) {
		return f.sign - 1
	}
	v = min(v, 0x1p128)
	exponent := max(math.Ilogb(v), 1-f.bias)
	steps := int(math.RoundToEven(math.Ldexp(v, f.mantissa-exponent)))
	bits := uint16(min((exponent+f.bias-1)<<f.mantissa+steps, int(f.infinity)))
	if math.Signbit(float64(value)) {
		bits |= f.sign
	}
	return bits
}

func (f floatFormat) randomRow(random *rand.Rand, n int) []uint16 {
	row := make([]uint16, n)
	for i := range row {
		row[i] = f.round(float32(random.NormFloat64() * math.Exp(2*random.NormFloat64())))
	}
	return row
}

func everyPattern() []uint16 {
	row := make([]uint16, 1<<16)
	for i := range row {
		row[i] = uint16(i)
	}
	return row
}

func quantizeByDefinition(f floatFormat, row []uint16, pow2 bool) (codes []byte, scales []float32) {
	for block := range slices.Chunk(row, 128) {
		amax := float32(1e-4)
		for _, v := range block {
			amax = max(amax, f.value(v), -f.value(v))
		}
		if math.IsNaN(float64(amax)) || math.IsInf(float64(amax), 0) {
			scales = append(scales, float32(math.Inf(1)))
			codes = append(codes, slices.Repeat([]byte{0x7f}, len(block))...)
			continue
		}
		scale, factor := amax*float32(1.0/448), 448/amax
		if pow2 {
			scale = float32(math.Ldexp(1, math.Ilogb(math.Nextafter(float64(scale), 0))+1))
			factor = 1 / scale
		}
		scales = append(scales, scale)
		for _, v := range block {
			codes = append(codes, byte(formatE4M3.round(f.value(v)*factor)))
		}
	}
	return codes, scales
}

// under returns blocks that all have the maximum top, and between them hold the count magnitudes up to it.
func under(top uint16, count int) (row []uint16) {
	for i := range min(count, int(top)+1) {
		if i%127 == 0 {
			row = append(row, top)
		}
		row = append(row, (top-uint16(i))|uint16(i/3%2)<<15)
	}
	return append(row, make([]uint16, -len(row)&127)...)
}

func quantizeInputs(f floatFormat) map[string][]uint16 {
	random := rand.New(rand.NewPCG(1, 2))
	shuffled := everyPattern()
	random.Shuffle(len(shuffled), func(i, j int) { shuffled[i], shuffled[j] = shuffled[j], shuffled[i] })
	inputs := map[string][]uint16{
		"every pattern":              everyPattern(),
		"every pattern, shuffled":    shuffled,
		"ties under a factor of one": under(f.round(448), 1<<15),
		"the largest maximum":        under(f.infinity-1, 1<<15),
		"maxima around the floor":    slices.Concat(under(f.round(1e-4)-1, 4000), under(f.round(1e-4)+1, 4000)),
	}
	var mantissas, spoiled []uint16
	for i := range uint16(128) {
		mantissas = append(mantissas, under(f.round(1024)+i<<(f.mantissa-7), 20<<7)...)
		block := f.randomRow(random, 256)
		block[i] = []uint16{f.infinity, f.infinity + 1, 0x7fff, 0xffff, f.sign | f.infinity}[i%5]
		spoiled = append(spoiled, block...)
	}
	inputs["every mantissa as the maximum"] = mantissas
	inputs["NaN or Inf in every place"] = append(spoiled, 1, 0xffff, 2)
	for _, n := range []int{0, 1, 2, 31, 77, 127, 128, 129, 255, 256, 257, 384, 508, 640, 2880, 7168} {
		inputs[fmt.Sprint(n, " values")] = f.randomRow(random, n)
	}
	return inputs
}

// A row's other values can decide which instructions encode one, so here each has a row to itself.
func TestQuantizeRowEncodesEveryValueAloneUnderEveryMaximum(t *testing.T) {
	row, codes, scales := make([]uint16, 128), make([]byte, 128), make([]float32, 1)
	for mantissa := range uint16(128) {
		top := (120+mantissa%5)<<7 | mantissa
		for i := range uint16(25 << 7) { // down to where all codes are 0
			at := i % 128
			clear(row)
			row[(at+64)%128], row[at] = top, (top-i)|i/3%2<<15
			for _, pow2 := range []bool{false, true} {
				quantizeRow(codes, scales, row, nil, false, pow2)
				factor := 448 / formatBF16.value(top)
				if pow2 {
					factor = 1 / scales[0]
				}
				if want := byte(formatE4M3.round(formatBF16.value(row[at]) * factor)); codes[at] != want {
					require.Equal(t, want, codes[at], "%#x under %#x, pow2=%t", row[at], top, pow2)
				}
			}
		}
	}
}

func TestQuantizeRowFollowsTheDefinition(t *testing.T) {
	rowArena, codeArena, scaleArena := newArena(t, 1<<20), newArena(t, 1<<19), newArena(t, 1<<14)
	var hint uint16
	for _, f := range rowFormats {
		for name, input := range quantizeInputs(f) {
			for _, pow2 := range []bool{false, true} {
				wantCodes, wantScales := quantizeByDefinition(f, input, pow2)
				t.Run(fmt.Sprintf("%s/%s/pow2=%t", f.name, name, pow2), func(t *testing.T) {
					eachISA(t, func(t *testing.T) {
						for _, gap := range []int{0, 1, 67} {
							row, _ := guarded[uint16](rowArena, len(input), gap)
							codes, codesIntact := guarded[byte](codeArena, len(input), gap)
							scales, scalesIntact := guarded[float32](scaleArena, len(wantScales), gap)
							copy(row, input)
							quantizeRow(codes, scales, row, &hint, f.f16, pow2)
							requireSameElements(t, wantScales, scales)
							requireSameElements(t, wantCodes, codes)
							require.True(t, codesIntact() && scalesIntact(), "wrote out of bounds")
						}
					})
				})
			}
		}
	}
}

func requireSameElements[E comparable](t *testing.T, want, got []E) {
	t.Helper()
	for i := range want {
		if want[i] != got[i] {
			require.Equal(t, want[i], got[i], "element %d of %d", i, len(want))
		}
	}
}

const benchHidden = 7168

// benchFootprints gives the tokens that a benchmark cycles through, by where their rows then live.
var benchFootprints = []struct {
	name   string
	tokens int
}{{"hot", 1}, {"batch", 128}, {"cold", 4096}}

// BenchmarkQuantizeRow takes normal values, and values so widely spread that every block has subnormal codes.
func BenchmarkQuantizeRow(b *testing.B) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, f := range rowFormats {
		normal := make([]uint16, benchHidden)
		for i := range normal {
			normal[i] = f.round(float32(random.NormFloat64()))
		}
		for _, footprint := range benchFootprints {
			b.Run(f.name+"/normal/"+footprint.name, func(b *testing.B) { benchmarkQuantize(b, f, normal, footprint.tokens) })
			b.Run(f.name+"/wide/"+footprint.name, func(b *testing.B) { benchmarkQuantize(b, f, f.randomRow(random, benchHidden), footprint.tokens) })
		}
	}
}

func benchmarkQuantize(b *testing.B, f floatFormat, row []uint16, tokens int) {
	rows, _ := guarded[uint16](newArena(b, 2*tokens*benchHidden), tokens*benchHidden, 0)
	copy(rows, slices.Repeat(row, tokens))
	codes, _ := guarded[byte](newArena(b, len(rows)), len(rows), 0)
	scales := make([]float32, benchHidden/quantizeBlock)
	eachISA(b, func(b *testing.B) {
		b.SetBytes(2 * benchHidden)
		for at := 0; b.Loop(); at = (at + benchHidden) % len(rows) {
			quantizeRow(codes[at:], scales, rows[at:][:benchHidden], nil, f.f16, false)
		}
	})
}
