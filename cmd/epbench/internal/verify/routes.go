package verify

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/reference"
	"github.com/epmesh/epmesh/internal/wire"
)

// ownBuffers is the caller's memory for the calls along routes.
type ownBuffers struct {
	rows                                                                int // that any batch fits in
	in, scales, sources, ids, weights, out, rowGradients, slotGradients harness.Buffer
}

func (t *trial) allocateOwn(alloc func(int) harness.Buffer, rowBytes int) {
	c, own, ranks := &t.config, &t.own, len(t.Members)
	local := cmp.Or(c.MaxLocalExperts, wire.DivideUp(c.Experts, ranks))
	switch own.rows = ranks * t.tokens(); c.Layout {
	case ep.Batched:
		own.rows = local * wire.RoundUp(own.rows, 4)
	case ep.Contiguous:
		own.rows = own.rows*c.TopK + local*c.Alignment
	}
	slotBytes := 4 * c.TopK
	own.in, own.scales, own.out, own.sources = alloc(own.rows*rowBytes), alloc(own.rows*rowBytes), alloc(own.rows*rowBytes), alloc(8*own.rows)
	own.ids, own.weights, own.rowGradients = alloc(own.rows*slotBytes), alloc(own.rows*slotBytes), alloc(own.rows*slotBytes)
	own.slotGradients = alloc(t.tokens() * slotBytes)
}

// ownTensors views the caller's memory as the tensors of a dispatch along the step's routes.
func (t *trial) ownTensors(e *expectation) *received {
	c, own, routes := &e.config, &t.own, t.routes[e.step]
	got, rows := &received{Buffers: ep.Buffers{Counts: routes.Counts(), Offsets: routes.Offsets()}}, routes.Rows()
	var slabs []int
	if c.Layout == ep.Batched {
		slabs, rows = []int{got.Counts.Dim(0)}, e.slabRows(t.Rank.Rank)
	} else if t.bounded || rows < 0 {
		rows = own.rows
	}
	view := func(b harness.Buffer, dtype ep.DType, height, width int) ep.Tensor {
		return b.Tensor(dtype, append(slices.Clip(slabs), height, width)...)
	}
	element := ep.DType(e.element())
	got.Out, got.Sources, got.InWeights = view(own.out, element, rows, c.Hidden), view(own.sources, ep.I32, rows, 2), view(own.weights, ep.F32, rows, 1)
	switch blocks := reference.Blocks(c.Hidden); {
	case c.Wire == ep.Plain:
		got.In = view(own.in, element, rows, c.Hidden)
	case c.Wire == ep.Opaque:
		got.In, got.Scales = view(own.in, ep.U8, rows, c.RowBytes), view(own.scales, ep.U8, rows, c.ScaleBytes)
	case c.ScaleLayout == ep.ColumnMajor:
		got.In, got.Scales, got.transposed = view(own.in, ep.E4M3, rows, c.Hidden), view(own.scales, ep.F32, blocks, wire.RoundUp(rows, 4)), true
	default:
		got.In, got.Scales = view(own.in, ep.E4M3, rows, c.Hidden), view(own.scales, ep.F32, rows, blocks)
	}
	if c.Layout == ep.PerToken {
		got.InExperts, got.InWeights = view(own.ids, ep.I32, rows, c.TopK), view(own.weights, ep.F32, rows, c.TopK)
	}
	if e.reuse != nil {
		got.gradients = view(own.rowGradients, ep.F32, rows, got.InWeights.Dim(len(slabs)+1))
	}
	return got
}

// call makes a call that waits for peers, after meeting them, and waits for its work. A peer's failure is noted,
// unless it is the victim's.
func (t *trial) call(ctx context.Context, e *expectation, at stage, call func() error) error {
	if err := t.meet(ctx); err != nil {
		return err
	}
	err := call()
	if err != nil && !errors.As(err, new(*ep.PartialError)) {
		return err
	}
	if err := t.Device.Synchronize(); err != nil {
		return err
	}
	if report := cmp.Or(err, t.group.Status()); e.isGone(at) {
		t.noteLoss(e, report)
	} else {
		t.note(e, report)
	}
	return t.meet(ctx)
}

// playStreamed routes a step's batch, and takes it along those routes and back.
func (t *trial) playStreamed(ctx context.Context, e *expectation) error {
	batch, err := t.prepare(e)
	if err != nil {
		return err
	}
	memory := t.buffers[e.step].routes
	wanted := ep.Routing{
		Experts: batch.Experts, Weights: batch.Weights, ValidTokens: batch.ValidTokens, Tag: batch.Tag, Stream: batch.Stream,
		Memory: memory.Tensor(ep.U8, memory.Size), SlabRows: batch.SlabRows,
	}
	if t.bounded {
		wanted.MostTokens = t.tokens()
	}
	err = t.call(ctx, e, routing, func() (err error) { t.routes[e.step], err = t.group.Route(ctx, wanted); return err })
	if err != nil {
		return err
	}
	if rows := t.routes[e.step].Rows(); rows > t.own.rows || rows < 0 && !t.bounded {
		return fmt.Errorf("rank %d: its routes have %d rows, outside 0..%d", t.Rank.Rank, rows, t.own.rows)
	}
	got, err := t.deliver(ctx, e, &batch, ep.Delivery{})
	if err != nil {
		return err
	}
	return t.bringBack(ctx, e, &batch, ep.Return{Outputs: got.Out})
}

