package combine

import (
	"context"

	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

// Receive is the receive half, and ends the step. On a CPU it returns what the step went without, or nil.
// If the context ends, Receive may be called again.
func Receive(ctx context.Context, g *exchange.Group, s *exchange.Step) (*exchange.Report, error) {
	if g.Queue != nil {
		return nil, g.Queue.CombineReceive(&s.Call)
	}
	if err := g.Await(ctx, s, wire.Combine); err != nil {
		return nil, err
	}
	if s.Abandon {
		return g.Finish(s), nil
	}
	for rank := range s.Sources {
		s.Sources[rank].Usable = s.Sources[rank].Usable && s.Ranks[rank].Active
	}
	g.Host.Sum(&s.HostStep)
	if g.CheckLeases(s) {
		g.Host.MarkLost(&s.HostStep) // summing again would add an addend twice, if it is Y itself
	}
	return g.Finish(s), nil
}
