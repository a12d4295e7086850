package combine

import (
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

// copies lists what a peer is sent if it does not map the window. It goes by the reply that the dispatch staged.
type copies struct {
	*wire.Layout
	rank int
}

func (c copies) Spans(spans *exchange.Spans, p *exchange.Session, area int, sent *exchange.Ahead) {
	if sent.Records == 0 || c.Sums() {
		c.rest(spans, p, area, sent.Records)
		return
	}
	runs, packed := c.runsOf(p, area), uint32(0)
	for i, run := range runs {
		sent.ReadyRows[i] = run.Rows
	}
	c.readyRows(spans, runs, area, sent)
	for i, run := range runs {
		runs[i].First, packed = packed, packed+run.Rows
	}
	c.addRuns(spans, p, area)
}

// SpansAhead relies on a source's rows for one expert being in the order of its records.
func (c copies) SpansAhead(spans *exchange.Spans, p *exchange.Session, area int, sent *exchange.Ahead, records int) {
	from, runs := sent.Records, c.runsOf(p, area)
	switch sent.Records = records; {
	case c.Sums():
		c.records(spans, p, area, from, records)
		return
	case c.PerToken:
		sent.ReadyRows[0] = uint32(records)
	default:
		for record := from; record < records; record++ {
			for _, target := range wire.Slice[wire.Target](p.Inbox, c.RecordAt(area, record)+4, c.TopK) {
				if expert := target.Expert(); expert < len(runs) {
					sent.ReadyRows[expert] = max(sent.ReadyRows[expert], uint32(target.Position())+1)
				}
			}
		}
	}
	c.readyRows(spans, runs, area, sent)
}

// readyRows adds the rows of each run that are in place and have not gone. They go where packRuns would put them.
func (c copies) readyRows(spans *exchange.Spans, runs []wire.Run, area int, sent *exchange.Ahead) {
	stride, packed := c.Returned.Stride, 0
	for i, run := range runs {
		from, to := int(sent.SentRows[i]), int(min(sent.ReadyRows[i], run.Rows))
		spans.AddRows(c.Area[area].Returns+(int(run.First)+from)*stride, c.CopyView().Returns[area]+(packed+from)*stride, (to-from)*stride)
		sent.SentRows[i], packed = uint32(to), packed+int(run.Rows)
	}
}

// rest adds all but the rows of the records before the given one, if rows go by record.
func (c copies) rest(spans *exchange.Spans, p *exchange.Session, area, record int) {
	at := &c.Area[area]
	reply := *wire.At[wire.Reply](p.TheirInbox, at.Reply)
	if reply.RowStride == 0 && !c.Sums() {
		c.packRuns(spans, c.runsOf(p, area), area, 0)
		c.addRuns(spans, p, area)
		return
	}
	c.records(spans, p, area, record, int(reply.Records))
	if reply.RowStride != 0 && reply.Gradients != 0 {
		spans.AddStaged(at.Gradients, 4*int(reply.Records)*c.TopK)
	}
}

func (c copies) runsOf(p *exchange.Session, area int) []wire.Run {
	at := &c.Area[area]
	return wire.Slice[wire.Run](p.TheirInbox, at.Runs, int(wire.At[wire.Reply](p.TheirInbox, at.Reply).Experts))
}

// packRuns puts a step's runs one after another in the peer's inbox from the given row on, and rewrites them to
// say so. It returns the next row.
func (c copies) packRuns(spans *exchange.Spans, runs []wire.Run, area, packed int) int {
	at, stride := &c.Area[area], c.Returned.Stride
	for i, run := range runs {
		if run.Rows > 0 {
			spans.AddRows(at.Returns+int(run.First)*stride, c.CopyView().Returns[area]+packed*stride, int(run.Rows)*stride)
			runs[i].First, packed = uint32(packed), packed+int(run.Rows)
		}
	}
	return packed
}

func (c copies) addRuns(spans *exchange.Spans, p *exchange.Session, area int) {
	spans.AddStaged(c.Area[area].Runs, wire.RunBytes*len(c.runsOf(p, area)))
}

// records adds the rows in the peer's share for its records from..to-1.
func (c copies) records(spans *exchange.Spans, p *exchange.Session, area, from, to int) {
	at, most := &c.Area[area], c.RecordRows()
	stride := int(wire.At[wire.Reply](p.TheirInbox, at.Reply).RowStride)
	if stride == 0 {
		stride = c.Returned.Stride
	}
	share := c.ShareAt(area, c.rank, p.Rank)
	for record := from; record < to; record++ {
		rows := 1
		if most > 1 { // a chunk of an exact combine, whose records have weights
			rows = min(most, wire.DistinctTargets(wire.Slice[wire.Target](p.Inbox, at.Records+4*(record*(1+2*c.TopK)+1), c.TopK)))
		}
		spans.AddRows(share+record*most*stride, c.CopyView().Share[area]+record*most*stride, rows*stride)
	}
}
