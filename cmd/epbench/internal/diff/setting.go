package diff

import (
	"fmt"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
)

// Setting tells a result from the others of its report. It has a Layer or Blocks.
type Setting struct {
	*Layer
	*Blocks
	Transport string `json:"transport"`
	Workers   int    `json:"workers"`
	Channels  int    `json:"channels"`
}

// Layer is the part of a setting that run and sweep have.
type Layer struct {
	Tokens       int    `json:"tokens"`
	DType        string `json:"dtype"`
	IDType       string `json:"topk_dtype"`
	Combine      string `json:"combine"`
	CombineDType string `json:"combine_dtype"`
}

// Blocks is the part of a setting that transfer has.
type Blocks struct {
	BlockBytes int `json:"block_bytes"`
	Batch      int `json:"batch"`
}

// Point returns the place in a sweep of a setting that has a Layer.
func (s Setting) Point() bench.Point {
	return bench.Point{
		Tokens: s.Tokens, DType: s.DType, IDType: s.IDType, Combine: s.Combine, CombineDType: s.CombineDType,
		Transport: s.Transport, Workers: s.Workers, Channels: s.Channels,
	}
}

func (s Setting) name() string {
	way := fmt.Sprintf("%s × %s on %s", bench.Count(s.Workers, "worker"), bench.Count(s.Channels, "channel"), s.Transport)
	if s.Blocks != nil {
		return fmt.Sprintf("%s of %s, %s", bench.Count(s.Batch, "block"), bench.Count(s.BlockBytes, "byte"), way)
	}
	return fmt.Sprintf("%s in %s, %s ids, %s combine in %s, %s", bench.Count(s.Tokens, "token"), s.DType, s.IDType, s.Combine, s.CombineDType, way)
}
