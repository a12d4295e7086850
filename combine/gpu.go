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
	grid := o.gpu.Geometry().Spread(device.CombineCopy, copyPieces(s.Layout, &s.Call), 0)
	return o.gpu.Launch(&s.Call, device.Launch{Kernel: device.CombineCopy, Grid: grid})
}

func (o *onGPU) Send(s *exchange.Step) error {
	o.gpu.Mark("epmesh combine send")
	defer o.gpu.Unmark()
	inOut := s.Outputs.Address == o.gpu.Window().From(o.Area[s.Area].Out).Address
	launch, needed := planSend(s.Layout, o.gpu.Geometry(), &s.Call, inOut)
	if !needed {
		return nil
	}
	defer o.group.Wake()
	return o.gpu.Launch(&s.Call, launch)
}

// planSend takes inOut to say that the outputs are in Out already.
func planSend(l *wire.Layout, g *device.Geometry, c *device.Call, inOut bool) (launch device.Launch, needed bool) {
	if launch.Kernel = device.CombineSend; l.ReturnFP8 {
		launch.Kernel = device.CombineSendFP8
	}
	pieces := copyPieces(l, c)
	switch {
	case !sums(c):
		pieces = 0
	case l.Sums():
		launch.SumBytes, pieces = cutSums(l, g.Largest[launch.Kernel], device.ExpectedRecords(l, c))
	case l.ReturnFP8 || l.Variant.Along != wire.Step:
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
	launches, n := planReceive(s.Layout, o.gpu.Geometry(), &s.Call)
	for _, launch := range launches[:n] {
		if err := o.gpu.Launch(&s.Call, launch); err != nil {
			return nil, err
		}
	}
	return nil, o.gpu.End(&s.Call)
}

func planReceive(l *wire.Layout, g *device.Geometry, c *device.Call) (launches [3]device.Launch, n int) {
	sum := device.Launch{Kernel: device.CombineReceive, Sums: true}
	if l.ReturnFP8 {
		sum.Kernel = device.CombineReceiveFP8
	}
	var pieces int
	sum.SumBytes, pieces = cutSums(l, g.Largest[sum.Kernel], c.Tokens)
	sum.Grid = g.Spread(sum.Kernel, pieces, l.Ranks)
	plan := launches[:0]
	switch {
	case l.Ranks == 1 && sums(c):
	case g.OneBlockWaits || !sums(c):
		plan = append(plan, device.Launch{Kernel: sum.Kernel, Grid: device.OneBlock(l.Ranks), Waits: true})
	default:
		sum.Grid, sum.Waits = g.Waiting(pieces, l.Ranks), true
	}
	if sums(c) {
		plan = append(plan, sum)
	}
	if c.Tokens > 0 && (l.Variant.Along == wire.DispatchAlong || l.Variant.Gradients) {
		grid := g.Spread(device.AlongFinish, wire.DivideUp(c.Tokens*l.TopK, device.WarpThreads), 0)
		plan = append(plan, device.Launch{Kernel: device.AlongFinish, Grid: grid})
	}
	return launches, len(plan)
}
