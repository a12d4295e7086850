package ep_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
)

// A rank is stopped in a step, given up on and replaced. It then goes on with its step, and with another, between
// each two halves of the group's, which is when what it pushes would be taken for its replacement's.
func TestAStoppedRankThatWakesAndWritesHarmsNoRow(t *testing.T) {
	onBackends(t, append([]string{"cpu/inproc", "cpu/shm", "cpu/copy", "host/inproc"}, mainGPUs...), func(t *testing.T, b backend) {
		run, wait := subtests(t, b, 4)
		defer wait()
		for _, made := range []int{0, 2} {
			for wakes := 1; wakes < len(wholeStep); wakes += 2 {
				run(fmt.Sprintf("stopped after %d/wakes after %d", made, wakes), func(t *testing.T) {
					config := roomy
					config.Combine = ep.CombineMode((made + wakes) / 2 % 2)
					wakeStoppedRank(start(t, b, config, 3), made, wakes)
				})
			}
		}
	})
}

func wakeStoppedRank(c *cluster, made, wakes int) {
	const victim = 1
	flights, survivors := make([]*flight, 3), []int{0, 2}
	play := func(ranks []int, halves ...half) {
		for _, h := range halves {
			c.on(ranks, func(r *rank) { _ = flights[r.number].do(h) }) // the flight keeps it
		}
	}
	l := fanned(c)
	c.each(func(r *rank) { flights[r.number] = r.newFlight(l) })
	play(c.members, wholeStep[:made]...)
	c.setTimeout(c.backend.instant())
	play(survivors, wholeStep[made:]...)
	c.setTimeout(longTimeout)
	c.on(survivors, func(r *rank) { r.requireLoss(flights[r.number].err, channels.ErrTimeout, victim) })
	c.members = survivors

	stale, sleeper := flights[victim], c.ranks[victim]
	record, err := c.store.Get(c.ctx, "rank-1") // its mesh still answers calls, as a stopped process would not
	require.NoError(c.t, err)
	_, err = c.store.Swap(c.ctx, "rank-1", record, nil)
	require.NoError(c.t, err)
	c.admit(victim)
	replacement := c.ranks[victim]
	l = c.layer()
	l.tag = stale.l.tag
	c.each(func(r *rank) { flights[r.number] = r.newFlight(l) })
	play(c.members, wholeStep[:wakes]...)

	c.ranks[victim] = sleeper
	c.on([]int{victim}, func(r *rank) {
		// Outputs that it was sent as copies are still good, so only its second step must fail.
		_ = stale.do(wholeStep[made:]...)
		r.requireLoss(r.attempt(stale.l), channels.ErrDropped, survivors...)
	})
	c.ranks[victim] = replacement

	play(c.members, wholeStep[wakes:]...)
	c.each(func(r *rank) { require.NoError(r, flights[r.number].err) })
	c.rounds(1)
}
