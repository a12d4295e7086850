package cpu

import (
	"math"

	"github.com/epmesh/epmesh/internal/dtype"
)

const (
	quantizeBlock = 128  // channels that share a scale
	leastAmax     = 1e-4 // keeps the factor of an all-zero block finite
	nanCode       = 0x7f
)

// quantizeRow writes an E4M3 code for each value of row and a scale for each block of 128; the last block may be
// short. The row is F16 if f16 and BF16 otherwise, and pow2 rounds the scales up to powers of two.
// A block that holds NaN or Inf gets the scale +Inf and NaN codes. next is only a hint: the start of the row that
// comes next, or nil if that follows this one.
func quantizeRow(codes []byte, scales []float32, row []uint16, next *uint16, f16, pow2 bool) {
	codes, scales = codes[:len(row)], scales[:(len(row)+quantizeBlock-1)/quantizeBlock]
	quantizeBest(codes, scales, row, next, f16, pow2)
}

func quantizeGo(codes []byte, scales []float32, row []uint16, f16, pow2 bool) {
	for at := 0; at < len(row); at += quantizeBlock {
		block := row[at:min(at+quantizeBlock, len(row))]
		out := codes[at:][:len(block)]

		// Magnitudes order as their bits do, with Inf and NaN on top.
		var top uint16
		for _, v := range block {
			top = max(top, v&0x7fff)
		}
		amax := dtype.FromBF16(top)
		if f16 {
			amax = dtype.FromF16(top)
		}
		if !(amax <= math.MaxFloat32) {
			scales[at/quantizeBlock] = float32(math.Inf(1))
			for i := range out {
				out[i] = nanCode
			}
			continue
		}

		amax = max(amax, leastAmax)
		scale, factor := amax*(1.0/dtype.MaxE4M3), dtype.MaxE4M3/amax
		if pow2 {
			scale = math.Float32frombits((math.Float32bits(scale) + 0x7fffff) & 0x7f800000)
			factor = 1 / scale
		}
		scales[at/quantizeBlock] = scale
		if f16 {
			for i, v := range block {
				out[i] = dtype.ToE4M3(float32(dtype.FromF16(v) * factor))
			}
		} else {
			for i, v := range block {
				out[i] = dtype.ToE4M3(float32(dtype.FromBF16(v) * factor))
			}
		}
	}
}
