// Package safetensors reads and writes the safetensors format: an 8-byte length, a JSON header of that length which
// places each tensor, and the tensors' little-endian bytes.
//
// Opening reads headers only, so a caller pays for just the tensors, or the parts of them, that it asks for.
//
// It is how the examples and epbench get their data, and stands in for an engine's own loader. It uses nothing of
// epmesh, so it can be copied along with an example.
package safetensors

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
)

// elementBytes has the size of each dtype that can be read and written.
var elementBytes = map[string]int{
	"BOOL": 1, "U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1,
	"U16": 2, "I16": 2, "F16": 2, "BF16": 2,
	"U32": 4, "I32": 4, "F32": 4,
	"U64": 8, "I64": 8, "F64": 8,
}

// Info describes a stored tensor.
type Info struct {
	Name  string
	DType string // such as "BF16"; a tensor of an unknown one is listed but cannot be read
	Shape []int
	Bytes int64
}

// A Tensor is a tensor in memory. Data is row-major and little-endian.
type Tensor struct {
	Name  string
	DType string
	Shape []int
	Data  []byte
}

// An entry is a tensor and its place.
type entry struct {
	Info
	source io.ReaderAt
	offset int64
}

// A File is an open safetensors file, or all the shards of a checkpoint. It may be read concurrently.
type File struct {
	path    string
	entries map[string]entry
	shards  []*os.File
}

// Open reads and checks the header of one safetensors file.
func Open(path string) (*File, error) {
	f, err := open(path)
	if err != nil {
		return nil, fmt.Errorf("safetensors: %w", err)
	}
	return f, nil
}

func open(path string) (*File, error) {
	source, size, err := openRegular(path)
	if err != nil {
		return nil, err
	}
	entries, err := readHeader(source, size)
	if err != nil {
		source.Close()
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return &File{path, entries, []*os.File{source}}, nil
}

// openRegular looks before it opens, because opening a pipe blocks.
func openRegular(path string) (*os.File, int64, error) {
	stat, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, 0, err
	case stat.IsDir():
		return nil, 0, fmt.Errorf("%s is a directory: name a file in it", path)
	case !stat.Mode().IsRegular():
		return nil, 0, fmt.Errorf("%s is a pipe, socket or device: save its contents to a file first", path)
	}
	source, err := os.Open(path)
	return source, stat.Size(), err
}

// Close closes the underlying files, which ends the use of every Section.
func (f *File) Close() error {
	var errs []error
	for _, shard := range f.shards {
		errs = append(errs, shard.Close())
	}
	return errors.Join(errs...)
}

// Tensors lists the tensors in order of name.
func (f *File) Tensors() []Info {
	infos := make([]Info, len(f.entries))
	for i, name := range f.names() {
		infos[i], _ = f.Lookup(name)
	}
	return infos
}

func (f *File) names() []string { return slices.Sorted(maps.Keys(f.entries)) }

// Lookup describes the named tensor, if there is one.
func (f *File) Lookup(name string) (Info, bool) {
	e, ok := f.entries[name]
	e.Shape = slices.Clone(e.Shape)
	return e.Info, ok
}

// Section returns the named tensor's bytes, unread, for a caller that wants a range of them or has its own buffer.
func (f *File) Section(name string) (*io.SectionReader, error) {
	e, ok := f.entries[name]
	if !ok {
		const shown = 8
		names := f.names()
		if len(names) > shown {
			names = append(names[:shown], fmt.Sprintf("and %d more", len(names)-shown))
		}
		return nil, fmt.Errorf("safetensors: %s has no tensor %q; it has [%s]", f.path, name, strings.Join(names, ", "))
	}
	if elementBytes[e.DType] == 0 {
		return nil, fmt.Errorf("safetensors: %s: tensor %q has the unsupported dtype %q", f.path, name, e.DType)
	}
	return io.NewSectionReader(e.source, e.offset, e.Bytes), nil
}
