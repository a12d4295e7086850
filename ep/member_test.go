package ep_test

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels/p2p"
	"github.com/epmesh/epmesh/ep"
)

const layers = 2

// service is a cluster whose ranks come in through Join.
type service struct {
	*cluster
	founders []int
	adjust   func(*server, *ep.JoinConfig) // if set
	inputs   [3]*layer                     // taken in turn

	mu      sync.Mutex
	servers map[int]*server // the latest incarnations
}

// server is a rank with weights. Those of an expert are in two buffers.
type server struct {
	*rank
	service *service
	ctx     context.Context // for Join and Sync
	stop    func()
	member  *ep.Member
	at      ep.SyncResult

	weights map[[2]int][]byte
	loads   int
	tables  map[uint64][]ep.Table // of each round that stood
}

func newService(c *cluster, founders ...int) *service {
	c.members = sequence(c.maxRanks)
	s := &service{cluster: c, founders: founders, servers: map[int]*server{}}
	for i := range s.inputs {
		s.inputs[i] = c.layer()
	}
	c.members = nil
	return s
}

// startService returns a service whose founders have joined.
func startService(c *cluster, founders ...int) *service {
	s := newService(c, founders...)
	s.found()
	return s
}

func (s *service) found() {
	s.t.Helper()
	s.add(s.founders...)
	s.members = s.founders
	s.each(func(r *rank) { require.NoError(r, s.connect(r).join()) })
}

func (s *service) server(number int) *server {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.servers[number]
}

// all runs a phase on the given ranks.
func (s *service) all(numbers []int, act func(*server)) {
	s.t.Helper()
	s.on(numbers, func(r *rank) { act(s.server(r.number)) })
}

func weightsOf(layer, expert int) []byte {
	return bytes.Repeat(fmt.Append(nil, layer, expert), 100)[:300]
}

func (s *service) connect(r *rank) *server {
	v := &server{rank: r, service: s, weights: map[[2]int][]byte{}, tables: map[uint64][]ep.Table{}}
	v.ctx, v.stop = context.WithCancel(r.ctx)
	_, err := r.connect([]int{r.number})
	require.NoError(r, err)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.servers[r.number] = v
	return v
}

func (v *server) joinConfig() ep.JoinConfig {
	endpoint, err := p2p.Open(v.mesh, p2p.Config{StagingBytes: 4 << 20})
	require.NoError(v, err)
	config := ep.JoinConfig{
		Group: v.config, Layers: layers, Stream: v.stream, Endpoint: endpoint,
		Load: func(_ context.Context, layer, expert int) error {
			v.weights[[2]int{layer, expert}], v.loads = weightsOf(layer, expert), v.loads+1
			return nil
		},
		Weights: func(layer, expert int) ([]p2p.Buffer, error) {
			key := [2]int{layer, expert}
			if v.weights[key] == nil {
				v.weights[key] = make([]byte, 300)
			}
			return []p2p.Buffer{p2p.Host(v.weights[key][:100]), p2p.Host(v.weights[key][100:])}, nil
		},
		Keep: func(layer int, experts []int) error {
			maps.DeleteFunc(v.weights, func(key [2]int, _ []byte) bool { return key[0] == layer && !slices.Contains(experts, key[1]) })
			return nil
		},
	}
	if config.Group.Members = v.service.founders; v.gpu != nil {
		config.Group.Device = v.gpu
	}
	if v.service.adjust != nil {
		v.service.adjust(v, &config)
	}
	return config
}

func (v *server) join() (err error) {
	if v.member, v.at, err = ep.Join(v.ctx, v.mesh, v.joinConfig()); err == nil {
		v.group = v.member.Group()
		require.True(v, v.at.Joined)
		v.check()
	}
	return err
}

// check holds that the rank has the weights of its experts and no others, and that a joiner has the group's value.
func (v *server) check() {
	want := map[[2]int][]byte{}
	for layer, placement := range v.member.Placements() {
		for _, expert := range placement.Local() {
			if !v.at.Left {
				want[[2]int{layer, expert}] = weightsOf(layer, expert)
			}
		}
	}
	require.Equal(v, want, v.weights)
	if v.at.Joined && v.at.Round > 0 {
		require.Equal(v, fmt.Sprint("after ", v.at.Round-1), string(v.at.Value))
	}
}

// play takes a round of one verified step, and ends it.
func (v *server) play(request ep.SyncRequest) (err error) {
	var tables []ep.Table
	for _, placement := range v.member.Placements() {
		tables = append(tables, placement.Table())
	}
	round := v.at.Round
	l := *v.service.inputs[round%uint64(len(v.service.inputs))]
	l.table, l.tag, l.troubled = tables[0], round, true
	request.Err, request.Value = v.attempt(&l), fmt.Append(nil, "after ", round)
	v.synchronize()
	if v.at, err = v.member.Sync(v.ctx, request); err != nil {
		return err
	}
	if v.at.Committed {
		require.NoError(v, request.Err, "a round that failed here has stood")
		v.tables[round], round = tables, round+1
	}
	if !v.at.Joined {
		require.Equal(v, round, v.at.Round)
	}
	v.check()
	return nil
}

func (v *server) mustPlay(request ep.SyncRequest) { require.NoError(v, v.play(request)) }

// playUntil takes rounds until one has stood on just the given ranks, and then leaves with those.
func (v *server) playUntil(ranks []int) {
	for !v.at.Left {
		v.mustPlay(ep.SyncRequest{Leave: slices.Equal(ranks, v.group.Active())})
	}
}

func (v *server) awaitJoiners(ranks ...int) {
	require.Eventually(v, func() bool { return slices.Equal(ranks, v.member.Waiting()) }, longTimeout, time.Millisecond)
}

// admit has new incarnations join in one round of the members.
func (s *service) admit(joiners ...int) {
	s.t.Helper()
	s.add(joiners...)
	s.members = slices.Sorted(slices.Values(slices.Concat(s.members, joiners)))
	s.each(func(r *rank) {
		if slices.Contains(joiners, r.number) {
			require.NoError(r, s.connect(r).join())
		} else {
			s.server(r.number).awaitJoiners(joiners...)
			s.server(r.number).mustPlay(ep.SyncRequest{})
		}
		require.Equal(r, s.members, r.group.Active())
	})
}

// requireOneHistory holds that the ranks had the same tables in every round that stood, and ended at the same round.
func (s *service) requireOneHistory(ranks []int) {
	s.t.Helper()
	history := map[uint64][]ep.Table{}
	for _, rank := range ranks {
		v := s.server(rank)
		require.Equal(s.t, s.server(ranks[0]).at.Round, v.at.Round)
		require.NotEmpty(s.t, v.tables)
		for round, tables := range v.tables {
			if history[round] == nil {
				history[round] = tables
			}
			require.Equal(s.t, history[round], tables, "rank %d, round %d", rank, round)
		}
	}
}
