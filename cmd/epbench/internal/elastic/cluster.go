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

// Cluster is the ranks of one group, seen from the process that starts them. One goroutine at a time may
// call it. After an error it is good only for Close.
type Cluster struct {
	// Platform is that of the first rank to connect.
	Platform bench.Platform

	config    Config
	launcher  *launch.Launcher
	listening context.Context
	hangUp    context.CancelFunc
	replies   chan received

	nodes    map[int]*node
	group    []int // the ranks that serve
	round    int
	degraded bool // the placement has experts on a rank that was lost
}

// node is a rank that is alive.
type node struct {
	*launch.Process
	busy    bool // with its greeting or an order
	leaving bool
	reply   answer
}

type received struct {
	from *node
	answer
	err error
}

// NewCluster returns a cluster with no ranks yet, which must be closed.
func NewCluster(config Config) (*Cluster, error) {
	launcher, err := launch.NewLauncher(config.Setup.Transport == harness.InProcess)
	if err != nil {
		return nil, err
	}
	t := &Cluster{config: config, launcher: launcher, replies: make(chan received), nodes: map[int]*node{}}
	t.listening, t.hangUp = context.WithCancel(context.Background())
	return t, nil
}

// Close kills the ranks that are left. For them to leave in good order, first regroup to no ranks.
func (t *Cluster) Close() {
	t.hangUp()
	t.launcher.Close(0)
}

// Start starts a rank, which connects in the background to the members of the group that it is to join.
func (t *Cluster) Start(rank int, members []int) error {
	process, err := t.launcher.Start(role, rank)
	if err != nil {
		return err
	}
	a := &node{Process: process, busy: true}
	t.nodes[rank] = a
	_ = a.Send(greeting{t.config, members}) // if the rank has died, Receive says how
	go func() {
		for l := (received{}); l.err == nil; {
			l = received{from: a}
			l.err = a.Receive(t.listening, &l.answer)
			select {
			case t.replies <- l:
			case <-t.listening.Done():
				return
			}
		}
	}()
	return nil
}

// Connecting reports whether some rank that was started had yet to connect when the last stint ended.
func (t *Cluster) Connecting() bool { return t.anyBusy(t.alive()) }

// Process returns a rank's process, or nil if it has none.
func (t *Cluster) Process(rank int) *launch.Process {
	if a := t.nodes[rank]; a != nil {
		return a.Process
	}
	return nil
}

// Kill sends SIGKILL to a rank, and waits until it has gone.
func (t *Cluster) Kill(rank int) {
	t.nodes[rank].Kill()
	delete(t.nodes, rank)
}

func (t *Cluster) alive() []int { return slices.Sorted(maps.Keys(t.nodes)) }

func (t *Cluster) anyBusy(ranks []int) bool {
	return slices.ContainsFunc(ranks, func(rank int) bool { return t.nodes[rank] != nil && t.nodes[rank].busy })
}

// command gives the ranks an order, and waits until each has carried it out or has been killed by hear.
func (t *Cluster) command(ctx context.Context, ranks []int, o order, hear func(Event)) error {
	for _, rank := range ranks {
		t.nodes[rank].busy = true
		_ = t.nodes[rank].Send(o) // if the rank has died, Receive says how
	}
	return t.await(ctx, ranks, hear)
}

func (t *Cluster) await(ctx context.Context, ranks []int, hear func(Event)) error {
	for t.anyBusy(ranks) {
		select {
		case l := <-t.replies:
			if err := t.read(l, hear); err != nil {
				return err
			}
		case <-ctx.Done():
			busy := slices.DeleteFunc(t.alive(), func(rank int) bool { return !t.nodes[rank].busy })
			return fmt.Errorf("waiting for ranks %v: %w", busy, context.Cause(ctx))
		}
	}
	return nil
}

func (t *Cluster) read(l received, hear func(Event)) error {
	a := l.from
	switch {
	case l.Wrong != "":
		return wrongResult(l.Wrong)
	case t.nodes[a.Rank] != a: // it has been killed
	case a.leaving && errors.Is(l.err, launch.ErrFinished):
		delete(t.nodes, a.Rank)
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
func (t *Cluster) Regroup(ctx context.Context, ranks []int, replicas int) error {
	if err := t.await(ctx, t.alive(), nil); err != nil {
		return err
	}
	if leavers := without(t.group, ranks); len(leavers) > 0 || t.degraded {
		for _, rank := range leavers {
			t.nodes[rank].leaving = true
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
func (t *Cluster) Serve(ctx context.Context, stint Stint, hear func(Event)) (Tally, error) {
	tally := Tally{Accounts: map[int]Account{}}
	if err := t.command(ctx, t.group, order{Serve: &serve{Stint: stint, Round: t.round}}, hear); err != nil {
		return tally, err
	}
	for _, rank := range among(t.group, t.alive()) {
		tally.Accounts[rank] = t.nodes[rank].reply.Account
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
func (t *Cluster) Vitals(ctx context.Context, rank int) (Vitals, error) {
	if err := t.command(ctx, []int{rank}, order{Probe: true}, nil); err != nil {
		return Vitals{}, err
	}
	return t.nodes[rank].reply.Vitals, nil
}
