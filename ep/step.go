package ep

import "context"

// Step is one dispatch and its combine. It ends in Combine, CombineAdd, Abandon or Discard,
// and any call on it after that is an error.
type Step struct {
	group  *Group
	area   int
	serial uint64
	stream Stream
}

// Dispatch sends a batch and receives this rank's rows. A peer's failure is no error here: Combine reports
// it. If the batch is refused there is no step, and the caller must dispatch again, if need be with only
// its Tag, Placement and Stream. If the context ends there is a step, and [Step.Receive] or [Step.Abandon]
// goes on with it.
func (g *Group) Dispatch(ctx context.Context, batch Batch) (Step, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	step, err := g.sendDispatch(&batch)
	if err != nil {
		return Step{}, err
	}
	return step, g.receive(ctx, &g.areas[step.area])
}

// SendDispatch is the half of Dispatch that waits for nobody. [Step.Receive] is the other.
func (g *Group) SendDispatch(batch Batch) (Step, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	step, err := g.sendDispatch(&batch)
	if err == nil {
		g.inner.Release()
	}
	return step, err
}

func (g *Group) sendDispatch(batch *Batch) (Step, error) {
	a, err := g.freeArea()
	if err != nil {
		return Step{}, err
	}
	if err := g.accept(batch, a); err != nil {
		a.end()
		return Step{}, badInput(err)
	}
	if err := g.dispatch.Send(a.Step); err != nil {
		a.end()
		return Step{}, wrap(err)
	}
	a.stage = dispatchSent
	return Step{group: g, area: a.Area, serial: a.Serial, stream: batch.Stream}, nil
}

func (g *Group) receive(ctx context.Context, a *area) error {
	if err := g.dispatch.Receive(ctx, a.Step); err != nil {
		return wrap(err)
	}
	a.stage = received
	return nil
}

func (g *Group) sendCombine(a *area) error {
	if err := g.combine.Send(a.Step); err != nil {
		return wrap(err)
	}
	a.stage = combineSent
	return nil
}

func (g *Group) finish(ctx context.Context, a *area) error {
	if a.stage == received {
		a.OutputsStay = true
		if err := g.sendCombine(a); err != nil {
			return err
		}
	}
	report, err := g.combine.Receive(ctx, a.Step)
	if err != nil {
		return wrap(err)
	}
	a.end()
	return reported(report)
}

// lock locks the group if the step is at one of the stages from first to last.
func (s Step) lock(call string, first, last stage) (*area, error) {
	if s.group == nil {
		return nil, outOfOrder("%s was called on a step that was never dispatched", call)
	}
	g := s.group
	g.mu.Lock()
	a := &g.areas[s.area]
	var err error
	switch {
	case !g.open && a.holds(s.serial):
		err = g.endClosed(a)
	case !g.open:
		err = errClosed
	case !a.holds(s.serial):
		err = outOfOrder("%s was called on a step that has ended", call)
	case a.stage < first:
		err = outOfOrder("%s was called before the step's Receive", call)
	case a.stage > last && a.stage == received:
		err = outOfOrder("%s was called on a step that has already received its rows", call)
	case a.stage > last:
		err = outOfOrder("%s was called on a step that has already sent its outputs", call)
	default:
		a.Stream = uintptr(s.stream)
		return a, nil
	}
	g.mu.Unlock()
	return nil, err
}

// On returns the same step with another stream for the calls made through it.
// The caller must order that stream after the one that had the step's earlier calls. Later steps need no such
// care: each is ordered after the last that had its buffers, whatever their streams.
func (s Step) On(stream Stream) Step {
	s.stream = stream
	return s
}

// Receive waits for every active rank's dispatch, and sorts this rank's rows into In.
// If the context ends, it may be called again.
func (s Step) Receive(ctx context.Context) error {
	a, err := s.lock("Receive", dispatchSent, dispatchSent)
	if err != nil {
		return err
	}
	defer s.group.mu.Unlock()
	return s.group.receive(ctx, a)
}

// SetOut copies the experts' outputs to Out from a tensor of the same type and shape, at once. Experts that
// write to Out themselves save that copy, and [Step.BindOut] saves a GPU the launch.
func (s Step) SetOut(outputs Tensor) error {
	a, err := s.lock("SetOut", received, received)
	if err != nil {
		return err
	}
	g := s.group
	defer g.mu.Unlock()
	if err := g.acceptOutputs(a, &outputs); err != nil {
		return badInput(err)
	}
	err = g.combine.CopyOutputs(a.Step)
	a.Outputs = g.outMemory(a)
	return wrap(err)
}

