package main

// #include "front.h"
import "C"

import (
	"errors"
	"slices"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
)

// step is kept by value in its group, which is the object of its handle, so that a steady step allocates nothing.
type step struct {
	ep.Step
	group  *group
	handle handle

	// What a combine that did not go through has left bound. That memory may be gone by the next.
	hasOutputs, hasWeights bool
}

func (g *group) addStep(opened ep.Step) (step, error) {
	h, err := addHandle(stepKind, 0, g)
	if err != nil {
		return step{}, errors.Join(err, g.Close(), opened.Discard()) // nobody could end the step
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.steps = append(g.steps, step{Step: opened, group: g, handle: h})
	return g.steps[len(g.steps)-1], nil
}

// update changes a step that is still open.
func (g *group) update(h handle, change func(i int)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if i := slices.IndexFunc(g.steps, func(s step) bool { return s.handle == h }); i >= 0 {
		change(i)
	}
}

func (a *args) step(h handle) (s step) {
	if g := find[group](a, h, stepKind); g != nil {
		if g.update(h, func(i int) { s = g.steps[i] }); s.group == nil {
			a.fail(ep.ErrOutOfOrder, "the step has ended")
		}
	}
	return s
}

func (s *step) forget() {
	g := s.group
	removeHandle(s.handle)
	g.update(s.handle, func(i int) { g.steps = slices.Delete(g.steps, i, i+1) })
	s.handle = 0
}

// continued takes the error of a call that leaves a step open, unless its group has closed.
func (s *step) continued(err error) error {
	if errors.Is(err, channels.ErrClosed) {
		// If closing has only interrupted a wait, package ep keeps the step and its memory for one more call.
		_ = s.group.Close() // another call has its error
		_ = s.Discard()
		s.forget()
	}
	return err
}

// ended takes the error of a call that ends a step if it goes through.
func (s *step) ended(err error) error {
	if !wentThrough(err) {
		return s.continued(err)
	}
	s.forget()
	return s.group.noting(err)
}

func (s *step) show(out output[C.epmesh_step], b ep.Buffers) {
	shown := C.epmesh_step{handle: s.handle}
	show(&shown.input, b.In)
	show(&shown.scales, b.Scales)
	show(&shown.output, b.Out)
	show(&shown.counts, b.Counts)
	show(&shown.offsets, b.Offsets)
	show(&shown.sources, b.Sources)
	show(&shown.experts, b.InExperts)
	show(&shown.weights, b.InWeights)
	out.fill(&shown)
}

// showReceived takes the error of a receive.
func (s *step) showReceived(out output[C.epmesh_step], err error) error {
	if err != nil {
		err = s.continued(err)
		s.show(out, ep.Buffers{})
	} else if out != nil {
		s.show(out, ep.Buffers{
			In: s.In(), Scales: s.Scales(), Out: s.Out(), Counts: s.Counts(), Offsets: s.Offsets(), Sources: s.Sources(),
			InExperts: s.InExperts(), InWeights: s.InWeights(),
		})
	}
	return err
}

func (a *args) batch(b *C.epmesh_batch) ep.Batch {
	b = input(a, "batch", b)
	return ep.Batch{
		Tokens: a.tensor("tokens", &b.tokens), Experts: a.tensor("experts", &b.experts), Weights: a.tensor("weights", &b.weights),
		Scales: a.tensor("scales", &b.scales), ValidTokens: a.tensor("valid_tokens", &b.valid_tokens), Keep: a.tensor("keep", &b.keep),
		Stream: streamOf(&b.stream), Tag: uint64(b.tag), Placement: optional[ep.Placement](a, b.placement, placementKind),
		Format: a.callFormat(&b.format), SlabRows: int(b.slab_rows), LateWeights: a.flag("late_weights", b.late_weights),
	}
}

//export goDispatch
func goDispatch(h handle, b *C.epmesh_batch, until *C.epmesh_wait, to *C.epmesh_step) C.int {
	return call(func() error {
		var a args
		ctx := a.wait(until).spinning()
		defer ctx.done()
		g, batch, out := a.group(h), a.batch(b), newOutput(&a, "step", to)
		defer releaseFormat(batch.Format)
		if a.err != nil {
			return a.err
		}
		opened, failure := g.Dispatch(ctx, batch)
		if opened == (ep.Step{}) {
			return failure
		}
		s, err := g.addStep(opened)
		if err != nil {
			return err
		}
		return s.showReceived(out, failure)
	})
}

//export goSendDispatch
func goSendDispatch(h handle, b *C.epmesh_batch, to *C.epmesh_step) C.int {
	return call(func() error {
		var a args
		g, batch, out := a.group(h), a.batch(b), newOutput(&a, "step", to)
		defer releaseFormat(batch.Format)
		if a.err != nil {
			return a.err
		}
		opened, err := g.SendDispatch(batch)
		if err != nil {
			return err
		}
		s, err := g.addStep(opened)
		s.show(out, s.Buffers())
		return err
	})
}

//export goReceive
func goReceive(h handle, stream uintptr, until *C.epmesh_wait, to *C.epmesh_step) C.int {
	return call(func() error {
		var a args
		s, ctx := a.step(h), a.wait(until).spinning()
		defer ctx.done()
		var out output[C.epmesh_step]
		if to != nil {
			out = newOutput(&a, "received", to)
		}
		if a.err != nil {
			s.show(out, ep.Buffers{})
			return a.err
		}
		return s.showReceived(out, s.On(ep.Stream(stream)).Receive(ctx))
	})
}

//export goStepBuffers
func goStepBuffers(h handle, to *C.epmesh_step) C.int {
	return call(func() error {
		var a args
		s, out := a.step(h), newOutput(&a, "buffers", to)
		s.show(out, s.Buffers())
		return a.err
	})
}

// bindOutputs does nothing once the outputs have been sent.
func (s *step) bindOutputs(outputs ep.Tensor) error {
	if outputs.DType() == 0 && !s.hasOutputs {
		return nil
	}
	out := s.Out()
	if out.DType() == 0 {
		return nil
	}
	if outputs.DType() == 0 {
		outputs = out
	}
	s.hasOutputs = true
	return s.BindOut(outputs)
}

func (s *step) bindWeights(weights ep.Tensor) error {
	if weights.DType() == 0 {
		if s.hasWeights {
			return explain(ep.ErrBadInput, "an earlier combine of this step had weights but this one has none: give them again")
		}
		return nil
	}
	err := s.BindWeights(weights)
	s.hasWeights = s.hasWeights || err == nil
	return err
}

// noteBindings is for after a call that may have left the step open.
func (s *step) noteBindings() {
	if s.handle != 0 {
		s.group.update(s.handle, func(i int) { s.group.steps[i] = *s })
	}
}

//export goSendCombine
func goSendCombine(h handle, r *C.epmesh_result) C.int {
	return call(func() error {
		var a args
		s, r := a.step(h), input(&a, "result", r)
		outputs := a.tensor("outputs", &r.outputs)
		if a.err != nil {
			return a.err
		}
		defer s.noteBindings()
		if err := s.bindOutputs(outputs); err != nil {
			return s.continued(err)
		}
		return s.continued(s.On(streamOf(&r.stream)).SendCombine())
	})
}

//export goCombine
func goCombine(h handle, r *C.epmesh_result, until *C.epmesh_wait) C.int {
	return call(func() error {
		var a args
		s, r, ctx := a.step(h), input(&a, "result", r), a.wait(until).spinning()
		defer ctx.done()
		y, addend := a.tensor("y", &r.y), a.tensor("addend", &r.addend)
		outputs, weights := a.tensor("outputs", &r.outputs), a.tensor("weights", &r.weights)
		if a.err != nil {
			return a.err
		}
		defer s.noteBindings()
		if err := s.bindOutputs(outputs); err != nil {
			return s.continued(err)
		}
		if err := s.bindWeights(weights); err != nil {
			return s.continued(err)
		}
		onStream := s.On(streamOf(&r.stream))
		if addend.DType() != 0 {
			return s.ended(onStream.CombineAdd(ctx, y, addend))
		}
		return s.ended(onStream.Combine(ctx, y))
	})
}

//export goAbandon
func goAbandon(h handle, stream uintptr, until *C.epmesh_wait) C.int {
	return call(func() error {
		var a args
		s, ctx := a.step(h), a.wait(until).spinning()
		defer ctx.done()
		if a.err != nil {
			return a.err
		}
		return s.ended(s.On(ep.Stream(stream)).Abandon(ctx))
	})
}

//export goDiscard
func goDiscard(h handle) C.int {
	return call(func() error {
		var a args
		s := a.step(h)
		if a.err != nil {
			return a.err
		}
		return s.ended(s.Discard())
	})
}
