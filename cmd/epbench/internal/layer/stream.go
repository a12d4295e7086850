package layer

import (
	"context"
	"slices"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/internal/reference"
)

// stream is what a layer with ChunkTokens has in place of a step: the routes, and the tensors that rows arrive in.
type stream struct {
	room                                        room
	memory, in, scales, sources, ids, inWeights harness.Buffer

	routes  ep.Routes  // the latest
	tensors ep.Buffers // of those routes
}

// room is what a rank receives in the largest of some steps.
type room struct {
	rows     int // padding included
	slabRows int // in the batched layout
}

// roomFor counts what a rank receives from each of the inputs.
func (o Options) roomFor(all []Inputs, members []int, rank int) room {
	mostRows, mostTokens := 1, 1
	for _, inputs := range all {
		counts, tokens, rows := make([]int, o.Experts), 0, 0
		for _, source := range members {
			routing := inputs.Routing(source)
			owners := o.Owners(routing, source, members)
			for first := 0; first < len(owners); first += o.TopK {
				ids, arrives := routing.IDs[first:][:o.TopK], 0
				for slot, id := range ids {
					if owners[first+slot] == rank && !slices.Contains(ids[:slot], id) {
						counts[id], arrives = counts[id]+1, 1
					}
				}
				tokens += arrives
			}
		}
		for _, count := range counts {
			rows += (count + o.Alignment - 1) / o.Alignment * o.Alignment
		}
		mostRows, mostTokens = max(mostRows, rows), max(mostTokens, tokens)
	}
	switch o.Layout {
	case batched:
		return room{rows: o.localExperts(len(members)) * mostTokens, slabRows: mostTokens}
	case perToken:
		return room{rows: mostTokens}
	}
	return room{rows: mostRows}
}

// allocateStream allocates the caller's side of streaming, for the steps with the given inputs.
func (l *Layer) allocateStream(all []Inputs) (err error) {
	s := &stream{room: l.roomFor(all, l.rank.Members, l.rank.Rank)}
	row, scales := l.RowBytes()
	if l.rank.Setup.Device != harness.CUDA {
		if err := hostmem.Check(s.room.rows * (row + scales + 2*l.Hidden)); err != nil {
			return usage.Errorf("rank %d receives up to %d rows, and so %w: use fewer tokens", l.rank.Rank, s.room.rows, err)
		}
	}
	alloc := l.device.Allocator(&err)
	s.memory, s.sources = alloc(l.Group.RoutesBytes(l.Tokens)), alloc(8*s.room.rows)
	s.in, s.scales, l.outputs = alloc(s.room.rows*row), alloc(s.room.rows*scales), alloc(s.room.rows*2*l.Hidden)
	if l.Layout == perToken {
		s.ids, s.inWeights = alloc(4*s.room.rows*l.TopK), alloc(4*s.room.rows*l.TopK)
	}
	l.stream = s
	return err
}

// route exchanges a batch's counts. With mostTokens a GPU does not wait for them.
func (l *Layer) route(ctx context.Context, batch *ep.Batch, mostTokens int) (ep.Routes, error) {
	s := l.stream
	return l.Group.Route(ctx, ep.Routing{
		Experts: batch.Experts, Weights: batch.Weights, ValidTokens: batch.ValidTokens, Placement: batch.Placement, Stream: l.device.Stream,
		Memory: s.memory.Tensor(ep.U8, s.memory.Size), MostTokens: mostTokens, SlabRows: s.room.slabRows,
	})
}

// streamOut routes a batch and dispatches it: to tensors of the size that the routes give, or for a graph, of a bound.
func (l *Layer) streamOut(ctx context.Context, batch *ep.Batch) (err error) {
	s, mostTokens := l.stream, 0
	if l.Graph {
		mostTokens = max(l.Tokens, 1)
	}
	if s.routes, err = l.route(ctx, batch, mostTokens); err != nil {
		return err
	}
	l.shapeStream()
	t := &s.tensors
	return l.Group.DispatchAlong(ctx, s.routes, ep.Delivery{
		Tokens: batch.Tokens, Stream: l.device.Stream,
		In: t.In, InScales: t.Scales, Sources: t.Sources, InExperts: t.InExperts, InWeights: t.InWeights,
	})
}

// shapeStream views the stream's buffers as the tensors of its routes. If the routes have more rows than there is
// room for, the tensors are too short, which the dispatch refuses.
func (l *Layer) shapeStream() {
	s, t := l.stream, &l.stream.tensors
	rows := s.room.rows
	if known := s.routes.Rows(); known >= 0 {
		rows = min(rows, known)
	}
	*t = ep.Buffers{Counts: s.routes.Counts(), Offsets: s.routes.Offsets()}
	view := func(b harness.Buffer, dtype ep.DType, width int) ep.Tensor {
		if l.Layout == batched {
			return b.Tensor(dtype, t.Counts.Dim(0), s.room.slabRows, width)
		}
		return b.Tensor(dtype, rows, width)
	}
	t.Out, t.Sources = view(l.outputs, ep.BF16, l.Hidden), view(s.sources, ep.I32, 2)
	if l.DType == "bf16" {
		t.In = view(s.in, ep.BF16, l.Hidden)
	} else {
		t.In, t.Scales = view(s.in, ep.E4M3, l.Hidden), view(s.scales, ep.F32, reference.Blocks(l.Hidden))
	}
	if l.Layout == perToken {
		t.InExperts, t.InWeights = view(s.ids, ep.I32, l.TopK), view(s.inWeights, ep.F32, l.TopK)
	}
}

// streamBack combines the outputs along the latest routes.
func (l *Layer) streamBack(ctx context.Context, y ep.Tensor) error {
	return l.Group.CombineAlong(ctx, l.stream.routes, ep.Return{Outputs: l.stream.tensors.Out, Y: y, Stream: l.device.Stream})
}
