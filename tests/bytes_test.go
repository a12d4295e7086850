package tests

import "unsafe"

type number interface {
	~uint8 | ~uint16 | ~uint32 | ~uint64 | ~int16 | ~int32 | ~int64 | ~float32 | ~float64
}

func bytesOf[T number](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(T(0))))
}

func valuesOf[T number](data []byte) []T {
	values := make([]T, len(data)/int(unsafe.Sizeof(T(0))))
	copy(bytesOf(values), data)
	return values
}
