package exchange

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/mesh"
)

// Two ranks start a session in five rounds of messages, each round with all new peers at once:
//
//	offer, answer, inbox    the stages of the handshake
//	ready                   the session is in place
//	go                      so is everyone else's: from here on a kernel may wait, as nobody will allocate
//
// Either side can refuse in any round, and both then stop after that round, so no message is left over.
type joinMessage struct {
	greeting
	Steps      uint64 `json:",omitempty"`
	Agreements uint64 `json:",omitempty"`

	Refusal  string `json:",omitempty"`
	Mismatch bool   `json:",omitempty"`
}

// candidate is a peer on its way to a session.
type candidate struct {
	*handshake
	ours, theirs joinMessage
	err          error // why it is refused
	over         bool  // no more rounds
}

// Activate starts a new session with each of the ranks, which must be doing the same for this one.
// It returns the faults of those it failed with; the rest are active.
func (g *Group) Activate(ctx context.Context, ranks []int) (mesh.Faults, error) {
	if ctx.Err() != nil { // an interrupted round would cost the connections
		return nil, context.Cause(ctx)
	}
	ctx, unbind := g.bind(ctx)
	defer unbind()
	return g.activate(ctx, nil, slices.Compact(slices.Sorted(slices.Values(ranks))))
}

// activate starts sessions over the given connections, and over those that it awaits from the ranks.
func (g *Group) activate(ctx context.Context, known []*mesh.Peer, ranks []int) (mesh.Faults, error) {
	g.refresh()
	g.releaseRetired()
	progress, err := g.backend.progress()
	if err != nil {
		return nil, err
	}

	peers, faults := g.mesh.Await(ctx, ranks)
	peers = append(peers, known...)
	candidates := make([]*candidate, len(peers))
	for i, peer := range peers {
		c := &candidate{handshake: g.newHandshake(peer), ours: joinMessage{Steps: progress.Steps, Agreements: g.agreements}}
		c.ours.greeting, c.err = c.offer()
		candidates[i] = c
	}
	g.round(ctx, candidates, func(c *candidate) (err error) {
		if c.ours.greeting, err = c.answer(c.theirs.greeting); err != nil {
			return err
		}
		// A rank that has been away takes up the group's counts, and the group is past its failures.
		if c.theirs.Steps > progress.Steps || c.theirs.Agreements > g.agreements {
			progress = device.Progress{Steps: max(progress.Steps, c.theirs.Steps)}
			g.agreements = max(g.agreements, c.theirs.Agreements)
		}
		return nil
	})
	g.round(ctx, candidates, func(c *candidate) (err error) {
		c.ours.greeting, err = c.settle(c.theirs.greeting)
		return err
	})
	g.round(ctx, candidates, func(c *candidate) error { return c.install(c.theirs.greeting) })
	g.releaseRetired()
	err = g.backend.setProgress(progress)
	g.round(ctx, candidates, nil)
	g.round(ctx, candidates, nil)

	for _, c := range candidates {
		if c.err == nil {
			g.unreported = slices.DeleteFunc(g.unreported, func(f mesh.Fault) bool { return f.Rank == c.peer.Rank })
			continue
		}
		faults = append(faults, mesh.Fault{Rank: c.peer.Rank, Err: c.err})
		if c.session.active.Load() {
			err = errors.Join(err, g.mask(c.session, c.err))
		} else {
			c.session.release()
		}
	}
	g.refresh()
	return faults, err
}

// round swaps a message with each candidate, then calls next for those with whom all is well.
func (g *Group) round(ctx context.Context, candidates []*candidate, next func(*candidate) error) {
	var all sync.WaitGroup
	for _, c := range candidates {
		if !c.over {
			all.Go(func() { g.swap(ctx, c) })
		}
	}
	all.Wait()
	for _, c := range candidates {
		if c.ours = (joinMessage{}); !c.over && next != nil {
			c.err = next(c)
		}
	}
}

func (g *Group) swap(ctx context.Context, c *candidate) {
	rank := c.peer.Rank
	if c.err != nil {
		c.ours = joinMessage{Refusal: c.err.Error(), Mismatch: errors.Is(c.err, mesh.ErrMismatch)}
	}
	c.peer.Send(g.topic("join"), mesh.Encode(c.ours))
	body, err := c.peer.Receive(ctx, g.topic("join"))
	c.theirs = joinMessage{}
	if err == nil && json.Unmarshal(body, &c.theirs) != nil {
		err = mesh.Explain(mesh.ErrMismatch, "rank %d sent a message that cannot be read", rank)
	}
	switch {
	case err != nil: // the rounds are out of step for good, so the connection goes too
		if ctx.Err() != nil {
			err = fmt.Errorf("waiting for rank %d to join the group: %w", rank, err)
		}
		c.peer.Leave(err)
	case c.theirs.Mismatch:
		err = mesh.Explain(mesh.ErrMismatch, "%s", c.theirs.Refusal)
	case c.theirs.Refusal != "":
		err = fmt.Errorf("rank %d cannot join the group: %s", rank, c.theirs.Refusal)
	}
	if c.err == nil {
		c.err = err
	}
	c.over = c.err != nil
}

// Mask ends the sessions with the ranks, and tells them. The connections stay.
func (g *Group) Mask(ranks []int) (err error) {
	g.refresh()
	g.drain(slices.DeleteFunc(slices.Clone(g.live), func(p *Session) bool { return !slices.Contains(ranks, p.Rank) }))
	// A session that has ended already is no exception: its rank may be waiting for our vote,
	// and from now on the caller's word counts in Agree, not that rank's.
	for _, rank := range ranks {
		if p := g.sessions[rank].Load(); p != nil {
			p.notify(noticeMasked)
			why := mesh.Explain(ErrMasked, "rank %d is masked, but the placement has experts on it", rank)
			p.verdict.Store(&why)
			err = errors.Join(err, g.mask(p, why))
		}
	}
	g.unreported = slices.DeleteFunc(g.unreported, func(f mesh.Fault) bool { return slices.Contains(ranks, f.Rank) })
	g.refresh()
	g.backend.afterMask()
	return err
}
