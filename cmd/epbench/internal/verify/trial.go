package verify

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/ep"
)

// trial is one rank's run of one case.
type trial struct {
	*harness.Rank
	*scenario
	job   *harness.Rank // the rank on the job's own mesh, or nil for a victim
	seed  uint64
	gains []float32 // of this rank's experts

	group   *ep.Group
	buffers [steps]struct{ x, scales, ids, weights, valid, addend, y, routes harness.Buffer }
	outputs harness.Buffer
	own     ownBuffers
	routes  [steps]ep.Routes
	local   [steps][]int // this rank's experts in each step
	wrong   string       // the first difference
}

func newTrial(r *harness.Rank, s *scenario, seed uint64) *trial {
	return &trial{Rank: r, job: r, scenario: s, seed: seed, gains: layer.Gains(s.config.Experts)}
}

func (t *trial) describe() Case {
	c := Case{Name: t.name, Tokens: t.tokens(), Hidden: t.config.Hidden, Experts: t.config.Experts, TopK: t.config.TopK}
	if t.stream > 0 {
		c.ChunkTokens = t.config.MaxTokens
	}
	return c
}

// meet waits for the job's ranks. A victim waits for nobody.
func (t *trial) meet(ctx context.Context) error {
	if t.job == nil {
		return nil
	}
	return t.job.Meet(ctx)
}

func (t *trial) note(e *expectation, difference error) {
	if difference != nil && t.wrong == "" {
		t.wrong = fmt.Sprintf("rank %d, step %d: %v", t.Rank.Rank, e.step+1, difference)
	}
}

// run returns the first difference that any rank has found. After an error the ranks are no longer in line.
func (t *trial) run(ctx context.Context) (wrong string, err error) {
	if t.kill != 0 {
		return t.runKill(ctx)
	}
	if err := t.open(ctx); err != nil {
		return "", err
	}
	all := make([]*expectation, steps)
	for step := range all {
		if all[step], err = expect(t.scenario, t.seed, step, t.Members); err != nil {
			return "", err
		}
	}
	inFlight := 1
	if t.overlap {
		inFlight = 2
	}
	for together := range slices.Chunk(all, inFlight) {
		if t.stream > 0 {
			err = t.playStreamed(ctx, together[0])
		} else {
			err = t.play(ctx, together)
		}
		if err != nil {
			return "", err
		}
	}
	if t.reuse != nil {
		for _, e := range all {
			if err := t.playAgain(ctx, e); err != nil {
				return "", err
			}
		}
	}
	// No rank frees its window before all have read from it.
	found, err := harness.Share(ctx, t.Rank, t.wrong)
	if err != nil {
		return "", err
	}
	return cmp.Or(found...), t.group.Close()
}

func (t *trial) open(ctx context.Context) (err error) {
	config := t.config
	config.Name, config.Device = t.name, t.Device.Kernels
	if t.group, err = ep.Open(ctx, t.Mesh, config); err != nil {
		return err
	}
	alloc := t.Device.Allocator(&err)
	rows := t.tokens() + 1 // the last is for a batch that is too large
	rowBytes, slots := 2*config.Hidden, rows*config.TopK
	if t.reuse != nil {
		rowBytes = max(rowBytes, 2*t.reuse.hidden)
	}
	for i := range t.buffers {
		b := &t.buffers[i]
		b.x, b.y, b.addend, b.scales = alloc(rows*rowBytes), alloc(rows*rowBytes), alloc(rows*rowBytes), alloc(rows*rowBytes)
		b.ids, b.weights, b.valid, b.routes = alloc(8*slots), alloc(4*slots), alloc(4), alloc(t.group.RoutesBytes(rows))
	}
	if t.copyOut {
		t.outputs = alloc(len(t.Members) * slots * rowBytes)
	}
	if t.stream > 0 || t.reuse != nil {
		t.allocateOwn(alloc, rowBytes)
	}
	return err
}

