package exchange

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"sync"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/mesh"
)

// Agreement is what the survivors have settled.
type Agreement struct {
	Ranks      []int
	FailedStep uint64
	Steps      uint64 // that this rank had started
}

type vote struct {
	Session uint32 // tells this agreement's votes from an earlier one's leftovers
	Final   bool
	Known   knowledge
}

// decodeVote refuses a vote that names a rank outside the group's capacity.
func decodeVote(body []byte, ranks int) (v vote, ok bool) {
	outside := func(rank int) bool { return rank < 0 || rank >= ranks }
	if json.Unmarshal(body, &v) != nil {
		return vote{}, false
	}
	return v, !slices.ContainsFunc(slices.Concat(v.Known.Heard, v.Known.Voted), outside) &&
		!slices.ContainsFunc(v.Known.GaveUp, func(edge [2]int) bool { return outside(edge[0]) || outside(edge[1]) })
}

// Agree settles who is left, masks the rest, and starts new sessions among the survivors, whose step
// counts may have drifted apart.
//
// Ranks swap all they know, round after round, until one has a quiet round: it learns nothing, and everyone
// else knows the same. That rank announces its knowledge as final, and all who hear it pass it on.
// News from across a cut link takes a round longer, so a rank with such a link needs two quiet rounds.
func (g *Group) Agree(ctx context.Context) (Agreement, error) {
	if ctx.Err() != nil { // an interrupted vote would cost the connections
		return Agreement{}, context.Cause(ctx)
	}
	ctx, unbind := g.bind(ctx)
	defer unbind()
	g.refresh()
	g.drain(g.live)
	progress, err := g.backend.progress()
	if err != nil {
		return Agreement{}, err
	}

	known := knowledge{Heard: []int{g.Rank}, Voted: []int{g.Rank}, FailedStep: progress.FailedStep}
	var voters []*Session
	for rank := range g.sessions {
		switch p := g.sessions[rank].Load(); {
		case p == nil || p.agreed:
		case p.cause() == nil || isSuspended(p):
			p.notify(noticeAgreeing) // it may be waiting for a step that we will not start
			voters = append(voters, p)
		default:
			known.merge(g.loss(p.Rank, p.cause()))
		}
	}

	for last := loud; last != decided; {
		var now outcome
		if voters, now, err = g.voteOnce(ctx, voters, &known); err != nil {
			for _, p := range voters { // votes are missing for good
				p.peer.Leave(mesh.Explain(mesh.ErrGone, "rank %d was left in an unfinished Agree", p.Rank))
			}
			return Agreement{}, err
		}
		if now == quiet && (last == quiet || len(voters)+1 == len(known.Heard)) {
			now = decided
		}
		last = now
	}
	g.cast(voters, known, true)

	agreement := Agreement{Ranks: known.survivors(), FailedStep: known.FailedStep, Steps: progress.Steps}
	return agreement, g.enact(ctx, agreement)
}

// loss is what a failed pair adds to the knowledge.
func (g *Group) loss(rank int, why error) knowledge {
	if errors.Is(why, mesh.ErrDropped) {
		return knowledge{Heard: []int{rank}, GaveUp: [][2]int{{rank, g.Rank}}}
	}
	return knowledge{GaveUp: [][2]int{{g.Rank, rank}}}
}

func (g *Group) cast(voters []*Session, known knowledge, final bool) {
	for _, p := range voters {
		p.peer.Send(g.topic("agree"), mesh.Encode(vote{Session: p.id, Final: final, Known: known}))
	}
}

// outcome is how a round of votes went.
type outcome int

const (
	loud outcome = iota
	quiet
	decided
)

// voteOnce runs one round, and returns the voters that are still there.
func (g *Group) voteOnce(ctx context.Context, voters []*Session, known *knowledge) (left []*Session, result outcome, err error) {
	before := *known
	g.cast(voters, before, false)
	votes, errs := make([]vote, len(voters)), make([]error, len(voters))
	var all sync.WaitGroup
	for i, p := range voters {
		all.Go(func() { votes[i], errs[i] = g.receiveVote(ctx, p) })
	}
	all.Wait()
	if ctx.Err() != nil {
		return voters, loud, context.Cause(ctx)
	}

	result = quiet
	var announced *knowledge
	for i, p := range voters {
		if errs[i] != nil {
			p.verdict.Store(&errs[i])
			known.merge(g.loss(p.Rank, errs[i]))
			result = loud
			continue
		}
		left = append(left, p)
		known.merge(votes[i].Known)
		if !before.equal(votes[i].Known) {
			result = loud
		}
		if votes[i].Final && announced == nil {
			announced = &votes[i].Known
		}
	}
	if announced != nil {
		*known, result = knowledge{}, decided
		known.merge(*announced)
	}
	return left, result, nil
}

func (g *Group) receiveVote(ctx context.Context, p *Session) (vote, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(p.parted, func() { cancel(context.Cause(p.parted)) })()
	for {
		body, err := p.peer.Receive(ctx, g.topic("agree"))
		if err != nil {
			return vote{}, err
		}
		v, ok := decodeVote(body, g.Layout.Ranks)
		if !ok {
			p.peer.Drop(CorruptError(p.Rank))
			return vote{}, CorruptError(p.Rank)
		}
		if v.Session == p.id {
			return v, nil
		}
	}
}

// enact ends every session, and starts new ones with the survivors if this rank is one of them.
func (g *Group) enact(ctx context.Context, a Agreement) (err error) {
	survives := slices.Contains(a.Ranks, g.Rank)
	g.agreements++
	for rank := range g.sessions {
		p := g.sessions[rank].Load()
		if p == nil || p.agreed {
			continue
		}
		p.agreed = true
		why := mesh.Explain(ErrAgreeing, "rank %d is not back from Agree", rank)
		if !survives || !slices.Contains(a.Ranks, rank) {
			why = mesh.Explain(ErrMasked, "rank %d and this rank were parted by Agree", rank)
			if p.cause() == nil || isSuspended(p) {
				p.verdict.Store(&why)
			}
			why = p.cause()
		}
		err = errors.Join(err, g.mask(p, why))
	}
	g.refresh()
	g.unreported = nil
	g.backend.forgetFaults() // the agreement supersedes them
	if err = errors.Join(err, g.backend.setProgress(device.Progress{Steps: a.Steps})); err != nil {
		return err
	}
	if !survives {
		return mesh.Explain(mesh.ErrDropped, "ranks %v go on without rank %d", a.Ranks, g.Rank)
	}

	// A survivor that fails from here on is the next step's news, so that all return the same agreement.
	// It is not called again either, which would take a whole timeout.
	var known []*mesh.Peer
	var strangers []int
	for _, rank := range a.Ranks {
		if peer := g.mesh.Peer(rank); peer != nil && g.sessions[rank].Load() != nil {
			known = append(known, peer)
		} else {
			strangers = append(strangers, rank)
		}
	}
	g.unreported, err = g.activate(ctx, known, strangers)
	for _, fault := range g.unreported {
		if p := g.sessions[fault.Rank].Load(); p != nil {
			p.agreed = false
			p.verdict.Store(&fault.Err)
		}
	}
	return errors.Join(err, context.Cause(ctx))
}
