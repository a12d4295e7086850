package dispatch

import (
	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

// onCPU runs both halves on the calling goroutine.
type onCPU struct {
	copies
	group           *exchange.Group
	cpu             device.CPU
	window, private []byte

	// Scratch space, so that a step allocates nothing.
	positions []uint32 // by replica, in the order of ranks: the tokens so far
	records   []recordCursor
	tally     []uint32
	runs      []wire.Run
	rows      [wire.MaxTopK]int32
	targets   [wire.MaxTopK]*byte
}

// recordCursor is how far the records for one rank have got.
type recordCursor struct {
	count, lastToken int
	sent             int // those whose rows the channels have been given
}

func newOnCPU(g *exchange.Group) *onCPU {
	l := g.Layout
	o := &onCPU{
		copies: copies{l}, group: g, cpu: g.Engine.(device.CPU), window: g.Engine.Window().Host, private: g.Engine.Private().Host,
		records: make([]recordCursor, l.Ranks), tally: make([]uint32, l.MaxLocal), runs: make([]wire.Run, l.MaxLocal),
	}
	if l.Batched { // every row is in view, not only those of the step
		for area := range l.Areas {
			blank(o.sources(area))
		}
	}
	return o
}

func (o *onCPU) Extent(s *exchange.Step) (experts, rows int) {
	return len(s.Placement.Local), int(*wire.At[int32](o.private, o.Area[s.Area].Offsets+4*o.MaxLocal))
}

func (*onCPU) Captured(*exchange.Step) bool { return false }
