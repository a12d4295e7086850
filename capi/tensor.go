package main

// #include "front.h"
import "C"

import (
	"sync"
	"unsafe"

	"github.com/epmesh/epmesh/ep"
)

var dtypes = [...]ep.DType{
	C.EPMESH_I16: ep.I16, C.EPMESH_I32: ep.I32, C.EPMESH_I64: ep.I64, C.EPMESH_U32: ep.U32, C.EPMESH_BF16: ep.BF16,
	C.EPMESH_F16: ep.F16, C.EPMESH_F32: ep.F32, C.EPMESH_E4M3: ep.E4M3, C.EPMESH_U8: ep.U8,
}

var dtypeNumbers = func() (numbers [1 << 8]C.int64_t) {
	for number, dtype := range dtypes {
		numbers[dtype] = C.int64_t(number)
	}
	return numbers
}()

func (a *args) dtype(name string, number C.int64_t) ep.DType {
	if number < 0 || int(number) >= len(dtypes) {
		a.refuse("%s has the dtype %d, outside 0..%d", name, number, len(dtypes)-1)
		return 0
	}
	return dtypes[number]
}

func (a *args) tensor(name string, t *C.epmesh_tensor) ep.Tensor {
	dtype := a.dtype(name, t.dtype)
	if dtype == 0 {
		return ep.Tensor{}
	}
	if t.dims < 1 || int(t.dims) > len(t.shape) {
		a.refuse("%s has %d dimensions, outside 1..%d", name, t.dims, len(t.shape))
		return ep.Tensor{}
	}

	var lengths [len(t.shape)]int
	shape, elements, dense := lengths[:t.dims], 1, true
	for i := len(shape) - 1; i >= 0; i-- {
		shape[i] = int(t.shape[i])
		if shape[i] < 0 || shape[i] > maxBytes/wordBytes/max(elements, 1) {
			a.refuse("%s has the shape %v, which no tensor can have", name, t.shape[:t.dims])
			return ep.Tensor{}
		}
		dense = dense && (shape[i] == 1 || int(t.strides[i]) == elements)
		elements *= shape[i]
	}
	if !dense && elements > 0 && t.strides != [len(t.strides)]C.int64_t{} {
		a.refuse("%s has the shape %v and strides %v, but must be dense and row-major: copy it",
			name, t.shape[:t.dims], t.strides[:t.dims])
	}

	switch address := *word(&t.data); {
	case t.on_gpu != 0 && t.on_gpu != 1:
		a.refuse("%s has on_gpu %d, outside 0..1", name, t.on_gpu)
	case elements > 0 && address < firstAddress:
		a.refuse("%s has the shape %v but its data is NULL", name, t.shape[:t.dims])
	case t.on_gpu == 1:
		return ep.OnDevice(dtype, address, shape...)
	default:
		return ep.Host(dtype, view[byte](a, name, &t.data, C.int64_t(elements*dtype.Size())), shape...)
	}
	return ep.Tensor{}
}

// show fills in a zeroed tensor.
func show(to *C.epmesh_tensor, t ep.Tensor) {
	to.dtype, to.dims = dtypeNumbers[t.DType()], C.int64_t(t.Dims())
	for i := range t.Dims() {
		to.shape[i], to.strides[i] = C.int64_t(t.Dim(i)), C.int64_t(t.Stride(i))
	}
	if t.Address() != 0 {
		*word(&to.data), to.on_gpu = t.Address(), 1
	} else {
		to.data = unsafe.Pointer(unsafe.SliceData(ep.Data[byte](t)))
	}
}

var (
	wires        = [...]ep.Wire{C.EPMESH_WIRE_PLAIN: ep.Plain, C.EPMESH_WIRE_FP8: ep.FP8, C.EPMESH_WIRE_FP8_POW2: ep.FP8Pow2, C.EPMESH_WIRE_OPAQUE: ep.Opaque}
	scaleLayouts = [...]ep.ScaleLayout{C.EPMESH_SCALES_ROW_MAJOR: ep.RowMajor, C.EPMESH_SCALES_COLUMN_MAJOR: ep.ColumnMajor, C.EPMESH_SCALES_UE8M0: ep.PackedUE8M0}
)

func (a *args) wire(name string, number C.int64_t) ep.Wire {
	return wires[a.choice(name, number, C.EPMESH_WIRE_OPAQUE)]
}

func (a *args) format(f *C.epmesh_format) ep.Format {
	return ep.Format{
		Wire: a.wire("format.wire", f.wire), RowBytes: int(f.row_bytes), ScaleBytes: int(f.scale_bytes),
		ScaleLayout: scaleLayouts[a.choice("format.scale_layout", f.scale_layout, C.EPMESH_SCALES_UE8M0)],
	}
}

var formats = sync.Pool{New: func() any { return new(ep.Format) }}

func releaseFormat(format *ep.Format) {
	if format != nil {
		formats.Put(format)
	}
}

// callFormat returns nil for the group's format. What it returns goes to releaseFormat after the call.
func (a *args) callFormat(f *C.epmesh_format) *ep.Format {
	if f.wire != 0 {
		format := formats.Get().(*ep.Format)
		*format = a.format(f)
		return format
	}
	if *f != (C.epmesh_format{}) {
		a.refuse("the call's format has no wire but sets other fields: give all of it, or none for the group's")
	}
	return nil
}
