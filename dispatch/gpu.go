package dispatch

import (
	"context"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

// onGPU plans the launches. Each half is one, unless a kernel that waits must be one block.
type onGPU struct {
	copies
	group *exchange.Group
	gpu   device.GPU
}

func (o *onGPU) Send(s *exchange.Step) error {
	o.gpu.Mark("epmesh dispatch send")
	defer o.gpu.Unmark()
	if err := o.gpu.Begin(&s.Call); err != nil {
		return err
	}
	defer o.group.Wake()
	return o.gpu.Launch(&s.Call, planSend(o.Layout, o.gpu.Geometry(), s.Tokens))
}

// planSend gives the numbering a block for each chunk, up to an eighth of the largest grid, and packing the rest.
func planSend(l *wire.Layout, g *device.Geometry, tokens int) device.Launch {
	pieces := wire.DivideUp(l.Output.PayloadBytes, device.PackBytes)
	if l.Format == wire.Opaque {
		pieces = 1 + wire.DivideUp(l.Dispatched.PayloadBytes, device.PackBytes)
	}
	largest := g.Largest[device.DispatchSend]
	chunk := min(device.MaxChunkTokens, largest.Threads*device.ThreadSlots/l.TopK)
	numbering := max(1, min(wire.DivideUp(tokens, chunk), largest.Blocks/8))
	grid := g.Spread(device.DispatchSend, tokens*pieces+numbering*largest.Threads/device.WarpThreads, 0)
	return device.Launch{Kernel: device.DispatchSend, Grid: grid, NumberingBlocks: numbering, ChunkTokens: chunk}
}

func (o *onGPU) Receive(_ context.Context, s *exchange.Step) error {
	o.gpu.Mark("epmesh dispatch receive")
	defer o.gpu.Unmark()
	launches, n := planReceive(o.Layout, o.gpu.Geometry(), device.ExpectedRecords(o.Layout, &s.Call))
	for _, launch := range launches[:n] {
		if err := o.gpu.Launch(&s.Call, launch); err != nil {
			return err
		}
	}
	return nil
}

// planReceive lets each block add up the counts for itself, if they fit in its shared memory and it may wait.
func planReceive(l *wire.Layout, g *device.Geometry, records int) (launches [2]device.Launch, n int) {
	pieces := records*(1+wire.DivideUp(l.Dispatched.PayloadBytes, device.CopyBytes)) + l.Ranks + l.MaxLocal + 1
	switch fits := l.Ranks <= device.SharedRanks && l.TableWords() <= device.SharedTableWords; {
	case fits && l.Ranks == 1:
		return [2]device.Launch{{Kernel: device.DispatchReceive, Grid: g.Spread(device.DispatchReceive, pieces, 0)}}, 1
	case fits && !g.OneBlockWaits:
		return [2]device.Launch{{Kernel: device.DispatchReceive, Grid: g.Waiting(pieces, l.Ranks)}}, 1
	}
	threads := min(device.LargeBlock, wire.RoundUp(l.Ranks*l.MaxLocal, device.WarpThreads))
	return [2]device.Launch{
		{Kernel: device.DispatchPlan, Grid: device.Grid{Blocks: 1, Threads: threads}},
		{Kernel: device.DispatchScatter, Grid: g.Spread(device.DispatchScatter, pieces, 0)},
	}, 2
}

// Extent is the capacity, since a graph must depend on neither the table nor the batch.
func (o *onGPU) Extent(*exchange.Step) (experts, rows int) { return o.MaxLocal, o.Capacity }

func (o *onGPU) Captured(s *exchange.Step) bool { return o.gpu.Captured(s.Area) }
