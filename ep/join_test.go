package ep_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/p2p"
	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/ep"
)

func TestAJoinerGetsItsShareFromThePeersAndTheirValue(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		s := startService(newCluster(t, b, roomy, 6), 1, 2)
		s.all(s.members, func(v *server) {
			require.Equal(v, [][]int{sequence(8), sequence(8)}, v.at.Lost)
			require.Equal(v, layers*4, v.loads)
			v.mustPlay(ep.SyncRequest{})
			require.Equal(v, ep.SyncResult{Round: 1, Committed: true}, v.at)
		})
		s.admit(0, 5)
		s.all(s.members, func(v *server) {
			require.Equal(v, uint64(2), v.at.Round)
			require.Equal(v, layers*4, v.at.Moved)
			require.Equal(v, make([][]int, layers), v.at.Lost)
			require.Len(v, v.weights, layers*2)
			if v.at.Joined {
				require.Zero(v, v.loads)
			}
			v.playUntil(s.members)
		})
		s.requireOneHistory(s.members)
	})
}

func TestSyncRecoversOnlyTheLostExpertsAndTakesTheRankBack(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "cpu/copy", "host/copy"}, func(t *testing.T, b backend) {
		s := startService(newCluster(t, b, roomy, 4), 0, 1, 2, 3)
		placements := s.server(0).member.Placements()
		lost := [][]int{placements[0].Local(), placements[1].Local()}
		s.network().Kill(0)
		s.members = []int{1, 2, 3}
		s.all(s.members, func(v *server) {
			v.mustPlay(ep.SyncRequest{})
			require.Equal(v, ep.SyncResult{Moved: layers * 2, Lost: lost}, v.at)
			v.mustPlay(ep.SyncRequest{})
			require.True(v, v.at.Committed)
		})
		s.admit(0)
		require.Equal(t, layers*2, s.server(0).at.Moved)
	})
}

func TestARankMayRestartBeforeTheOthersHaveMissedIt(t *testing.T) {
	s := startService(newCluster(t, plainBackend(), roomy, 2), 0, 1)
	s.network().Kill(0)
	s.members = []int{1}
	s.admit(0)
	require.False(t, s.server(1).at.Committed)
	require.Equal(t, layers*4, s.server(0).loads)
	require.Equal(t, layers*4, s.server(0).at.Moved)
}

func TestReplicasAreCopiedAgainAndKeptOnDifferentHosts(t *testing.T) {
	s := newService(newCluster(t, plainBackend(), roomy, 4), 0, 1, 2, 3)
	s.adjust = func(v *server, c *ep.JoinConfig) { c.MinReplicas, c.Host = 2, fmt.Sprint("host-", v.number/2) }
	s.found()
	s.network().Kill(3)
	s.all([]int{0, 1, 2}, func(v *server) {
		loads := v.loads
		v.mustPlay(ep.SyncRequest{})
		require.Equal(v, make([][]int, layers), v.at.Lost)
		require.Equal(v, loads, v.loads)
		for _, ranks := range v.member.Placements()[1].Table() {
			require.Contains(v, [][]int{{0, 2}, {1, 2}}, ranks)
		}
	})
}

func TestOneRankCanAskForARebalanceOfEachLayersOwnLoad(t *testing.T) {
	s := startService(newCluster(t, plainBackend(), roomy, 2), 0, 1)
	busy := s.server(0).member.Placements()[0].Local()[:2]
	s.inputs[0].route(func(_, _, slot int) int { return busy[slot%2] })
	idle := s.server(0).member.Placements()[1].Table()
	s.all(s.members, func(v *server) {
		v.mustPlay(ep.SyncRequest{Rebalance: v.number == 1})
		placements := v.member.Placements()
		table := placements[0].Table()
		require.NotEqual(v, table[busy[0]], table[busy[1]])
		require.Equal(v, idle, placements[1].Table())
		require.Equal(v, 2, v.at.Moved)
		require.Equal(v, layers*4, v.loads)
		v.playUntil(s.members)
	})
	s.requireOneHistory(s.members)
}

