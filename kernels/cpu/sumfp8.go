package cpu

import (
	"unsafe"

	"github.com/epmesh/epmesh/internal/dtype"
)

var codeValues = func() (values [256]float32) {
	for code := range values {
		values[code] = dtype.FromE4M3(uint8(code))
	}
	return values
}()

// sumFP8Rows is sumRows for quantised rows. Each has len(dst) E4M3 codes and, at the offset scalesAt, an aligned float32
// scale for each block of 128. A row adds (code * scale) * weight. The addend, unless nil, is added after the rows; it
// has dst's type and length, and may be dst. A block with an infinite scale comes out non-finite.
func sumFP8Rows(dst []uint16, rows []*byte, scalesAt int, weights []float32, addend *uint16, f16 bool) {
	sumFP8Best(dst, rows, scalesAt, weights[:len(rows)], addend, f16)
}

// sumFP8Go fills dst[from:].
func sumFP8Go(dst []uint16, rows []*byte, scalesAt int, weights []float32, addend *uint16, from int, f16 bool) {
	for from < len(dst) {
		block := from / quantizeBlock
		to := min((block+1)*quantizeBlock, len(dst))
		var buffer [quantizeBlock]float32
		sums := buffer[:to-from]
		for k, row := range rows {
			scale, weight := *(*float32)(unsafe.Add(unsafe.Pointer(row), scalesAt+4*block)), weights[k]
			for i, code := range unsafe.Slice(row, to)[from:][:len(sums)] {
				sums[i] += float32(float32(codeValues[code]*scale) * weight)
			}
		}
		if addend != nil {
			for i, v := range unsafe.Slice(addend, to)[from:] {
				if f16 {
					sums[i] += dtype.FromF16(v)
				} else {
					sums[i] += dtype.FromBF16(v)
				}
			}
		}
		roundSums(dst[from:], sums, f16)
		from = to
	}
}
