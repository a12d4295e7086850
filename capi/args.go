package main

// #include "front.h"
import "C"

import (
	"slices"
	"unsafe"

	"github.com/epmesh/epmesh/ep"
)

const (
	wordBytes      = 8
	maxStructBytes = 4096    // a larger size was never set
	maxBytes       = 1 << 46 // of anything that a caller points to
	firstAddress   = 4096    // nothing is mapped below
)

// args reads a call's arguments, and keeps the first thing that is wrong with them. What it returns after that
// is safe to go on reading, but must not be used until err has been checked.
type args struct{ err error }

func (a *args) fail(kind error, format string, values ...any) {
	if a.err == nil {
		a.err = explain(kind, format, values...)
	}
}

func (a *args) refuse(format string, values ...any) { a.fail(ep.ErrBadInput, format, values...) }

// word is a field that C has as a pointer, as a number.
func word[P any](field *P) *uintptr { return (*uintptr)(unsafe.Pointer(field)) }

func sizeOf[T any](value *T) *uintptr { return word(value) }

func bytesOf[T any](value *T, count uintptr) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(value)), count)
}

// zeroed returns a T in which the garbage collector looks for no pointers.
func zeroed[T any]() *T {
	var value T
	return (*T)(unsafe.Pointer(&make([]uint64, unsafe.Sizeof(value)/wordBytes)[0]))
}

// given returns a pointer that must not be NULL.
func given[T any](a *args, name string, pointer *T) *T {
	if pointer == nil {
		a.refuse("%s is NULL", name)
		return zeroed[T]()
	}
	return pointer
}

// result returns a pointer through which the call gives a value, which is 0 or NULL until it does.
func result[T any](a *args, name string, pointer *T) *T {
	pointer = given(a, name, pointer)
	*word(pointer) = 0
	return pointer
}

// callersBytes returns a struct as far as its size says.
func callersBytes[T any](a *args, name string, value *T) []byte {
	size := *sizeOf(given(a, name, value))
	if size <= wordBytes || size > maxStructBytes || size%wordBytes != 0 {
		a.refuse("%s has the size %d: start from EPMESH_INIT, which makes that %d", name, size, unsafe.Sizeof(*value))
		return nil
	}
	return bytesOf(value, size)
}

// input returns a struct that starts with its size, with 0 for the fields that the caller's header lacks.
func input[T any](a *args, name string, value *T) *T {
	theirs, ours := callersBytes(a, name, value), unsafe.Sizeof(*value)
	if uintptr(len(theirs)) < ours {
		whole := zeroed[T]()
		copy(bytesOf(whole, ours), theirs)
		return whole
	}
	if i := slices.IndexFunc(theirs[ours:], func(b byte) bool { return b != 0 }); i >= 0 {
		a.fail(errUnsupported, "%s sets byte %d, but this library is version %d and knows of %d: use a later one",
			name, int(ours)+i, C.EPMESH_VERSION, ours)
	}
	return value
}

// output is a struct of the caller's that the call fills in, without its size.
type output[T any] []byte

// newOutput zeroes the struct.
func newOutput[T any](a *args, name string, value *T) output[T] {
	theirs := callersBytes(a, name, value)
	if theirs == nil {
		return nil
	}
	clear(theirs[wordBytes:])
	return theirs[wordBytes:]
}

func (o output[T]) fill(value *T) { copy(o, bytesOf(value, unsafe.Sizeof(*value))[wordBytes:]) }

// view returns the caller's array, without copying it. Its pointer is not looked at if the count is 0.
func view[T, P any](a *args, name string, data *P, count C.int64_t) []T {
	var element T
	switch {
	case count == 0:
	case count < 0 || uintptr(count) > maxBytes/unsafe.Sizeof(element):
		a.refuse("%s has a count of %d, outside 0..%d", name, count, maxBytes/unsafe.Sizeof(element))
	case *word(data) < firstAddress:
		a.refuse("%s has a count of %d but its data is NULL", name, count)
	default:
		return unsafe.Slice(*(**T)(unsafe.Pointer(data)), count)
	}
	return nil
}

// maxListed bounds what is copied, since Go cannot survive an allocation that fails.
const maxListed = 1 << 25

func (a *args) list(name string, l *C.epmesh_list) []int {
	if l = given(a, name, l); l.count > maxListed {
		a.refuse("%s has a count of %d but may have up to %d", name, l.count, maxListed)
		return nil
	}
	return slices.Clone(view[int](a, name, &l.data, l.count))
}

// bytes does not copy them.
func (a *args) bytes(name string, b *C.epmesh_bytes) []byte {
	b = given(a, name, b)
	return view[byte](a, name, &b.data, b.count)
}

func (a *args) table(name string, t *C.epmesh_table) ep.Table {
	if t = given(a, name, t); t.rows < 0 || t.columns < 0 || max(t.rows, t.columns) > maxListed || t.rows*t.columns > maxListed {
		a.refuse("%s has %d rows of %d columns, but may have up to %d cells", name, t.rows, t.columns, maxListed)
		return nil
	}
	cells := view[int](a, name, &t.data, t.rows*t.columns)
	if t.rows == 0 || a.err != nil {
		return nil
	}
	table, columns := make(ep.Table, t.rows), int(t.columns)
	for i := range table {
		table[i] = slices.DeleteFunc(slices.Clone(cells[i*columns:][:columns]), func(cell int) bool { return cell == -1 })
	}
	return table
}

// choice returns one of an enum's values, which run from 0 to last.
func (a *args) choice(name string, value, last C.int64_t) uint8 {
	if value < 0 || value > last {
		a.refuse("%s is %d, outside 0..%d", name, value, last)
		return 0
	}
	return uint8(value)
}

func (a *args) flag(name string, value C.int64_t) bool { return a.choice(name, value, 1) == 1 }

func streamOf(field *C.epmesh_stream) ep.Stream { return ep.Stream(*word(field)) }