func TestARankThatLeavesHandsOverItsExperts(t *testing.T) {
	s := startService(newCluster(t, plainBackend(), roomy, 4), 0, 1, 2, 3)
	s.all(s.members, func(v *server) {
		v.mustPlay(ep.SyncRequest{Leave: v.number == 0})
		require.Equal(v, ep.SyncResult{Round: 1, Committed: true, Left: v.number == 0, Moved: layers * 2, Lost: make([][]int, layers)}, v.at)
		require.Equal(v, layers*2, v.loads)
		if v.playUntil([]int{1, 2, 3}); v.number != 0 {
			require.Equal(v, uint64(2), v.at.Round)
		}
		require.Nil(v, v.group.Active())
	})
}

func TestWithoutAnEndpointEveryReplicaIsLoadedHoweverLongThatTakes(t *testing.T) {
	s := newService(newCluster(t, plainBackend(), roomy, 2), 0)
	s.adjust = func(v *server, c *ep.JoinConfig) {
		if load := c.Load; v.number == 1 {
			c.Endpoint, c.Weights = nil, nil
			c.Load = func(ctx context.Context, layer, expert int) error {
				if v.loads == 0 {
					s.setTimeout(brief)
					time.Sleep(2 * brief)
					s.setTimeout(longTimeout)
				}
				return load(ctx, layer, expert)
			}
		}
	}
	s.found()
	s.admit(1)
	require.Equal(t, layers*4, s.server(1).loads)
}

func TestRanksThatAreCutOffComeBackByThemselves(t *testing.T) {
	config := roomy
	config.Quorum = 2
	s := startService(newCluster(t, plainBackend(), config, 3), 0, 1, 2)
	require.NoError(t, errors.Join(s.ranks[1].mesh.Disconnect(0), s.ranks[2].mesh.Disconnect(0)))
	s.all(s.members, func(v *server) {
		v.mustPlay(ep.SyncRequest{})
		require.Equal(v, v.number == 0, v.at.Joined)
		v.playUntil(s.members)
	})
	s.requireOneHistory(s.members)
}

func TestTooFewRanksWaitAndStartAgainFromTheirRound(t *testing.T) {
	config := roomy
	config.MaxLocalExperts = 4
	s := startService(newCluster(t, plainBackend(), config, 2), 0, 1)
	s.all(s.members, func(v *server) { v.mustPlay(ep.SyncRequest{}) })
	s.network().Kill(0)
	s.add(0)
	s.each(func(r *rank) {
		if r.number == 0 {
			require.Eventually(r, func() bool { return len(s.ranks[1].group.Active()) == 1 }, longTimeout, time.Millisecond)
			time.Sleep(20 * time.Millisecond)
			require.NoError(r, s.connect(r).join())
		} else {
			s.server(1).mustPlay(ep.SyncRequest{})
		}
		require.Equal(r, uint64(1), s.server(r.number).at.Round)
	})

	s.network().Kill(0)
	s.setTimeout(brief)
	s.all([]int{1}, func(v *server) {
		err := v.play(ep.SyncRequest{})
		require.ErrorIs(v, err, channels.ErrTimeout)
		require.ErrorContains(v, err, "no room for 8 experts")
	})
}

func TestRanksThatCouldEachStartAloneFormOneGroup(t *testing.T) {
	for range 10 {
		s := newService(newCluster(t, plainBackend(), roomy, 4))
		s.add(sequence(4)...)
		s.on(sequence(4), func(r *rank) {
			v := s.connect(r)
			require.NoError(r, v.join())
			v.playUntil(sequence(4))
		})
		s.requireOneHistory(sequence(4))
	}
}