// play takes steps that are in flight together. The ranks meet before each wait, so that a GPU's kernels do
// not spin, and hold up ranks that share it, while a peer's host works.
func (t *trial) play(ctx context.Context, together []*expectation) error {
	batches, inFlight := make([]ep.Batch, len(together)), make([]ep.Step, len(together))
	meet := func(int, *expectation) error { return t.meet(ctx) }
	for _, part := range []func(i int, e *expectation) error{
		func(i int, e *expectation) (err error) { batches[i], err = t.prepare(e); return err },
		meet,
		func(i int, e *expectation) (err error) { inFlight[i], err = t.send(e, batches[i]); return err },
		func(i int, _ *expectation) error { return inFlight[i].Receive(ctx) },
		func(i int, e *expectation) error { return t.serve(e, inFlight[i]) },
		meet,
		func(i int, _ *expectation) error { return inFlight[i].SendCombine() },
		func(i int, e *expectation) error { return t.combine(ctx, e, inFlight[i], batches[i].Tokens.Dim(0)) },
		meet,
		func(_ int, e *expectation) error { return t.check(e) },
	} {
		for i, e := range together {
			if err := part(i, e); err != nil {
				return err
			}
		}
	}
	return nil
}

// serve answers a step's rows, and keeps its routes.
func (t *trial) serve(e *expectation, step ep.Step) error {
	got := received{Buffers: ep.Buffers{
		In: step.In(), Scales: step.Scales(), Out: step.Out(), Counts: step.Counts(), Offsets: step.Offsets(), Sources: step.Sources(),
	}}
	if e.config.Layout == ep.PerToken {
		got.InExperts, got.InWeights = step.InExperts(), step.InWeights()
	}
	if t.reuse != nil {
		t.routes[e.step] = step.Routes()
	}
	if want := e.slabRows(t.Rank.Rank); e.slab && got.In.Dim(1) != want {
		t.note(e, fmt.Errorf("the step's In is %v, but it was given slabs of %d rows", got.In, want))
	}
	if !e.copyOut {
		return t.runExperts(e, &got)
	}
	got.Out = e.rows(t.outputs, got.Out.Dim(0))
	if err := t.runExperts(e, &got); err != nil {
		return err
	}
	return step.SetOut(got.Out)
}

// prepare loads a step's batch and sets its placement.
func (t *trial) prepare(e *expectation) (ep.Batch, error) {
	batch, err := t.load(e)
	if err == nil && t.table != nil {
		err = t.group.Placement().Set(e.holders, t.Device.Stream)
	}
	t.local[e.step] = slices.Clone(t.group.Placement().Local())
	return batch, err
}

// load puts the rank's batch on the device, and fills the result with NaN.
func (t *trial) load(e *expectation) (ep.Batch, error) {
	own, buffers, rank := &e.batches[t.Rank.Rank], &t.buffers[e.step], t.Rank.Rank
	var x, scales, addend []byte
	for token := range t.tokens() {
		if e.config.Wire == ep.Opaque {
			x, scales = append(x, e.payload(rank, token).row...), append(scales, e.payload(rank, token).scales...)
		} else {
			x = append(x, harness.Bytes(e.row(rank, token))...)
		}
		addend = append(addend, harness.Bytes(e.addendRow(rank, token))...)
	}
	err := errors.Join(
		t.Device.Write(buffers.x, x), t.Device.Write(buffers.scales, scales), t.Device.Write(buffers.addend, addend),
		t.writeIDs(e, own.ids), t.Device.Write(buffers.weights, harness.Bytes(own.weights)),
		t.Device.Write(buffers.valid, harness.Bytes([]int32{int32(own.tokens)})), t.Device.Fill(buffers.y, 0xff),
	)
	if !t.padded {
		return t.batch(e, own.tokens), err
	}
	batch := t.batch(e, t.tokens())
	batch.ValidTokens = buffers.valid.Tensor(ep.I32, 1)
	return batch, err
}

func (t *trial) writeIDs(e *expectation, ids []int64) error {
	var packed []byte
	for i := range ids {
		packed = append(packed, harness.Bytes(ids[i : i+1])[:cmp.Or(t.ids, ep.I64).Size()]...) // the low bytes come first
	}
	return t.Device.Write(t.buffers[e.step].ids, packed)
}

