package ep

import (
	"fmt"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

type stage uint8

const (
	free stage = iota
	dispatchSent
	received
	combineSent
)

// area is the state of one step in flight.
type area struct {
	*exchange.Step
	stage       stage
	rows        int // of the batch, valid or not
	placement   *Placement
	varied      *wire.Layout // room for the call's, if that is not the group's
	routes      Routes       // that the step keeps
	lateWeights bool         // they are still to come
	shown       bool         // the caller has had its Buffers
}

// end frees the area, and lets go of the caller's memory.
func (a *area) end() {
	a.Call = device.Call{Area: a.Area, Serial: a.Serial}
	a.stage, a.routes, a.shown = free, Routes{}, false
}

// holds reports whether the step is the one that is open in the area.
func (a *area) holds(serial uint64) bool { return a.Serial == serial && a.stage != free }

// freeArea returns the lowest, so that a captured step always has the same In and Out.
func (g *Group) freeArea() (*area, error) {
	if !g.open {
		return nil, errClosed
	}
	if err := g.inner.CheckQuorum(); err != nil {
		return nil, wrap(err)
	}
	for i := range g.areas {
		if g.areas[i].stage == free {
			return &g.areas[i], nil
		}
	}
	return nil, outOfOrder("%d steps are in flight and InFlight is %d: combine or abandon one first", len(g.areas), len(g.areas))
}

// vary gives a free area the layout of its next call.
func (g *Group) vary(a *area, variant wire.Variant) error {
	if a.Layout = g.inner.Layout; variant == a.Layout.Variant {
		return nil
	}
	a.Layout = a.varied
	return g.inner.Layout.Vary(a.varied, variant)
}

// checkSlab checks a caller's SlabRows. A rank's own tokens may all be for itself.
func (g *Group) checkSlab(slabRows, tokens int) error {
	switch {
	case slabRows == 0:
	case g.config.Layout != Batched:
		return fmt.Errorf("SlabRows is for the batched layout, but Layout is %v", g.config.Layout)
	case slabRows < tokens || slabRows > wire.MaxRanks*wire.MaxTokens:
		return fmt.Errorf("SlabRows is %d, outside %d..%d: it must hold at least this rank's own tokens", slabRows, tokens, wire.MaxRanks*wire.MaxTokens)
	}
	return nil
}