func TestAJoinerThatDiffersIsRefusedAndDisturbsNobody(t *testing.T) {
	s := startService(newCluster(t, plainBackend(), roomy, 2), 0)
	s.adjust = func(_ *server, c *ep.JoinConfig) { c.Layers = 3 }
	s.add(1)
	s.on([]int{1}, func(r *rank) {
		err := s.connect(r).join()
		require.ErrorIs(r, err, channels.ErrMismatch)
		require.ErrorContains(r, err, "rank 0 has Layers 2 but rank 1 has 3")
	})
	s.all(s.members, func(v *server) {
		v.mustPlay(ep.SyncRequest{})
		require.Equal(v, ep.SyncResult{Round: 1, Committed: true}, v.at)
	})
}

func TestAJoinerThatGivesUpOrFailsToLoadCostsOnlyItself(t *testing.T) {
	broken := errors.New("the disk is broken")
	s := startService(newCluster(t, plainBackend(), roomy, 4), 0, 1)
	s.adjust = func(_ *server, c *ep.JoinConfig) {
		c.Weights = func(int, int) ([]p2p.Buffer, error) { return nil, broken }
	}
	s.add(2, 3)
	var failed atomic.Int32
	s.on(sequence(4), func(r *rank) {
		if r.number >= 2 {
			require.ErrorIs(r, s.connect(r).join(), []error{broken, context.Canceled}[r.number-2])
			failed.Add(1)
			return
		}
		v := s.server(r.number)
		v.awaitJoiners(2, 3)
		require.NoError(r, r.group.Barrier(r.ctx))
		s.server(3).stop()
		for stood := false; !stood; {
			v.mustPlay(ep.SyncRequest{})
			require.Equal(r, s.members, r.group.Active())
			counts, err := r.group.AllGather(r.ctx, []byte{byte(failed.Load())})
			require.NoError(r, err)
			stood = counts[0][0] == 2
		}
	})
}

func TestWeightsOfAnotherShapeAreRefused(t *testing.T) {
	for name, sizes := range map[string][]int{"shorter": {100, 199}, "longer": {100, 201}, "fewer": {100}, "more": {100, 200, 1}} {
		t.Run(name, func(t *testing.T) {
			s := startService(newCluster(t, plainBackend(), roomy, 2), 0)
			s.adjust = func(_ *server, c *ep.JoinConfig) {
				c.Weights = func(int, int) (buffers []p2p.Buffer, _ error) {
					for _, size := range sizes {
						buffers = append(buffers, p2p.Host(make([]byte, size)))
					}
					return buffers, nil
				}
			}
			s.add(1)
			s.on([]int{0, 1}, func(r *rank) {
				if r.number == 1 {
					require.ErrorContains(r, s.connect(r).join(), "moving expert")
					return
				}
				s.server(0).awaitJoiners(1)
				s.server(0).mustPlay(ep.SyncRequest{})
				require.Equal(r, []int{0}, r.group.Active())
			})
		})
	}
}

func TestSyncDoesNotRetryWhatARepeatCannotMend(t *testing.T) {
	s := startService(newCluster(t, plainBackend(), roomy, 2), 0, 1)
	s.all(s.members, func(v *server) {
		_, err := v.member.Sync(v.ctx, ep.SyncRequest{Value: make([]byte, 64<<10+1)})
		require.ErrorIs(v, err, ep.ErrBadInput)
		step, err := v.group.Dispatch(v.ctx, ep.Batch{Tag: uint64(v.number)})
		require.NoError(v, err)
		_, err = v.member.Sync(v.ctx, ep.SyncRequest{})
		require.ErrorIs(v, err, ep.ErrOutOfOrder)
		_, err = v.member.Sync(v.ctx, ep.SyncRequest{Err: step.Combine(v.ctx, ep.Tensor{})})
		require.ErrorIs(v, err, channels.ErrMismatch)
		_, err = v.member.Sync(v.ctx, ep.SyncRequest{})
		require.ErrorIs(v, err, channels.ErrClosed)
	})
}

