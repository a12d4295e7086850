package combine

import (
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

// copies lists what a peer is sent if it does not map the window. It goes by the reply that the dispatch staged.
type copies struct{ *wire.Layout }

// Spans packs the runs one after another in the peer's inbox, and rewrites them to say so.
func (c copies) Spans(spans *exchange.Spans, p *exchange.Session, area int) {
	at := &c.Area[area]
	reply := *wire.At[wire.Reply](p.TheirInbox, at.Reply)
	if c.Local {
		c.partials(spans, p.Rank, area, 0, int(reply.Records))
		return
	}
	runs, stride, packed := wire.Slice[wire.Run](p.TheirInbox, at.Runs, int(reply.Experts)), c.Returned.Stride, 0
	for i, run := range runs {
		if run.Rows > 0 {
			spans.AddRows(at.Out+int(run.First)*stride, c.CopyView().Returns[area]+packed*stride, int(run.Rows)*stride)
			runs[i].First, packed = uint32(packed), packed+int(run.Rows)
		}
	}
	spans.AddStaged(at.Runs, wire.RunBytes*len(runs))
}

// partials adds the sums for a source's records from..to-1.
func (c copies) partials(spans *exchange.Spans, source, area, from, to int) {
	stride := c.Returned.Stride
	spans.AddRows(c.PartialsAt(area, source)+from*stride, c.CopyView().Returns[area]+from*stride, (to-from)*stride)
}
