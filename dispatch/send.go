// Package dispatch brings each token to the experts that it names. Package ep calls it.
//
// The send half packs each token once into the rank's outbox, and signals. A token then crosses to another
// rank once, however many of that rank's experts want it: read in place if that rank maps the window, and
// otherwise sent to the same spot in its inbox. The receive half waits for every active rank, counts, and
// copies rows straight to their final places.
package dispatch

import (
	"slices"

	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

// chunkBytes of rows are packed before they are handed to the channels, which send them meanwhile.
const chunkBytes = 256 << 10

// Send is the send half. If it refuses the batch, nothing has been sent.
func Send(g *exchange.Group, s *exchange.Step) error {
	if g.Queue != nil {
		defer g.Wake()
		return g.Queue.DispatchSend(&s.Call)
	}
	if err := g.Host.Route(&s.HostStep); err != nil {
		return err
	}
	g.Begin(s)

	word, chunk := wire.Dispatch+s.Area, max(1, chunkBytes/g.Layout.RowStride)
	from := 0
	for ; from+chunk < s.Tokens; from += chunk {
		g.Host.Pack(&s.HostStep, from, from+chunk)
		for _, p := range g.Live() {
			if p.Sent() {
				p.Push(gatherRows(g.Spans(), g, p, s.Area, from, from+chunk), word)
			}
		}
	}
	g.Host.Pack(&s.HostStep, from, s.Tokens)
	for _, p := range g.Live() {
		spans := g.Spans()
		if p.Sent() {
			spans = gatherRows(gatherRoutes(spans, g, s.Area, s.Tokens), g, p, s.Area, from, s.Tokens)
		}
		p.Signal(spans, word, false)
	}
	return nil
}

// Gather lists all that a peer needs of a finished outbox.
func Gather(spans []link.Span, g *exchange.Group, p *exchange.Session, area int) []link.Span {
	tokens := min(int(wire.At[wire.Header](g.Window, g.Layout.Area[area].Outbox).Tokens), g.Layout.MaxTokens)
	return gatherRows(gatherRoutes(spans, g, area, tokens), g, p, area, 0, tokens)
}

func outboxSpan(l *wire.Layout, area, at, bytes int) link.Span {
	return link.Span{From: l.Area[area].Outbox + at, To: l.InboxView().Outbox[area] + at, Bytes: bytes}
}

func gatherRoutes(spans []link.Span, g *exchange.Group, area, tokens int) []link.Span {
	l := g.Layout
	spans = link.Append(spans, outboxSpan(l, area, 0, l.RoutesAt+4*tokens*l.TopK))
	if l.Local { // otherwise the weights are applied at home
		spans = link.Append(spans, outboxSpan(l, area, l.WeightsAt, 4*tokens*l.TopK))
	}
	return spans
}

func gatherRows(spans []link.Span, g *exchange.Group, p *exchange.Session, area, from, to int) []link.Span {
	l := g.Layout
	routes := wire.Slice[wire.Route](g.Window, l.Area[area].Outbox+l.RoutesAt, to*l.TopK)
	for token := from; token < to; token++ {
		if slices.ContainsFunc(routes[token*l.TopK:][:l.TopK], func(r wire.Route) bool { return r.Rank() == p.Rank }) {
			spans = link.Append(spans, outboxSpan(l, area, l.RowAt(token), l.RowStride))
		}
	}
	return spans
}
