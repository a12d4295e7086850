package combine

import (
	"slices"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

// chunkBytes of rows are made before they are handed to the channels, which send them meanwhile.
const chunkBytes = 256 << 10

// streamBytes is the work from which returned rows are written past the cache. Only a peer reads them.
const streamBytes = 4 << 20

func (o *onCPU) CopyOutputs(s *exchange.Step) error {
	o.copyOutputs(s, false)
	return nil
}

// copyOutputs copies the rows in use to Out, unless they are there. It may spare this rank's own.
func (o *onCPU) copyOutputs(s *exchange.Step, spareOwn bool) {
	area := &o.Area[s.Area]
	if s.Outputs.Start() == (device.Memory{Host: o.window[area.Out:]}).Start() {
		return
	}
	parts := o.OffsetCount(len(s.Placement.Local)) - 1
	o.job.step, o.job.spareOwn = s, spareOwn
	o.cpu.Split(o.copyRange, parts, 2*len(s.Outputs.Host)/max(1, parts))
}

// copyExperts takes sources instead in the per-token layout.
func (o *onCPU) copyExperts(_, from, to int) {
	s := o.job.step
	area, stride := &o.Area[s.Area], o.Output.Stride
	move := func(first, end uint32) {
		if first < end {
			copy(o.window[area.Out+int(first)*stride:], s.Outputs.Host[int(first)*stride:int(end)*stride])
		}
	}
	offsets := wire.Slice[uint32](o.private, area.Offsets, to+1)
	for part := from; part < to; part++ {
		first := offsets[part]
		if o.PerToken {
			if part != o.rank || !o.job.spareOwn {
				move(first, offsets[part+1])
			}
			continue
		}
		end := first + *wire.At[uint32](o.private, area.Counts+4*part)
		if o.job.spareOwn {
			own := wire.At[wire.Run](o.group.Peers[o.rank].Inbox, area.Runs+wire.RunBytes*part)
			move(first, own.First)
			first = own.First + own.Rows
		}
		move(first, end)
	}
}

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
	for enough := o.cpu.Threads() * chunkBytes / o.Returned.Stride; len(runs) > 0; {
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

func (o *onCPU) quantizeRuns(_, from, to int) {
	s := o.job.step
	for _, run := range o.job.runs[from:to] {
		for row := int(run.First); row < int(run.First+run.Rows); row++ {
			o.putRow(s.Layout, o.window[o.Area[s.Area].Returns:], row, values(s.Layout, s.Outputs.Host, row))
		}
	}
}

// returnTo makes a peer's rows, and returns the number of records whose rows it has already given the channels.
func (o *onCPU) returnTo(s *exchange.Step, p *exchange.Session) (sent int) {
	l, records := s.Layout, s.Sources[p.Rank].Records
	if p.Sent() && (l.Sums() || l.Variant.Along != wire.Step) {
		for chunk := max(1, o.cpu.Threads()*chunkBytes/l.Returned.Stride); sent+chunk < records; sent += chunk {
			o.makeReturns(s, p.Rank, sent, sent+chunk)
			o.records(o.group.Spans(), p, s.Area, sent, sent+chunk)
			p.Push(wire.Combine + s.Area)
		}
	}
	o.makeReturns(s, p.Rank, sent, records)
	return sent
}

// makeReturns copies, quantises or sums the outputs for a source's records from..to-1.
func (o *onCPU) makeReturns(s *exchange.Step, source, from, to int) {
	o.job.step, o.job.source, o.job.firstRecord = s, source, from
	recordBytes := (1 + s.Layout.RecordRows()) * s.Layout.Output.Stride
	o.job.stream = (to-from)*recordBytes >= streamBytes
	if o.cpu.Split(o.returnRange, to-from, recordBytes); o.job.stream {
		o.cpu.FenceStreams()
	}
}

func (o *onCPU) returnRecords(worker, from, to int) {
	s, source, own := o.job.step, o.job.source, &o.workers[worker]
	l, area := s.Layout, &o.Area[s.Area]
	for record := o.job.firstRecord + from; record < o.job.firstRecord+to; record++ {
		rows := wire.Slice[int32](o.private, area.SlotRows+4*(s.Sources[source].FirstRecord+record)*l.TopK, l.TopK)
		if l.Variant.Gradients {
			o.pushGradients(record, rows)
		}
		switch {
		case l.Sums():
			o.sumSlots(own, record, rows)
		case source != o.rank || !s.OwnInPlace():
			o.returnRows(own, record, rows)
		}
	}
	own.forget(o.TopK)
}

// returnRows puts a step's rows under their own numbers, and a chunk's together, the last row first.
func (o *onCPU) returnRows(own *scratch, record int, rows []int32) {
	s := o.job.step
	l := s.Layout
	var sorted [wire.MaxTopK]int32
	distinct := append(sorted[:0], rows...)
	slices.Sort(distinct)
	distinct = slices.Compact(distinct)
	for taken := 0; taken < len(distinct) && distinct[len(distinct)-1-taken] >= 0; taken++ {
		row := int(distinct[len(distinct)-1-taken])
		switch at, stride := record*l.RecordRows()+taken, l.Output.Stride; {
		case l.Variant.Along == wire.Step:
			o.putRow(l, o.window[l.Area[s.Area].Returns:], row, values(l, s.Outputs.Host, row))
		case taken >= l.RecordRows():
		case l.ReturnFP8:
			o.putRow(l, o.share(s.Area, o.job.source), at, values(l, s.Outputs.Host, row))
		default:
			own.codes[0] = &o.share(s.Area, o.job.source)[at*stride:][:stride][0]
			o.cpu.Scatter(own.codes[:1], s.Outputs.Host[row*stride:][:stride], o.job.stream)
		}
	}
}

// putRow writes values as one of the returned rows that start some memory.
func (o *onCPU) putRow(l *wire.Layout, memory []byte, row int, from []uint16) {
	if !l.ReturnFP8 {
		copy(values(l, memory, row), from)
		return
	}
	format := &l.Returned
	to := memory[row*format.Stride:][:format.Stride]
	o.cpu.Quantize(to[:format.PayloadBytes], wire.Slice[float32](to, format.ScalesAt, format.ScaleBytes/4), from, l.F16, false)
}

// sumSlots is the local combine: it sums one token's slots on this rank into one row.
func (o *onCPU) sumSlots(own *scratch, record int, rows []int32) {
	s, share := o.job.step, o.share(o.job.step.Area, o.job.source)
	l := s.Layout
	given := wire.Slice[float32](o.group.Peers[o.job.source].Inbox, l.RecordAt(s.Area, record)+4*(1+l.TopK), l.TopK)
	terms, weights := own.terms[:0], own.weights[:0]
	for slot, row := range rows {
		if row >= 0 {
			terms, weights = append(terms, &values(l, s.Outputs.Host, int(row))[0]), append(weights, given[slot])
		}
	}
	if !l.ReturnFP8 {
		o.cpu.Sum(values(l, share, record), terms, weights, l.F16)
		return
	}
	own.row = slices.Grow(own.row[:0], l.Hidden)[:l.Hidden]
	o.cpu.Sum(own.row, terms, weights, l.F16)
	o.putRow(l, share, record, own.row)
}

func (o *onCPU) pushGradients(record int, rows []int32) {
	s := o.job.step
	to := wire.Slice[float32](o.group.Peers[o.job.source].TheirInbox, o.Area[s.Area].Gradients+4*record*o.TopK, o.TopK)
	for slot, row := range rows {
		index := int(row)
		if o.PerToken {
			index = index*o.TopK + slot
		}
		if row >= 0 {
			to[slot] = *wire.At[float32](s.RowGradients.Host, 4*index)
		}
	}
}
