// Package combine brings the experts' outputs back to their tokens, and sums them. Package ep calls it.
//
// In the exact combine the send half only signals that Out is ready: a source that maps the window reads
// each of its rows there, and any other is sent them. In the local combine the send half first sums each
// token's outputs on this rank into one row. The receive half waits for every active rank, then reads each
// row once.
package combine

import (
	"slices"

	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

// chunkBytes of partial sums are made before they are handed to the channels, which send them meanwhile.
const chunkBytes = 256 << 10

// CopyOutputs copies the outputs from the caller's own buffer to Out.
func CopyOutputs(g *exchange.Group, s *exchange.Step) error {
	if g.Queue != nil {
		return g.Queue.CopyOutputs(&s.Call)
	}
	g.Host.CopyOutputs(&s.HostStep)
	return nil
}

// Send is the send half.
func Send(g *exchange.Group, s *exchange.Step) error {
	if g.Queue != nil {
		defer g.Wake()
		return g.Queue.CombineSend(&s.Call)
	}
	word := wire.Combine + s.Area
	for _, p := range g.Live() {
		source := s.Sources[p.Rank]
		if s.Abandon || !source.Usable {
			p.Signal(g.Spans(), word, true)
			continue
		}
		from := 0
		if g.Layout.Local {
			from = sumFor(g, s, p, source.Tokens)
		}
		spans := g.Spans()
		if p.Sent() {
			spans = gatherRows(spans, g, p, s.Area, from, source.Tokens)
		}
		p.Signal(spans, word, false)
	}
	if g.Layout.Local && !s.Abandon { // last, since nobody else waits for these
		g.Host.SumLocal(&s.HostStep, g.Rank, 0, s.Sources[g.Rank].Tokens)
	}
	return nil
}

// sumFor makes a source's partial sums, and returns how many it has already sent.
func sumFor(g *exchange.Group, s *exchange.Step, p *exchange.Session, tokens int) (from int) {
	for chunk := max(1, chunkBytes/g.Layout.OutBytes); p.Sent() && from+chunk < tokens; from += chunk {
		g.Host.SumLocal(&s.HostStep, p.Rank, from, from+chunk)
		p.Push(gatherRows(g.Spans(), g, p, s.Area, from, from+chunk), wire.Combine+s.Area)
	}
	g.Host.SumLocal(&s.HostStep, p.Rank, from, tokens)
	return from
}

// Gather lists all the finished rows that go back to a peer.
func Gather(spans []link.Span, g *exchange.Group, p *exchange.Session, area int) []link.Span {
	tokens := min(int(wire.At[wire.Header](p.Memory, p.View.Outbox[area]).Tokens), g.Layout.MaxTokens)
	return gatherRows(spans, g, p, area, 0, tokens)
}

func gatherRows(spans []link.Span, g *exchange.Group, p *exchange.Session, area, from, to int) []link.Span {
	l := g.Layout
	rows := wire.Slice[int32](g.Window, l.SlotRowsAt(area, p.Rank), to*l.TopK)
	returns, size := l.InboxView().Returns[area], l.OutBytes
	if l.Local {
		partials := l.PartialsAt(area, p.Rank)
		for token := from; token < to; token++ {
			if slices.Max(rows[token*l.TopK:][:l.TopK]) >= 0 {
				spans = link.Append(spans, link.Span{From: partials + token*size, To: returns + token*size, Bytes: size})
			}
		}
		return spans
	}
	for slot := from * l.TopK; slot < to*l.TopK; slot++ {
		if row := int(rows[slot]); row >= 0 && row < l.Capacity {
			spans = link.Append(spans, link.Span{From: l.Area[area].Out + row*size, To: returns + slot*size, Bytes: size})
		}
	}
	return spans
}
