package main

import (
	"fmt"
	"math"

	"github.com/x448/float16"

	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/examples/safetensors"
)

// floatBytes has the size of each dtype that this program reads.
var floatBytes = map[string]int{"BF16": 2, "F16": 2, "F32": 4}

// stored is a tensor of floats that is still in its file.
type stored struct {
	safetensors.Info
	file *safetensors.File
}

func find(file *safetensors.File, name string) (stored, error) {
	info, ok := file.Lookup(name)
	if !ok {
		return stored{}, fmt.Errorf("there is no tensor %q", name)
	}
	if floatBytes[info.DType] == 0 {
		return stored{}, fmt.Errorf("%s is %s but must be BF16, F16 or F32", name, info.DType)
	}
	return stored{info, file}, nil
}

// read reads count values and no others, starting at the value numbered first.
func (s stored) read(first, count int) ([]float32, error) {
	if count == 0 {
		return nil, nil
	}
	section, err := s.file.Section(s.Name)
	if err != nil {
		return nil, err
	}
	size := floatBytes[s.DType]
	memory := ep.Host(ep.F32, make([]float32, (count*size+3)/4))
	if _, err := section.ReadAt(ep.Data[byte](memory)[:count*size], int64(first*size)); err != nil {
		return nil, fmt.Errorf("reading %s: %w", s.Name, err)
	}
	switch s.DType {
	case "BF16":
		return convert(ep.Data[uint16](memory)[:count], fromBF16), nil
	case "F16":
		return convert(ep.Data[uint16](memory)[:count], fromF16), nil
	}
	return ep.Data[float32](memory), nil
}

func fromF16(bits uint16) float32  { return float16.Frombits(bits).Float32() }
func fromBF16(bits uint16) float32 { return math.Float32frombits(uint32(bits) << 16) }

// toBF16 rounds to nearest, ties to even. A NaN is kept apart, since rounding could make it infinite.
func toBF16(value float32) uint16 {
	bits := math.Float32bits(value)
	high := bits >> 16
	if math.IsNaN(float64(value)) {
		return uint16(high) | 0x40
	}
	return uint16((bits + 0x7fff + high&1) >> 16)
}

func convert[From, To any](from []From, one func(From) To) []To {
	to := make([]To, len(from))
	for i, value := range from {
		to[i] = one(value)
	}
	return to
}

// input is the tensor x. All its dimensions but the last count tokens.
type input struct {
	stored
	tokens int
}

func findInput(file *safetensors.File, hidden int) (*input, error) {
	x, err := find(file, "x")
	if err != nil {
		return nil, err
	}
	if len(x.Shape) == 0 || x.Shape[len(x.Shape)-1] != hidden {
		return nil, fmt.Errorf("x has the shape %v but must end in the model's hidden size, %d", x.Shape, hidden)
	}
	return &input{x, int(x.Bytes) / floatBytes[x.DType] / hidden}, nil
}
