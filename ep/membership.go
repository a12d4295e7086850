package ep

import (
	"context"
	"errors"
	"fmt"
	"slices"
)

// betweenSteps locks the group for a call that may not come inside a step.
func (g *Group) betweenSteps(call string, ranks ...int) (err error) {
	g.mu.Lock()
	switch bad := g.mesh.CheckRanks(ranks...); {
	case !g.open:
		err = errClosed
	case bad != nil:
		err = badInput(bad)
	case slices.ContainsFunc(g.areas, func(a area) bool { return a.stage != free }):
		err = outOfOrder("%s was called with a step in flight: combine or abandon it first", call)
	}
	if err != nil {
		g.mu.Unlock()
	}
	return err
}

// Active returns the ranks that steps now wait for, in order and with this one. After Close it returns nil.
func (g *Group) Active() []int {
	g.life.RLock()
	defer g.life.RUnlock()
	if !g.open {
		return nil
	}
	return g.inner.Active()
}

// Activate lets ranks take part in steps: new ones, masked ones, or new incarnations of failed ones. Each
// of them must name this rank in its own Activate, or be in [Open]. This rank's own number is ignored.
// If some cannot be activated the others still are, and the error is a [*PartialError].
// The placement stays as it is. A context that ends midway fails only this call, here and on those ranks.
//
// If an active rank has gone into [Group.Agree] instead, the reason is [ErrAgreeing], on the newcomers too:
// agree, and then activate them again.
//
// Like Mask, Barrier and Agree, it is for between steps; on a GPU, synchronise their streams first.
// Addresses and captured graphs stay valid.
func (g *Group) Activate(ctx context.Context, ranks ...int) error {
	if err := g.betweenSteps("Activate", ranks...); err != nil {
		return err
	}
	defer g.mu.Unlock()
	faults, err := g.inner.Activate(ctx, ranks)
	if err != nil {
		return errors.Join(wrap(err), partial(faults, nil))
	}
	return partial(faults, nil)
}

// WriteActive writes 1 for each active rank and 0 for the others to an I32 [MaxRanks]. A GPU does it in the
// stream's order, so it shows the ranks that the steps before it have found gone, and it can be captured.
func (g *Group) WriteActive(to Tensor, stream Stream) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.open {
		return errClosed
	}
	ranks := g.inner.Layout.Ranks
	memory, err := to.check(g.inner.Engine, "the tensor of active ranks", I32, ranks)
	if err == nil && g.owns(extent{memory.Start(), 4 * ranks}) {
		err = errors.New("the tensor of active ranks overlaps memory of the group's: use a buffer of your own")
	}
	if err != nil {
		return badInput(err)
	}
	return wrap(g.inner.WriteActive(memory, uintptr(stream)))
}

// Mask stops waiting for ranks and sending to them, until they are activated again. It is local and
// immediate, so to drain a rank without failing its last step, pass a [Group.Barrier] first.
func (g *Group) Mask(ranks ...int) error {
	if err := g.betweenSteps("Mask", ranks...); err != nil {
		return err
	}
	defer g.mu.Unlock()
	if slices.Contains(ranks, g.inner.Rank) {
		return badInput(fmt.Errorf("rank %d cannot mask itself: mask the others, or close the group", g.inner.Rank))
	}
	return wrap(g.inner.Mask(ranks))
}

// Barrier returns when every active rank has called it. Ranks that fail meanwhile are masked, and named
// in a [*PartialError]. If the context ends first, the next call goes on with the same barrier.
func (g *Group) Barrier(ctx context.Context) error {
	if err := g.betweenSteps("Barrier"); err != nil {
		return err
	}
	defer g.mu.Unlock()
	faults, err := g.inner.AllGather(ctx, nil, nil)
	if err != nil {
		return wrap(err)
	}
	return partial(faults, nil)
}

// Agreement is what the survivors of a failure have settled.
type Agreement struct {
	// Ranks are left, in order. They are now exactly the active ranks of each of them.
	Ranks []int
	// FailedStep is the earliest step that any of them saw fail since the last agreement, or that only
	// some of them began, or 0 for none.
	// Steps count from 1, and a rank that joins takes up the group's count.
	FailedStep uint64
	// Repeat is how many of this rank's latest steps are FailedStep or later. It can differ between ranks.
	// If all ranks agree as soon as a call fails, it is at most twice the number of steps that they overlap.
	Repeat int
}

// Agree settles with the other survivors who is left, and from which step to repeat. Call it after any
// [*PartialError]: masking is local, and a rank can die having signalled some peers and not others.
// Peers that noticed nothing get [ErrAgreeing] from their next step or barrier, and so follow.
//
// If only the link between two ranks is cut, the higher one is dropped. A rank that a peer has dropped or
// masked gives way to that peer, unless it has called [Group.Mask] for it, or the ranks that give way
// would all be lost to fewer that take no part. A rank that is not among the survivors gets the agreement
// and channels.ErrDropped, and can come back through [Group.Activate]. So can one whose context ends
// midway: it has left the others, who go on without it.
//
// If fewer ranks are left than the config's Quorum, they get the agreement and [ErrNoQuorum].
func (g *Group) Agree(ctx context.Context) (Agreement, error) {
	if err := g.betweenSteps("Agree"); err != nil {
		return Agreement{}, err
	}
	defer g.mu.Unlock()
	settled, err := g.inner.Agree(ctx)
	return Agreement{Ranks: settled.Ranks, FailedStep: settled.FailedStep, Repeat: settled.Repeat}, wrap(err)
}