func (t *trial) batch(e *expectation, rows int) ep.Batch {
	c, buffers := &e.config, &t.buffers[e.step]
	batch := ep.Batch{Stream: t.Device.Stream, Tag: uint64(e.step), SlabRows: e.slabRows(t.Rank.Rank)}
	if t.formats != nil {
		batch.Format = &t.formats[e.step]
	}
	if t.reuse != nil {
		batch.Keep = buffers.routes.Tensor(ep.U8, buffers.routes.Size)
	}
	if rows == 0 {
		return batch
	}
	batch.Tokens = e.rows(buffers.x, rows)
	batch.Experts, batch.Weights = buffers.ids.Tensor(cmp.Or(t.ids, ep.I64), rows, c.TopK), buffers.weights.Tensor(ep.F32, rows, c.TopK)
	if c.Wire == ep.Opaque {
		batch.Tokens, batch.Scales = buffers.x.Tensor(ep.U8, rows, c.RowBytes), buffers.scales.Tensor(ep.U8, rows, c.ScaleBytes)
	}
	return batch
}

func (s *scenario) rows(b harness.Buffer, rows int) ep.Tensor {
	return b.Tensor(ep.DType(s.element()), rows, s.config.Hidden)
}

// Only some ranks send bad batches, so that a refusal that used up a step would put them out of line.
func (t *trial) misbehaves() bool { return t.Rank.Rank%2 == 0 }

func (t *trial) send(e *expectation, batch ep.Batch) (ep.Step, error) {
	mustRefuse := func(what string, bad ep.Batch) error {
		if _, err := t.group.SendDispatch(bad); !errors.Is(err, ep.ErrBadInput) {
			return fmt.Errorf("a batch with %s was not refused as bad input (the error is %v)", what, err)
		}
		return nil
	}
	var err error
	switch buffers := &t.buffers[e.step]; {
	case t.refuse && t.misbehaves():
		wrongType, wrongShape := batch, batch
		wrongType.Weights = buffers.weights.Tensor(ep.BF16, t.config.MaxTokens, t.config.TopK)
		wrongShape.Tokens = buffers.x.Tensor(ep.BF16, t.config.MaxTokens, t.config.Hidden-1)
		err = errors.Join(mustRefuse("too many tokens", t.batch(e, t.config.MaxTokens+1)),
			mustRefuse("BF16 weights", wrongType), mustRefuse("short rows", wrongShape))
	case t.late:
		batch.Weights, batch.LateWeights = ep.Tensor{}, true
	case t.badID && t.misbehaves():
		// Its low half is a good id. A GPU takes the slot for empty, and tells of it after the step.
		if err = t.writeIDs(e, []int64{1<<32 + 1}); err == nil && t.Device.GPU == nil {
			err = errors.Join(mustRefuse("an id out of range", batch), t.writeIDs(e, []int64{-1}))
		}
	}
	if err != nil {
		return ep.Step{}, err
	}
	return t.group.SendDispatch(batch)
}

func (t *trial) combine(ctx context.Context, e *expectation, step ep.Step, rows int) (err error) {
	buffers := &t.buffers[e.step]
	y := t.rows(buffers.y, rows)
	if t.late {
		if err := step.BindWeights(t.batch(e, rows).Weights); err != nil {
			return err
		}
	}
	if t.addend {
		err = step.CombineAdd(ctx, y, t.rows(buffers.addend, rows))
	} else {
		err = step.Combine(ctx, y)
	}
	if err != nil && !errors.As(err, new(*ep.PartialError)) {
		return err
	}
	t.note(e, err)
	if again := step.Combine(ctx, y); !errors.Is(again, ep.ErrOutOfOrder) {
		t.note(e, fmt.Errorf("a second Combine was not refused as out of order (the error is %v)", again))
	}
	return t.Device.Synchronize()
}

func (t *trial) check(e *expectation) error {
	switch status := t.group.Status(); {
	case !t.badID || !t.misbehaves() || t.Device.GPU == nil:
		t.note(e, status)
	case !errors.Is(status, ep.ErrBadInput):
		t.note(e, fmt.Errorf("an id out of range was not reported (the status is %v)", status))
	}
	y, err := t.Device.Read(t.buffers[e.step].y, new([]byte))
	if err == nil {
		t.note(e, e.checkResult(t.Rank.Rank, harness.As[uint16](y)))
	}
	return err
}
