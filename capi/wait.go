package main

// #include "front.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/epmesh/epmesh/internal/mesh"
)

const pollInterval = 20 * time.Millisecond

// wait is an epmesh_wait. A call that spins takes it as a context from spinning, and any other through sleep.
type wait struct {
	timeout    time.Duration
	poll, user uintptr
}

func (a *args) wait(w *C.epmesh_wait) wait {
	if w == nil {
		return wait{}
	}
	if w = input(a, "wait", w); w.timeout_ns < 0 {
		a.refuse("the wait's timeout_ns is %d but must be 0 or more", w.timeout_ns)
	}
	return wait{time.Duration(w.timeout_ns), *word(&w.poll), *word(&w.user)}
}

func (w wait) interrupted() bool {
	return callBack("poll", func() C.int { return C.epc_poll(C.uintptr_t(w.poll), C.uintptr_t(w.user)) }) != nil
}

// spinner is a context for the calls of a step, which ask for Err on the calling goroutine while they wait and
// never select on Done. So it needs no timer, and polls on the caller's thread.
type spinner struct {
	context.Context
	wait
	began, polled time.Duration
	err           error
}

var spinners = sync.Pool{New: func() any { return new(spinner) }}

// spinning returns a context that must be given back with done.
func (w wait) spinning() *spinner {
	s, now := spinners.Get().(*spinner), mesh.Now()
	*s = spinner{Context: context.Background(), wait: w, began: now, polled: now}
	return s
}

func (s *spinner) done() { spinners.Put(s) }

func (s *spinner) Err() error {
	switch now := mesh.Now(); {
	case s.err != nil:
	case s.timeout > 0 && now-s.began >= s.timeout:
		s.err = errExpired
	case s.poll != 0 && now-s.polled >= pollInterval:
		if s.interrupted() {
			s.err = errInterrupted
		}
		s.polled = mesh.Now()
	}
	return s.err
}

// sleep runs work that blocks on channels.
func (w wait) sleep(work func(context.Context) error) error {
	return w.sleepWithCallbacks(new(callersThread), work)
}

// sleepWithCallbacks is sleep for work that calls back through thread. If there is a poll, the work goes to
// another goroutine, since this one must wake for that.
func (w wait) sleepWithCallbacks(thread *callersThread, work func(context.Context) error) error {
	if w == (wait{}) {
		return work(context.Background())
	}
	ctx, end := context.WithCancelCause(context.Background())
	defer end(nil)
	if w.timeout > 0 {
		defer time.AfterFunc(w.timeout, func() { end(errExpired) }).Stop()
	}
	if w.poll == 0 {
		return withCause(ctx, work(ctx))
	}

	thread.calls = make(chan func())
	defer func() { thread.calls = nil }()
	finished := make(chan error, 1)
	go func() { finished <- guarded(func() error { return work(ctx) }) }()
	tick := time.NewTicker(pollInterval)
	defer tick.Stop()
	for {
		select {
		case err := <-finished:
			return withCause(ctx, err)
		case callback := <-thread.calls:
			callback()
		case <-tick.C:
			if ctx.Err() == nil && w.interrupted() {
				end(errInterrupted)
			}
		}
	}
}

// withCause says why the context ended, in an error that says only that it did.
func withCause(ctx context.Context, err error) error {
	if cause := context.Cause(ctx); cause != nil && errors.Is(err, ctx.Err()) && !errors.Is(err, cause) {
		return fmt.Errorf("%w: %w", err, cause)
	}
	return err
}
