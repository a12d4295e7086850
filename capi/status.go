package main

// #include "front.h"
import "C"

import (
	"errors"
	"fmt"
	"runtime/debug"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/p2p"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/kernels/cuda"
)

// The kinds of failure that only C callers meet.
var (
	errBadHandle   = errors.New("bad handle")
	errUnsupported = errors.New("unsupported")
	errCallback    = errors.New("a callback failed")
	errExpired     = errors.New("the wait's timeout has passed")
	errInterrupted = errors.New("the wait's poll has ended it")
)

// statuses are in order: an error of several kinds has the status of the first. EPMESH_PARTIAL has no error value.
var statuses = []struct {
	status C.int
	kind   error
}{
	{C.EPMESH_CALLBACK, errCallback},
	{C.EPMESH_EXPIRED, errExpired},
	{C.EPMESH_INTERRUPTED, errInterrupted},
	{C.EPMESH_PARTIAL, nil},
	{C.EPMESH_BAD_HANDLE, errBadHandle},
	{C.EPMESH_UNSUPPORTED, errUnsupported},
	{C.EPMESH_UNSUPPORTED, cuda.ErrUnavailable},
	{C.EPMESH_BAD_INPUT, ep.ErrBadInput},
	{C.EPMESH_OUT_OF_ORDER, ep.ErrOutOfOrder},
	{C.EPMESH_CLOSED, channels.ErrClosed},
	{C.EPMESH_MISMATCH, channels.ErrMismatch},
	{C.EPMESH_DROPPED, channels.ErrDropped},
	{C.EPMESH_NO_QUORUM, ep.ErrNoQuorum},
	{C.EPMESH_AGREEING, ep.ErrAgreeing},
	{C.EPMESH_GONE, channels.ErrGone},
	{C.EPMESH_TIMEOUT, channels.ErrTimeout},
	{C.EPMESH_MASKED, ep.ErrMasked},
	{C.EPMESH_ABANDONED, ep.ErrAbandoned},
	{C.EPMESH_TOO_LARGE, p2p.ErrTooLarge},
	{C.EPMESH_RELEASED, p2p.ErrReleased},
	{C.EPMESH_CANCELED, p2p.ErrCanceled},
}

func explain(kind error, format string, values ...any) error {
	return mesh.Explain(kind, "epmesh: "+format, values...)
}

// call is the frame of every exported function. It makes an error the thread's latest, and returns its status.
func call(work func() error) C.int {
	if err := guarded(work); err != nil {
		return report(err)
	}
	return C.EPMESH_OK
}

// guarded turns a panic into an error, as it does the fault from a pointer of the caller's that leads nowhere.
func guarded(work func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch why := recover().(type) {
		case nil:
		case interface{ Addr() uintptr }:
			err = fmt.Errorf("epmesh: the memory at %#x cannot be used: check the call's pointers and sizes", why.Addr())
		default:
			err = fmt.Errorf("epmesh: internal error: %v\n%s", why, debug.Stack())
		}
	}()
	return work()
}

func partialOf(err error) *ep.PartialError {
	partial, _ := errors.AsType[*ep.PartialError](err)
	return partial
}

// wentThrough reports whether a call has done its work, with or without some ranks.
func wentThrough(err error) bool { return err == nil || partialOf(err) != nil }

// total is the error of a call that has failed as a whole, even if only some ranks are to blame.
type total struct{ error }

func (t total) Unwrap() error { return t.error }

func report(err error) C.int {
	partial := partialOf(err)
	_, isTotal := err.(total)
	var status C.int
	var causes C.uint64_t
	for _, s := range statuses {
		if s.kind == nil && partial != nil && !isTotal || s.kind != nil && errors.Is(err, s.kind) {
			if causes |= 1 << s.status; status == C.EPMESH_OK {
				status = s.status
			}
		}
	}
	if status == C.EPMESH_OK {
		status, causes = C.EPMESH_FAILED, 1<<C.EPMESH_FAILED
	}

	var reported *C.epmesh_error
	_ = guarded(func() error { // it fails only without memory, which nil says
		e, b := newSized[C.epmesh_error]()
		e.status, e.causes, e.text = C.int64_t(status), causes, b.text(err.Error())
		if partial != nil {
			e.ranks, e.tokens = list(b, partial.Ranks), list(b, partial.Tokens)
		}
		reported = e
		return nil
	})
	C.epc_set_error(reported)
	return status
}
