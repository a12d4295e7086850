package safetensors

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
)

const (
	lengthBytes    = 8
	maxHeaderBytes = 100_000_000 // the format's own limit
	metadataKey    = "__metadata__"
	jsonSpace      = " \t\r\n"
)

// A record is a tensor as the header spells it.
type record struct {
	Type    string  `json:"dtype"`
	Shape   []int   `json:"shape"`
	Offsets []int64 `json:"data_offsets"`
}

func readHeader(source io.ReaderAt, size int64) (map[string]entry, error) {
	start := make([]byte, min(size, 256))
	if _, err := io.ReadFull(io.NewSectionReader(source, 0, size), start); err != nil {
		return nil, err
	}
	length, err := headerLength(start, size)
	if err != nil {
		return nil, err
	}
	header := make([]byte, length)
	if _, err := io.ReadFull(io.NewSectionReader(source, lengthBytes, length), header); err != nil {
		return nil, err
	}
	records, err := parseHeader(header)
	if err != nil {
		return nil, fmt.Errorf("damaged header: %w", err)
	}

	dataStart := lengthBytes + length
	entries := make(map[string]entry, len(records))
	var filled []entry
	for _, name := range slices.Sorted(maps.Keys(records)) {
		info, err := records[name].check(name, size-dataStart)
		if err != nil {
			return nil, err
		}
		entries[name] = entry{info, source, dataStart + records[name].Offsets[0]}
		if info.Bytes > 0 {
			filled = append(filled, entries[name])
		}
	}
	slices.SortStableFunc(filled, func(a, b entry) int { return cmp.Compare(a.offset, b.offset) })
	for i := 1; i < len(filled); i++ {
		if a, b := filled[i-1], filled[i]; a.offset+a.Bytes > b.offset {
			return nil, fmt.Errorf("tensors %q and %q overlap: their data_offsets are %v and %v",
				a.Name, b.Name, records[a.Name].Offsets, records[b.Name].Offsets)
		}
	}
	return entries, nil
}

// headerLength reads the length from the start of a file of size bytes. It looks for other formats only when that
// fails, because a valid length may begin like their signatures.
func headerLength(start []byte, size int64) (int64, error) {
	if size == 0 {
		return 0, errors.New("the file is empty")
	}
	if size >= lengthBytes {
		length, rest := binary.LittleEndian.Uint64(start), bytes.TrimLeft(start[lengthBytes:], jsonSpace)
		if length > 0 && length <= maxHeaderBytes && (len(rest) == 0 || rest[0] == '{') {
			if need := lengthBytes + int64(length); need > size {
				return 0, fmt.Errorf("truncated: the file has %d bytes but its header alone needs %d", size, need)
			}
			return int64(length), nil
		}
	}
	if kind := foreignKind(start); kind != "" {
		return 0, fmt.Errorf("not a safetensors file: it is %s", kind)
	}
	if size < lengthBytes {
		return 0, fmt.Errorf("truncated: the file has %d bytes but the header's length alone needs %d", size, lengthBytes)
	}
	return 0, fmt.Errorf("not a safetensors file: it starts with % x, not with a length of 1 to %d and a JSON object",
		start[:min(len(start), lengthBytes+1)], maxHeaderBytes)
}

// parseHeader goes key by key, because decoding into a map would hide a repeated name.
func parseHeader(header []byte) (map[string]record, error) {
	header = bytes.TrimRight(header, jsonSpace+"\x00")
	if err := json.Unmarshal(header, &struct{}{}); err != nil {
		return nil, fmt.Errorf("not a JSON object: %w", err)
	}
	decoder, records := json.NewDecoder(bytes.NewReader(header)), map[string]record{}
	if first, _ := decoder.Token(); first != json.Delim('{') {
		return nil, errors.New("not a JSON object")
	}
	for decoder.More() {
		key, err := decoder.Token()
		if err != nil {
			return nil, err
		}
		name, _ := key.(string)
		if name == metadataKey {
			if err := decoder.Decode(new(json.RawMessage)); err != nil {
				return nil, err
			}
			continue
		}
		if _, repeated := records[name]; repeated {
			return nil, fmt.Errorf("tensor %q is listed twice", name)
		}
		var r record
		if err := decoder.Decode(&r); err != nil {
			if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
				err = fmt.Errorf("%s cannot hold the JSON %s", cmp.Or(mismatch.Field, "its entry"), mismatch.Value)
			}
			return nil, fmt.Errorf("tensor %q: %w", name, err)
		}
		if r.Type == "" || r.Shape == nil || len(r.Offsets) != 2 {
			return nil, fmt.Errorf("tensor %q needs a dtype, a shape and two data_offsets", name)
		}
		records[name] = r
	}
	return records, nil
}

func (r record) check(name string, dataBytes int64) (Info, error) {
	begin, end := r.Offsets[0], r.Offsets[1]
	if begin < 0 || end < begin {
		return Info{}, fmt.Errorf("tensor %q has data_offsets %v, which are negative or reversed", name, r.Offsets)
	}
	size, known := elementBytes[r.Type]
	need, err := shapeBytes(name, r.Shape, max(size, 1))
	switch {
	case err != nil:
		return Info{}, err
	case known && need != end-begin:
		return Info{}, fmt.Errorf("tensor %q is %s %v, which takes %d bytes, but its data_offsets span %d",
			name, r.Type, r.Shape, need, end-begin)
	case end > dataBytes:
		return Info{}, fmt.Errorf("truncated, or offsets out of range: tensor %q ends at byte %d but the data has only %d",
			name, end, dataBytes)
	}
	return Info{name, r.Type, r.Shape, end - begin}, nil
}

// shapeBytes is the size of a tensor. An empty one may not overflow without its zeros either, so that a caller can
// multiply any of the dimensions.
func shapeBytes(name string, shape []int, elementSize int) (int64, error) {
	size := elementSize
	for _, n := range shape {
		if n < 0 {
			return 0, fmt.Errorf("tensor %q has a negative dimension in its shape %v", name, shape)
		}
		if n > math.MaxInt/size {
			return 0, fmt.Errorf("tensor %q has the shape %v, whose size overflows", name, shape)
		}
		size *= max(n, 1)
	}
	if slices.Contains(shape, 0) {
		return 0, nil
	}
	return int64(size), nil
}
