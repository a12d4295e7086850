package combine

import (
	"slices"

	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

// streamBytes is the work from which returned rows are written past the cache. Only a peer reads them.
const streamBytes = 4 << 20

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
	for record := o.job.firstRecord + from; record < o.job.firstRecord+to; record++ {
		rows := o.slotRows(s, source, record)
		if s.Layout.Variant.Gradients {
			o.pushGradients(s, source, record)
		}
		switch {
		case s.Layout.Sums():
			o.sumSlots(own, record, rows)
		case source != o.rank || !s.OwnInPlace():
			o.returnRows(own, record, rows)
		}
	}
	own.forget(o.TopK)
}

// slotRows returns the row that each of a record's slots became, or -1.
func (o *onCPU) slotRows(s *exchange.Step, source, record int) []int32 {
	return wire.Slice[int32](o.private, o.Area[s.Area].SlotRows+4*(s.Sources[source].FirstRecord+record)*o.TopK, o.TopK)
}

// returnOrder returns a record's rows as they go back: each once, the last first, and no more than there is room for.
func (own *scratch) returnOrder(l *wire.Layout, rows []int32) []int32 {
	order := append(own.order[:0], rows...)
	slices.Sort(order)
	first, _ := slices.BinarySearch(order, 0)
	order = slices.Compact(order[first:])
	slices.Reverse(order)
	return order[:min(len(order), l.RecordRows())]
}

// returnRows puts a step's rows, which are to be FP8, under their own numbers, and a chunk's together in the share.
func (o *onCPU) returnRows(own *scratch, record int, rows []int32) {
	s := o.job.step
	l, stride := s.Layout, s.Layout.Output.Stride
	for taken, row := range own.returnOrder(l, rows) {
		switch at, output := record*l.RecordRows()+taken, values(l, s.Outputs.Host, int(row)); {
		case l.Variant.Along == wire.Step:
			o.quantize(l, o.window[l.Area[s.Area].Returns:], int(row), output, nil)
		case l.ReturnFP8:
			o.quantize(l, o.share(s.Area, o.job.source), at, output, nil)
		default:
			own.to[0] = &o.share(s.Area, o.job.source)[at*stride:][:stride][0]
			o.cpu.Scatter(own.to[:], s.Outputs.Host[int(row)*stride:][:stride], o.job.stream)
		}
	}
}

// quantize writes values as one of the FP8 rows that start some memory. next is the start of those to come, if known.
func (o *onCPU) quantize(l *wire.Layout, memory []byte, row int, from []uint16, next *uint16) {
	format := &l.Returned
	to := memory[row*format.Stride:][:format.Stride]
	o.cpu.Quantize(to[:format.PayloadBytes], wire.Slice[float32](to, format.ScalesAt, format.ScaleBytes/4), from, next, l.F16, false)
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
	o.quantize(l, share, record, own.row, nil)
}

func (o *onCPU) pushGradients(s *exchange.Step, source, record int) {
	to := wire.Slice[float32](o.group.Peers[source].TheirInbox, o.Area[s.Area].Gradients+4*record*o.TopK, o.TopK)
	for slot, row := range o.slotRows(s, source, record) {
		index := int(row)
		if o.PerToken {
			index = index*o.TopK + slot
		}
		if row >= 0 {
			to[slot] = *wire.At[float32](s.RowGradients.Host, 4*index)
		}
	}
}

func (o *onCPU) quantizeRuns(_, from, to int) {
	s, runs := o.job.step, o.job.runs
	for i := from; i < to; i++ {
		for row, end := int(runs[i].First), int(runs[i].First+runs[i].Rows); row < end; row++ {
			var next *uint16
			if row == end-1 && i+1 < len(runs) && runs[i+1].Rows > 0 {
				next = &values(s.Layout, s.Outputs.Host, int(runs[i+1].First))[0]
			}
			o.quantize(s.Layout, o.window[o.Area[s.Area].Returns:], row, values(s.Layout, s.Outputs.Host, row), next)
		}
	}
}