func TestARoundWhoseFailureIsKeptFromSyncDoesNotStand(t *testing.T) {
	s := startService(newCluster(t, plainBackend(), roomy, 2), 0, 1)
	s.network().Kill(1)
	s.all([]int{0}, func(v *server) {
		step, err := v.group.Dispatch(v.ctx, ep.Batch{})
		require.NoError(v, err)
		require.Error(v, step.Combine(v.ctx, ep.Tensor{}))
		result, err := v.member.Sync(v.ctx, ep.SyncRequest{})
		require.NoError(v, err)
		require.False(v, result.Committed)
	})
}

func TestJoinRefusesBadConfigs(t *testing.T) {
	for words, spoil := range map[string]func(*ep.JoinConfig){
		"MaxLocalExperts is not set": func(c *ep.JoinConfig) { c.Group.MaxLocalExperts = 0 },
		"on 1 ranks need 8":          func(c *ep.JoinConfig) { c.Group.MaxLocalExperts = 4 },
		"has SpreadOverAll":          func(c *ep.JoinConfig) { c.Group.SpreadOverAll = true },
		"Layers is -1":               func(c *ep.JoinConfig) { c.Layers = -1 },
		"Spare is -1":                func(c *ep.JoinConfig) { c.Spare = -1 },
		"Load and Keep":              func(c *ep.JoinConfig) { c.Keep = nil },
		"Endpoint and Weights":       func(c *ep.JoinConfig) { c.Endpoint = nil },
		"rank 7 is outside":          func(c *ep.JoinConfig) { c.Group.Members = []int{7} },
	} {
		s := newService(newCluster(t, plainBackend(), roomy, 2), 0)
		s.adjust = func(_ *server, c *ep.JoinConfig) { spoil(c) }
		s.add(0)
		s.on([]int{0}, func(r *rank) {
			err := s.connect(r).join()
			require.ErrorIs(r, err, ep.ErrBadInput)
			require.ErrorContains(r, err, words)
		})
	}
}

type countedStore struct {
	rendezvous.Store
	reads atomic.Int64
}

func (s *countedStore) Get(ctx context.Context, key string) ([]byte, error) {
	s.reads.Add(1)
	return s.Store.Get(ctx, key)
}

func TestAQuietSyncNeedsNeitherMemoryNorTheStore(t *testing.T) {
	const runs = 200
	c := newCluster(t, plainBackend(), roomy, 4)
	store := &countedStore{Store: c.store}
	c.store = store
	s := startService(c, 0, 1)
	reads, value := store.reads.Load(), []byte("a position")
	s.all(s.members, func(v *server) {
		var failure error
		sync := func() {
			if _, err := v.member.Sync(v.ctx, ep.SyncRequest{Value: value}); err != nil {
				failure = err
			}
		}
		if v.number == 0 {
			require.Zero(v, testing.AllocsPerRun(runs, sync))
		} else {
			for range runs + 1 {
				sync()
			}
		}
		require.NoError(v, failure)
	})
	require.Equal(t, reads, store.reads.Load())
}

func TestARoundThatStoodOnOneRankStandsOnAll(t *testing.T) {
	s := startService(newCluster(t, backendsOf("cpu", nil, "copy")[0], roomy, 3), 0, 1, 2)
	s.network().Cut(1, 2) // so rank 2's part in the barrier reaches only rank 0
	s.all(s.members, func(v *server) {
		result, err := v.member.Sync(v.ctx, ep.SyncRequest{})
		switch v.number {
		case 0:
			require.Equal(v, ep.SyncResult{Round: 1, Committed: true}, result)
			s.network().Kill(2)
			result, err = v.member.Sync(v.ctx, ep.SyncRequest{})
			fallthrough
		case 1:
			require.NoError(v, err)
			require.Equal(v, ep.SyncResult{Round: 1, Committed: v.number == 1, Moved: result.Moved, Lost: result.Lost}, result)
		}
	})
}

