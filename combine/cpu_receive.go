package combine

import (
	"cmp"
	"context"
	"slices"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

func (o *onCPU) Receive(ctx context.Context, s *exchange.Step) (*exchange.Report, error) {
	g, l := o.group, s.Layout
	if err := g.Await(ctx, s, wire.Combine); err != nil {
		return nil, err
	}
	if s.Abandon {
		return g.Finish(s), nil
	}
	for rank := range s.Sources {
		s.Sources[rank].Usable = s.Sources[rank].Usable && g.Peers[rank].Active
	}
	if sums(&s.Call) {
		o.sumAll(s)
	}
	// Summing again after a revoked lease would add an addend twice, if it is Y itself.
	if !sums(&s.Call) || g.CheckLeases(s) {
		for i, slot := range o.slots(s) {
			if rank := slot.Route.Rank(); rank >= 0 && !s.Sources[rank].Usable {
				o.lose(i/l.TopK, rank)
			}
		}
	}
	if l.Variant.Gradients {
		o.takeGradients(s)
	}
	o.listLosses(s)
	return g.Finish(s), nil
}

func (o *onCPU) slots(s *exchange.Step) []wire.Slot {
	return wire.Slice[wire.Slot](s.Slots(device.Memory{Host: o.private}).Host, 0, s.Tokens*o.TopK)
}

// sumAll keeps the next chunk's rows moving meanwhile, if there may be one.
func (o *onCPU) sumAll(s *exchange.Step) {
	l, piece := s.Layout, s.Tokens
	if o.group.Sends() && l.Variant.Along != wire.Step {
		piece = exchange.PieceRows(o.cpu.Threads(), l.Output.Stride)
	}
	o.job.step = s
	for first := 0; first < s.Tokens; first += piece {
		if first > 0 {
			o.group.Progress()
		}
		o.job.firstToken = first
		o.cpu.Split(o.sumRange, min(piece, s.Tokens-first), (1+l.TopK)*l.Returned.Stride)
	}
}

func (o *onCPU) sumTokens(worker, from, to int) {
	slots, own := o.slots(o.job.step), &o.workers[worker]
	for token := o.job.firstToken + from; token < o.job.firstToken+to; token++ {
		o.sum(own, token, slots[token*o.TopK:][:o.TopK])
	}
	own.forget(o.TopK)
}

func (o *onCPU) sum(own *scratch, token int, slots []wire.Slot) {
	s := o.job.step
	l := s.Layout
	if l.Local { // one row from each rank, in rank order
		slots = append(own.slots[:0], slots...)
		slices.SortFunc(slots, func(a, b wire.Slot) int { return cmp.Compare(a.Route, b.Route) })
		slots = slices.CompactFunc(slots, func(a, b wire.Slot) bool { return a.Route.Rank() == b.Route.Rank() })
	}
	terms, codes, weights := own.terms[:0], own.codes[:0], own.weights[:0]
	for k, slot := range slots {
		row := o.returned(own, token, k, slot)
		switch {
		case row == nil:
			continue
		case l.Local:
			slot.Weight = 1
		case s.LateWeights.Host != nil:
			slot.Weight = *wire.At[float32](s.LateWeights.Host, 4*(token*l.TopK+k))
		}
		if weights = append(weights, slot.Weight); l.ReturnFP8 {
			codes = append(codes, &row[0])
		} else {
			terms = append(terms, wire.At[uint16](row, 0))
		}
	}

	y, addend := values(l, s.Y.Host, token), (*uint16)(nil)
	if s.Addend.Host != nil {
		addend = &values(l, s.Addend.Host, token)[0]
	}
	switch {
	case l.ReturnFP8:
		o.cpu.SumFP8(y, codes, l.Returned.ScalesAt, weights, addend, l.F16)
	case addend != nil:
		o.cpu.Sum(y, append(terms, addend), append(weights, 1), l.F16)
	default:
		o.cpu.Sum(y, terms, weights, l.F16)
	}
}

// returned gives the row for slot k, or nil if the slot is empty or lost.
func (o *onCPU) returned(own *scratch, token, k int, slot wire.Slot) []byte {
	s, rank := o.job.step, slot.Route.Rank()
	if rank < 0 || rank >= o.Ranks {
		return nil
	}
	if s.Sources[rank].Usable {
		memory, row := o.locate(s, slot)
		l, stride := s.Layout, s.Layout.Returned.Stride
		if row >= 0 && rank == o.rank && quantizesOwnLate(s) {
			own.ownRows = slices.Grow(own.ownRows[:0], l.TopK*stride)[:l.TopK*stride]
			o.quantize(l, own.ownRows, k, values(l, s.Outputs.Host, row), o.nextOwn(s, token*l.TopK+k))
			memory, row = own.ownRows, k
		}
		if row >= 0 && (row+1)*stride <= len(memory) {
			return memory[row*stride:][:stride]
		}
	}
	o.lose(token, rank)
	return nil
}

// nextOwn returns the start of this rank's output for the first of the next few slots that has one, or nil.
func (o *onCPU) nextOwn(s *exchange.Step, after int) *uint16 {
	slots := o.slots(s)
	for i := after + 1; !o.Local && i < min(len(slots), after+2*o.TopK); i++ {
		if slots[i].Route.Rank() != o.rank {
			continue
		}
		if _, row := o.locate(s, slots[i]); row >= 0 {
			return &values(s.Layout, s.Outputs.Host, row)[0]
		}
	}
	return nil
}

// locate returns the rows that a slot's is among, and its number there or -1.
func (o *onCPU) locate(s *exchange.Step, slot wire.Slot) (memory []byte, row int) {
	rank, along := slot.Route.Rank(), s.Layout.Variant.Along != wire.Step
	owner := &o.group.Peers[rank]
	switch {
	case rank == o.rank && s.OwnInPlace():
		memory = s.Outputs.Host
	case rank == o.rank && along:
		memory = o.share(s.Area, rank)
	case along:
		memory = owner.Rows[owner.View.Share[s.Area]:]
	default:
		memory = owner.Rows[owner.View.Returns[s.Area]:]
	}
	if along {
		return memory, int(slot.Index)
	}

	runs, run, index := o.Area[s.Area].Runs, wire.Run{Rows: uint32(owner.View.ReturnRows)}, slot.Record
	if o.PerToken {
		run = *wire.At[wire.Run](owner.Inbox, runs)
	} else if !o.Local {
		run, index = *wire.At[wire.Run](owner.Inbox, runs+wire.RunBytes*slot.Route.Expert()), slot.Index
	}
	if row = int(run.First) + int(index); index >= run.Rows || row >= owner.View.ReturnRows {
		return nil, -1
	}
	return memory, row
}

// lose may be called by several workers, each for tokens of its own.
func (o *onCPU) lose(token, rank int) {
	o.lostTokens[token] = true
	o.lostRanks[rank].Store(true)
	o.anyLost.Store(true)
}

func (o *onCPU) listLosses(s *exchange.Step) {
	if !o.anyLost.Load() {
		return
	}
	o.anyLost.Store(false)
	for token := range s.Tokens {
		if o.lostTokens[token] {
			o.lostTokens[token], s.LostTokens = false, append(s.LostTokens, s.FirstToken()+token)
		}
	}
	for rank := range o.lostRanks {
		if o.lostRanks[rank].Swap(false) {
			s.Sources[rank].Lost = true
		}
	}
}

func (o *onCPU) takeGradients(s *exchange.Step) {
	to := wire.Slice[float32](s.SlotGradients.Host, 0, s.Tokens*o.TopK)
	for i, slot := range o.slots(s) {
		to[i] = 0
		if rank := slot.Route.Rank(); rank >= 0 && s.Sources[rank].Usable {
			to[i] = *wire.At[float32](o.group.Peers[rank].Inbox, o.Area[s.Area].Gradients+4*(int(slot.Record)*o.TopK+i%o.TopK))
		}
	}
}
