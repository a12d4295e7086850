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
	head  [wire.RoutesHeadBytes]byte
}

func (o *onGPU) Send(s *exchange.Step) error {
	o.gpu.Mark("epmesh dispatch send")
	defer o.gpu.Unmark()
	if err := o.gpu.Begin(&s.Call); err != nil {
		return err
	}
	defer o.group.Wake()
	return o.gpu.Launch(&s.Call, planSend(s.Layout, o.gpu.Geometry(), s.Tokens))
}

func packPieces(l *wire.Layout) int {
	switch {
	case l.Variant.CountOnly || l.Variant.Along == wire.CombineAlong:
		return 0
	case l.Format == wire.Opaque:
		return 1 + wire.DivideUp(l.Dispatched.PayloadBytes, device.PackBytes)
	}
	return wire.DivideUp(l.Output.PayloadBytes, device.PackBytes)
}

func scatterPieces(l *wire.Layout) int {
	switch {
	case l.Variant.CountOnly:
		return 0
	case l.Variant.Along == wire.CombineAlong:
		return 1
	}
	return 1 + wire.DivideUp(l.Dispatched.PayloadBytes, device.CopyBytes)
}

// planSend gives the numbering a block for each chunk, up to an eighth of the largest grid, and packing the rest.
func planSend(l *wire.Layout, g *device.Geometry, tokens int) device.Launch {
	largest := g.Largest[device.DispatchSend]
	chunk := min(device.MaxChunkTokens, largest.Threads*device.ThreadSlots/l.TopK)
	numbering := max(1, min(wire.DivideUp(tokens, chunk), largest.Blocks/8))
	grid := g.Spread(device.DispatchSend, tokens*packPieces(l)+numbering*largest.Threads/device.WarpThreads, 0)
	return device.Launch{Kernel: device.DispatchSend, Grid: grid, NumberingBlocks: numbering, ChunkTokens: chunk}
}

func (o *onGPU) Receive(_ context.Context, s *exchange.Step) error {
	o.gpu.Mark("epmesh dispatch receive")
	defer o.gpu.Unmark()
	launches, n := planReceive(s.Layout, o.gpu.Geometry(), device.ExpectedRecords(s.Layout, &s.Call))
	for _, launch := range launches[:n] {
		if err := o.gpu.Launch(&s.Call, launch); err != nil {
			return err
		}
	}
	return nil
}

// planReceive lets each block add up the counts for itself, if they fit in its shared memory and it may wait.
func planReceive(l *wire.Layout, g *device.Geometry, records int) (launches [2]device.Launch, n int) {
	pieces := records*scatterPieces(l) + l.Ranks + l.MaxLocal + 1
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

func (o *onGPU) Begin(s *exchange.Step) error { return o.gpu.Begin(&s.Call) }

func (o *onGPU) SendChunk(s *exchange.Step) error {
	o.gpu.Mark("epmesh chunk send")
	defer o.gpu.Unmark()
	defer o.group.Wake()
	pieces := s.Tokens * max(1, packPieces(s.Layout))
	if s.Chunk == 0 && s.Layout.Variant.Along == wire.DispatchAlong { // it marks every row as missing
		pieces = max(pieces, s.RowCapacity/device.SmallBlock)
	}
	return o.gpu.Launch(&s.Call, device.Launch{Kernel: device.AlongSend, Grid: o.gpu.Geometry().Spread(device.AlongSend, pieces, 0)})
}

func (o *onGPU) ReceiveChunk(_ context.Context, s *exchange.Step) error {
	o.gpu.Mark("epmesh chunk receive")
	defer o.gpu.Unmark()
	if err := o.gpu.Launch(&s.Call, device.Launch{Kernel: device.AlongAdmit, Grid: device.OneBlock(o.Ranks)}); err != nil {
		return err
	}
	grid := o.gpu.Geometry().Spread(device.AlongScatter, device.ExpectedRecords(s.Layout, &s.Call)*scatterPieces(s.Layout), 0)
	return o.gpu.Launch(&s.Call, device.Launch{Kernel: device.AlongScatter, Grid: grid})
}

func (o *onGPU) ReadRoutes(routes device.Memory, stream uintptr, wait bool) (head wire.RoutesHead, known bool, err error) {
	if !wait {
		return head, false, nil
	}
	err = o.gpu.Read(o.head[:], routes.Address, stream)
	return *wire.At[wire.RoutesHead](o.head[:], 0), true, err
}

func (o *onGPU) CanWait(stream uintptr) (bool, error) {
	capturing, err := o.gpu.Capturing(stream)
	return !capturing, err
}

// Extent is the capacity, since a graph must depend on neither the table nor the batch.
func (o *onGPU) Extent(s *exchange.Step) (experts, rows int) { return o.MaxLocal, s.Layout.Capacity }

func (o *onGPU) Captured(s *exchange.Step) bool { return o.gpu.Captured(s.Area) }
