// Package devicetest describes a GPU and a layer for the tests of launch plans.
package devicetest

import (
	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/wire"
)

// H100 returns the geometry of a GPU with 132 multiprocessors. A budget of 0 means all of them.
func H100(budget int) *device.Geometry {
	g := &device.Geometry{Multiprocessors: 132, OneBlockWaits: budget > 0}
	for kernel := range g.Largest {
		if g.Largest[kernel] = (device.Grid{Blocks: budget, Threads: device.LargeBlock}); budget == 0 {
			g.Largest[kernel] = device.Grid{Blocks: 4 * g.Multiprocessors, Threads: device.SmallBlock}
		}
	}
	return g
}

// DeepSeek returns DeepSeek-V3's shape for so many ranks and tokens.
func DeepSeek(ranks, tokens int) wire.Shape {
	return wire.Shape{
		Ranks: ranks, Experts: 256, TopK: 8, Hidden: 7168, MaxTokens: tokens, MaxLocal: wire.DivideUp(256, ranks),
		Areas: 2, Format: wire.FP8, Alignment: 1,
	}
}
