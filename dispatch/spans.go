package dispatch

import (
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

// copies lists what a peer is sent if it does not map the window. It goes by what is staged for that peer.
type copies struct{ *wire.Layout }

func (c copies) Spans(spans *exchange.Spans, p *exchange.Session, area int, sent *exchange.Ahead) {
	c.rest(spans, p, area, sent.Records)
}

func (c copies) SpansAhead(spans *exchange.Spans, p *exchange.Session, area int, sent *exchange.Ahead, tokens int) {
	sent.Records = c.rows(spans, p, area, sent.Records, tokens)
}

// rest adds the header, counts and records, and the rows of the records from the given one on.
func (c copies) rest(spans *exchange.Spans, p *exchange.Session, area, record int) {
	at := &c.Area[area]
	header := wire.At[wire.Header](p.TheirInbox, at.Header)
	spans.AddStaged(at.Header, wire.HeaderBytes+4*int(header.Experts))
	spans.AddStaged(at.Records, 4*int(header.Records)*int(header.RecordWords))
	c.rows(spans, p, area, record, c.MaxTokens)
}

// rows adds the rows of the records from the given one on whose tokens are below end. It returns the next record.
func (c copies) rows(spans *exchange.Spans, p *exchange.Session, area, record, end int) int {
	at := &c.Area[area]
	header := wire.At[wire.Header](p.TheirInbox, at.Header)
	for stride := int(header.RowStride); stride > 0 && record < int(header.Records); record++ {
		token := int(*wire.At[uint32](p.TheirInbox, at.Records+4*record*int(header.RecordWords)))
		if token >= end {
			break
		}
		spans.AddRows(at.Outbox+token*stride, c.CopyView().Outbox[area]+token*stride, stride)
	}
	return record
}
