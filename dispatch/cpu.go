package dispatch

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

	slabRows [wire.MaxAreas]int // that the batched Sources were last marked for
	chunks   []int              // by rank: how many the call along routes exchanges with it

	// Scratch space, so that a step allocates nothing.
	positions []uint32 // by replica, in the order of ranks: the tokens so far
	records   []recordCursor
	tally     []uint32
	runs      []wire.Run
	workers   []scratch

	// The work that is being split, and what it is about.
	packRange, scatterRange func(worker, from, to int)
	job                     struct {
		step       *exchange.Step
		firstToken int
		source
		stream bool
	}
	corrupt atomic.Bool
}

type scratch struct {
	targets [wire.MaxTopK]wire.Target
	rows    [wire.MaxTopK]int32
	to      [wire.MaxTopK]*byte
}

// recordCursor is how far the records for one rank have got.
type recordCursor struct {
	count, lastToken int
	before           int // in earlier chunks
	sent             int // those whose rows the channels have been given
}

func newOnCPU(g *exchange.Group) *onCPU {
	l, cpu := g.Layout, g.Engine.(device.CPU)
	o := &onCPU{
		copies: copies{l}, group: g, cpu: cpu, window: g.Engine.Window().Host, private: g.Engine.Private().Host,
		chunks: make([]int, l.Ranks), records: make([]recordCursor, l.Ranks),
		tally: make([]uint32, l.MaxLocal), runs: make([]wire.Run, l.MaxLocal), workers: make([]scratch, cpu.Threads()),
	}
	o.packRange, o.scatterRange = o.packTokens, o.scatterRecords
	return o
}

func (o *onCPU) Extent(s *exchange.Step) (experts, rows int) {
	experts = len(s.Placement.Local)
	return experts, int(*wire.At[int32](o.private, o.Area[s.Area].Offsets+4*(o.OffsetCount(experts)-1)))
}

func (*onCPU) ReadRoutes(routes device.Memory, _ uintptr, _ bool) (wire.RoutesHead, bool, error) {
	return *wire.At[wire.RoutesHead](routes.Host, 0), true, nil
}

func (*onCPU) Begin(*exchange.Step) error    { return nil }
func (*onCPU) CanWait(uintptr) (bool, error) { return true, nil }
func (*onCPU) Captured(*exchange.Step) bool  { return false }
