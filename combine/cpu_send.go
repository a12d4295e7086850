package combine

import (
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

func (o *onCPU) Send(s *exchange.Step) error {
	g, l, word := o.group, s.Layout, wire.Combine+s.Area
	inOut := l.Direct() && l.Variant.Along == wire.Step // the returned rows are Out
	if sums(&s.Call) && inOut {
		o.copyOutputs(s, s.OutputsStay && s.Sources[o.rank].Usable)
	}
	for _, p := range g.Live() {
		source := &s.Sources[p.Rank]
		if source.Skipped {
			continue
		}
		withheld := s.Abandon || !source.Usable
		switch {
		case withheld || !sums(&s.Call):
		case p.Sent() && quantizesRuns(l):
			o.sendRuns(s, p)
		case !inOut && l.Direct() && p.SendsFromAnywhere():
			o.sendInPlace(s, p)
		default:
			sent := 0
			if !inOut {
				sent = o.returnTo(s, p)
			}
			if p.Sent() {
				o.rest(g.Spans(), p, s.Area, sent)
			}
		}
		p.Signal(word, withheld)
	}
	if own := &s.Sources[o.rank]; sums(&s.Call) && !inOut && own.Usable && !quantizesOwnLate(s) { // last, since nobody else waits for these
		o.makeReturns(s, o.rank, 0, own.Records)
	}
	return nil
}

// quantizesRuns reports whether the returned rows are a step's outputs, each in FP8 under its own number.
func quantizesRuns(l *wire.Layout) bool {
	return l.ReturnFP8 && !l.Sums() && l.Variant.Along == wire.Step
}

// quantizesOwnLate reports whether this rank's own rows are quantised as they are summed, and so stay in the cache.
func quantizesOwnLate(s *exchange.Step) bool { return s.OutputsStay && quantizesRuns(s.Layout) }

// sendRuns quantises a peer's rows, and gives them to the channels while they are still in the cache.
func (o *onCPU) sendRuns(s *exchange.Step, p *exchange.Session) {
	runs, spans, packed := o.runsOf(p, s.Area), o.group.Spans(), 0
	for enough := exchange.PieceRows(o.cpu.Threads(), o.Returned.Stride); len(runs) > 0; {
		count, rows := 0, 0
		for ; count < len(runs) && rows <= enough; count++ {
			rows += int(runs[count].Rows)
		}
		o.job.step, o.job.runs, runs = s, runs[:count], runs[count:]
		o.cpu.Split(o.runRange, count, 2*rows*o.Output.Stride/count)
		if packed = o.packRuns(spans, o.job.runs, s.Area, packed); len(runs) > 0 {
			p.Push(wire.Combine + s.Area)
		}
	}
	o.addRuns(spans, p, s.Area)
}

// sendInPlace gives the channels a chunk's rows where the caller has them.
func (o *onCPU) sendInPlace(s *exchange.Step, p *exchange.Session) {
	l, spans, records := s.Layout, o.group.Spans(), s.Sources[p.Rank].Records
	share, stride := o.CopyView().Share[s.Area], l.Output.Stride
	for record := range records {
		if l.Variant.Gradients {
			o.pushGradients(s, p.Rank, record)
		}
		for taken, row := range o.workers[0].returnOrder(l, o.slotRows(s, p.Rank, record)) {
			spans.AddRows(int(row)*stride, share+(record*l.RecordRows()+taken)*stride, stride)
		}
	}
	p.PushFrom(s.Outputs.Host, wire.Combine+s.Area)
	o.rest(spans, p, s.Area, records)
}

// returnTo makes a peer's rows, and returns the number of records whose rows it has already given the channels.
func (o *onCPU) returnTo(s *exchange.Step, p *exchange.Session) (sent int) {
	l, records := s.Layout, s.Sources[p.Rank].Records
	if p.Sent() {
		for piece := exchange.PieceRows(o.cpu.Threads(), l.Returned.Stride); sent+piece < records; sent += piece {
			o.makeReturns(s, p.Rank, sent, sent+piece)
			o.records(o.group.Spans(), p, s.Area, sent, sent+piece)
			p.Push(wire.Combine + s.Area)
		}
	}
	o.makeReturns(s, p.Rank, sent, records)
	return sent
}
