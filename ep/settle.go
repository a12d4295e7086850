package ep

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/mesh"
)

// settling is one Join, or one Sync in which something has happened.
//
// It goes in turns. In each the ranks gather their statuses, and do the first thing that those call for, so all
// that pass the gather do the same. A failure at any point leads to Agree, which the other ranks follow wherever
// they are, and then to a new turn. A death can let some ranks pass a barrier and not others, so no turn relies
// on the last: the statuses show who is behind, and those catch up.
type settling struct {
	*Member
	request SyncRequest
	whole   bool // the round had no failure here, and is not yet committed
	result  SyncResult

	tried   []int // joiners that this call has invited; one that keeps failing must not hold up the group
	pause   time.Duration
	setback error // why this rank last left the group
}

// status is what a rank says of itself in a turn.
type status struct {
	mesh.Identity
	Nonce uint64 // random; the lowest rank's names what the turn does
	View  uint64 // a hash of the ranks that it has active
	Ready []mesh.Identity

	Role           role
	Round          uint64
	Value          []byte
	Plan, Prepared uint64
	Planned        bool // for the ranks that are active
	Rebalance      bool
	Leaving        bool

	Host      string
	Transfers bool
	Layers    []holding
}

// holding is a rank's experts of one layer, and the rows of each under the table in use.
type holding struct {
	Experts []int
	Rows    []uint64
}

// errDisturbed is for a turn that a peer's failure has cut short.
var errDisturbed = errors.New("a peer has failed")

func (s *settling) run(ctx context.Context, failed bool) (SyncResult, error) {
	for done := false; !done; {
		var err error
		switch {
		case ctx.Err() != nil:
			err = wrap(context.Cause(ctx))
		case s.role == outside && s.leaving:
			s.result.Left, done = true, true
		case s.role == outside:
			err = s.enter(ctx)
		case failed:
			err = s.agree(ctx)
		default:
			done, err = s.turn(ctx)
		}
		if failed = err == errDisturbed; err != nil && !failed {
			s.group.Close()
			s.result.Round = s.round
			return s.result, err
		}
	}
	if s.result.Round = s.round; s.result.Left {
		return s.result, s.group.Close()
	}
	return s.result, nil
}

// enter waits until this rank has founded the group or has been invited. It pauses longer before each new try.
func (s *settling) enter(ctx context.Context) error {
	select {
	case <-time.After(s.pause):
	case <-ctx.Done():
	}
	s.pause, s.tried = min(2*s.pause+5*time.Millisecond, time.Second), nil
	var entry exchange.Entry
	err := s.locked(func() (err error) {
		entry, err = s.admission.Await(ctx, s.founders)
		return err
	})
	switch s.role = invited; {
	case err != nil && s.setback != nil:
		return fmt.Errorf("%w, after this: %w", err, s.setback)
	case err != nil:
		return err
	case entry == exchange.Founded:
		s.role = founding
	case entry == exchange.Incomplete:
		return errDisturbed
	}
	return nil
}

func (s *settling) agree(ctx context.Context) error {
	switch _, err := s.group.Agree(ctx); {
	case errors.Is(err, channels.ErrDropped):
		return s.withdraw(err)
	case errors.Is(err, ErrNoQuorum): // ranks that are ready may make up the number
		return nil
	default:
		return err
	}
}

// withdraw takes this rank out of the group. It forgets its experts, whose weights may change while it is away.
func (s *settling) withdraw(why error) error {
	if s.role == serving {
		s.setback, s.cluttered = why, true
	}
	s.role, s.whole, s.plan, s.ranks, s.prepared = outside, false, 0, nil, nil
	if !s.leaving { // that rank only closes, since a peer that is in Agree would give way to one that masks it
		if err := s.locked(s.admission.Withdraw); err != nil {
			return err
		}
	}
	return s.tidy()
}

func (s *settling) turn(ctx context.Context) (done bool, err error) {
	all, err := s.gatherStatuses(ctx)
	if err != nil {
		return false, err
	}
	some := func(is func(*status) bool) bool { return slices.ContainsFunc(all, is) }
	var staying []int
	for _, st := range all {
		if !st.Leaving {
			staying = append(staying, st.Rank)
		}
	}
	joiners, tooFew := readyForAll(all), s.checkNumber(staying)

	switch {
	case !some(func(st *status) bool { return st.Role >= founding }): // joiners that have reached only each other
		return false, s.withdraw(nil)
	case len(joiners) > 0:
		return false, s.admit(ctx, all, joiners)
	case some(func(st *status) bool { return st.Role != serving || st.Round != all[0].Round || st.Prepared != 0 }):
		return false, s.catchUp(all)
	case tooFew != nil:
		return false, s.withdraw(tooFew)
	case some(func(st *status) bool { return !st.Planned || st.Plan != all[0].Plan || st.Rebalance || st.Leaving }):
		err = s.replan(ctx, all, staying)
		return err == nil && s.role == serving, err
	}
	return true, nil
}

// checkNumber returns why the ranks are too few to serve, or nil.
func (s *settling) checkNumber(ranks []int) error {
	switch c := &s.group.config; {
	case len(ranks) < c.Quorum:
		return mesh.Explain(ErrNoQuorum, "ranks %v were left, but Quorum is %d", ranks, c.Quorum)
	case len(ranks)*c.MaxLocalExperts < c.Experts:
		return fmt.Errorf("ranks %v were left, which with MaxLocalExperts %d have no room for %d experts", ranks, c.MaxLocalExperts, c.Experts)
	}
	return nil
}

