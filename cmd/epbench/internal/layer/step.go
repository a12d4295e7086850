package layer

import (
	"context"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/ep"
)

// Half is one of the four halves of a step.
type Half int

// The halves.
const (
	DispatchSend Half = iota
	DispatchReceive
	CombineSend
	CombineReceive
)

// WholeStep lists the halves in order.
var WholeStep = [...]Half{DispatchSend, DispatchReceive, CombineSend, CombineReceive}

// Dispatch starts a step with routing i, and receives its rows.
func (l *Layer) Dispatch(ctx context.Context, i int) (err error) {
	if l.stream != nil {
		return l.streamOut(ctx, &l.feeds[i].batch)
	}
	l.step, err = l.Group.Dispatch(ctx, l.feeds[i].batch)
	return err
}

// Combine hands over the outputs, and ends the step that Dispatch started with routing i.
func (l *Layer) Combine(ctx context.Context, i int) error {
	if l.stream != nil {
		return l.streamBack(ctx, l.feeds[i].y)
	}
	if err := l.handOver(); err != nil {
		return err
	}
	return l.step.Combine(ctx, l.feeds[i].y)
}

// EmptyStep takes a step without tokens, which a GPU only enqueues.
func (l *Layer) EmptyStep(ctx context.Context) error {
	batch := ep.Batch{Stream: l.device.Stream}
	if l.stream != nil {
		_, err := l.route(ctx, &batch, 1)
		return err
	}
	step, err := l.Group.Dispatch(ctx, batch)
	if err != nil {
		return err
	}
	return step.Combine(ctx, ep.Tensor{})
}

// Take takes one half of a step with routing i. The outputs are handed over as part of CombineSend.
// A batch that is streamed has no halves.
func (l *Layer) Take(ctx context.Context, half Half, i int) (err error) {
	switch half {
	case DispatchSend:
		l.step, err = l.Group.SendDispatch(l.feeds[i].batch)
	case DispatchReceive:
		err = l.step.Receive(ctx)
	case CombineSend:
		if err = l.handOver(); err == nil {
			err = l.step.SendCombine()
		}
	case CombineReceive:
		err = l.step.Combine(ctx, l.feeds[i].y)
	}
	return err
}

// handOver gives the step the outputs, unless the experts have written them to Out.
func (l *Layer) handOver() error {
	if !l.CopyOut {
		return nil
	}
	return l.step.BindOut(l.outputsOf(l.step))
}

// outputsOf returns where the experts write: a step's Out, or with CopyOut a tensor like it in the layer's own buffer.
func (l *Layer) outputsOf(step ep.Step) ep.Tensor {
	switch out := step.Out(); {
	case !l.CopyOut:
		return out
	case out.Dims() == 3:
		return l.outputs.Tensor(out.DType(), out.Dim(0), out.Dim(1), out.Dim(2))
	default:
		return l.outputs.Tensor(out.DType(), out.Dim(0), out.Dim(1))
	}
}

// takePart takes the dispatch or the combine of a step with routing i: in one call, or with phased ranks, in
// its two halves.
func (l *Layer) takePart(ctx context.Context, i int, whole func(context.Context, int) error, send, receive Half) error {
	if !l.rank.Setup.Phased {
		return whole(ctx, i)
	}
	return l.Lead(ctx, func(all Phased) error { return all.Enqueue(ctx, i, send, receive) })
}

// Phased is the layers of the ranks that share a stream, in rank order. Each takes a half before any takes the
// next, so a kernel's signals have all been sent before it starts, and it never waits.
type Phased []*Layer

// Lead is [harness.Lead] with the ranks' layers.
func (l *Layer) Lead(ctx context.Context, work func(all Phased) error) error {
	return harness.Lead(ctx, l.rank, l, func(all []*Layer) error { return work(all) })
}

// Each calls do for each layer in turn, until one fails.
func (p Phased) Each(do func(*Layer) error) error {
	for _, l := range p {
		if err := do(l); err != nil {
			return err
		}
	}
	return nil
}

// Enqueue has every rank take each of the halves with routing i.
func (p Phased) Enqueue(ctx context.Context, i int, halves ...Half) error {
	for _, half := range halves {
		if err := p.Each(func(l *Layer) error { return l.Take(ctx, half, i) }); err != nil {
			return err
		}
	}
	return nil
}

// Capture is Enqueue into one graph, which uses the routings that [Layer.Select] has chosen. If it leaves
// the steps open, the next captures must end them, and the graphs must be replayed in the same order.
func (p Phased) Capture(ctx context.Context, halves ...Half) (replay func() error, err error) {
	return p[0].device.Capture(func() error {
		for _, half := range halves {
			if err := p.Enqueue(ctx, p[0].selected(), half); err != nil {
				return err
			}
			if half == DispatchReceive {
				for _, l := range p {
					l.captured = l.tensors()
				}
			}
		}
		return nil
	})
}
