package ep_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
)

// pollBarrier waits in short turns, with a rest between them, until the barrier ends or the rank's context does.
func (r *rank) pollBarrier(rest time.Duration) error {
	for {
		ctx, cancel := context.WithTimeout(r.ctx, time.Millisecond)
		err := r.group.Barrier(ctx)
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) || r.ctx.Err() != nil {
			return err
		}
		time.Sleep(rest)
	}
}

func TestAWaitThatIsRetriedStillTimesOut(t *testing.T) {
	const timeout = 100 * time.Millisecond
	for _, rest := range []time.Duration{0, 2 * timeout} {
		c := start(t, plainBackend(), small, 2)
		c.setTimeout(timeout)
		c.on([]int{0}, func(r *rank) { r.requireLoss(r.pollBarrier(rest), channels.ErrTimeout, 1) })
	}
}

// Rank 1 waits for rank 2 in another group, for longer than rank 0's timeout.
func TestAWaitThatIsRetriedStillHearsThatThePeerIsBlocked(t *testing.T) {
	const timeout = 500 * time.Millisecond
	c := start(t, plainBackend(), small, 3)
	c.on([]int{0, 1}, func(r *rank) { require.NoError(r, r.group.Mask(2)) })
	require.NoError(t, c.ranks[0].mesh.SetTimeout(timeout))
	c.each(func(r *rank) {
		if r.number == 0 {
			require.NoError(r, r.pollBarrier(timeout))
			return
		}
		if r.number == 2 {
			time.Sleep(4 * timeout)
		}
		other := small
		other.Name, other.Members = "other", []int{1, 2}
		_, err := ep.Open(r.ctx, r.mesh, other)
		require.NoError(r, err)
		if r.number == 1 {
			require.NoError(r, r.group.Barrier(r.ctx))
		}
	})
}
