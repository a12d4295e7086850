package ep_test

import (
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/reference"
)

// route is the first of a flight's three calls when it streams. The others are deliver and giveBack.
func (f *flight) route(mostTokens int) (err error) {
	f.active = f.group.Active()
	f.routes, err = f.group.Route(f.ctx, f.routing(mostTokens))
	return f.outcome(err)
}

func (f *flight) routing(mostTokens int) ep.Routing {
	b := &f.batch
	routing := ep.Routing{
		Experts: b.Experts, Weights: b.Weights, ValidTokens: b.ValidTokens, Placement: b.Placement, Tag: b.Tag, Stream: b.Stream,
		MostTokens: mostTokens, SlabRows: f.l.slab,
	}
	if f.gpu != nil || f.input.skew > 0 {
		routing.Memory = f.blank(ep.U8, 0, f.group.RoutesBytes(b.Experts.Dim(0)))
	}
	return routing
}

// along returns a flight of another layer that takes the same routes.
func (f *flight) along(l *layer) *flight {
	next := f.newFlight(l)
	next.routes, next.active = f.routes, f.active
	return next
}

// lead returns the first dimensions of the tensors that receive.
func (f *flight) lead() []int {
	l := f.l
	if l.Layout == ep.Batched {
		slab := l.slab
		if slab == 0 {
			slab = f.maxRanks * l.MaxTokens
		}
		return []int{f.routes.Counts().Dim(0), slab}
	}
	if rows := f.routes.Rows(); f.routes.Counts().Dims() > 0 && rows >= 0 {
		return []int{rows + f.input.skew}
	}
	return []int{l.rows()*min(l.TopK, l.Experts) + l.Experts*max(0, l.Alignment-1)}
}

func (f *flight) perRow(dtype ep.DType, skew, width int) ep.Tensor {
	return f.blank(dtype, skew, append(f.lead(), width)...)
}

func (f *flight) slotWidth() int {
	if f.l.Layout == ep.PerToken {
		return f.l.TopK
	}
	return 1
}

func (f *flight) delivery() ep.Delivery {
	l, skew := f.l, f.input.skew
	d := ep.Delivery{Tokens: f.batch.Tokens, Scales: f.batch.Scales, Hidden: l.Hidden, Format: l.format(), Tag: l.tag, Stream: f.stream}
	if f.input.late {
		d.Weights = f.weights
	}
	scaleType, scales := ep.F32, reference.Blocks(l.Hidden)
	switch l.Wire {
	case ep.Plain:
		d.In, scales = f.perRow(f.element(), skew, l.Hidden), 0
	case ep.Opaque:
		d.In, scaleType, scales = f.perRow(ep.U8, skew, l.RowBytes), ep.U8, l.ScaleBytes
	default:
		d.In = f.perRow(ep.E4M3, skew, l.Hidden)
	}
	if l.ScaleLayout == ep.PackedUE8M0 || l.Wire == ep.Opaque && l.ScaleLayout == ep.ColumnMajor {
		scaleType, scales = ep.I32, (scales+3)/4
	}
	switch lead := f.lead(); {
	case scales == 0:
	case l.ScaleLayout == ep.RowMajor:
		d.InScales = f.perRow(scaleType, skew, scales)
	default:
		last := len(lead) - 1
		d.InScales = f.blank(scaleType, skew, slices.Concat(lead[:last], []int{scales, (lead[last] + 3) &^ 3})...)
	}
	if d.Sources, d.InWeights = f.perRow(ep.I32, 0, 2), f.perRow(ep.F32, skew, f.slotWidth()); l.Layout == ep.PerToken {
		d.InExperts = f.perRow(ep.I32, skew, l.TopK)
	}
	f.received = received{
		in: d.In, scales: d.InScales, counts: f.routes.Counts(), offsets: f.routes.Offsets(), sources: d.Sources,
		inExperts: d.InExperts, inWeights: d.InWeights, transposed: l.ScaleLayout != ep.RowMajor,
	}
	return d
}

func (f *flight) deliver() error {
	return f.outcome(f.group.DispatchAlong(f.ctx, f.routes, f.delivery()))
}

// returning checks what has arrived, and runs the experts.
func (f *flight) returning() ep.Return {
	l := f.l
	back := ep.Return{
		Outputs: f.perRow(f.element(), f.input.skew, l.Hidden), Y: f.y, Addend: f.addend,
		Hidden: l.Hidden, Wire: &l.CombineWire, Tag: l.tag, Stream: f.stream,
	}
	if f.write(back.Outputs, f.outputs(back.Outputs.ByteSize())); f.input.late && l.Layout != ep.PerToken {
		back.Weights = f.weights
	}
	if f.spoil(f.y); f.input.add == addInPlace {
		f.write(f.y, bytesOf(f.input.addend))
	}
	return back
}

func (f *flight) giveBack() error {
	err := f.outcome(f.group.CombineAlong(f.ctx, f.routes, f.returning()))
	f.checkResult(err)
	return err
}

// streamed takes a layer through all three calls, in which nothing may go wrong.
func (r *rank) streamed(l *layer, mostTokens int) *flight {
	f := r.newFlight(l)
	require.NoError(r, f.route(mostTokens))
	require.NoError(r, f.deliver())
	require.NoError(r, f.giveBack())
	return f
}

// startStreaming is start with GPU memory for long batches.
func startStreaming(t tester, b backend, config ep.Config, ranks int) *cluster {
	t.Helper()
	c := newCluster(t, b, config, ranks)
	c.spareBytes = 64 << 20
	c.open(sequence(ranks)...)
	return c
}
