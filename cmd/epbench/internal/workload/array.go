package workload

import (
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
)

// array is a file's nested lists of numbers, or one of its tensors, in row-major order.
type array struct {
	shape  []int
	values []float64
	// none, if not 0, is the unsigned value with all bits set, which as an id is an empty slot. A type of 8 bits has
	// none, since engines keep the ids of 256 experts in it.
	none float64
}

// tensor stands among decoded values for an array in a binary file, which is read only if it is needed.
type tensor struct{ read func() (array, error) }

// isArray reports whether a decoded value is a tensor, or lists that are meant to hold numbers: they need hold only one.
func isArray(value any) bool {
	list, ok := value.([]any)
	if !ok {
		_, ok = value.(tensor)
		return ok
	}
	return slices.ContainsFunc(list, func(item any) bool { return looksLikeNumber(item) || isArray(item) })
}

// looksLikeNumber reports whether a decoded value is a number, or one in quotes.
func looksLikeNumber(value any) bool {
	if text, quoted := value.(string); quoted {
		return isNumber(text)
	}
	_, ok := value.(json.Number)
	return ok
}

// toArray reads a tensor, or lists of equal lengths that hold numbers or tensors.
func toArray(value any) (array, error) {
	if t, ok := value.(tensor); ok {
		return t.read()
	}
	list, ok := value.([]any)
	if !ok {
		return array{}, fmt.Errorf("%s is not a list", show(value))
	}
	a := array{shape: []int{len(list)}}
	if len(list) == 0 {
		return a, nil
	}
	switch list[0].(type) {
	case []any, tensor:
		return stack(list)
	}
	a.values = make([]float64, len(list))
	for i, item := range list {
		if a.values[i], ok = number(item); !ok {
			return a, fmt.Errorf("item %d is %s, which is not a number", i, show(item))
		}
	}
	return a, nil
}

func stack(list []any) (a array, err error) {
	for i, item := range list {
		inner, err := toArray(item)
		switch {
		case err != nil:
			return a, fmt.Errorf("list %d: %w", i, err)
		case i == 0:
			a.shape = append([]int{len(list)}, inner.shape...)
		case !slices.Equal(inner.shape, a.shape[1:]):
			return a, fmt.Errorf("list %d has the shape %v but list 0 has %v", i, inner.shape, a.shape[1:])
		}
		a.values = append(a.values, inner.values...)
	}
	return a, nil
}

// width is the length of the last dimension.
func (a array) width() int {
	if len(a.shape) == 0 {
		return 1
	}
	return a.shape[len(a.shape)-1]
}

// id returns element i as an expert's id, or -1 for an empty slot.
func (a array) id(i int) float64 {
	if a.none != 0 && a.values[i] == a.none {
		return -1
	}
	return a.values[i]
}

// nested returns a tensor as a list of its rows. Other values stay as they are.
func nested(value any) (any, error) {
	t, ok := value.(tensor)
	if !ok {
		return value, nil
	}
	a, err := t.read()
	items, rows := make([]any, len(a.values)), []any{}
	for i := range items {
		items[i] = json.Number(strconv.FormatFloat(a.id(i), 'g', -1, 64))
	}
	for row := range slices.Chunk(items, max(a.width(), 1)) {
		rows = append(rows, row)
	}
	return rows, err
}

// gather lays out in row-major order the elements that at returns, of which there are stored.
func gather(shape, strides []int, offset, stored int, at func(i int) float64) (array, error) {
	const mostRepeats = 1 << 20 // a stride of 0 repeats elements
	size, last := 1, offset
	for d, length := range shape {
		if length == 0 {
			return array{shape: shape}, nil
		}
		if length < 0 || length > (stored+mostRepeats)/size || strides[d] < 0 || length > 1 && strides[d] > stored {
			last = stored
			break
		}
		size, last = size*length, last+(length-1)*strides[d]
	}
	if offset < 0 || last >= stored {
		return array{}, fmt.Errorf("an array of the shape %v has only %d elements: is the file cut short?", shape, stored)
	}
	a, index := array{shape: shape, values: make([]float64, size)}, make([]int, len(shape))
	for i := range a.values {
		a.values[i] = at(offset)
		for d := len(shape) - 1; d >= 0; d-- {
			if index[d], offset = index[d]+1, offset+strides[d]; index[d] < shape[d] {
				break
			}
			index[d], offset = 0, offset-shape[d]*strides[d]
		}
	}
	return a, nil
}