// deliver dispatches a batch's rows along the step's routes, checks them and runs the experts.
func (t *trial) deliver(ctx context.Context, e *expectation, batch *ep.Batch, d ep.Delivery) (*received, error) {
	got := t.ownTensors(e)
	d.Tokens, d.Scales, d.Tag, d.Stream = batch.Tokens, batch.Scales, batch.Tag, batch.Stream
	d.In, d.InScales, d.Sources, d.InExperts, d.InWeights = got.In, got.Scales, got.Sources, got.InExperts, got.InWeights
	for _, b := range []harness.Buffer{t.own.in, t.own.scales, t.own.sources, t.own.ids, t.own.weights} {
		if err := t.Device.Fill(b, 0x55); err != nil { // so that what the call leaves unwritten shows
			return nil, err
		}
	}
	if err := t.call(ctx, e, dispatching, func() error { return t.group.DispatchAlong(ctx, t.routes[e.step], d) }); err != nil {
		return nil, err
	}
	return got, t.runExperts(e, got)
}

// bringBack combines along the step's routes, and checks the result.
func (t *trial) bringBack(ctx context.Context, e *expectation, batch *ep.Batch, back ep.Return) error {
	buffers, rows := &t.buffers[e.step], batch.Tokens.Dim(0)
	if back.Y, back.Tag, back.Stream = e.rows(buffers.y, rows), batch.Tag, batch.Stream; t.addend {
		back.Addend = e.rows(buffers.addend, rows)
	}
	if err := t.Device.Fill(buffers.y, 0xff); err != nil {
		return err
	}
	if err := t.call(ctx, e, combining, func() error { return t.group.CombineAlong(ctx, t.routes[e.step], back) }); err != nil {
		return err
	}
	return t.check(e)
}

// playAgain uses the routes of a step that has ended, as a backward pass would. It sends other rows along them, and
// combines twice: with gradients, and then without weights. Odd steps give weights in place of the routes' own.
func (t *trial) playAgain(ctx context.Context, first *expectation) error {
	e := first.reused()
	batch, err := t.load(e)
	if err != nil {
		return err
	}
	var weights ep.Tensor
	if e.step%2 == 1 {
		weights = batch.Weights
	}
	got, err := t.deliver(ctx, e, &batch, ep.Delivery{Hidden: t.reuse.hidden, Format: &t.reuse.format, Weights: weights})
	if err != nil {
		return err
	}
	back := ep.Return{Outputs: got.Out, Hidden: t.reuse.hidden, Wire: &t.reuse.combineWire}
	withGradients := back
	withGradients.Gradients, withGradients.RowGradients = true, got.gradients
	withGradients.SlotGradients = t.own.slotGradients.Tensor(ep.F32, batch.Tokens.Dim(0), t.config.TopK)
	if t.config.Layout != ep.PerToken { // whose outputs are weighted already
		withGradients.Weights = weights
	}
	if err := t.Device.Fill(t.own.slotGradients, 0xff); err != nil {
		return err
	}
	if err := t.bringBack(ctx, e, &batch, withGradients); err != nil {
		return err
	}
	gradients, err := t.Device.Read(harness.BufferOf(withGradients.SlotGradients), new([]byte))
	if err != nil {
		return err
	}
	t.note(e, e.checkGradients(t.Rank.Rank, harness.As[float32](gradients)))

	if back.Unweighted = true; t.config.Layout != ep.PerToken {
		e.batches[t.Rank.Rank].dropWeights()
	}
	return t.bringBack(ctx, e, &batch, back)
}

// reused returns what to expect of other rows along the same routes.
func (e *expectation) reused() *expectation {
	again := *e
	again.scenario, again.seed, again.sent, again.batches = e.withFormat(e.reuse.format), ^e.seed, map[[2]int32]payload{}, nil
	again.config.Hidden, again.config.CombineWire = e.reuse.hidden, e.reuse.combineWire
	for _, b := range e.batches {
		if b.ids, b.weights = slices.Clone(b.ids), slices.Clone(b.weights); e.step%2 == 1 {
			for i := range b.weights {
				b.weights[i] = 1.5 - b.weights[i]
			}
		}
		again.batches = append(again.batches, b)
	}
	return &again
}

// dropWeights makes each of a token's rows count once, however many slots it serves.
func (b *batch) dropWeights() {
	for i, id := range b.ids {
		if b.weights[i] = 1; slices.Contains(b.ids[i-i%b.topK:i], id) {
			b.ids[i] = -1
		}
	}
}

// gradient is the number that an expert sends home for a token. Neighbours in any of the three get different ones.
func gradient(rank, token, expert int) float32 {
	return float32(2 + rank%100 + 100*(token%100) + 10000*(expert%1000))
}

// checkGradients returns the first difference between the gradients that a rank's slots got and those that were sent.
func (e *expectation) checkGradients(rank int, got []float32) error {
	b := &e.batches[rank]
	for i, id := range b.ids[:b.tokens*b.topK] {
		var want float32
		if id >= 0 && (!e.isGone(combining) || e.holder(rank, i/b.topK, int(id)) != e.victim()) {
			want = gradient(rank, i/b.topK, int(id))
		}
		if got[i] != want {
			return fmt.Errorf("token %d, slot %d: its gradient is %v but should be %v", i/b.topK, i%b.topK, got[i], want)
		}
	}
	return nil
}