// Rank 2 joins and is the last to have its weights. Only rank 0 hears of that, and switches.
func TestAPlanThatOneRankHasSwitchedToIsTakenUpByAll(t *testing.T) {
	s := newService(newCluster(t, backendsOf("cpu", nil, "copy")[0], roomy, 3), 0, 1)
	share, loaded := roomy.Experts/3*layers, make([][]int, layers)
	var cut, switched atomic.Bool
	s.adjust = func(v *server, c *ep.JoinConfig) {
		load := c.Load
		c.Endpoint, c.Weights = nil, nil
		c.Load = func(ctx context.Context, layer, expert int) error {
			if v.number == 2 && !cut.Load() {
				if loaded[layer] = append(loaded[layer], expert); v.loads == share-1 {
					time.Sleep(25 * time.Millisecond)
					cut.Store(true)
					s.network().Cut(1, 2)
					time.AfterFunc(200*time.Millisecond, func() { s.network().Kill(2) })
				}
			}
			return load(ctx, layer, expert)
		}
	}
	s.found()
	s.add(2)
	s.on(sequence(3), func(r *rank) {
		if r.number == 2 {
			_ = s.connect(r).join() // it may be left alone, or fail
			return
		}
		v := s.server(r.number)
		v.awaitJoiners(2)
		v.mustPlay(ep.SyncRequest{})
		if len(v.group.Active()) == 3 {
			switched.Store(true)
			v.mustPlay(ep.SyncRequest{})
		}
	})
	if switched.Load() { // unless the cut came just before a gather in which rank 2 was still busy
		require.Equal(t, loaded, s.server(0).at.Lost)
	}
	s.all(s.members, func(v *server) { v.playUntil(s.members) })
	s.requireOneHistory(s.members)
}

// regroupDespite has ranks join, rebalance and leave, all in the round in which the fuse is lit.
// The others must go on to a round without the victim, with one history.
func regroupDespite(c *cluster, f *fuse, victim int, founders, joiners, leavers []int) {
	others := without(founders, victim)
	f.lay(c, victim, others[f.messages%len(others)])
	s := startService(c, founders...)
	everyone := slices.Sorted(slices.Values(slices.Concat(founders, joiners)))
	survivors := without(without(everyone, victim), leavers...)
	s.add(joiners...)
	s.on(joiners, func(r *rank) { s.connect(r) })
	var waiting, running atomic.Int32
	running.Store(int32(len(everyone) - 1))
	s.all(everyone, func(v *server) {
		var err error
		if slices.Contains(joiners, v.number) {
			err = v.join()
		} else {
			v.awaitJoiners(joiners...)
			if waiting.Add(1) == int32(len(founders)) {
				f.lit.Store(true)
			}
			require.Eventually(v, f.lit.Load, longTimeout, time.Millisecond)
			for err == nil && !v.at.Committed && (v.number != victim || len(v.group.Active()) > 1) {
				err = v.play(ep.SyncRequest{Rebalance: true, Leave: slices.Contains(leavers, v.number) || slices.Equal(survivors, v.group.Active())})
			}
		}
		if v.number == victim {
			f.blow()
			for err == nil && !v.at.Left && len(v.group.Active()) > 1 {
				err = v.play(ep.SyncRequest{})
			}
			return
		}
		require.NoError(v, err)
		if v.playUntil(survivors); running.Add(-1) == 0 {
			s.server(victim).stop()
		}
	})
	s.requireOneHistory(survivors)
	for _, rank := range without(survivors, joiners...) {
		require.Len(c.t, s.server(rank).tables, int(s.server(rank).at.Round), "rank %d has missed a round", rank)
	}
}

// atEveryKill is atEveryMessage for a victim that a cut would not take out of the group.
func atEveryKill(t *testing.T, messages int, partly bool, test func(*cluster, *fuse)) {
	stride := 1
	if short() {
		stride = 7
	}
	b := backendsOf("cpu", nil, "copy")[0]
	run, wait := subtests(t, b, 4)
	defer wait()
	for n := 0; n <= messages; n += stride {
		run(fmt.Sprint("after ", n), func(t *testing.T) {
			test(newCluster(t, b, roomy, 4), &fuse{what: kill, messages: n})
			if partly {
				test(newCluster(t, b, roomy, 4), &fuse{what: kill, messages: n, partly: true})
			}
		})
	}
}

