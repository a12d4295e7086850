package eptest

import (
	"math"

	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/reference"
)

// arrival is the tensors of one dispatch, whether a step's or the caller's own.
type arrival struct {
	ep.Buffers
	transposed bool // Scales has its last two dimensions swapped, as a Delivery has column-major ones
}

// place is where a row is in those tensors. The slab is 0 unless the layout is batched.
type place struct{ slab, row int }

func (p place) start(t ep.Tensor) int { return p.slab*t.Stride(0) + p.row*t.Stride(t.Dims()-2) }

// read returns a copy of the row's elements, side by side whatever the tensor's strides.
func (p place) read(t ep.Tensor, transposed bool) ep.Tensor {
	start, along := p.start(t), t.Dims()-1
	if transposed {
		start, along = p.slab*t.Stride(0)+p.row, t.Dims()-2
	}
	size, width, stride := t.DType().Size(), t.Dim(along), t.Stride(along)
	from, to := ep.Data[byte](t), make([]uint32, (width*size+3)/4)
	bytes := ep.Data[byte](ep.Host(ep.U32, to))[:width*size]
	for i := range width {
		copy(bytes[i*size:][:size], from[(start+i*stride)*size:])
	}
	return ep.Host(t.DType(), bytes, width)
}

func (a arrival) row(at place) Row {
	row, scale := at.read(a.In, false), at.read(a.Scales, a.transposed)
	switch row.DType() {
	case ep.U8:
		return Row{Bytes: ep.Data[byte](row), Scales: ep.Data[byte](scale)}
	case ep.E4M3:
		factors := ep.Data[float32](scale)
		if scale.DType() == ep.I32 {
			factors = convert(ep.Data[byte](scale), func(exponent byte) float32 { return math.Float32frombits(uint32(exponent) << 23) })
		}
		values := make([]float32, row.Dim(0))
		reference.Dequantize(values, ep.Data[byte](row), factors)
		return Row{Values: values}
	}
	return Row{Values: Decode(row)}
}
