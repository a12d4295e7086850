package ep_test

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
)

func TestARankJoinsInTheBackgroundAndWaitsToBeActivated(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		c := newCluster(t, b, small, 7)
		c.open(2, 5)
		c.add(0)
		all, layers := []int{0, 2, 5}, []*layer{c.layer(), c.layer(), c.layer()}
		var config ep.Config
		c.on(all, func(r *rank) {
			if r.number == 0 {
				var err error
				config, err = r.connect(all)
				require.NoError(r, err)
				return
			}
			r.round(layers[0])
			r.round(layers[1])
			require.Eventually(r, func() bool { return slices.Contains(r.mesh.Peers(), 0) }, longTimeout, time.Millisecond)
			r.round(layers[2])
			require.Equal(r, []int{2, 5}, r.group.Active())
		})

		c.members = all
		c.each(func(r *rank) {
			var err error
			if r.number == 0 {
				r.group, err = ep.Open(r.ctx, r.mesh, config)
			} else {
				err = r.group.Activate(r.ctx, 0)
			}
			require.NoError(r, err)
			require.Equal(r, all, r.group.Active())
			stats, err := r.group.Stats()
			require.NoError(r, err)
			require.EqualValues(r, 3, stats.Steps, "the newcomer takes up the count")
		})
		c.place(ep.SpreadTable(small.Experts, all, 1))
		c.rounds(2)
	})
}

// The last to come fills the mesh, and so by default has less room for experts than the others.
func TestRanksOfDifferentCapacityShareAGroup(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "cpu/copy", "mixed/inproc"}, func(t *testing.T, b backend) {
		c := newCluster(t, b, small, 3)
		c.open(1)
		for _, number := range []int{2, 0} {
			c.admit(number)
			layers := [2]*layer{c.layer(), c.layer()}
			c.each(func(r *rank) {
				flights := [2]*flight{r.newFlight(layers[0]), r.newFlight(layers[1])}
				for _, m := range overlapped {
					require.NoError(r, flights[m.step].do(m.half))
				}
			})
		}
	})
}

func TestAnyRankCanBeDrainedAndComeBack(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		c := start(t, b, roomy, 3)
		for drained, disconnect := range []bool{true, false, true} {
			rest, l := without(c.members, drained), c.layer()
			c.each(func(r *rank) {
				r.round(l)
				require.NoError(r, r.group.Barrier(r.ctx))
				if r.number == drained {
					require.NoError(r, r.group.Mask(rest...))
				} else {
					require.NoError(r, r.group.Mask(drained))
				}
			})
			c.members = rest
			c.each(func(r *rank) {
				if disconnect {
					require.NoError(r, r.mesh.Disconnect(drained))
				}
				require.Equal(r, !disconnect, slices.Contains(r.mesh.Peers(), drained))
			})

			stranded := fanned(c)
			stranded.table = l.table
			c.each(func(r *rank) { r.requireLoss(r.attempt(stranded), ep.ErrMasked, drained) })
			c.place(ep.SpreadTable(roomy.Experts, rest, 1))
			c.rounds(1)
			if disconnect {
				require.Eventually(t, func() bool { return len(c.ranks[drained].mesh.Peers()) == 0 }, longTimeout, time.Millisecond)
			}
			c.reunite(drained)
		}
		c.rounds(1)
	})
}

func TestMaskingRightAfterABarrierDoesNotFailThePeersBarrier(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		require.ErrorIs(t, c.ranks[1].group.Barrier(ended()), context.Canceled)
		require.NoError(t, c.ranks[0].group.Barrier(c.ctx))
		require.NoError(t, c.ranks[0].group.Mask(1))
		require.NoError(t, c.ranks[1].group.Barrier(c.ctx))
		c.on([]int{1}, func(r *rank) { r.requireLoss(r.group.Barrier(r.ctx), channels.ErrDropped, 0) })
	})
}

func TestMembershipCallsRefuseBadRanks(t *testing.T) {
	c := start(t, plainBackend(), small, 2)
	r := c.ranks[0]
	for want, err := range map[string]error{
		"rank 2 is outside 0..1":     r.group.Mask(2),
		"rank -1 is outside 0..1":    r.group.Activate(c.ctx, -1),
		"rank 0 cannot mask itself":  r.group.Mask(1, 0),
		"cannot disconnect itself":   r.mesh.Disconnect(1, 0),
		"rank 9 is outside 0..1 (Ma": r.mesh.Disconnect(1, 9),
		"context canceled":           r.group.Activate(ended(), 1),
	} {
		require.ErrorContains(t, err, want)
	}
	c.rounds(1)
}

func TestActivateGoesOnWithoutARankThatNeverComes(t *testing.T) {
	c := newCluster(t, plainBackend(), small, 3)
	c.open(0, 1)
	c.setTimeout(50 * time.Millisecond)
	c.each(func(r *rank) { r.requireLoss(r.group.Activate(r.ctx, 2), channels.ErrTimeout, 2) })
	c.setTimeout(longTimeout)
	c.rounds(1)
}

func TestNobodyPassesABarrierBeforeAllHaveReachedIt(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		c := start(t, b, small, 3)
		var reached atomic.Int32
		c.each(func(r *rank) {
			for round := range 60 {
				if round%20 == r.number {
					time.Sleep(3 * time.Millisecond)
				}
				reached.Add(1)
				require.NoError(r, r.group.Barrier(r.ctx))
				require.GreaterOrEqual(r, int(reached.Load()), 3*(round+1))
			}
		})
	})
}

func TestGroupsShareAMeshAndCanBeOpenedAgain(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "cpu/tcp"}, func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		second := small
		second.Name = "second"
		for range 2 {
			layers := [2]*layer{c.layer(), c.layer()}
			c.each(func(r *rank) {
				twin := *r
				var err error
				twin.group, err = ep.Open(r.ctx, r.mesh, second)
				require.NoError(r, err)
				flights := [2]*flight{r.newFlight(layers[0]), twin.newFlight(layers[1])}
				for _, m := range overlapped {
					require.NoError(r, flights[m.step].do(m.half))
				}
				require.NoError(r, twin.group.Close())
			})
		}
	})
}

func TestAGroupOpensWithTheMembersThatAreLeft(t *testing.T) {
	c := start(t, plainBackend(), small, 3)
	require.NoError(t, c.ranks[1].mesh.Close())
	c.members = []int{0, 2}
	c.each(func(r *rank) {
		config := small
		config.Name = "second"
		for _, config.Members = range [][]int{{1}, {0, 2, 3}} {
			_, err := ep.Open(r.ctx, r.mesh, config)
			require.ErrorIs(r, err, ep.ErrBadInput)
		}
		config.Members = []int{2, 0}
		second, err := ep.Open(r.ctx, r.mesh, config)
		require.NoError(r, err)
		require.Equal(r, c.members, second.Active())
		require.Len(r, second.Placement().Local(), small.Experts/2)
	})
}

func TestMaskingARankFreesItsInbox(t *testing.T) {
	onBackends(t, []string{"cpu/copy", "cpu/tcp", "cpu/rma"}, func(t *testing.T, b backend) {
		group := start(t, b, small, 2).ranks[0].group
		require.NoError(t, group.Mask(1))
		size, err := ep.SizeOf(small, 2)
		require.NoError(t, err)
		stats, err := group.Stats()
		require.NoError(t, err)
		require.Equal(t, size.Window, stats.RegisteredBytes)
	})
}
