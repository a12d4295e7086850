package exchange

import (
	"context"
	"errors"
	"slices"

	"github.com/epmesh/epmesh/internal/membership"
	"github.com/epmesh/epmesh/internal/mesh"
)

// Agree settles who is left and from which step they go on, masks the rest, and starts new sessions among
// the survivors. Package membership has the protocol.
func (g *Group) Agree(ctx context.Context) (membership.Agreement, error) {
	if ctx.Err() != nil { // a rank that has begun to vote cannot stay without finishing
		return membership.Agreement{}, context.Cause(ctx)
	}
	ctx, unbind := g.bind(ctx)
	defer unbind()
	g.refresh()
	g.drain(ctx, g.live)

	m := g.members
	done, err := m.run(ctx, func(progress membership.Progress) {
		for rank := range g.sessions {
			if p := g.sessions[rank].Load(); p != nil && m.machine.Member(rank) {
				p.notify(noticeAgreeing) // it may be waiting for a step that we will not start
			}
		}
		g.answerSummons()
		m.machine.Agree(progress)
	})
	if done.canceled {
		g.abandonSessions()
		err = errors.Join(err, context.Cause(ctx))
	}
	if done.agreement == nil {
		return membership.Agreement{}, err
	}

	// A survivor that has failed since the vote is the next step's news, so that all return the same agreement.
	g.unreported = done.faults
	for _, fault := range done.faults {
		if p := g.sessions[fault.Rank].Load(); p != nil {
			p.verdict.Store(&fault.Err)
		}
	}
	switch ranks := done.agreement.Ranks; {
	case err != nil:
	case !slices.Contains(ranks, g.Rank):
		err = mesh.Explain(mesh.ErrDropped, "ranks %v go on without rank %d", ranks, g.Rank)
	default:
		err = g.CheckQuorum()
	}
	return *done.agreement, err
}

func (g *Group) answerSummons() {
	for rank := range g.sessions {
		if p := g.sessions[rank].Load(); p != nil {
			p.summonedAt.Store(answered)
		}
	}
}

// abandonSessions is for a rank that has left an agreement. Its next step finds every peer gone.
func (g *Group) abandonSessions() {
	for rank := range g.sessions {
		if p := g.sessions[rank].Load(); p != nil {
			p.notify(noticeLeft)
			_ = p.supersede(mesh.Explain(mesh.ErrGone, "rank %d was left in an unfinished Agree", rank))
		}
	}
	g.answerSummons()
}

// CheckQuorum returns an error if an agreement has left this rank among too few to serve.
func (g *Group) CheckQuorum() error {
	if !g.members.machine.LacksQuorum() {
		return nil
	}
	return mesh.Explain(ErrNoQuorum, "only ranks %v are left on this side, but Quorum is %d: activate more before the next step",
		g.Active(), g.config.Quorum)
}
