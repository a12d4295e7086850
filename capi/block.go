package main

// #include "front.h"
import "C"

import "unsafe"

// block is C memory that goes to a caller, and that one epmesh_free gives back.
type block struct{ first unsafe.Pointer }

// newBlock starts a block with a zeroed T.
func newBlock[T any]() (*T, *block) {
	b := new(block)
	return &array[T](b, 1)[0], b
}

// newSized is newBlock for a struct that starts with its size.
func newSized[T any]() (*T, *block) {
	b := new(block)
	return sized[T](b), b
}

func sized[T any](b *block) *T {
	value := &array[T](b, 1)[0]
	*sizeOf(value) = unsafe.Sizeof(*value)
	return value
}

func (b *block) free() { C.epmesh_free(b.first) }

// array adds zeroed values to a block. Like make, it panics without memory, and call reports that.
func array[T any](b *block, count int) []T {
	var value T
	added := C.epc_extend(b.first, C.size_t(uintptr(count)*unsafe.Sizeof(value)))
	if added == nil {
		b.free()
		b.first = nil
		panic("out of memory")
	}
	if b.first == nil {
		b.first = added
	}
	return unsafe.Slice((*T)(added), count)
}

func (b *block) text(text string) *C.char {
	chars := array[byte](b, len(text)+1)
	copy(chars, text)
	return (*C.char)(unsafe.Pointer(&chars[0]))
}

func (b *block) bytes(value []byte) C.epmesh_bytes {
	return C.epmesh_bytes{data: unsafe.Pointer(b.text(string(value))), count: C.int64_t(len(value))}
}

func list[N int | uint64](b *block, numbers []N) C.epmesh_list {
	to := array[C.int64_t](b, len(numbers))
	for i, number := range numbers {
		to[i] = C.int64_t(number)
	}
	return C.epmesh_list{data: unsafe.SliceData(to), count: C.int64_t(len(to))}
}

func newList(numbers []int) *C.epmesh_list {
	l, b := newBlock[C.epmesh_list]()
	*l = list(b, numbers)
	return l
}

func (b *block) table(rows [][]int) C.epmesh_table {
	columns := 0
	for _, row := range rows {
		columns = max(columns, len(row))
	}
	cells := array[C.int64_t](b, len(rows)*columns)
	for i := range cells {
		cells[i] = -1
		if row := rows[i/columns]; i%columns < len(row) {
			cells[i] = C.int64_t(row[i%columns])
		}
	}
	return C.epmesh_table{data: unsafe.SliceData(cells), rows: C.int64_t(len(rows)), columns: C.int64_t(columns)}
}

func newTable(rows [][]int) *C.epmesh_table {
	t, b := newBlock[C.epmesh_table]()
	*t = b.table(rows)
	return t
}

func flagOf(set bool) C.int64_t {
	if set {
		return 1
	}
	return 0
}
