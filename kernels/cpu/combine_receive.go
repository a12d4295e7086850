package cpu

import (
	"slices"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/wire"
)

func (e *engine) Sum(s *device.HostStep) {
	routes, given := e.outbox(s, e.rank, s.Tokens)
	var byRank [wire.MaxTopK]wire.Route
	for token := range s.Tokens {
		base := token * e.TopK
		own := routes[base : base+e.TopK]
		if e.Local { // one row from each rank, in rank order
			own = append(byRank[:0], own...)
			slices.Sort(own)
			own = slices.CompactFunc(own, func(a, b wire.Route) bool { return a.Rank() == b.Rank() })
		}
		terms, weights := e.terms[:0], e.weights[:0]
		for slot, route := range own {
			output := e.output(s, token, route)
			if output == nil {
				continue
			}
			weight := float32(1)
			if !e.Local {
				weight = given[base+slot]
			}
			terms, weights = append(terms, output), append(weights, weight)
		}
		if s.Addend.Host != nil {
			terms, weights = append(terms, e.row(s.Addend.Host, 0, token)), append(weights, 1)
		}
		sumRows(wire.Slice[uint16](s.Y.Host, token*e.OutBytes, e.Hidden), terms, weights, e.F16)
	}
	clear(e.terms[:]) // one may point into the caller's memory
}

// output returns where the row for a route lies, or nil if the slot is empty or lost.
func (e *engine) output(s *device.HostStep, token int, route wire.Route) *uint16 {
	if route < 0 {
		return nil
	}
	if owner := &s.Ranks[route.Rank()]; s.Sources[route.Rank()].Usable {
		row := token
		if !e.Local {
			row = token*e.TopK + route.Slot()
		}
		if owner.View.Indexed {
			row = int(*wire.At[int32](owner.Memory, owner.View.SlotRows[s.Area]+4*row))
		}
		if row >= 0 && row < owner.View.ReturnRows {
			return e.row(owner.Memory, owner.View.Returns[s.Area], row)
		}
	}
	s.Sources[route.Rank()].Lost = true
	if n := len(s.LostTokens); n == 0 || s.LostTokens[n-1] != token {
		s.LostTokens = append(s.LostTokens, token)
	}
	return nil
}

func (e *engine) MarkLost(s *device.HostStep) {
	before := s.LostTokens
	s.LostTokens = nil
	routes, _ := e.outbox(s, e.rank, s.Tokens)
	for slot, route := range routes {
		e.output(s, slot/e.TopK, route)
	}
	s.LostTokens = slices.Compact(slices.Sorted(slices.Values(append(before, s.LostTokens...))))
}