func (s *settling) status() (*status, error) {
	active, view := s.group.Active(), fnv.New64a()
	fmt.Fprint(view, active)
	ours := &status{
		Identity: s.group.mesh.Identity(), Nonce: max(1, rand.Uint64()), View: view.Sum64(),
		Ready: s.admission.Ready(slices.Concat(s.tried, active)),
		Role:  s.role, Round: s.round, Value: s.value, Plan: s.plan, Planned: slices.Equal(s.ranks, active),
		Rebalance: s.wantsRebalance, Leaving: s.leaving, Host: s.config.Host, Transfers: s.config.Endpoint != nil,
	}
	if s.prepared != nil {
		ours.Prepared = s.prepared.id
	}
	for layer, placement := range s.placements {
		load, err := placement.Load()
		if err != nil {
			return nil, err
		}
		held := holding{Experts: s.held(layer)}
		for _, expert := range held.Experts {
			held.Rows = append(held.Rows, load[expert])
		}
		ours.Layers = append(ours.Layers, held)
	}
	return ours, nil
}

// gatherStatuses returns those of all active ranks, in order.
func (s *settling) gatherStatuses(ctx context.Context) (all []*status, err error) {
	ours, err := s.status()
	if err != nil {
		return nil, err
	}
	values, err := s.gather(ctx, mesh.Encode(ours))
	if err != nil {
		return nil, err
	}
	for _, rank := range slices.Sorted(maps.Keys(values)) {
		theirs := new(status)
		if json.Unmarshal(values[rank], theirs) != nil || theirs.Rank != rank || !s.fits(theirs) {
			return nil, mesh.Explain(channels.ErrMismatch, "ep: rank %d made another call where rank %d called Sync", rank, ours.Rank)
		}
		all = append(all, theirs)
	}
	if slices.ContainsFunc(all, func(st *status) bool { return st.View != ours.View }) {
		return nil, errDisturbed
	}
	return all, nil
}

// fits reports whether every number in a peer's status is in range.
func (s *settling) fits(st *status) bool {
	isNoExpert := func(expert int) bool { return expert < 0 || expert >= s.group.config.Experts }
	return len(st.Layers) == len(s.placements) && s.group.mesh.CheckRanks(ranksOf(st.Ready)...) == nil &&
		!slices.ContainsFunc(st.Layers, func(h holding) bool {
			return len(h.Rows) != len(h.Experts) || slices.ContainsFunc(h.Experts, isNoExpert)
		})
}

func (s *settling) gather(ctx context.Context, value []byte) (map[int][]byte, error) {
	values, err := s.group.allGather(ctx, "Sync", value)
	if errors.As(err, new(*PartialError)) {
		return nil, errDisturbed
	}
	return values, err
}

// readyForAll returns the processes that every rank has heard to be ready.
func readyForAll(all []*status) []mesh.Identity {
	heard := map[mesh.Identity]int{}
	for _, st := range all {
		for _, id := range st.Ready {
			heard[id]++
		}
	}
	return slices.DeleteFunc(slices.Clone(all[0].Ready), func(id mesh.Identity) bool { return heard[id] < len(all) })
}

func (s *settling) admit(ctx context.Context, all []*status, joiners []mesh.Identity) error {
	var members []mesh.Identity
	for _, st := range all {
		members = append(members, st.Identity)
	}
	// A joiner may have the number of a rank that the plan was made for.
	s.tried, s.ranks = append(s.tried, ranksOf(joiners)...), nil
	var whole bool
	err := s.locked(func() (err error) {
		whole, err = s.admission.Invite(ctx, all[0].Nonce, members, joiners)
		return err
	})
	if err == nil && !whole {
		return errDisturbed
	}
	return err
}

// catchUp takes up the round that the furthest member has reached, and settles a plan that was left prepared.
// A group that is being founded goes on from the furthest of all its ranks, which may have served before.
func (s *settling) catchUp(all []*status) error {
	members := slices.DeleteFunc(slices.Clone(all), func(st *status) bool { return st.Role != serving })
	if len(members) == 0 {
		members = all
	}
	ahead := members[0]
	for _, st := range members {
		if st.Round > ahead.Round {
			ahead = st
		}
	}
	switch {
	case s.role == serving && s.round == ahead.Round:
	case s.role == serving && s.round+1 == ahead.Round && s.whole:
		s.commitRound()
	default:
		s.role, s.round, s.value, s.whole = serving, ahead.Round, ahead.Value, false
		s.result.Joined, s.result.Value = true, slices.Clone(ahead.Value)
		s.admission.Serve()
	}

	// A rank switches only when all are prepared, so if one has, the others must.
	switch p := s.prepared; {
	case p == nil:
		return nil
	case slices.ContainsFunc(members, func(st *status) bool { return st.Plan == p.id }),
		!slices.ContainsFunc(members, func(st *status) bool { return st.Prepared != p.id }):
		return s.switchTo(p)
	}
	s.prepared = nil
	return nil
}

func (s *settling) commitRound() {
	s.commit(&s.request)
	s.whole, s.result.Committed = false, true
}
