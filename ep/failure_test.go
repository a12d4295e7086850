package ep_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
)

// mishap is what befalls a rank.
type mishap string

const (
	kill  mishap = "kill"
	leave mishap = "leave" // it closes its mesh
	stop  mishap = "stop"  // it makes no more calls
	cut   mishap = "cut"   // its link to one other rank loses everything
)

// brief is the timeout where a test must run into one while healthy ranks are at work.
const brief = 1500 * time.Millisecond

// instant is a timeout for a phase before which all healthy ranks have sent.
func (b backend) instant() time.Duration {
	if b.inPlace() || b.name == "cpu/copy" {
		return 20 * time.Millisecond
	}
	return 500 * time.Millisecond // a thread has yet to send it
}

func ended() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

// subtests runs subtests that mostly sleep, several at a time. A real GPU has too few queues for that.
func subtests(t *testing.T, b backend, atOnce int) (run func(name string, test func(*testing.T)), wait func()) {
	var all errgroup.Group
	if all.SetLimit(atOnce); b.onGPU() && !simulated {
		all.SetLimit(1)
	}
	run = func(name string, test func(*testing.T)) {
		all.Go(func() error { t.Run(name, test); return nil })
	}
	return run, func() { _ = all.Wait() }
}

// fanned gives each of three ranks tokens with a slot on each other, and tokens without.
func fanned(c *cluster) *layer {
	l := c.layer().route(func(_, token, slot int) int { return (token + slot) % c.config.Experts })
	l.troubled = true
	return l
}

var (
	inTurn = []move{
		{0, sendDispatch}, {0, receiveDispatch}, {0, sendCombine}, {0, receiveCombine},
		{1, sendDispatch}, {1, receiveDispatch}, {1, sendCombine}, {1, receiveCombine},
	}
	overlapped = []move{
		{0, sendDispatch}, {0, receiveDispatch}, {1, sendDispatch}, {0, sendCombine},
		{1, receiveDispatch}, {1, sendCombine}, {0, receiveCombine}, {1, receiveCombine},
	}
)

// firstSpoiled returns the first step that fails when a rank makes only so many moves, or 2 for neither.
func firstSpoiled(order []move, made int) int {
	missed := false
	for _, m := range order {
		if m.half == receiveDispatch || m.half == receiveCombine {
			missed = missed || slices.Index(order, move{m.step, m.half - 1}) >= made
		}
		if missed && m.half == receiveCombine {
			return m.step
		}
	}
	return 2
}

func TestTheGroupSurvivesAMishapAtEveryPointOfTwoSteps(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		mishaps, orders := []mishap{leave, stop}, map[string][]move{"overlapped": overlapped}
		if strings.HasSuffix(b.name, "/inproc") {
			mishaps = append(mishaps, kill)
		} else if strings.HasSuffix(b.name, "/copy") {
			mishaps = append(mishaps, kill, cut)
		}
		if b.name == "cpu/inproc" || b.name == "cpu/copy" {
			orders["in turn"] = inTurn
		} else if short() {
			t.Skip("only the quickest backends are short")
		}
		run, wait := subtests(t, b, 9)
		defer wait()
		for name, order := range orders {
			for i, what := range mishaps {
				for made := range len(order) + 1 {
					run(fmt.Sprintf("%s/%s/after %d", name, what, made), func(t *testing.T) {
						config := roomy
						config.Combine = ep.CombineMode((made/3 + i) % 2)
						survive(start(t, b, config, 3), what, (made+i)%3, order, made)
					})
				}
			}
		}
	})
}

// survive takes two steps and a barrier, move by move, with a mishap after so many moves. Then it recovers.
func survive(c *cluster, what mishap, victim int, order []move, made int) {
	// Whom each rank is to lose, and why.
	loses, reason, other := map[int]int{}, channels.ErrTimeout, (victim+1)%3
	if what == cut {
		victim, other = max(victim, other), min(victim, other)
		loses[victim], loses[other] = other, victim
	} else {
		loses[other], loses[(victim+2)%3] = victim, victim
	}
	survivors, acting := without(c.members, victim), c.members
	if what != cut {
		acting = survivors
	}

	layers, flights := [2]*layer{fanned(c), fanned(c)}, make([][2]*flight, 3)
	c.each(func(r *rank) { flights[r.number] = [2]*flight{r.newFlight(layers[0]), r.newFlight(layers[1])} })
	play := func(ranks []int, moves []move) {
		for _, m := range moves {
			c.on(ranks, func(r *rank) { _ = flights[r.number][m.step].do(m.half) }) // the flight keeps it
		}
	}
	play(c.members, order[:made])
	switch what {
	case kill:
		c.network().Kill(victim)
		reason = channels.ErrGone
	case leave:
		require.NoError(c.t, c.ranks[victim].mesh.Close())
		reason = channels.ErrGone
	case cut:
		c.network().Cut(victim, other)
	}
	if reason == channels.ErrTimeout {
		c.setTimeout(c.backend.instant())
	}
	play(acting, order[made:])

	// A barrier with an ended context only signals, so nobody is late for the real one.
	barriers := make([]error, 3)
	c.setTimeout(longTimeout)
	c.on(acting, func(r *rank) { barriers[r.number] = r.group.Barrier(ended()) })
	if reason == channels.ErrTimeout {
		c.setTimeout(c.backend.instant())
	}
	c.on(acting, func(r *rank) {
		if errors.Is(barriers[r.number], context.Canceled) {
			barriers[r.number] = r.group.Barrier(r.ctx)
		}
	})
	c.setTimeout(longTimeout)

	// A GPU's last signal may not have been sent on when the mishap came.
	spoiled, exact := firstSpoiled(order, made), !c.backend.onGPU() || c.backend.inPlace() || what == stop || what == leave
	c.on(acting, func(r *rank) {
		lost, affected := loses[r.number]
		for step, err := range []error{flights[r.number][0].err, flights[r.number][1].err, barriers[r.number]} {
			if affected && (step == spoiled || step == 1 && spoiled == 0) && (exact || step < 2) || !exact && err != nil {
				r.requireLoss(err, reason, lost)
			} else {
				require.NoError(r, err, "step %d", step)
			}
		}
		if affected {
			require.Equal(r, without(c.members, lost), r.group.Active())
		}
	})

	agreements := c.agree(acting, survivors)
	if want := (ep.Agreement{Ranks: survivors, FailedStep: uint64(spoiled+1) % 3, Repeat: 2 - spoiled}); exact {
		require.Equal(c.t, want, agreements[survivors[0]])
	}
	c.members = survivors
	c.place(ep.SpreadTable(c.config.Experts, survivors, 1))
	c.rounds(1)

	switch what {
	case stop: // it wakes up when all that it was to read has been overwritten
		play([]int{victim}, order[made:])
		c.on([]int{victim}, func(r *rank) {
			own := flights[victim] // the others had reached the first barrier
			require.ErrorIs(r, errors.Join(own[0].err, own[1].err, r.group.Barrier(r.ctx), r.group.Barrier(r.ctx)), channels.ErrDropped)
		})
		c.agree([]int{victim}, survivors)
	case cut:
		c.network().Mend(victim, other)
	default:
		require.NoError(c.t, c.ranks[victim].mesh.Close())
		c.admit(victim)
		c.rounds(1)
		return
	}
	c.reunite(victim)
	c.rounds(1)
}

