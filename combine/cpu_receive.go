package combine

import (
	"cmp"
	"context"
	"slices"

	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

func (o *onCPU) Receive(ctx context.Context, s *exchange.Step) (*exchange.Report, error) {
	g := o.group
	if err := g.Await(ctx, s, wire.Combine); err != nil {
		return nil, err
	}
	if s.Abandon {
		return g.Finish(s), nil
	}
	for rank := range s.Sources {
		s.Sources[rank].Usable = s.Sources[rank].Usable && g.Peers[rank].Active
	}
	slots := wire.Slice[wire.Slot](o.private, o.Area[s.Area].Slots, s.Tokens*o.TopK)
	for token := range s.Tokens {
		o.sum(s, token, slots[token*o.TopK:][:o.TopK])
	}
	clear(o.terms[:]) // they may point into the caller's memory
	if g.CheckLeases(s) {
		o.markLost(s, slots) // summing again would add an addend twice, if it is Y itself
	}
	return g.Finish(s), nil
}

func (o *onCPU) sum(s *exchange.Step, token int, slots []wire.Slot) {
	if o.Local { // one row from each rank, in rank order
		var byRank [wire.MaxTopK]wire.Slot
		slots = append(byRank[:0], slots...)
		slices.SortFunc(slots, func(a, b wire.Slot) int { return cmp.Compare(a.Route, b.Route) })
		slots = slices.CompactFunc(slots, func(a, b wire.Slot) bool { return a.Route.Rank() == b.Route.Rank() })
		for i := range slots {
			slots[i].Weight = 1
		}
	}
	terms, weights := o.terms[:0], o.weights[:0]
	for _, slot := range slots {
		if output := o.output(s, token, slot); output != nil {
			terms, weights = append(terms, output), append(weights, slot.Weight)
		}
	}
	if s.Addend.Host != nil {
		terms, weights = append(terms, o.row(s.Addend.Host, 0, token)), append(weights, 1)
	}
	o.cpu.Sum(wire.Slice[uint16](s.Y.Host, token*o.Output.Stride, o.Hidden), terms, weights, o.F16)
}

// output returns where the row for a slot lies, or nil if the slot is empty or lost.
func (o *onCPU) output(s *exchange.Step, token int, slot wire.Slot) *uint16 {
	rank := slot.Route.Rank()
	if rank < 0 {
		return nil
	}
	if owner := &o.group.Peers[rank]; s.Sources[rank].Usable {
		run := wire.Run{Rows: uint32(owner.View.ReturnRows)}
		if !o.Local {
			run = *wire.At[wire.Run](owner.Inbox, o.Area[s.Area].Runs+wire.RunBytes*slot.Route.Expert())
		}
		switch row := int(run.First) + int(slot.Index); {
		case slot.Index >= run.Rows || row >= owner.View.ReturnRows:
		case rank == o.group.Rank && s.OutputsStay && !o.Local:
			return o.row(s.Outputs.Host, 0, row)
		default:
			return o.row(owner.Rows, owner.View.Returns[s.Area], row)
		}
	}
	s.Sources[rank].Lost = true
	if n := len(s.LostTokens); n == 0 || s.LostTokens[n-1] != token {
		s.LostTokens = append(s.LostTokens, token)
	}
	return nil
}

// markLost lists the lost tokens afresh, after more sources have turned out to be unusable.
func (o *onCPU) markLost(s *exchange.Step, slots []wire.Slot) {
	before := s.LostTokens
	s.LostTokens = nil
	for i, slot := range slots {
		o.output(s, i/o.TopK, slot)
	}
	s.LostTokens = slices.Compact(slices.Sorted(slices.Values(append(before, s.LostTokens...))))
}
