// Package safetensors gives epbench and the tests the examples' reader and writer in terms of [dtype.Type], which
// the examples cannot import.
package safetensors

import (
	"errors"
	"fmt"
	"io"

	"github.com/epmesh/epmesh/examples/safetensors"
	"github.com/epmesh/epmesh/internal/dtype"
)

// Info describes a stored tensor.
type Info struct {
	Name     string
	Type     dtype.Type // Invalid if TypeName is unknown; such a tensor is listed but cannot be read
	TypeName string
	Shape    []int
	Bytes    int64
}

func typed(info safetensors.Info) Info {
	elementType, _ := dtype.Parse(info.DType)
	return Info{info.Name, elementType, info.DType, info.Shape, info.Bytes}
}

// A Tensor is a tensor in memory. Data is row-major and little-endian.
type Tensor struct {
	Name  string
	Type  dtype.Type
	Shape []int
	Data  []byte
}

// A File is an open safetensors file. It may be read concurrently.
type File struct {
	*safetensors.File
	path string
}

// Open reads and checks the header of a file.
func Open(path string) (*File, error) {
	f, err := safetensors.Open(path)
	if err != nil {
		return nil, err
	}
	return &File{f, path}, nil
}

// Tensors lists the tensors in order of name.
func (f *File) Tensors() (infos []Info) {
	for _, info := range f.File.Tensors() {
		infos = append(infos, typed(info))
	}
	return infos
}

// Lookup describes the named tensor, if there is one.
func (f *File) Lookup(name string) (Info, bool) {
	info, ok := f.File.Lookup(name)
	return typed(info), ok
}

// Read reads the named tensor whole. Its Data is aligned for its type.
func (f *File) Read(name string) (Tensor, error) {
	section, err := f.Section(name)
	if err != nil {
		return Tensor{}, err
	}
	info, _ := f.Lookup(name)
	data := make([]byte, info.Bytes, (info.Bytes+7)&^7) // the allocator aligns a multiple of 8 bytes to 8
	if _, err := io.ReadFull(section, data); err != nil {
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			err = errors.New("the file was truncated after it was opened")
		}
		return Tensor{}, fmt.Errorf("safetensors: %s: reading tensor %q: %w", f.path, name, err)
	}
	return Tensor{name, info.Type, info.Shape, data}, nil
}

// Write saves tensors at path, whole or not at all.
func Write(path string, tensors []Tensor) error {
	named := make([]safetensors.Tensor, len(tensors))
	for i, t := range tensors {
		named[i] = safetensors.Tensor{Name: t.Name, DType: t.Type.String(), Shape: t.Shape, Data: t.Data}
	}
	return safetensors.Write(path, named)
}