// agree has ranks call Agree, and holds that all find the given survivors and one failed step.
func (c *cluster) agree(ranks, survivors []int) map[int]ep.Agreement {
	c.t.Helper()
	results := make([]ep.Agreement, c.maxRanks)
	c.on(ranks, func(r *rank) {
		agreement, err := r.group.Agree(r.ctx)
		require.Equal(r, survivors, agreement.Ranks, "%v", err)
		if results[r.number] = agreement; slices.Contains(survivors, r.number) {
			require.NoError(r, err)
			require.Equal(r, survivors, r.group.Active())
		} else {
			require.ErrorIs(r, err, channels.ErrDropped)
			require.Equal(r, []int{r.number}, r.group.Active())
		}
	})
	agreements := map[int]ep.Agreement{}
	for _, rank := range ranks {
		agreements[rank] = results[rank]
		require.Equal(c.t, results[ranks[0]].FailedStep, results[rank].FailedStep)
	}
	return agreements
}

// reunite has the members and a rank that they had parted from activate each other.
func (c *cluster) reunite(number int) {
	c.t.Helper()
	c.members = slices.Sorted(slices.Values(append(without(c.members, number), number)))
	c.each(func(r *rank) {
		if r.number == number {
			require.NoError(r, r.group.Activate(r.ctx, c.members...))
		} else {
			require.NoError(r, r.group.Activate(r.ctx, number))
		}
		require.Equal(r, c.members, r.group.Active())
	})
	c.place(ep.SpreadTable(c.config.Experts, c.members, 1))
}

// Rank 0 does not wait for the stopped rank, only for rank 1, and for twice its own timeout.
func TestARankIsNotMaskedForWaitingOnAnother(t *testing.T) {
	onBackends(t, []string{"cpu/tcp", "device/inproc"}, func(t *testing.T, b backend) {
		t.Parallel()
		c := start(t, b, small, 3)
		l := fanned(c)
		require.NoError(t, c.ranks[0].mesh.SetTimeout(brief*2/3))
		require.NoError(t, c.ranks[1].mesh.SetTimeout(brief*4/3))
		require.NoError(t, c.ranks[0].group.Mask(2))
		flights := make([]*flight, 2)
		c.on([]int{0, 1}, func(r *rank) {
			flights[r.number] = r.newFlight(l)
			require.NoError(r, flights[r.number].do(sendDispatch))
		})
		c.on([]int{0, 1}, func(r *rank) {
			r.requireLoss(flights[r.number].do(wholeStep[1:]...), []error{ep.ErrMasked, channels.ErrTimeout}[r.number], 2)
			require.Equal(r, []int{0, 1}, r.group.Active())
		})

		stats, err := c.ranks[1].group.Stats()
		require.NoError(t, err)
		require.Equal(t, []uint64{0, 1}, []uint64{stats.Peers[0].Failures, stats.Peers[1].Failures})
		require.Greater(t, stats.Peers[1].Waited, stats.Peers[0].Waited)
	})
}

func TestRanksThatWaitForEachOtherInACircleGiveUp(t *testing.T) {
	c := start(t, plainBackend(), small, 3)
	c.setTimeout(100 * time.Millisecond)
	l := fanned(c)
	c.each(func(r *rank) {
		if r.number == 0 { // out of order with the others
			require.NotEmpty(r, r.partial(r.group.Barrier(r.ctx)).Ranks)
		} else {
			require.Contains(r, r.partial(r.attempt(l)).Ranks, 0)
		}
	})
}

func TestTheTimeoutCanChangeDuringAWait(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "device/inproc"}, func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		require.Error(t, c.ranks[0].mesh.SetTimeout(0))
		l := fanned(c)
		timer := time.AfterFunc(50*time.Millisecond, func() { c.setTimeout(10 * time.Millisecond) })
		defer timer.Stop()
		c.on([]int{0}, func(r *rank) {
			err := r.attempt(l)
			r.requireLoss(err, channels.ErrTimeout, 1)
			require.ErrorContains(r, err, "rank 1 did not answer within")
		})
	})
}
