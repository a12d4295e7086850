package combine

import (
	"context"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

// mirrorBlocks are enough to keep the bus busy while outputs are copied to host memory.
const mirrorBlocks = 16

// onGPU plans the launches. Each half is one, unless a kernel that waits must be one block.
type onGPU struct {
	copies
	group *exchange.Group
	gpu   device.GPU
}

func copyPieces(l *wire.Layout, c *device.Call) int {
	return device.ExpectedRecords(l, c) * wire.DivideUp(l.Output.PayloadBytes, device.CopyBytes)
}

// cutSums chooses how much of a row one warp sums, and returns that and the pieces in all rows. Short pieces
// keep every warp busy in a small step, and long ones save looking up the same rows again in a large one.
func cutSums(l *wire.Layout, largest device.Grid, rows int) (bytes, pieces int) {
	shortest := wire.DivideUp(l.Output.PayloadBytes, device.SumBytes)
	perRow := min(shortest, wire.DivideUp(4*largest.Warps(), max(1, rows)))
	bytes = wire.DivideUp(shortest, perRow) * device.SumBytes
	return bytes, rows * wire.DivideUp(l.Output.PayloadBytes, bytes)
}

func (o *onGPU) CopyOutputs(s *exchange.Step) error {
	o.gpu.Mark("epmesh copy outputs")
	defer o.gpu.Unmark()
	grid := o.gpu.Geometry().Spread(device.CombineCopy, copyPieces(o.Layout, &s.Call), 0)
	return o.gpu.Launch(&s.Call, device.Launch{Kernel: device.CombineCopy, Grid: grid})
}

func (o *onGPU) Send(s *exchange.Step) error {
	o.gpu.Mark("epmesh combine send")
	defer o.gpu.Unmark()
	inOut := s.Outputs.Address == o.gpu.Window().From(o.Area[s.Area].Out).Address
	launch, needed := planSend(o.Layout, o.gpu.Geometry(), &s.Call, inOut)
	if !needed {
		return nil
	}
	defer o.group.Wake()
	return o.gpu.Launch(&s.Call, launch)
}

// planSend takes inOut to say that the outputs are in Out already.
func planSend(l *wire.Layout, g *device.Geometry, c *device.Call, inOut bool) (launch device.Launch, needed bool) {
	launch.Kernel = device.CombineSend
	pieces := copyPieces(l, c)
	switch {
	case c.Abandon:
		pieces = 0
	case l.Local:
		launch.SumBytes, pieces = cutSums(l, g.Largest[launch.Kernel], device.ExpectedRecords(l, c))
	case l.Ranks == 1 && (inOut || c.OutputsStay):
		pieces = 0
	case inOut: // it only signals, unless a peer needs a mirror, and one may join after this has been captured
		pieces = min(pieces, mirrorBlocks*device.SmallBlock/device.WarpThreads)
	}
	launch.Grid = g.Spread(launch.Kernel, pieces, 0)
	return launch, pieces > 0 || l.Ranks > 1
}

func (o *onGPU) Receive(_ context.Context, s *exchange.Step) (*exchange.Report, error) {
	o.gpu.Mark("epmesh combine receive")
	defer o.gpu.Unmark()
	launches, n := planReceive(o.Layout, o.gpu.Geometry(), &s.Call)
	for _, launch := range launches[:n] {
		if err := o.gpu.Launch(&s.Call, launch); err != nil {
			return nil, err
		}
	}
	return nil, o.gpu.End(&s.Call)
}

func planReceive(l *wire.Layout, g *device.Geometry, c *device.Call) (launches [2]device.Launch, n int) {
	const kernel = device.CombineReceive
	sum := device.Launch{Kernel: kernel, Sums: true}
	var pieces int
	sum.SumBytes, pieces = cutSums(l, g.Largest[kernel], c.Tokens)
	sum.Grid = g.Spread(kernel, pieces, l.Ranks)
	switch {
	case l.Ranks == 1 && !c.Abandon:
	case g.OneBlockWaits || c.Abandon:
		launches[0], n = device.Launch{Kernel: kernel, Grid: device.Grid{Blocks: 1, Threads: wire.RoundUp(l.Ranks, device.WarpThreads)}, Waits: true}, 1
	default:
		sum.Grid, sum.Waits = g.Waiting(pieces, l.Ranks), true
	}
	if !c.Abandon {
		launches[n], n = sum, n+1
	}
	return launches, n
}
