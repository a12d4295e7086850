package layer

import (
	"context"
	"errors"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/ep"
)

// Point is a place in a step at which rows are about to move, or are moving.
type Point int

// The points, in the order in which a step passes them.
const (
	BeforeDispatch Point = iota
	DispatchSent
	BeforeCombine
	CombineSent
	Points // their number
)

// Halves plays steps that a peer may fail in at any point. Unlike [Layer.Play] it waits for peers only
// through the group, and a round is one step even with graphs: it has one for each side of the experts.
type Halves struct {
	*Layer
	dispatch, combine func() error // nil without graphs
}

// NewHalves is [Open] on a group that is open already, for one routing, which [Layer.Load] sets.
// The experts write to Out, whatever the options say.
func NewHalves(r *harness.Rank, group *ep.Group, o Options, uneven bool) (*Halves, error) {
	graphs := o.Graph
	o.Graph, o.CopyOut = false, false
	l, err := allocate(r, group, o, 1)
	h := &Halves{Layer: l}
	if err != nil || !graphs {
		return h, err
	}
	all := l.graphFeed(l.feeds[0].routing, uneven)
	var step ep.Step
	h.dispatch, err = l.device.Capture(func() (err error) {
		step, err = group.Dispatch(context.Background(), all.batch)
		return err
	})
	if err != nil {
		return nil, err
	}
	l.captured = l.tensorsOf(step)
	h.combine, err = l.device.Capture(func() error { return step.Combine(context.Background(), all.y) })
	return h, err
}

// Play takes one step, and calls pass at each point. Graphs ignore the tag. The result is valid until
// the next step, and comes with an *ep.PartialError if the step went without a rank.
func (h *Halves) Play(ctx context.Context, tag uint64, experts Experts, pass func(Point)) ([]uint16, error) {
	if err := h.poison(); err != nil {
		return nil, err
	}
	pass(BeforeDispatch)
	var failure error
	if h.dispatch != nil {
		failure = h.replayHalves(ctx, experts, pass)
	} else {
		failure = h.callHalves(ctx, tag, experts, pass)
	}
	if failure == nil {
		failure = h.Settle()
	}
	if failure != nil && !errors.As(failure, new(*ep.PartialError)) {
		return nil, failure
	}
	y, err := h.device.Read(h.y.Slice(0, 2*h.feeds[0].tokens*h.Hidden), &h.scratch.y)
	if err != nil {
		return nil, err
	}
	return harness.As[uint16](y), failure
}

func (h *Halves) callHalves(ctx context.Context, tag uint64, experts Experts, pass func(Point)) error {
	batch := h.feeds[0].batch
	batch.Tag = tag
	step, err := h.Group.SendDispatch(batch)
	if err != nil {
		return err
	}
	pass(DispatchSent)
	if err := step.Receive(ctx); err != nil {
		return err
	}
	if err := h.serve(ctx, h.tensorsOf(step), experts); err != nil {
		return err
	}
	pass(BeforeCombine)
	if err := step.SendCombine(); err != nil {
		return err
	}
	pass(CombineSent)
	return step.Combine(ctx, h.feeds[0].y)
}

func (h *Halves) replayHalves(ctx context.Context, experts Experts, pass func(Point)) error {
	if err := h.dispatch(); err != nil {
		return err
	}
	pass(DispatchSent)
	if err := h.serve(ctx, h.captured, experts); err != nil {
		return err
	}
	pass(BeforeCombine)
	defer pass(CombineSent)
	return h.combine()
}
