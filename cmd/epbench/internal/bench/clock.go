package bench

import (
	"context"
	"runtime/debug"
	"time"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/cmd/epbench/internal/stats"
)

// times are one rank's, in µs for each round.
type times struct {
	round, dispatch, combine []float64
	late                     int // rounds in which a GPU's clock started before all was enqueued
	copied                   *CopyReport
	kernels                  *KernelTimes
}

// newTimes touches its memory, so that no timed round has to.
func newTimes(rounds int) *times {
	all := make([]float64, 3*rounds)
	for i := range all {
		all[i] = -1
	}
	return &times{round: all[:rounds], dispatch: all[rounds : 2*rounds], combine: all[2*rounds:]}
}

// settleHeap leaves the collector and the scavenger nothing to do. Rounds allocate nothing, so it stays that way.
func settleHeap() { debug.FreeOSMemory() }

// clock times rounds on one kind of device. A round is a barrier and then, timed, a dispatch and a combine.
type clock interface {
	// rounds fills t, and if counted advances the rank's progress.
	rounds(ctx context.Context, t *times, counted bool) error
	// rest measures what the rounds themselves could not.
	rest(ctx context.Context, t *times) error
	describe() (clock, halves string)
}

const sameRounds = "the same rounds"

// newClock allocates all that timing needs. A GPU's clock also times a copy of so many bytes, unless it is phased.
func newClock(ctx context.Context, r *harness.Rank, l *layer.Layer, copyBytes int) (clock, error) {
	if r.Setup.Phased {
		return newPhasedClock(ctx, r, l)
	}
	if r.Device.GPU == nil {
		return hostClock{r, l}, nil
	}
	c := &eventClock{rank: r, layer: l}
	var err error
	if c.watch, err = r.Device.NewStopwatch(2, 1); err != nil {
		return nil, err
	}
	if c.from, err = r.Device.Alloc(copyBytes); err != nil {
		return nil, err
	}
	c.to, err = r.Device.Alloc(copyBytes)
	return c, err
}

type hostClock struct {
	rank  *harness.Rank
	layer *layer.Layer
}

func (c hostClock) rounds(ctx context.Context, t *times, counted bool) error {
	group, epoch := c.layer.Group, time.Now() // Since reads one clock where Now reads two
	for i := range t.round {
		if err := group.Barrier(ctx); err != nil {
			return err
		}
		start := time.Since(epoch)
		if err := c.layer.Dispatch(ctx, i%c.layer.Routings()); err != nil {
			return err
		}
		middle := time.Since(epoch)
		if err := c.layer.Combine(ctx, i%c.layer.Routings()); err != nil {
			return err
		}
		end := time.Since(epoch)

		t.round[i], t.dispatch[i], t.combine[i] = stats.Microseconds(end-start), stats.Microseconds(middle-start), stats.Microseconds(end-middle)
		if counted {
			c.rank.Progress.Advance()
		}
		if err := ctx.Err(); err != nil { // a round that never has to wait does not look
			return err
		}
	}
	return nil
}

func (hostClock) rest(context.Context, *times) error { return nil }

func (hostClock) describe() (clock, halves string) { return "the host's monotonic clock", sameRounds }

type eventClock struct {
	rank     *harness.Rank
	layer    *layer.Layer
	watch    *harness.Stopwatch
	from, to harness.Buffer
}

func (c *eventClock) rounds(ctx context.Context, t *times, counted bool) error {
	if !c.layer.Graph {
		return c.eager(ctx, t, counted)
	}
	replay := c.layer.Replay
	for i := range t.round {
		if err := c.layer.Select(i % c.layer.Routings()); err != nil {
			return err
		}
		spans, err := c.round(ctx, t, counted, replay)
		if err != nil {
			return err
		}
		t.round[i] = stats.Microseconds(spans[0])
	}
	return nil
}

func (c *eventClock) eager(ctx context.Context, t *times, counted bool) error {
	var routing int
	dispatch := func() error { return c.layer.Dispatch(ctx, routing) }
	combine := func() error { return c.layer.Combine(ctx, routing) }
	for i := range t.round {
		routing = i % c.layer.Routings()
		spans, err := c.round(ctx, t, counted, dispatch, combine)
		if err != nil {
			return err
		}
		t.round[i], t.dispatch[i], t.combine[i] = stats.Microseconds(spans[0]+spans[1]), stats.Microseconds(spans[0]), stats.Microseconds(spans[1])
	}
	return nil
}

func (c *eventClock) round(ctx context.Context, t *times, counted bool, enqueue ...func() error) ([]time.Duration, error) {
	if err := c.rank.Device.Synchronize(); err != nil {
		return nil, err
	}
	if err := c.layer.Group.Barrier(ctx); err != nil {
		return nil, err
	}
	spans, late, err := c.watch.Time(func() error { return c.lineUp(ctx) }, enqueue...)
	if err != nil {
		return nil, err
	}
	if late {
		t.late++
	}
	if counted {
		c.rank.Progress.Advance()
	}
	if err := c.layer.Group.Status(); err != nil {
		return nil, err
	}
	return spans, ctx.Err()
}

// lineUp enqueues a step without tokens: a barrier between the ranks' GPUs, which the hosts' barrier is not.
func (c *eventClock) lineUp(ctx context.Context) error {
	if c.rank.Setup.Ranks == 1 {
		return nil
	}
	return c.layer.EmptyStep(ctx)
}

// rest times eager halves, since an event inside the graph would slow the round that it splits, and then the copy.
func (c *eventClock) rest(ctx context.Context, t *times) error {
	if c.layer.Graph {
		halves := newTimes(len(t.round))
		if err := c.eager(ctx, halves, false); err != nil {
			return err
		}
		t.dispatch, t.combine = halves.dispatch, halves.combine
	}
	// The others keep still meanwhile, in case they share the GPU.
	if err := c.rank.Meet(ctx); err != nil {
		return err
	}
	if c.rank.Rank == 0 && c.from.Size > 0 {
		var err error
		if t.copied, err = c.timeCopy(min(len(t.round), 50)); err != nil {
			return err
		}
	}
	return c.rank.Meet(ctx)
}

func (c *eventClock) timeCopy(copies int) (*CopyReport, error) {
	const warmup = 2
	device := c.rank.Device
	if err := device.Fill(c.from, 0x5a); err != nil {
		return nil, err
	}
	samples := make([]float64, warmup+copies)
	for i := range samples {
		spans, _, err := c.watch.Time(nil, func() error { return device.Copy(c.to, c.from) })
		if err != nil {
			return nil, err
		}
		samples[i] = stats.Microseconds(spans[0])
	}
	summary := stats.Summarize(samples[warmup:])
	return &CopyReport{Bytes: c.from.Size, Time: summary, GBps: GBps(2*float64(c.from.Size), summary.P50)}, nil
}

func (c *eventClock) describe() (clock, halves string) {
	if c.layer.Graph {
		return describeEvents(c.rank), "separate eager rounds"
	}
	return describeEvents(c.rank), sameRounds
}

func describeEvents(r *harness.Rank) string {
	if r.Setup.Device == harness.Simulator {
		return "the simulator's events, which follow the host's clock and no GPU's"
	}
	return "CUDA events, with the round enqueued before the first"
}
