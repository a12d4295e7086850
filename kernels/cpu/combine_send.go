package cpu

import (
	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/wire"
)

func (e *engine) CopyOutputs(s *device.HostStep) {
	area := &e.Area[s.Area]
	offsets := wire.Slice[int32](e.private, area.Offsets, e.MaxLocal)
	for expert, count := range wire.Slice[int32](e.private, area.Counts, e.MaxLocal) {
		if count > 0 { // the caller's tensor has no room for spare experts
			at := int(offsets[expert]) * e.OutBytes
			copy(e.window[area.Out+at:], s.Outputs.Host[at:][:int(count)*e.OutBytes])
		}
	}
}

func (e *engine) SumLocal(s *device.HostStep, source, from, to int) {
	routes, given := e.outbox(s, source, to)
	slotRows := e.slotRows(s.Area, source, to)
	for token := from; token < to; token++ {
		base := token * e.TopK
		terms, weights := e.terms[:0], e.weights[:0]
		for slot, route := range routes[base : base+e.TopK] {
			if route.Rank() != e.rank || route.Slot() >= e.TopK {
				continue
			}
			if row := int(slotRows[base+route.Slot()]); row >= 0 {
				terms = append(terms, e.row(e.window, e.Area[s.Area].Out, row))
				weights = append(weights, given[base+slot])
			}
		}
		if len(terms) > 0 {
			sumRows(wire.Slice[uint16](e.window, e.PartialsAt(s.Area, source)+token*e.OutBytes, e.Hidden), terms, weights, e.F16)
		}
	}
}

// row returns the start of one of the 16-bit rows at an offset, having checked that all of it is there.
func (e *engine) row(memory []byte, at, row int) *uint16 {
	return &wire.Slice[uint16](memory, at+row*e.OutBytes, e.Hidden)[0]
}
