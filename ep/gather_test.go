package ep_test

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
)

// gathered returns the values of ranks in a round. One in three is empty.
func gathered(round int, ranks ...int) map[int][]byte {
	values := map[int][]byte{}
	for _, rank := range ranks {
		if values[rank] = nil; (rank+round)%3 != 0 {
			values[rank] = bytes.Repeat(fmt.Append(nil, rank, round), 1+1000*rank)
		}
	}
	return values
}

func (r *rank) gather(round int) (map[int][]byte, error) {
	return r.group.AllGather(r.ctx, gathered(round, r.number)[r.number])
}

func TestAllGatherGivesEveryRankEachValueBetweenSteps(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		c := newCluster(t, b, roomy, 5)
		c.open(0, 1, 4)
		for range 2 {
			c.each(func(r *rank) {
				for round := range 10 {
					values, err := r.gather(round)
					require.NoError(r, err)
					require.Equal(r, gathered(round, c.members...), values)
				}
			})
			c.rounds(1)
		}
	})
}

func TestAllGatherGoesOnWithoutARankThatDied(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "host/copy"}, func(t *testing.T, b backend) {
		c := start(t, b, roomy, 3)
		c.network().Kill(1)
		c.on([]int{0, 2}, func(r *rank) {
			values, err := r.gather(1)
			r.requireLoss(err, channels.ErrGone, 1)
			require.Equal(r, gathered(1, 0, 2), values)
		})
	})
}

func TestAllGatherHearsOfAgreeAndLeavesNoValueBehind(t *testing.T) {
	c := start(t, plainBackend(), roomy, 2)
	c.each(func(r *rank) {
		if r.number == 0 {
			_, err := r.gather(1)
			r.requireLoss(err, ep.ErrAgreeing, 1)
		}
		_, err := r.group.Agree(r.ctx)
		require.NoError(r, err)
		values, err := r.gather(4)
		require.NoError(r, err)
		require.Equal(r, gathered(4, 0, 1), values)
	})
}

func TestAllGatherIsTakenUpAgainAfterItsContextEnds(t *testing.T) {
	c := start(t, plainBackend(), roomy, 2)
	ctx, cancel := context.WithTimeout(c.ctx, time.Millisecond)
	defer cancel()
	_, err := c.ranks[0].group.AllGather(ctx, gathered(1, 0)[0])
	require.ErrorIs(t, err, context.DeadlineExceeded)
	c.each(func(r *rank) {
		values, err := r.gather(1)
		require.NoError(r, err)
		require.Equal(r, gathered(1, 0, 1), values)
	})

	_, err = c.ranks[0].group.AllGather(c.ctx, make([]byte, 1<<20+1))
	require.ErrorIs(t, err, ep.ErrBadInput)
}

func TestAllGatherGivesNoWrongValueWhateverBefallsARank(t *testing.T) {
	const rounds = 3
	atEveryMessage(t, 3*2, func(c *cluster, f *fuse) {
		f.lay(c, 3, f.messages%3)
		c.open(0, 1, 2, 3)
		f.lit.Store(true)
		c.each(func(r *rank) {
			for round := range rounds {
				values, err := r.gather(round)
				ranks := slices.Sorted(maps.Keys(values))
				require.Equal(r, gathered(round, ranks...), values)
				if err != nil {
					require.Equal(r, without(c.members, r.partial(err).Ranks...), ranks)
					break
				}
				require.Equal(r, c.members, ranks)
			}
			_, _ = r.group.Agree(r.ctx) // the victim may be dropped
		})
		if f.blow(); f.what != cut || len(c.ranks[3].group.Active()) == 1 {
			c.members = []int{0, 1, 2}
		}
		c.settle([]int{0, 1, 2})
	})
}
