package reference

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/epmesh/epmesh/internal/dtype"
)

func rowOf(element dtype.Type, values ...float32) []uint16 {
	row := make([]uint16, len(values))
	Expert(row, values, 1, element)
	return row
}

func TestTheAddendComesLastAndBeforeTheFinalRounding(t *testing.T) {
	// From these values up, the element type holds only even numbers.
	for element, big := range map[dtype.Type]float32{dtype.BF16: 256, dtype.F16: 2048} {
		one, dst := rowOf(element, 1), make([]uint16, 1)
		slots := []Slot{{one, big, 0}, {nil, float32(math.NaN()), 0}, {one, 1, 0}}
		CombineExact(dst, slots, one, element)
		assert.Equal(t, rowOf(element, big+2), dst)
		Combine{Element: element, Local: true}.Sum(dst, slots, one)
		assert.Equal(t, rowOf(element, big), dst, "one rank's row is rounded first")
		slots[2].Rank = 1
		Combine{Element: element, Local: true}.Sum(dst, slots, one)
		assert.Equal(t, rowOf(element, big+2), dst)

		CombineExact(dst, []Slot{{one, 0x1p30, 0}, {one, -0x1p30, 0}}, one, element)
		assert.Equal(t, one, dst, "added any earlier, it would be lost")
	}
}

func TestTheFP8CombineQuantisesOutputsAndNotTheAddend(t *testing.T) {
	// Beside 448 the scale is 1, and E4M3 has no 17.
	row, dst := rowOf(dtype.BF16, 448, 17), make([]uint16, 2)
	for _, local := range []bool{false, true} {
		Combine{Element: dtype.BF16, Local: local, FP8: true}.Sum(dst, []Slot{{row, 1, 0}}, row)
		assert.Equal(t, rowOf(dtype.BF16, 896, 16+17), dst)
	}
}

func TestLocalCombineAddsInRankOrder(t *testing.T) {
	one, dst := rowOf(dtype.BF16, 1), make([]uint16, 1)
	Combine{Element: dtype.BF16, Local: true}.Sum(dst, []Slot{{one, 1, 2}, {one, 0x1p30, 0}, {one, -0x1p30, 1}}, nil)
	assert.Equal(t, one, dst)
}

func TestANonFiniteValueSpoilsItsBlockAlone(t *testing.T) {
	for _, element := range []dtype.Type{dtype.BF16, dtype.F16} {
		for _, bad := range []float64{math.NaN(), math.Inf(-1)} {
			for _, pow2 := range []bool{false, true} {
				values := make([]float32, BlockSize+2)
				values[3], values[BlockSize], values[BlockSize+1] = float32(bad), 448, -1
				codes, scales := make([]byte, len(values)), make([]float32, 2)
				Quantize(codes, scales, rowOf(element, values...), element, pow2)
				assert.Equal(t, []float32{float32(math.Inf(1)), 1}, scales)
				assert.Equal(t, append(slices.Repeat([]byte{0x7f}, BlockSize), 0x7e, 0xb8), codes)
			}
		}
	}
}

func TestTheFirstRanksHoldOneMoreExpert(t *testing.T) {
	assert.Equal(t, []int{0, 0, 0, 1, 1, 2, 2}, DefaultOwners(7, 3))
	assert.Equal(t, []int{1, 1, 0, 0}, Split(2, 4))
}