// BindOut says that the experts' outputs are in a tensor of the caller's, with Out's type and shape, and not
// in Out. It copies nothing: the combine's send half takes the rows from there, within its own launch on a GPU.
// They must stay as they are until SendCombine has been called, or without that call, until the step has ended.
// On a GPU, that is in the stream's order.
func (s Step) BindOut(outputs Tensor) error {
	a, err := s.lock("BindOut", received, received)
	if err != nil {
		return err
	}
	defer s.group.mu.Unlock()
	if err := s.group.acceptOutputs(a, &outputs); err != nil {
		return badInput(err)
	}
	return nil
}

// BindWeights gives the weights of a batch that had LateWeights, or replaces those that it had, in the Exact
// combine. They are F32 [tokens, TopK], and Combine reads them. Routes that the step keeps do not have them.
func (s Step) BindWeights(weights Tensor) error {
	a, err := s.lock("BindWeights", dispatchSent, combineSent)
	if err != nil {
		return err
	}
	g := s.group
	defer g.mu.Unlock()
	if g.config.Combine != Exact {
		return badInput(errEarlyWeights)
	}
	memory, err := weights.check(g.inner.Engine, "weights", F32, a.rows, g.config.TopK)
	if err != nil {
		return badInput(err)
	}
	a.LateWeights, a.lateWeights, a.routes.weighted = memory, false, false
	return nil
}

// SendCombine is the half of Combine that waits for nobody. After it, Out must not be written,
// and Combine does only the other half.
func (s Step) SendCombine() error {
	a, err := s.lock("SendCombine", received, received)
	if err != nil {
		return err
	}
	defer s.group.mu.Unlock()
	defer s.group.inner.Release()
	a.OutputsStay = false
	return s.group.sendCombine(a)
}

// Combine returns the outputs in Out to their tokens, and ends the step. It writes each of this rank's
// tokens' weighted sum to y, which is [tokens, Hidden] of the group's Element, and must not lie in memory
// of the group's.
//
// After a peer's failure it still does, and returns a [*PartialError]; on a GPU, [Group.Status] does.
// If y is refused or the context ends, the step is still open and Combine may be called again.
func (s Step) Combine(ctx context.Context, y Tensor) error { return s.combine(ctx, &y, nil) }

// CombineAdd is Combine with addend, such as a shared expert's output or the residual, as the last term of
// each sum before rounding. It has y's type and shape, and may be y itself. It must not lie in Out.
func (s Step) CombineAdd(ctx context.Context, y, addend Tensor) error {
	return s.combine(ctx, &y, &addend)
}

func (s Step) combine(ctx context.Context, y, addend *Tensor) error {
	a, err := s.lock("Combine", received, combineSent)
	if err != nil {
		return err
	}
	g := s.group
	defer g.mu.Unlock()
	if a.Abandon {
		return outOfOrder("Combine was called on a step that is being abandoned")
	}
	if a.lateWeights && a.rows > 0 {
		return outOfOrder("Combine was called before BindWeights, and the batch had LateWeights")
	}
	if err := g.acceptResult(a, y, addend); err != nil {
		return badInput(err)
	}
	return g.finish(ctx, a)
}

// Abandon ends a step, at any stage, without a result. It signals and waits as the other calls would, so
// the group stays in line. Unless the outputs have been sent already, peers' slots on this rank are lost,
// with [ErrAbandoned]. If the context ends, it may be called again.
func (s Step) Abandon(ctx context.Context) error {
	a, err := s.lock("Abandon", dispatchSent, combineSent)
	if err != nil {
		return err
	}
	defer s.group.mu.Unlock()
	if a.stage == dispatchSent {
		if err := s.group.receive(ctx, a); err != nil {
			return err
		}
	}
	a.Abandon = true
	return s.group.finish(ctx, a)
}

// Discard ends a step that was dispatched in a capture whose graph will never be launched, as after an error.
// It enqueues nothing, and peers never hear of the step. cuda.Device.Capture calls it for a capture that fails,
// so it is for captures that the caller makes. Any other step has been sent, and needs [Step.Abandon].
func (s Step) Discard() error {
	a, err := s.lock("Discard", dispatchSent, combineSent)
	if err != nil {
		return err
	}
	defer s.group.mu.Unlock()
	if !s.group.dispatch.Captured(a.Step) {
		return outOfOrder("Discard was called on a step that was sent and not captured: abandon it instead")
	}
	a.end()
	return nil
}

// discard is for a step that may have ended already.
func (g *Group) discard(area int, serial uint64) {
	_ = Step{group: g, area: area, serial: serial}.Discard()
}
