package ep_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
)

func TestAHealthyGroupAgreesOnEveryone(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		c := start(t, b, small, 3)
		for range 2 {
			require.Equal(t, ep.Agreement{Ranks: c.members}, c.agree(c.members, c.members)[0])
			c.rounds(1)
		}
	})
}

// Only rank 0 misses rank 3's outputs. The others are a step further by the time they hear of it.
func TestPeersThatNoticedNothingFollowAndReplicasRepeatTheStep(t *testing.T) {
	onBackends(t, []string{"cpu/copy", "host/copy"}, func(t *testing.T, b backend) {
		c := start(t, b, roomy, 4)
		table, survivors := ep.SpreadTable(roomy.Experts, c.members, 2), []int{0, 1, 2}
		c.place(table)
		layers := []*layer{c.layer(), c.layer(), c.layer()}
		for _, l := range layers {
			l.table = table
		}
		c.each(func(r *rank) { r.round(layers[0]) })

		flights := make([]*flight, 4)
		c.each(func(r *rank) {
			flights[r.number] = r.newFlight(layers[1])
			require.NoError(r, flights[r.number].do(sendDispatch, receiveDispatch))
		})
		c.network().Cut(0, 3)
		c.each(func(r *rank) { require.NoError(r, flights[r.number].do(sendCombine)) })
		c.on([]int{1, 2}, func(r *rank) { require.NoError(r, flights[r.number].do(receiveCombine)) })
		c.network().Kill(3)

		layers[2].troubled = true
		c.on(survivors, func(r *rank) {
			repeat := 2
			if r.number == 0 {
				repeat = 1
				r.requireLoss(flights[0].do(receiveCombine), channels.ErrGone, 3)
			} else {
				require.ErrorIs(r, r.attempt(layers[2]), ep.ErrAgreeing)
			}
			agreement, err := r.group.Agree(r.ctx)
			require.NoError(r, err)
			require.Equal(r, ep.Agreement{Ranks: survivors, FailedStep: 2, Repeat: repeat}, agreement)
		})

		// The reference's exact result knows nothing of who is left.
		layers[2].troubled, c.members = false, survivors
		c.each(func(r *rank) {
			r.round(layers[1])
			r.round(layers[2])
		})
		require.Zero(t, c.agree(survivors, survivors)[0].FailedStep)
	})
}

func TestABarrierTellsOfAPeerThatIsAgreeing(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		c.each(func(r *rank) {
			if r.number == 1 {
				r.requireLoss(r.group.Barrier(r.ctx), ep.ErrAgreeing, 0)
			}
			agreement, err := r.group.Agree(r.ctx)
			require.NoError(r, err)
			require.Equal(r, ep.Agreement{Ranks: c.members}, agreement)
		})
		c.rounds(1)
	})
}

func TestAgreeDoesNotWaitForAPeerThatClosesItsGroup(t *testing.T) {
	c := start(t, plainBackend(), small, 3)
	c.each(func(r *rank) {
		if r.number == 2 {
			require.ErrorIs(r, r.group.Barrier(r.ctx), ep.ErrAgreeing)
			require.NoError(r, r.group.Close())
			return
		}
		ctx, cancel := context.WithTimeout(r.ctx, longTimeout/2)
		defer cancel()
		agreement, err := r.group.Agree(ctx)
		require.NoError(r, err)
		require.Equal(r, []int{0, 1}, agreement.Ranks)
	})
}

func TestMaskingARankOverridesItsHavingMaskedUs(t *testing.T) {
	c := start(t, plainBackend(), roomy, 3)
	require.NoError(t, c.ranks[2].group.Mask(0, 1))
	c.members = []int{0, 1}
	c.each(func(r *rank) {
		r.requireLoss(r.group.Barrier(r.ctx), channels.ErrDropped, 2)
		require.NoError(r, r.group.Mask(2))
	})
	c.agree(c.members, c.members)
}

func TestARankWhoseContextEndsInAgreeIsLeftBehind(t *testing.T) {
	c := start(t, plainBackend(), roomy, 3)
	c.on([]int{0}, func(r *rank) {
		_, err := r.group.Agree(ended())
		require.ErrorIs(r, err, context.Canceled)
		require.Len(r, r.mesh.Peers(), 2, "it had not begun")

		ctx, cancel := context.WithTimeout(r.ctx, 200*time.Millisecond)
		defer cancel()
		_, err = r.group.Agree(ctx)
		require.ErrorIs(r, err, context.DeadlineExceeded)
	})
	c.members = []int{1, 2}
	c.agree(c.members, c.members)
	c.reunite(0)
	c.rounds(1)
}

// Nothing holds the ranks in step here, so the kill finds each at a different point.
func TestAServingLoopWithReplicasLosesNothingToAKill(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "cpu/copy", "device/inproc", "host/copy"}, func(t *testing.T, b backend) {
		const steps = 6
		trials := 30 * *scale
		if b.onGPU() || short() {
			trials /= 10
		}
		for trial := range trials {
			c, victim := start(t, b, roomy, 4), trial%4
			table, survivors := ep.SpreadTable(roomy.Experts, c.members, 2), without(c.members, victim)
			c.place(table)
			var layers []*layer
			for range steps {
				l := c.layer()
				l.table, l.troubled = table, true
				layers = append(layers, l)
			}
			killed := make(chan struct{})
			c.each(func(r *rank) {
				if r.number == victim {
					time.AfterFunc(rand.N(500*time.Microsecond), func() {
						c.network().Kill(victim)
						close(killed)
					})
					for _, l := range layers[:steps-1] {
						_ = r.attempt(l) // it sees everyone else fail
					}
					<-killed
					return
				}
				agreed := 0
				for next := 0; next < steps; {
					err := r.attempt(layers[next])
					if next++; err != nil {
						require.True(r, errors.Is(err, channels.ErrGone) || errors.Is(err, ep.ErrAgreeing) || errors.Is(err, channels.ErrDropped), "%v", err)
						agreement, err := r.group.Agree(r.ctx)
						require.NoError(r, err)
						require.Equal(r, survivors, agreement.Ranks)
						next -= agreement.Repeat
						agreed++
					}
				}
				require.Equal(r, 1, agreed)
			})
			c.close()
		}
	})
}

func TestHealthyRanksDoNotGiveWayToOneThatGaveUpOnThemAndLeft(t *testing.T) {
	c := start(t, plainBackend(), roomy, 4)
	require.NoError(t, c.ranks[3].mesh.Disconnect(0, 1, 2))
	require.NoError(t, c.ranks[3].mesh.Close())
	c.members = []int{0, 1, 2}
	c.each(func(r *rank) { require.ErrorIs(r, r.group.Barrier(r.ctx), channels.ErrDropped) })
	c.agree(c.members, c.members)
}

func TestARankThatIsTakenBackBringsNoOldFailure(t *testing.T) {
	for _, missed := range []int{0, 3} {
		c := start(t, plainBackend(), roomy, 3)
		c.on([]int{0, 1}, func(r *rank) { require.NoError(r, r.mesh.Disconnect(2)) })
		l := c.layer()
		l.troubled = true
		c.each(func(r *rank) { require.Error(r, r.attempt(l)) })

		c.members = []int{0, 1}
		require.EqualValues(t, 1, c.agree(c.members, c.members)[0].FailedStep)
		c.place(ep.SpreadTable(roomy.Experts, c.members, 1))
		c.rounds(missed)
		c.reunite(2)
		c.rounds(1)
		require.Equal(t, ep.Agreement{Ranks: c.members}, c.agree(c.members, c.members)[0], "%d steps missed", missed)
	}
}
