package dispatch

import (
	"context"

	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

// Receive is the receive half. A peer's failure is noted in the step, and is no error here.
// If the context ends, Receive may be called again.
func Receive(ctx context.Context, g *exchange.Group, s *exchange.Step) error {
	if g.Queue != nil {
		return g.Queue.DispatchReceive(&s.Call)
	}
	if err := g.Await(ctx, s, wire.Dispatch); err != nil {
		return err
	}
	for rank := range s.Sources {
		admit(g, s, rank)
	}
	g.Host.Receive(&s.HostStep)
	for rank, source := range s.Sources {
		if source.Corrupt {
			g.Refuse(s, rank, exchange.CorruptError(rank))
		}
	}
	g.CheckLeases(s)
	return nil
}

// admit checks a source's header against ours, and notes its number of tokens.
func admit(g *exchange.Group, s *exchange.Step, rank int) {
	source, from := &s.Sources[rank], &s.Ranks[rank]
	if source.Usable = source.Usable && from.Active; !source.Usable {
		return
	}
	switch header := *wire.At[wire.Header](from.Memory, from.View.Outbox[s.Area]); {
	case header.Tag != s.Tag:
		g.Refuse(s, rank, exchange.TagError(rank, header.Tag, g.Rank, s.Tag))
	case header.Placement != s.Placement.Hash:
		g.Refuse(s, rank, exchange.PlacementError(rank, g.Rank))
	case int(header.Tokens) > g.Layout.MaxTokens:
		g.Refuse(s, rank, exchange.CorruptError(rank))
	default:
		source.Tokens = int(header.Tokens)
	}
}
