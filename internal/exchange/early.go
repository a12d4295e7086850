package exchange

import (
	"sync/atomic"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/wire"
)

// Ahead is how much of a send half has gone to one peer before the signal. It starts each half as zeros.
type Ahead struct {
	Records int
	// For a combine that returns runs: how many rows of each run are in place, and how many of those have gone.
	ReadyRows, SentRows []uint32
}

// early follows the send halves of one word, whose kernels stamp rows as they finish them.
type early struct {
	Ahead
	announced *atomic.Uint64  // the stamp of the latest half whose rows may go early
	stamps    []atomic.Uint64 // by token or record
	signalled uint64          // the stamp of the last half that has gone whole
	ready     int             // how many of the stamps, from the first on, are the present half's
}

func (p *Session) watchStamps(gpu device.GPU) {
	l, announced := p.g.Layout, wire.At[wire.Line](p.TheirInbox, wire.AnnouncedAt)
	for area := range l.Areas {
		dispatch, combine := wire.Dispatch+area, wire.Combine+area
		p.early[dispatch] = early{announced: &announced[dispatch], stamps: gpu.Stamps(area, p.g.Rank)}
		p.early[combine] = early{
			announced: &announced[combine], stamps: gpu.Stamps(area, p.Rank),
			Ahead: Ahead{ReadyRows: make([]uint32, l.MaxLocal), SentRows: make([]uint32, l.MaxLocal)},
		}
	}
}

// advance reports whether a running half has more rows in place than at the last call.
func (e *early) advance() bool {
	stamp, before := e.announced.Load(), e.ready
	for stamp != e.signalled && e.ready < len(e.stamps) && e.stamps[e.ready].Load() == stamp {
		e.ready++
	}
	return e.ready > before
}

// finish comes before the half's signal is sent. Until the peer has that, no later half can announce itself.
func (e *early) finish() {
	e.signalled, e.ready, e.Records = e.announced.Load(), 0, 0
	clear(e.ReadyRows)
	clear(e.SentRows)
}
