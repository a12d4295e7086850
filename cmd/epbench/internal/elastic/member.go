package elastic

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/launch"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/ep"
)

var role = launch.NewRole("elastic", live)

// member is one incarnation of a rank.
type member struct {
	config  Config
	parent  *launch.Parent
	rank    *harness.Rank
	judge   *judge
	experts layer.Experts

	layer *layer.Halves // nil until it is admitted
	table ep.Table
	ranks []int // of the group, as last admitted or agreed
}

// live connects a rank, and obeys the parent until the rank is drained.
func live(ctx context.Context, parent *launch.Parent) error {
	var hello greeting
	err := parent.Receive(ctx, &hello)
	if err != nil {
		return err
	}
	m := &member{config: hello.Config, parent: parent}
	enrollment, setup := harness.EnrollmentOf(parent), m.config.Setup
	enrollment.Members, enrollment.MaxRanks = hello.Members, m.config.MaxRanks
	if setup.Store != "" {
		store, release, err := setup.OpenStore(ctx)
		if err != nil {
			return err
		}
		defer release()
		enrollment.Store = store
	}
	if m.rank, err = harness.Connect(ctx, setup, enrollment); err != nil {
		return err
	}
	defer m.rank.Close()
	if err := m.obey(ctx); err != nil {
		parent.Fail(err) // before closing, so that the parent hears the cause ahead of its effects
	}
	return nil
}

func (m *member) obey(ctx context.Context) (err error) {
	if m.judge, err = newJudge(m.config.Workload, m.rank.Rank); err != nil {
		return err
	}
	m.experts = m.judge.StandIn(m.judge.gains)
	if err := m.judge.prepare(ep.SpreadTable(m.judge.Experts, m.rank.Members, 1), m.rank.Members); err != nil {
		return err
	}
	for reply := (answer{Platform: bench.PlatformOf(m.rank)}); ; {
		var o order
		if err := m.parent.Send(reply); err != nil {
			return err
		}
		if err := m.parent.Receive(ctx, &o); err != nil {
			return err
		}
		switch reply = (answer{}); {
		case o.Drain != nil:
			if err = m.drain(ctx, o.Drain); slices.Contains(o.Drain.Leavers, m.rank.Rank) {
				return err
			}
		case o.Admit != nil:
			err = m.admit(ctx, o.Admit)
		case o.Serve != nil:
			reply.Account, err = m.serve(ctx, o.Serve)
		case o.Probe:
			reply.Vitals, err = takeVitals()
		}
		if errors.As(err, new(wrongResult)) {
			reply.Wrong = fmt.Sprintf("rank %d, %v", m.rank.Rank, err)
		} else if err != nil {
			return err
		}
	}
}

func (m *member) drain(ctx context.Context, o *drain) error {
	group := m.layer.Group
	if o.Agree {
		if _, err := group.Agree(ctx); err != nil {
			return err
		}
	}
	if err := group.Barrier(ctx); err != nil || slices.Contains(o.Leavers, m.rank.Rank) {
		return err
	}
	return group.Mask(o.Leavers...)
}

// admit makes the ranks the group, and places the experts over them.
func (m *member) admit(ctx context.Context, o *admit) (err error) {
	switch {
	case m.layer == nil:
		err = m.open(ctx)
	case slices.Contains(o.New, m.rank.Rank):
		err = m.layer.Group.Activate(ctx, o.Ranks...)
	default:
		err = m.layer.Group.Activate(ctx, o.New...)
	}
	if err != nil {
		return err
	}
	if m.ranks = m.layer.Group.Active(); !slices.Equal(m.ranks, o.Ranks) {
		return fmt.Errorf("ranks %v are active, but %v should be", m.ranks, o.Ranks)
	}
	m.table = tableOf(m.judge.Experts, o.Ranks, o.Replicas)
	if err := m.layer.Group.Placement().Set(m.table, m.rank.Device.Stream); err != nil {
		return err
	}
	return cmp.Or(m.rank.Device.Synchronize(), m.judge.prepare(m.table, m.ranks))
}

func tableOf(experts int, ranks []int, replicas int) ep.Table {
	return ep.SpreadTable(experts, ranks, min(replicas, len(ranks)))
}

