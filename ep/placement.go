package ep

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/epmesh/epmesh/ep/internal/balance"
	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/wire"
)

// Table lists, for each expert, the ranks that hold it. Tokens are spread evenly over the replicas of an
// expert that are on active ranks, in a way that depends only on the token's rank and position.
// [Config.PreferLocal] keeps them on their own rank where it can.
type Table [][]int

// SpreadTable places experts on ranks in consecutive blocks, of which the first are one longer if need be.
// Further replicas of an expert go to the ranks that follow.
func SpreadTable(experts int, ranks []int, replicas int) Table {
	return balance.Spread(experts, ranks, replicas)
}

// PlanTable places experts so that ranks get equal loads, given the tokens that each expert has had on
// all ranks together. The busiest experts get the spare slots as replicas. Every rank ends up with at most
// (experts + spare) / ranks experts, rounded up. The same arguments give the same table everywhere.
func PlanTable(counts []uint64, ranks []int, spare int) (Table, error) {
	signed := make([]int64, len(counts))
	for expert, count := range counts {
		signed[expert] = int64(count)
	}
	table, err := balance.Plan(signed, ranks, spare)
	if err != nil {
		return nil, badInput(err)
	}
	return table, nil
}

// Placement is a table in a group's memory. Each layer may have its own. Ranks that use different tables
// in a step get channels.ErrMismatch, and exchange no rows. A placement lasts as long as its group.
type Placement struct {
	group *Group
	inner device.Placement

	counting  sync.Mutex
	rowsAtSet []uint64
}

// Placement returns the placement of the batches that name none.
func (g *Group) Placement() *Placement { return g.placement }

// NewPlacement adds a placement to the group. On a GPU it allocates, so call it before serving.
func (g *Group) NewPlacement(table Table) (*Placement, error) {
	p := &Placement{group: g}
	if err := p.Set(table, 0); err != nil {
		return nil, err
	}
	g.life.Lock()
	defer g.life.Unlock()
	g.placements = append(g.placements, p)
	return p, nil
}

// ExpertRows returns, for every expert, the rows that it has received on this rank in steps with this
// placement. The sum over all ranks is what [PlanTable] wants. It may be called at any time.
func (p *Placement) ExpertRows() ([]uint64, error) {
	if p == nil || p.group == nil {
		return nil, errForeignPlacement
	}
	g := p.group
	g.life.RLock()
	defer g.life.RUnlock()
	if !g.open {
		return nil, errClosed
	}
	rows, err := g.inner.Engine.ExpertRows(p.inner.Rows)
	return rows, wrap(err)
}

// Load is ExpertRows since the last [Placement.Set], and so the load under the table in use.
func (p *Placement) Load() ([]uint64, error) {
	if p == nil {
		return nil, errForeignPlacement
	}
	p.counting.Lock()
	defer p.counting.Unlock()
	rows, err := p.ExpertRows()
	if err != nil {
		return nil, err
	}
	for expert, before := range p.rowsAtSet {
		rows[expert] -= before
	}
	return rows, nil
}

var errForeignPlacement = badInput(errors.New("the placement is not from a group"))

// Set replaces the table. On a GPU it first waits for the stream, and graphs that were captured
// with this placement follow the change. On a CPU the stream is ignored.
func (p *Placement) Set(table Table, stream Stream) error {
	if p == nil || p.group == nil {
		return errForeignPlacement
	}
	g := p.group
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.open {
		return errClosed
	}
	if slices.ContainsFunc(g.areas, func(a area) bool { return a.stage != free && a.placement == p }) {
		return outOfOrder("a step in flight uses this placement: combine or abandon it first")
	}
	l := g.inner.Layout
	checked, err := wire.NewPlacement(table, l.Experts, l.Ranks, g.inner.Rank)
	if err != nil {
		return badInput(err)
	}
	for rank, held := range checked.Held {
		// Ranks that joined at different times may have different defaults, and each checks its own.
		if held > l.MaxLocal && (rank == g.inner.Rank || g.config.MaxLocalExperts != 0 || len(checked.Replicas) > l.MaxReplicas()) {
			return badInput(fmt.Errorf("placement gives rank %d %d experts but MaxLocalExperts is %d: open the group with more", rank, held, l.MaxLocal))
		}
	}
	if err := g.inner.Engine.Place(&p.inner, checked, uintptr(stream)); err != nil {
		return wrap(err)
	}
	p.counting.Lock()
	defer p.counting.Unlock()
	p.rowsAtSet, err = g.inner.Engine.ExpertRows(p.inner.Rows)
	return wrap(err)
}

// Table returns a copy of the table, with each expert's ranks in order.
func (p *Placement) Table() Table {
	if p == nil || p.group == nil {
		return nil
	}
	p.group.mu.Lock()
	defer p.group.mu.Unlock()
	table := make(Table, p.group.config.Experts)
	for expert := range table {
		for _, replica := range p.inner.Of(expert) {
			table[expert] = append(table[expert], replica.Rank())
		}
	}
	return table
}

// Local returns this rank's experts in order, which is their order in a step's In and Counts.
func (p *Placement) Local() []int {
	if p == nil || p.group == nil {
		return nil
	}
	p.group.mu.Lock()
	defer p.group.mu.Unlock()
	return slices.Clone(p.inner.Local)
}
