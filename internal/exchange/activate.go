package exchange

import (
	"context"
	"errors"
	"slices"

	"github.com/epmesh/epmesh/internal/membership"
	"github.com/epmesh/epmesh/internal/mesh"
)

// Activate starts a new session with each of the ranks, which must be doing the same for this one.
// It returns the faults of those it failed with; the rest are active.
func (g *Group) Activate(ctx context.Context, ranks []int) (mesh.Faults, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	return g.activate(ctx, func() {}, func(ctx context.Context) ([]*mesh.Peer, mesh.Faults) {
		return g.mesh.Await(ctx, slices.Compact(slices.Sorted(slices.Values(ranks))))
	})
}

// activate is Activate for the peers that reach returns. It calls onFault as soon as it has failed with any.
func (g *Group) activate(ctx context.Context, onFault func(), reach func(context.Context) ([]*mesh.Peer, mesh.Faults)) (mesh.Faults, error) {
	ctx, unbind := g.bind(ctx)
	defer unbind()
	g.refresh()
	g.releaseRetired(func(sessions []*Session) { g.drain(ctx, sessions) })

	m := g.members
	peers, faults := reach(ctx)
	done, err := m.run(ctx, func(progress membership.Progress) {
		var reached []int
		for _, peer := range peers {
			if m.connect(peer); m.conns[peer.Rank] == peer {
				reached = append(reached, peer.Rank)
			} else {
				faults = append(faults, mesh.Fault{Rank: peer.Rank, Err: peer.Err()})
			}
		}
		if m.onFault = onFault; len(faults) > 0 {
			onFault()
		}
		m.machine.Activate(reached, len(faults), progress)
	})
	return append(faults, done.faults...), err
}

// Mask ends the sessions with the ranks, and tells them. The connections stay.
func (g *Group) Mask(ranks []int) (err error) {
	g.refresh()
	g.flush(slices.DeleteFunc(slices.Clone(g.live), func(p *Session) bool { return !slices.Contains(ranks, p.Rank) }))
	// A session that has ended already is no exception: its rank may be waiting for our vote,
	// and from now on the caller's word counts in Agree, not that rank's.
	for _, rank := range ranks {
		if p := g.sessions[rank].Load(); p != nil {
			p.notify(noticeMasked)
			p.summonedAt.Store(answered)
			why := mesh.Explain(ErrMasked, "rank %d is masked, but the placement has experts on it", rank)
			p.verdict.Store(&why)
			err = errors.Join(err, g.mask(p, why))
		}
		g.members.machine.Mask(rank)
	}
	g.forgetFaults(ranks...)
	g.refresh()
	g.backend.afterMask()
	return err
}
