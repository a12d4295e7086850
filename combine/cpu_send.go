package combine

import (
	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

// chunkBytes of partial sums are made before they are handed to the channels, which send them meanwhile.
const chunkBytes = 256 << 10

// onCPU runs both halves on the calling goroutine.
type onCPU struct {
	copies
	group           *exchange.Group
	cpu             device.CPU
	window, private []byte

	// Scratch space, so that a step allocates nothing.
	terms   [wire.MaxTopK + 1]*uint16
	weights [wire.MaxTopK + 1]float32
}

// row returns the start of one of the 16-bit rows at an offset, having checked that all of it is there.
func (o *onCPU) row(memory []byte, at, row int) *uint16 {
	return &wire.Slice[uint16](memory, at+row*o.Output.Stride, o.Hidden)[0]
}

func (o *onCPU) CopyOutputs(s *exchange.Step) error {
	o.copyOutputs(s, nil)
	return nil
}

// copyOutputs leaves out a run of each expert's rows, unless spared is nil.
func (o *onCPU) copyOutputs(s *exchange.Step, spared []wire.Run) {
	area, stride := &o.Area[s.Area], o.Output.Stride
	out := o.window[area.Out:]
	if s.Outputs.Start() == (device.Memory{Host: out}).Start() {
		return
	}
	move := func(from, to uint32) {
		if from < to {
			copy(out[int(from)*stride:], s.Outputs.Host[int(from)*stride:int(to)*stride])
		}
	}
	offsets := wire.Slice[uint32](o.private, area.Offsets, o.MaxLocal)
	for expert, count := range wire.Slice[uint32](o.private, area.Counts, len(s.Placement.Local)) {
		first, end := offsets[expert], offsets[expert]+count
		if spared != nil {
			move(first, spared[expert].First)
			first = spared[expert].First + spared[expert].Rows
		}
		move(first, end)
	}
}

func (o *onCPU) Send(s *exchange.Step) error {
	g, word := o.group, wire.Combine+s.Area
	if !s.Abandon && !o.Local {
		var own []wire.Run
		if s.OutputsStay {
			own = wire.Slice[wire.Run](g.Peers[g.Rank].Inbox, o.Area[s.Area].Runs, len(s.Placement.Local))
		}
		o.copyOutputs(s, own)
	}
	for _, p := range g.Live() {
		withheld := s.Abandon || !s.Sources[p.Rank].Usable
		switch {
		case withheld:
		case o.Local:
			o.sumFor(s, p)
		case p.Sent():
			o.Spans(g.Spans(), p, s.Area)
		}
		p.Signal(word, withheld)
	}
	if o.Local && !s.Abandon { // last, since nobody else waits for these
		o.sumRecords(s, g.Rank, 0, s.Sources[g.Rank].Records)
	}
	clear(o.terms[:]) // they may point into the caller's memory
	return nil
}

// sumFor makes a peer's partial sums. If it is sent copies, the last of them are left in the group's spans.
func (o *onCPU) sumFor(s *exchange.Step, p *exchange.Session) {
	records := s.Sources[p.Rank].Records
	if !p.Sent() {
		o.sumRecords(s, p.Rank, 0, records)
		return
	}
	chunk := max(1, chunkBytes/o.Returned.Stride)
	for from := 0; from < records; from += chunk {
		if from > 0 {
			p.Push(wire.Combine + s.Area)
		}
		to := min(from+chunk, records)
		o.sumRecords(s, p.Rank, from, to)
		o.partials(o.group.Spans(), p.Rank, s.Area, from, to)
	}
}

// sumRecords writes the local combine's partial sums for a source's records from..to-1.
func (o *onCPU) sumRecords(s *exchange.Step, rank, from, to int) {
	for record := from; record < to; record++ {
		rows := wire.Slice[int32](o.private, o.Area[s.Area].SlotRows+4*(s.Sources[rank].FirstRecord+record)*o.TopK, o.TopK)
		given := wire.Slice[float32](o.group.Peers[rank].Inbox, o.RecordAt(s.Area, record)+4*(1+o.TopK), o.TopK)
		terms, weights := o.terms[:0], o.weights[:0]
		for slot, row := range rows {
			if row >= 0 {
				terms, weights = append(terms, o.row(s.Outputs.Host, 0, int(row))), append(weights, given[slot])
			}
		}
		o.cpu.Sum(wire.Slice[uint16](o.window, o.PartialsAt(s.Area, rank)+record*o.Returned.Stride, o.Hidden), terms, weights, o.F16)
	}
}
