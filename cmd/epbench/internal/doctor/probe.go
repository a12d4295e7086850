package doctor

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/stats"
	"github.com/epmesh/epmesh/cmd/epbench/internal/workload"
	"github.com/epmesh/epmesh/ep"
)

const (
	probeHidden, probeTokens = 7168, 256
	// A group has room for the tokens of every rank of its mesh, so in a large job a pair gets fewer.
	mostRows = 64 * probeTokens

	// The figure is that of the fastest batch of steps, since noise only slows them.
	batches, stepsInBatch = 3, 4
)

// probe measures one rank's pairs. Each pair opens a group of its own, with one expert on each rank, and takes
// steps in which every token goes to the other. The way and the time are therefore those of real steps, and no
// pair waits for another.
type probe struct {
	rank           *harness.Rank
	tokens, hidden int
	timed          bool
	deadline       time.Time
	opened         int // rounds, which name the groups

	sent, scratch     []byte
	x, y, ids, weight harness.Buffer
}

// newProbe is for all ranks to call together. If any is on the simulator, the steps are small and not timed.
func newProbe(ctx context.Context, r *harness.Rank, duration time.Duration) (*probe, error) {
	devices, err := harness.Share(ctx, r, r.Setup.Device)
	if err != nil {
		return nil, err
	}
	p := &probe{rank: r, tokens: min(probeTokens, mostRows/r.Setup.Ranks), hidden: probeHidden, timed: true, deadline: time.Now().Add(duration)}
	if slices.Contains(devices, harness.Simulator) {
		p.tokens, p.hidden, p.timed = 2, 128, false
	}
	rows := make([]uint16, p.tokens*p.hidden)
	for token := range p.tokens {
		workload.Key{Rank: r.Rank}.Row(rows[token*p.hidden:][:p.hidden], token)
	}
	p.sent = harness.Bytes(rows)
	alloc := r.Device.Allocator(&err)
	p.x, p.y, p.ids, p.weight = alloc(len(p.sent)), alloc(len(p.sent)), alloc(4*p.tokens), alloc(4*p.tokens)
	if err != nil {
		return nil, err
	}
	return p, errors.Join(r.Device.Write(p.x, p.sent), r.Device.Write(p.weight, harness.Bytes(slices.Repeat([]float32{1}, p.tokens))))
}

// measureRounds measures the rounds until time is up on rank 0, and at least one. Rank 0, which has the facts, gets the pairs.
func (p *probe) measureRounds(ctx context.Context, rounds []round, ranks []Facts) ([]Pair, error) {
	var ours []half
	for _, next := range rounds {
		measured, timeIsUp, err := p.measureRound(ctx, next.partner(p.rank.Rank))
		if err != nil {
			return nil, err
		}
		if ours = append(ours, measured...); timeIsUp {
			break
		}
	}
	halves, err := collect(ctx, p.rank, ours)
	return joinHalves(halves, ranks), err
}

// measureRound returns when all ranks have done their part. A rank whose peer is -1 only waits.
func (p *probe) measureRound(ctx context.Context, peer int) (measured []half, timeIsUp bool, err error) {
	r := p.rank
	p.opened++
	var group *ep.Group
	if peer >= 0 {
		h := half{Rank: r.Rank, Peer: peer}
		group, err = ep.Open(ctx, r.Mesh, ep.Config{
			Name: fmt.Sprint("pair of round ", p.opened), Members: []int{r.Rank, peer}, Device: r.Device.Kernels,
			Experts: 2, MaxLocalExperts: 1, TopK: 1, Hidden: p.hidden, MaxTokens: p.tokens, InFlight: 1,
		})
		if err == nil {
			err = p.measure(ctx, group, &h)
		}
		if err != nil {
			return nil, false, fmt.Errorf("between ranks %d and %d: %w", min(r.Rank, peer), max(r.Rank, peer), err)
		}
		measured = append(measured, h)
	}
	r.Progress.Advance()
	// The peer reads this rank's window until its own step ends, so the group closes only after all have met.
	if timeIsUp, err = fromRankZero(ctx, r, time.Now().After(p.deadline)); err == nil && group != nil {
		err = group.Close()
	}
	return measured, timeIsUp, err
}

func (p *probe) measure(ctx context.Context, group *ep.Group, h *half) error {
	d, theirExpert := p.rank.Device, int32(1-group.Placement().Local()[0])
	if err := d.Write(p.ids, harness.Bytes(slices.Repeat([]int32{theirExpert}, p.tokens))); err != nil {
		return err
	}
	if err := p.steps(ctx, group, 1, true); err != nil {
		return err
	}
	fastest := time.Duration(math.MaxInt64)
	for i := 0; i < batches && p.timed; i++ {
		start := time.Now()
		if err := p.steps(ctx, group, stepsInBatch, false); err != nil {
			return err
		}
		fastest = min(fastest, time.Since(start))
		h.GBps = bench.GBps(float64(2*len(p.sent)*stepsInBatch), stats.Microseconds(fastest))
	}

	// The result is overwritten first, so that an earlier step's cannot pass for this one's.
	if err := cmp.Or(d.Fill(p.y, 0xff), p.steps(ctx, group, 1, true)); err != nil {
		return err
	}
	back, err := d.Read(p.y, &p.scratch)
	if err != nil {
		return err
	}
	counters, err := group.Stats()
	if err != nil {
		return err
	}
	for _, peer := range counters.Peers {
		if peer.Rank == h.Peer {
			h.Way, h.Reason = peer.Way, peer.Reason
		}
	}
	h.Verified = bytes.Equal(back, p.sent)
	return nil
}

// steps takes steps and waits for them. With echo the expert returns the rows that it gets, and else leaves Out as it is.
func (p *probe) steps(ctx context.Context, group *ep.Group, count int, echo bool) error {
	d := p.rank.Device
	batch := ep.Batch{
		Tokens: p.x.Tensor(ep.BF16, p.tokens, p.hidden), Experts: p.ids.Tensor(ep.I32, p.tokens, 1), Weights: p.weight.Tensor(ep.F32, p.tokens, 1),
		Stream: d.Stream,
	}
	for range count {
		step, err := group.Dispatch(ctx, batch)
		if err == nil && echo {
			err = p.echo(step)
		}
		if err == nil {
			err = step.Combine(ctx, p.y.Tensor(ep.BF16, p.tokens, p.hidden))
		}
		if err != nil {
			return err
		}
	}
	if err := d.Synchronize(); err != nil {
		return err
	}
	return group.Status()
}

func (p *probe) echo(step ep.Step) error {
	in := harness.BufferOf(step.In())
	return p.rank.Device.Copy(harness.BufferOf(step.Out()), in.Slice(0, min(in.Size, len(p.sent))))
}
