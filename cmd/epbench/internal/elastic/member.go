package elastic

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/p2p"
	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/launch"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/ep"
)

var role = launch.NewRole("elastic", live)

// stagingBytes is the least that an endpoint takes, since a stand-in expert is one number.
const stagingBytes = 4 << 20

// member is one incarnation of a rank.
type member struct {
	config  Config
	parent  *launch.Parent
	rank    *harness.Rank
	judge   *judge
	experts layer.Experts

	founders []int
	endpoint *p2p.Endpoint
	weights  *weights

	*ep.Member
	layer *layer.Halves
	table ep.Table
	ranks []int // of the group, as last admitted or agreed
}

// live connects a rank, and obeys the parent until the rank has left.
func live(ctx context.Context, parent *launch.Parent) error {
	var hello greeting
	err := parent.Receive(ctx, &hello)
	if err != nil {
		return err
	}
	m := &member{config: hello.Config, parent: parent, founders: hello.Founders}
	enrollment, setup := harness.EnrollmentOf(parent), m.config.Setup
	enrollment.Members, enrollment.MaxRanks, enrollment.LocalRank = []int{parent.Rank}, m.config.MaxRanks, hello.LocalRank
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
	m.weights = newWeights(m.judge.gains)
	m.experts = m.judge.StandIn(m.weights.gains)
	if err := m.judge.prepare(ep.SpreadTable(m.judge.Experts, m.founders, 1), m.founders); err != nil {
		return err
	}
	if m.endpoint, err = p2p.Open(m.rank.Mesh, p2p.Config{StagingBytes: stagingBytes}); err != nil {
		return err
	}
	if err := m.join(ctx); err != nil {
		return err
	}
	for reply := (answer{Platform: bench.PlatformOf(m.rank)}); ; {
		reply.Active, reply.Waiting, reply.Gained = m.Group().Active(), m.Waiting(), m.weights.takeGained()
		var o order
		if err := m.parent.Send(reply); err != nil {
			return err
		}
		if err := m.parent.Receive(ctx, &o); err != nil {
			return err
		}
		switch reply = (answer{}); {
		case o.Regroup != nil:
			if err = m.regroup(ctx, o.Regroup); slices.Contains(o.Regroup.Leavers, m.rank.Rank) {
				return err
			}
		case o.Serve != nil:
			reply.Account, err = m.serve(ctx, o.Serve)
		case o.Rejoin:
			err = cmp.Or(m.Group().Close(), m.weights.keep(0, nil), m.join(ctx))
		case o.Probe:
			if err = m.reachPeers(ctx); err == nil {
				reply.Vitals, err = takeVitals()
			}
		}
		if errors.As(err, new(wrongResult)) {
			reply.Wrong = fmt.Sprintf("rank %d, %v", m.rank.Rank, err)
		} else if err != nil {
			return err
		}
	}
}

func (c Config) group() ep.Config {
	config := c.Workload.Config()
	config.MaxLocalExperts, config.InFlight = c.MaxLocalExperts, 1
	return config
}

func (m *member) join(ctx context.Context) (err error) {
	group := m.config.group()
	group.Device, group.Members = m.rank.Device.Kernels, m.founders
	m.Member, _, err = ep.Join(ctx, m.rank.Mesh, ep.JoinConfig{
		Group: group, MinReplicas: m.config.Replicas, Spare: m.config.Spare, Stream: m.rank.Device.Stream,
		Endpoint: m.endpoint, Weights: m.weights.buffers, Load: m.weights.load, Keep: m.weights.keep,
	})
	if err != nil {
		return err
	}
	if m.layer != nil && !m.judge.Graph { // only graphs are tied to their group
		m.layer.Group = m.Group()
	} else if m.layer, err = layer.NewHalves(m.rank, m.Group(), m.judge.Options, m.config.Workload.Uneven); err != nil {
		return err
	}
	return m.prepare()
}

// regroup admits the ranks that are ready and lets the leavers go, in one plan.
func (m *member) regroup(ctx context.Context, o *regroup) error {
	if o.Agree {
		if _, err := m.Group().Agree(ctx); err != nil {
			return err
		}
	}
	switch result, err := m.Sync(ctx, ep.SyncRequest{Leave: slices.Contains(o.Leavers, m.rank.Rank), Rebalance: o.Rebalance}); {
	case err != nil || result.Left:
		return err
	case !result.Committed:
		return fmt.Errorf("a rank failed between two phases, and left ranks %v", m.Group().Active())
	}
	return m.prepare()
}

// prepare readies the judge for the group as it is now.
func (m *member) prepare() error {
	m.ranks, m.table = m.Group().Active(), m.Group().Placement().Table()
	return cmp.Or(m.rank.Device.Synchronize(), m.judge.prepare(m.table, m.ranks))
}

// reachPeers passes a message each way with every peer. An endpoint sets up a peer at its first transfer, so
// vitals would otherwise depend on which experts have moved.
func (m *member) reachPeers(ctx context.Context) (err error) {
	var requests []*p2p.Request
	for _, peer := range without(m.ranks, []int{m.rank.Rank}) {
		requests = append(requests, m.endpoint.Isend(peer, 0, p2p.Host([]byte{0})), m.endpoint.Irecv(peer, 0, p2p.Host([]byte{0})))
	}
	for _, request := range requests {
		err = cmp.Or(err, request.Wait(ctx))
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
