package combine

import (
	"sync/atomic"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

// onCPU runs both halves on the calling goroutine, which may share the rows with the engine's threads.
type onCPU struct {
	copies
	group           *exchange.Group
	cpu             device.CPU
	window, private []byte
	workers         []scratch

	// The work that is being split, and what it is about.
	copyRange, returnRange, runRange, sumRange func(worker, from, to int)
	job                                        struct {
		step                *exchange.Step
		spareOwn            bool // of the outputs to copy
		source, firstRecord int  // of the rows to return
		firstToken          int  // of those to sum
		stream              bool
		runs                []wire.Run
	}

	// What the sums have left out.
	lostTokens []bool
	lostRanks  []atomic.Bool
	anyLost    atomic.Bool
}

// scratch is a worker's own, so that a step allocates nothing.
type scratch struct {
	terms   [wire.MaxTopK + 1]*uint16
	codes   [wire.MaxTopK]*byte
	weights [wire.MaxTopK + 1]float32
	slots   [wire.MaxTopK]wire.Slot
	order   [wire.MaxTopK]int32
	to      [1]*byte
	row     []uint16 // a sum on its way to FP8
	ownRows []byte   // one token's, in FP8
}

// forget drops the pointers, which may be into the caller's memory.
func (s *scratch) forget(topK int) {
	clear(s.terms[:topK+1])
	clear(s.codes[:topK])
}

func newOnCPU(g *exchange.Group) *onCPU {
	l, cpu := g.Layout, g.Engine.(device.CPU)
	o := &onCPU{
		copies: copies{l, g.Rank}, group: g, cpu: cpu, window: g.Engine.Window().Host, private: g.Engine.Private().Host,
		workers: make([]scratch, cpu.Threads()), lostTokens: make([]bool, l.MaxTokens), lostRanks: make([]atomic.Bool, l.Ranks),
	}
	o.copyRange, o.returnRange, o.runRange, o.sumRange = o.copyExperts, o.returnRecords, o.quantizeRuns, o.sumTokens
	return o
}

// values returns one of the 16-bit rows that start some memory, having checked that all of it is there.
func values(l *wire.Layout, memory []byte, row int) []uint16 {
	return wire.Slice[uint16](memory, row*l.Output.Stride, l.Hidden)
}

// share returns where this rank puts a source's rows, if those go by record.
func (o *onCPU) share(area, source int) []byte {
	if o.StreamOnly && source == o.rank {
		return o.private[o.Area[area].OwnShare:]
	}
	return o.window[o.ShareAt(area, o.rank, source):]
}