func TestTheOthersGoOnWheneverAMemberDiesInSync(t *testing.T) {
	atEveryKill(t, 30, true, func(c *cluster, f *fuse) { regroupDespite(c, f, 0, []int{0, 1, 2}, []int{3}, nil) })
}

func TestTheOthersGoOnWheneverOneOfTwoMembersDiesWithTwoJoiners(t *testing.T) {
	atEveryKill(t, 45, true, func(c *cluster, f *fuse) { regroupDespite(c, f, 1, []int{0, 1}, []int{2, 3}, nil) })
}

func TestTheOthersGoOnWheneverAJoinerDies(t *testing.T) {
	atEveryKill(t, 65, true, func(c *cluster, f *fuse) { regroupDespite(c, f, 3, []int{0, 1}, []int{2, 3}, nil) })
}

func TestTheOthersGoOnWheneverARankDiesWhileAnotherLeaves(t *testing.T) {
	atEveryKill(t, 40, true, func(c *cluster, f *fuse) { regroupDespite(c, f, 1, sequence(4), nil, []int{2}) })
}

func TestTheOthersGoOnWhateverBefallsARankInSync(t *testing.T) {
	atEveryMessage(t, 30, func(c *cluster, f *fuse) { regroupDespite(c, f, 3, []int{0, 1, 3}, []int{2}, nil) })
}

func TestAGroupStartsWheneverARankDiesInItsFirstJoinAndComesBack(t *testing.T) {
	atEveryKill(t, 120, false, func(c *cluster, f *fuse) {
		victim, founders := f.messages%2, sequence(3)
		f.lay(c, victim, 0)
		s, died := newService(c, founders...), make(chan struct{})
		s.add(founders...)
		s.on(founders, func(r *rank) { s.connect(r) })
		first, kill := s.server(victim), f.blow
		f.blow = sync.OnceFunc(func() { kill(); first.stop(); close(died) })
		f.lit.Store(true)
		s.all(founders, func(v *server) {
			if v == first {
				_ = v.join() // it may fail in any way
				f.blow()
				<-died
				v.mesh.Close()
				v = s.connect(&rank{cluster: c, number: victim})
			}
			require.NoError(v, v.join())
			v.playUntil(founders)
		})
		s.requireOneHistory(founders)
	})
}

// BenchmarkQuietSync sets a Sync in which nothing happens beside a step of one token, on two ranks.
func BenchmarkQuietSync(b *testing.B) {
	benchmarkCPUBackends(b, func(b *testing.B, on backend) {
		const calls = 200
		config := ep.Config{Experts: 256, TopK: 8, Hidden: 7168, MaxTokens: 1, Wire: ep.FP8, MaxLocalExperts: 256}
		s := startService(newCluster(b, on, config, 2), 0, 1)
		flights := make([]*flight, 2)
		s.each(func(r *rank) { flights[r.number] = r.newFlight(s.inputs[0]) })
		median := func(times []float64) float64 { return slices.Sorted(slices.Values(times))[len(times)/2] }
		timed := func(call func(*server) error) float64 {
			began := time.Now()
			s.all(s.members, func(v *server) {
				for range calls {
					if err := call(v); err != nil {
						require.NoError(v, err)
					}
				}
			})
			return float64(time.Since(began)) / float64(calls*time.Microsecond)
		}
		var steps, syncs []float64
		for b.Loop() {
			steps = append(steps, timed(func(v *server) error { return bareStep(flights[v.number], false) }))
			syncs = append(syncs, timed(func(v *server) error { _, err := v.member.Sync(v.ctx, ep.SyncRequest{}); return err }))
		}
		b.ReportMetric(median(steps), "µs/step")
		b.ReportMetric(median(syncs), "µs/sync")
	})
}
