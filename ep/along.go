package ep

import (
	"context"
	"errors"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/wire"
)

// Delivery is the tensors of one [Group.DispatchAlong]. Hidden, Format and Tag must be the same on all ranks.
//
// Those that receive are the caller's, and share their first dimensions: [rows], which is at least [Routes.Rows],
// or in the batched layout [local experts, SlabRows]. Each has the type of the [Step] method of its name. A rank
// that gets no rows may leave them out.
type Delivery struct {
	// Tokens and Scales are as in a [Batch], with a row for each of the routes' tokens.
	Tokens, Scales Tensor
	// Weights, if set, is F32 [tokens, TopK], and goes to InWeights in place of the routes' own.
	Weights Tensor

	// Hidden is the values in a token, and Format how it travels. Each is by default the group's.
	Hidden int
	Format *Format
	Tag    uint64
	Stream Stream

	// In is [rows, width].
	In Tensor
	// InScales is [rows, scales] if row-major. Otherwise it is given as it lies in memory:
	// [scales, rows rounded up to 4], or [local experts, scales, SlabRows rounded up to 4].
	InScales Tensor
	// Sources, if set, is [rows, 2]. It is -1 for padding, and for a row that did not arrive.
	Sources Tensor
	// InExperts, if set, is [rows, TopK], for the layout PerToken only.
	InExperts Tensor
	// InWeights, if set, is F32 [rows, TopK] in the layout PerToken. In the others it is [rows, 1]: the sum of
	// the weights of the slots that a row serves, which is its factor in the combine's backward pass.
	InWeights Tensor
}

// Return is the tensors of one [Group.CombineAlong]. Hidden, Wire, Tag and Gradients must be the same on all ranks.
type Return struct {
	// Outputs is the caller's, of the group's Element, row for row like a [Delivery]'s In.
	Outputs Tensor
	// Y and Addend are as in [Step.CombineAdd]. Addend may be left out.
	Y, Addend Tensor

	// Weights, if set, is F32 [tokens, TopK], in place of the routes' own. With Unweighted there are none, and
	// each row counts once, which is the dispatch's backward pass. The layout PerToken is always unweighted.
	Weights    Tensor
	Unweighted bool

	// Gradients carries a number home with each slot. RowGradients is shaped like a Delivery's InWeights, and
	// SlotGradients is F32 [tokens, TopK]. An empty or lost slot gets 0.
	Gradients                   bool
	RowGradients, SlotGradients Tensor

	// Hidden is the values in a row, and Wire is Plain or FP8. By default they are the group's Hidden and CombineWire.
	Hidden int
	Wire   *Wire
	Tag    uint64
	Stream Stream
}

// DispatchAlong sends rows along routes, to the caller's own tensors. A batch of any size goes through the group's
// buffers in chunks of MaxTokens, or fewer if its rows are wider than the group's, and one chunk is packed while
// the last travels. The rows, their order and their bits are those of a step.
//
// It counts as a step, and every active rank must call it. If a rank has failed, now or since the routes were
// made, the [*PartialError] names it, and the tokens that had a slot there. The rows from it must not be used.
// On a GPU the call only enqueues, and [Group.Status] reports. A context that ends midway masks all peers.
func (g *Group) DispatchAlong(ctx context.Context, routes Routes, delivery Delivery) error {
	return g.along(ctx, &routes, func(a *area) error { return g.acceptDelivery(&routes, &delivery, a) })
}

// CombineAlong returns the caller's outputs along routes and sums them, in chunks as [Group.DispatchAlong] does,
// and with the same reports. The result has the bits of a step's.
func (g *Group) CombineAlong(ctx context.Context, routes Routes, back Return) error {
	return g.along(ctx, &routes, func(a *area) error { return g.acceptReturn(&routes, &back, a) })
}

func (g *Group) along(ctx context.Context, routes *Routes, accept func(*area) error) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	first, err := g.freeArea()
	switch {
	case err != nil:
		return err
	case ctx.Err() != nil:
		return wrap(ctx.Err())
	case routes.group != nil && routes.group != g:
		return badInput(errors.New("the routes belong to another group"))
	case routes.overwritten():
		return badInput(device.ErrOverwritten)
	}
	defer first.end()
	if err := accept(first); err != nil {
		return badInput(err)
	}

	p := pipeline{g: g, ctx: ctx, whole: first.Call, chunks: max(1, wire.DivideUp(routes.mostTokens, first.Layout.MostRecords))}
	p.whole.Tokens, p.whole.Routes, p.whole.RoutesID, p.whole.OutputsStay = routes.tokens, routes.memory, routes.id, true
	if routes.group == nil {
		p.whole.Routes = g.private(first.Layout.NoRoutes)
	}
	for i := first.Area; i < len(g.areas) && p.width < p.chunks; i++ {
		if a := &g.areas[i]; a.stage == free {
			a.Serial, a.Stream, a.Layout = a.Serial+1, p.whole.Stream, p.whole.Layout
			if err := g.dispatch.Begin(a.Step); err != nil {
				return wrap(err)
			}
			p.areas[p.width], p.width = a, p.width+1
		}
	}
	p.run()
	g.inner.LetGoOfRows()
	for _, a := range p.areas[:p.width] {
		a.end()
	}
	if p.err != nil {
		return g.leaveMidway(wrap(p.err))
	}
	return reported(&p.report)
}