func (c Config) group() ep.Config {
	config := c.Workload.Config()
	config.MaxLocalExperts, config.InFlight = c.MaxLocalExperts, 1
	return config
}

func (m *member) open(ctx context.Context) error {
	config := m.config.group()
	config.Device = m.rank.Device.Kernels
	group, err := ep.Open(ctx, m.rank.Mesh, config)
	if err == nil {
		m.layer, err = layer.NewHalves(m.rank, group, m.judge.Options, m.config.Workload.Uneven)
	}
	return err
}

// tell ignores a parent that is gone, as that ends the rank anyway.
func (m *member) tell(kind Kind) {
	_ = m.parent.Send(answer{Event: Event{Kind: kind, Time: time.Now()}})
}

// serve is the recovery loop. A doomed rank that lives on leaves it once it is parted from the others.
func (m *member) serve(ctx context.Context, o *serve) (a Account, err error) {
	mesh := m.rank.Mesh
	if err := mesh.SetTimeout(cmp.Or(o.Timeout, m.config.Setup.Timeout)); err != nil {
		return a, err
	}
	defer func() { err = cmp.Or(err, mesh.SetTimeout(m.config.Setup.Timeout)) }()

	doomed := slices.Contains(o.Doomed, m.rank.Rank)
	healthy, cueing := without(m.ranks, o.Doomed), doomed
	pass := func(point layer.Point) {
		if cueing && point == o.At && a.Steps >= o.After {
			cueing = false
			m.tell(Cue)
		}
	}
	a.Round = o.Round
	for end := o.Round + o.Steps; a.Round < end || len(m.ranks) > len(healthy); {
		took, failure, err := m.step(ctx, &a, pass)
		if err != nil {
			return a, fmt.Errorf("step %d: %w", a.Round, err)
		}
		if failure != nil {
			start := time.Now()
			if err := m.agree(ctx, &a); err != nil {
				return a, err
			}
			took, end = took+time.Since(start), a.Round+o.Steps
			switch missing := without(healthy, m.ranks); {
			case doomed && (a.Dropped || len(missing) == len(healthy)):
				return a, nil
			case len(missing) > 0:
				return a, fmt.Errorf("the healthy ranks %v were dropped after this: %w", missing, failure)
			case len(o.Doomed) == 0 || errors.Is(failure, channels.ErrMismatch):
				return a, failure
			case a.Round < o.Round:
				return a, fmt.Errorf("the agreement goes back to step %d, but all had finished those before %d", a.Round, o.Round)
			}
		}
		a.Stall = max(a.Stall, took)
	}
	stats, err := m.layer.Group.Stats()
	a.Ways = map[int]string{}
	for _, peer := range stats.Peers {
		if peer.Active {
			a.Ways[peer.Rank] = peer.Way
		}
	}
	return a, err
}

// step takes and verifies a step. Ranks that an agreement has left out already are no failure, though
// slots on them are lost.
func (m *member) step(ctx context.Context, a *Account, pass func(layer.Point)) (took time.Duration, failure, err error) {
	b := m.judge.batch(a.Round)
	owners := m.judge.route(b, m.table, m.layer.Group.Active())
	if err := m.layer.Load(b); err != nil {
		return 0, nil, err
	}
	start := time.Now()
	y, err := m.layer.Play(ctx, uint64(a.Round), m.experts, pass)
	took = time.Since(start)
	reported := &ep.PartialError{}
	if err != nil && !errors.As(err, &reported) {
		return 0, nil, err
	}
	if len(among(reported.Ranks, m.ranks)) > 0 {
		failure = reported
		m.tell(Failed)
	}
	if a.LostSlots, err = m.judge.check(b, owners, y, reported); err != nil {
		return 0, nil, err
	}
	a.Round, a.Steps = a.Round+1, a.Steps+1
	return took, failure, nil
}

func (m *member) agree(ctx context.Context, a *Account) error {
	agreement, err := m.layer.Group.Agree(ctx)
	if a.Dropped = errors.Is(err, channels.ErrDropped); err != nil && !a.Dropped {
		return err
	}
	m.tell(Agreed)
	m.ranks, a.Agreements = agreement.Ranks, append(a.Agreements, agreement.Ranks)
	a.Round, a.Repeated = a.Round-agreement.Repeat, a.Repeated+agreement.Repeat
	return nil
}
