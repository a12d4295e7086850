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
	agents    *agents // nil if all ranks are on this host
	listening context.Context
	hangUp    context.CancelFunc
	replies   chan received

	nodes    map[int]*node
	group    []int // the ranks that serve
	round    int
	degraded bool // the placement has experts on a rank that was lost
}

// process is a launch.Process, here or on an agent's host.
type process interface {
	Send(message any) error
	Receive(ctx context.Context, message any) error
	Kill()
}

// node is a rank that is alive.
type node struct {
	process
	rank    int
	joining bool // until the group has admitted it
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

// Start starts a rank, which gets ready in the background to join the group. If there is none, it starts one
// with the founders.
func (t *Cluster) Start(rank int, founders []int) (err error) {
	a := &node{rank: rank, busy: true, joining: true}
	if t.agents.hosts(rank) {
		a.process = t.agents.start(rank, founders)
	} else if a.process, err = startMember(t.launcher, t.config, rank, founders); err != nil {
		return err
	}
	t.nodes[rank] = a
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

func startMember(launcher *launch.Launcher, config Config, rank int, founders []int) (*launch.Process, error) {
	process, err := launcher.Start(role, rank)
	if err != nil {
		return nil, err
	}
	hello := greeting{Config: config, Founders: founders, LocalRank: rank}
	if id := config.Setup.Identity; id.Ranks > 0 {
		hello.LocalRank = id.LocalRank + rank/id.Ranks*id.LocalRanks
	}
	_ = process.Send(hello) // if the rank has died, Receive says how
	return process, nil
}

// Connecting reports whether some rank was not yet ready to join when the last stint ended.
func (t *Cluster) Connecting() bool {
	joiners := slices.DeleteFunc(t.alive(), func(rank int) bool { return !t.nodes[rank].joining })
	return slices.ContainsFunc(t.group, func(rank int) bool { return len(without(joiners, t.nodes[rank].reply.Waiting)) > 0 })
}

// Process returns a rank's process, or nil if it has none on this host.
func (t *Cluster) Process(rank int) (local *launch.Process) {
	if a := t.nodes[rank]; a != nil {
		local, _ = a.process.(*launch.Process)
	}
	return local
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
	t.send(ranks, o)
	return t.await(ctx, ranks, hear)
}

func (t *Cluster) send(ranks []int, o order) {
	for _, rank := range ranks {
		t.nodes[rank].busy, t.nodes[rank].joining = true, o.Rejoin
		_ = t.nodes[rank].Send(o) // if the rank has died, Receive says how
	}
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
	case t.nodes[a.rank] != a: // it has been killed
	case a.leaving && errors.Is(l.err, launch.ErrFinished):
		delete(t.nodes, a.rank)
	case l.err != nil:
		return fmt.Errorf("%w (on rank %d)", l.err, a.rank)
	case l.Kind == done:
		if a.busy, a.reply = false, l.answer; t.Platform.Device == "" {
			t.Platform = l.Platform
		}
	case hear != nil:
		l.Rank = a.rank
		hear(l.Event)
	}
	return nil
}

// Regroup makes the ranks, which are in order and have been started, the group. It admits the new and the dropped
// ones, and lets those leave that are no longer listed. Experts move as that requires, or to rebalance.
// It returns how many replicas the ranks hold now and did not before.
func (t *Cluster) Regroup(ctx context.Context, ranks []int, rebalance bool) (moved int, err error) {
	dropped := slices.DeleteFunc(without(ranks, t.group), func(rank int) bool { return t.nodes[rank].joining })
	for t.send(dropped, order{Rejoin: true}); t.Connecting(); time.Sleep(time.Millisecond) {
		if err := t.command(ctx, t.group, order{}, nil); err != nil {
			return 0, err
		}
	}
	leavers := without(t.group, ranks)
	for _, rank := range leavers {
		t.nodes[rank].leaving = true
	}
	t.send(t.group, order{Regroup: &regroup{Leavers: leavers, Rebalance: rebalance, Agree: t.degraded}})

	// The old members answer first, since a joiner that they have failed to admit would not.
	for _, answering := range [][]int{t.group, without(ranks, t.group)} {
		if err := t.await(ctx, answering, nil); err != nil {
			return 0, err
		}
		for _, rank := range among(answering, ranks) {
			a := t.nodes[rank]
			if !slices.Equal(a.reply.Active, ranks) {
				return 0, fmt.Errorf("ranks %v are active on rank %d, but %v should be", a.reply.Active, rank, ranks)
			}
			a.joining, moved = false, moved+a.reply.Gained
		}
	}
	t.group, t.degraded = ranks, false
	return moved, nil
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
	if err := t.command(ctx, t.group, order{Probe: true}, nil); err != nil {
		return Vitals{}, err
	}
	return t.nodes[rank].reply.Vitals, nil
}
