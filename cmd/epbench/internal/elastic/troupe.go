package elastic

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/launch"
)

// Troupe is the ranks of one group, seen from the process that starts them. One goroutine at a time may
// call it. After an error it is good only for Close.
type Troupe struct {
	// Platform is that of the first rank to connect.
	Platform bench.Platform

	config    Config
	crew      *launch.Crew
	listening context.Context
	hangUp    context.CancelFunc
	mail      chan letter

	actors   map[int]*actor
	group    []int // the ranks that serve
	round    int
	degraded bool // the placement has experts on a rank that was lost
}

// actor is a rank that is alive.
type actor struct {
	*launch.Process
	busy    bool // with its greeting or an order
	leaving bool
	reply   answer
}

type letter struct {
	from *actor
	answer
	err error
}

// NewTroupe returns a troupe with no ranks yet, which must be closed.
func NewTroupe(config Config) (*Troupe, error) {
	crew, err := launch.NewCrew(config.Setup.Transport == harness.InProcess)
	if err != nil {
		return nil, err
	}
	t := &Troupe{config: config, crew: crew, mail: make(chan letter), actors: map[int]*actor{}}
	t.listening, t.hangUp = context.WithCancel(context.Background())
	return t, nil
}

// Close kills the ranks that are left. For them to leave in good order, first regroup to no ranks.
func (t *Troupe) Close() {
	t.hangUp()
	t.crew.Close(0)
}

// Start starts a rank, which connects in the background to the members of the group that it is to join.
func (t *Troupe) Start(rank int, members []int) error {
	process, err := t.crew.Start(role, rank)
	if err != nil {
		return err
	}
	a := &actor{Process: process, busy: true}
	t.actors[rank] = a
	_ = a.Send(greeting{t.config, members}) // if the rank has died, Receive says how
	go func() {
		for l := (letter{}); l.err == nil; {
			l = letter{from: a}
			l.err = a.Receive(t.listening, &l.answer)
			select {
			case t.mail <- l:
			case <-t.listening.Done():
				return
			}
		}
	}()
	return nil
}

// Connecting reports whether some rank that was started had yet to connect when the last stint ended.
func (t *Troupe) Connecting() bool { return t.anyBusy(t.alive()) }

// Process returns a rank's process, or nil if it has none.
func (t *Troupe) Process(rank int) *launch.Process {
	if a := t.actors[rank]; a != nil {
		return a.Process
	}
	return nil
}

// Kill sends SIGKILL to a rank, and waits until it has gone.
func (t *Troupe) Kill(rank int) {
	t.actors[rank].Kill()
	delete(t.actors, rank)
}

func (t *Troupe) alive() []int { return slices.Sorted(maps.Keys(t.actors)) }

func (t *Troupe) anyBusy(ranks []int) bool {
	return slices.ContainsFunc(ranks, func(rank int) bool { return t.actors[rank] != nil && t.actors[rank].busy })
}

// command gives the ranks an order, and waits until each has carried it out or has been killed by hear.
func (t *Troupe) command(ctx context.Context, ranks []int, o order, hear func(Event)) error {
	for _, rank := range ranks {
		t.actors[rank].busy = true
		_ = t.actors[rank].Send(o) // if the rank has died, Receive says how
	}
	return t.await(ctx, ranks, hear)
}

func (t *Troupe) await(ctx context.Context, ranks []int, hear func(Event)) error {
	for t.anyBusy(ranks) {
		select {
		case l := <-t.mail:
			if err := t.read(l, hear); err != nil {
				return err
			}
		case <-ctx.Done():
			busy := slices.DeleteFunc(t.alive(), func(rank int) bool { return !t.actors[rank].busy })
			return fmt.Errorf("waiting for ranks %v: %w", busy, context.Cause(ctx))
		}
	}
	return nil
}

func (t *Troupe) read(l letter, hear func(Event)) error {
	a := l.from
	switch {
	case l.Wrong != "":
		return wrongResult(l.Wrong)
	case t.actors[a.Rank] != a: // it has been killed
	case a.leaving && errors.Is(l.err, launch.ErrFinished):
		delete(t.actors, a.Rank)
	case l.err != nil:
		return fmt.Errorf("%w (on rank %d)", l.err, a.Rank)
	case l.Kind == done:
		if a.busy, a.reply = false, l.answer; t.Platform.Device == "" {
			t.Platform = l.Platform
		}
	case hear != nil:
		l.Rank = a.Rank
		hear(l.Event)
	}
	return nil
}

// Regroup makes the ranks, which are in order and have been started, the group. It drains those that are
// no longer listed, activates the new and the dropped ones, and places the experts afresh.
func (t *Troupe) Regroup(ctx context.Context, ranks []int, replicas int) error {
	if err := t.await(ctx, t.alive(), nil); err != nil {
		return err
	}
	if leavers := without(t.group, ranks); len(leavers) > 0 || t.degraded {
		for _, rank := range leavers {
			t.actors[rank].leaving = true
		}
		if err := t.command(ctx, t.group, order{Drain: &drain{Leavers: leavers, Agree: t.degraded}}, nil); err != nil {
			return err
		}
	}
	admission := &admit{Ranks: ranks, New: without(ranks, t.group), Replicas: replicas}
	t.group, t.degraded = ranks, false
	return t.command(ctx, ranks, order{Admit: admission}, nil)
}

// Tally is a stint, over the ranks that were not doomed.
type Tally struct {
	Steps, Repeated int           // on the rank that took most
	Stall           time.Duration // the longest step, with the agreement that followed it
	LostSlots       int           // of all ranks, in the last step
	// Accounts has every rank that is still alive, doomed or not.
	Accounts map[int]Account
}

// Serve has the group take steps. It calls hear, unless that is nil, for each event, and hear must see to it
// that the doomed ranks fail. It is an error if a step is wrong, if a rank that is not doomed is lost, or if
// the survivors differ on an agreement.
func (t *Troupe) Serve(ctx context.Context, stint Stint, hear func(Event)) (Tally, error) {
	tally := Tally{Accounts: map[int]Account{}}
	if err := t.command(ctx, t.group, order{Serve: &serve{Stint: stint, Round: t.round}}, hear); err != nil {
		return tally, err
	}
	for _, rank := range among(t.group, t.alive()) {
		tally.Accounts[rank] = t.actors[rank].reply.Account
	}
	t.group = without(t.group, stint.Doomed)
	first := tally.Accounts[t.group[0]]
	for _, rank := range t.group {
		a := tally.Accounts[rank]
		if a.Round != first.Round || !slices.EqualFunc(a.Agreements, first.Agreements, slices.Equal) {
			return tally, fmt.Errorf("rank %d is at step %d after agreeing on %v, but rank %d is at step %d after agreeing on %v",
				rank, a.Round, a.Agreements, t.group[0], first.Round, first.Agreements)
		}
		tally.Steps, tally.Repeated = max(tally.Steps, a.Steps), max(tally.Repeated, a.Repeated)
		tally.Stall, tally.LostSlots = max(tally.Stall, a.Stall), tally.LostSlots+a.LostSlots
	}
	t.round, t.degraded = first.Round, t.degraded || len(stint.Doomed) > 0
	return tally, nil
}

// Vitals asks a rank what its process holds.
func (t *Troupe) Vitals(ctx context.Context, rank int) (Vitals, error) {
	if err := t.command(ctx, []int{rank}, order{Probe: true}, nil); err != nil {
		return Vitals{}, err
	}
	return t.actors[rank].reply.Vitals, nil
}
