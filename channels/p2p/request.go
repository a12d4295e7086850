package p2p

import (
	"context"
	"fmt"
	"time"
)

// Request is a transfer that has been posted. One that was refused is done at once, with the reason as
// its error. It is safe for concurrent use.
type Request struct {
	endpoint *Endpoint
	done     chan struct{}
	size     int
	err      error
	cancel   func() // under the endpoint's lock; nil once done
}

func (e *Endpoint) newRequest() *Request { return &Request{endpoint: e, done: make(chan struct{})} }

func (r *Request) finish(size int, err error) *Request {
	if r.cancel, r.err = nil, err; err == nil {
		r.size = size
	}
	close(r.done)
	return r
}

// Done is closed when the request is done, with or without an error.
func (r *Request) Done() <-chan struct{} { return r.done }

// Test reports, without waiting, whether the request is done, and if so how it ended.
func (r *Request) Test() (done bool, err error) {
	select {
	case <-r.done:
		return true, wrap(r.err)
	default:
		return false, nil
	}
}

// Wait returns when the request is done. If the context ends first, the request goes on and keeps its
// buffers: wait again, or cancel it and then wait.
//
// If a group on this mesh has been waiting in Agree for this rank for a quarter of the timeout, Wait cancels the
// request, so that the caller can follow before it is dropped. The error is then ep.ErrAgreeing and [ErrCanceled].
func (r *Request) Wait(ctx context.Context) error {
	if done, err := r.Test(); done {
		return err
	}
	tick := time.NewTicker(r.endpoint.mesh.CheckInterval())
	defer tick.Stop()
	var summons error
	for {
		select {
		case <-r.done:
			if summons != nil && r.err != nil {
				return wrap(fmt.Errorf("%w (%w)", summons, r.err))
			}
			return wrap(r.err)
		case <-ctx.Done():
			return fmt.Errorf("p2p: the request is not done: %w", context.Cause(ctx))
		case <-tick.C:
			if summons = r.endpoint.mesh.Summons(); summons != nil {
				tick.Stop()
				r.Cancel()
			}
		}
	}
}

// Cancel asks for the request to end early, and returns at once. Wait then gives [ErrCanceled], or nil if
// it was too late; that can take a word from the peer, and so at worst the mesh's timeout.
// A message that is canceled before it is matched takes no part in matching. One that is canceled later
// fails on both ranks or on neither.
func (r *Request) Cancel() {
	e := r.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	if r.cancel != nil {
		r.cancel()
		e.wake()
	}
}

// Size returns the bytes that a successful request has moved, and otherwise 0.
// For Irecv that is the length of the message.
func (r *Request) Size() int {
	if done, _ := r.Test(); done {
		return r.size
	}
	return 0
}
