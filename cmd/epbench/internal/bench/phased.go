package bench

import (
	"context"
	"time"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/cmd/epbench/internal/stats"
)

// ranksPerLeadIn is how many ranks' rounds the host can enqueue during one of the stopwatch's lead-ins.
const ranksPerLeadIn = 4

// phasedClock times the rounds of ranks that share a stream, and divides by their number. Rank 0 enqueues and
// times for all, so the others' times stay unset.
type phasedClock struct {
	rank  *harness.Rank
	layer *layer.Layer

	// On rank 0 only.
	watch   *harness.Stopwatch
	routing int            // of the round being timed
	whole   []func() error // enqueues a round
	phases  []func() error // each enqueues one half of a round
}

func newPhasedClock(ctx context.Context, r *harness.Rank, l *layer.Layer) (*phasedClock, error) {
	c := &phasedClock{rank: r, layer: l}
	return c, l.Lead(ctx, func(all layer.Phased) (err error) {
		if c.watch, err = r.Device.NewStopwatch(len(layer.WholeStep), (len(all)+ranksPerLeadIn-1)/ranksPerLeadIn); err != nil {
			return err
		}
		eager := func(halves ...layer.Half) func() error {
			return func() error { return all.Enqueue(ctx, c.routing, halves...) }
		}
		if c.whole = []func() error{eager(layer.WholeStep[:]...)}; l.Graph {
			c.whole[0] = l.Replay
		}
		for _, half := range layer.WholeStep {
			phase := eager(half)
			if l.Graph {
				if phase, err = all.Capture(ctx, half); err != nil {
					return err
				}
			}
			c.phases = append(c.phases, phase)
		}
		return nil
	})
}

func (c *phasedClock) rounds(ctx context.Context, t *times, counted bool) error {
	return c.layer.Lead(ctx, func(all layer.Phased) error {
		for i := range t.round {
			spans, late, err := c.round(ctx, all, i, c.whole)
			if err != nil {
				return err
			}
			if t.round[i] = perRank(spans[0], all); late {
				t.late++
			}
			if counted {
				c.rank.Progress.Advance()
			}
		}
		return nil
	})
}

// rest times the phases in rounds of their own, since the events between them would slow the whole.
func (c *phasedClock) rest(ctx context.Context, t *times) error {
	return c.layer.Lead(ctx, func(all layer.Phased) error {
		var samples [len(layer.WholeStep)][]float64
		for i := range t.round {
			spans, _, err := c.round(ctx, all, i, c.phases)
			if err != nil {
				return err
			}
			for half, span := range spans {
				samples[half] = append(samples[half], perRank(span, all))
			}
			t.dispatch[i] = samples[layer.DispatchSend][i] + samples[layer.DispatchReceive][i]
			t.combine[i] = samples[layer.CombineSend][i] + samples[layer.CombineReceive][i]
		}
		t.kernels = &KernelTimes{
			DispatchSend: stats.Summarize(samples[layer.DispatchSend]), DispatchReceive: stats.Summarize(samples[layer.DispatchReceive]),
			CombineSend: stats.Summarize(samples[layer.CombineSend]), CombineReceive: stats.Summarize(samples[layer.CombineReceive]),
		}
		return nil
	})
}

func perRank(span time.Duration, all layer.Phased) float64 {
	return stats.Microseconds(span) / float64(len(all))
}

// round times the round numbered i, in as many spans as there are functions to enqueue it.
func (c *phasedClock) round(ctx context.Context, all layer.Phased, i int, enqueue []func() error) (spans []time.Duration, late bool, err error) {
	if c.routing = i % c.layer.Routings(); c.layer.Graph {
		err = all.Each(func(l *layer.Layer) error { return l.Select(c.routing) })
	}
	if err == nil {
		spans, late, err = c.watch.Time(nil, enqueue...)
	}
	if err == nil {
		err = all.Each(func(l *layer.Layer) error { return l.Group.Status() })
	}
	if err == nil {
		err = context.Cause(ctx)
	}
	return spans, late, err
}

func (c *phasedClock) describe() (clock, halves string) {
	return describeEvents(c.rank), "separate rounds, with an event after each phase"
}
