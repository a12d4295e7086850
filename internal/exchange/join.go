package exchange

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/epmesh/epmesh/internal/mesh"
)

// firstSearchPause is how soon a rank that waits to be admitted reads the store again. Ranks that start later call
// it, so this matters only after a connection has been lost, and the pause doubles up to a quarter of the timeout.
const firstSearchPause = 100 * time.Millisecond

// Entry is how a rank's wait for a group has ended.
type Entry int

// The ways in. After Incomplete, this rank may have sessions with some ranks, and must call Agree.
const (
	Founded Entry = iota // nobody serves, and this rank is to admit the others
	Admitted
	Incomplete
)

// Withdraw ends this rank's sessions, and says that it serves no more.
func (a *Admission) Withdraw() error {
	a.announce(stateBusy)
	return a.g.Mask(a.otherRanks())
}

func (a *Admission) otherRanks() (ranks []int) {
	for rank := range a.g.Layout.Ranks {
		if rank != a.g.Rank {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// Await finds the other ranks in the store, says that this one is ready, and waits for an invitation. If nobody
// serves and the founders, which are in order, are all ready, the lowest ready rank starts the group instead. It
// gives up when for a whole timeout it has reached no member, and not all founders.
func (a *Admission) Await(ctx context.Context, founders []int) (Entry, error) {
	ctx, unbind := a.g.bind(ctx)
	defer unbind()
	on := a.g.mesh
	searched := make(chan error, 1)
	search := func() { searched <- on.Discover(context.WithoutCancel(ctx), a.otherRanks()) }
	go search()
	tick := time.NewTicker(on.CheckInterval())
	defer tick.Stop()

	asked := map[*mesh.Peer]time.Duration{}
	unsearched := errors.New("the store has not answered")
	var again <-chan time.Time
	pause := firstSearchPause
	for hopeful := mesh.Now(); ; {
		select {
		case <-ctx.Done():
			return 0, fmt.Errorf("waiting to join the group: %w", context.Cause(ctx))
		case err := <-searched:
			if errors.Is(err, mesh.ErrMismatch) {
				return 0, err
			}
			if again, pause = time.After(pause), min(2*pause, on.Timeout()/4); unsearched != nil {
				if unsearched = err; err == nil {
					a.announce(stateReady)
				}
			}
		case <-again:
			go search()
		case <-a.changed:
		case <-tick.C:
		}
		if in := a.takeInvitation(); in != nil {
			return a.accept(ctx, in)
		}
		switch found := a.survey(founders, asked); {
		case found.mismatch != nil:
			return 0, found.mismatch
		case found.founded:
			return Founded, nil
		case unsearched == nil && (found.serving || len(found.absent) == 0):
			hopeful = mesh.Now()
		case mesh.Now()-hopeful < on.Timeout():
		case unsearched != nil:
			return 0, unsearched
		default:
			return 0, mesh.Explain(mesh.ErrTimeout, "nobody serves, and ranks %v of the %v that start the group did not connect within %v",
				found.absent, founders, on.Timeout())
		}
	}
}

// findings is what a rank that waits knows of the others.
type findings struct {
	serving  bool
	absent   []int // founders
	mismatch error
	founded  bool
}

// survey asks new connections for their state, and founds the group if it is for this rank to do. Two ranks cannot
// both: each has heard from the other before it decides, and the higher gives way.
func (a *Admission) survey(founders []int, asked map[*mesh.Peer]time.Duration) (found findings) {
	a.mu.Lock()
	defer a.mu.Unlock()
	on, founds := a.g.mesh, a.state == stateReady
	present := map[int]bool{a.g.Rank: true}
	for _, peer := range on.Peers() {
		if _, known := asked[peer]; !known {
			asked[peer] = mesh.Now()
			a.tell(peer, true)
		}
		heard := a.heard[peer.Rank]
		_, founder := slices.BinarySearch(founders, peer.Rank)
		switch {
		case !peer.Stays() || heard.peer == peer && heard.state == stateClosed:
			continue
		case heard.peer != peer: // it has connected and not yet joined, or else its answer is on the way
			founds = founds && !founder && mesh.Now()-asked[peer] >= on.Timeout()
		case heard.mismatch != nil && (founder || heard.state == stateServing):
			found.mismatch = heard.mismatch
			return found
		case heard.mismatch == nil:
			found.serving = found.serving || heard.state == stateServing
			founds = founds && heard.state == stateReady && peer.Rank > a.g.Rank
		}
		present[peer.Rank] = true
	}
	found.absent = slices.DeleteFunc(slices.Clone(founders), func(rank int) bool { return present[rank] })
	if found.founded = founds && len(found.absent) == 0; found.founded {
		a.setState(stateServing)
	}
	return found
}

// takeInvitation returns one that this rank has not acted on, and prefers one that still stands.
func (a *Admission) takeInvitation() (found *invitation) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, in := range a.invitations {
		if !in.taken && in.from != nil && (found == nil || found.ctx.Err() != nil || found.from.Err() != nil) {
			found = in
		}
	}
	if found != nil {
		found.taken = true
		a.setState(stateBusy)
	}
	return found
}

func (a *Admission) accept(ctx context.Context, in *invitation) (Entry, error) {
	defer in.withdraw()
	go func() { // a member that dies cannot withdraw, and may have been the only one to invite
		select {
		case <-in.from.Done():
			in.withdraw()
		case <-in.ctx.Done():
		}
	}()
	if _, missing := a.connections(in.ranks); len(missing) > 0 {
		_ = a.g.mesh.Discover(ctx, missing) // those that are still missing fail the activation
	}
	if whole, err := a.activate(ctx, in); !whole {
		return Incomplete, err
	}
	return Admitted, nil
}
