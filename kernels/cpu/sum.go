package cpu

import (
	"unsafe"

	"github.com/epmesh/epmesh/internal/dtype"
)

// sumRows sets dst to the sum of the rows, each as long as dst and multiplied by its weight. It adds in order from +0,
// in float32 and unfused, and rounds once: to F16 if f16 and to BF16 otherwise, which is also the type of the rows.
// dst may be one of the rows, but must not overlap one in part. The payload of a NaN result is unspecified.
func sumRows(dst []uint16, rows []*uint16, weights []float32, f16 bool) {
	if len(rows) == 0 {
		clear(dst)
		return
	}
	sumBest(dst, rows, weights[:len(rows)], f16)
}

// sumGo fills dst[from:].
func sumGo(dst []uint16, rows []*uint16, weights []float32, from int, f16 bool) {
	const chunk = 128
	for at := from; at < len(dst); at += chunk {
		var buffer [chunk]float32
		out := dst[at:min(at+chunk, len(dst))]
		sums := buffer[:len(out)]
		for k, first := range rows {
			row, weight := unsafe.Slice(first, len(dst))[at:][:len(sums)], weights[k]
			if f16 {
				for i, v := range row {
					sums[i] += float32(dtype.FromF16(v) * weight)
				}
			} else {
				for i, v := range row {
					sums[i] += float32(dtype.FromBF16(v) * weight)
				}
			}
		}
		roundSums(out, sums, f16)
	}
}

func roundSums(dst []uint16, sums []float32, f16 bool) {
	dst = dst[:len(sums)]
	if f16 {
		for i, sum := range sums {
			dst[i] = dtype.ToF16(sum)
		}
	} else {
		for i, sum := range sums {
			dst[i] = dtype.ToBF16(sum)
		}
	}
}
