package main

// #include "front.h"
import "C"

import (
	"sync"
	"sync/atomic"
)

// callbacks counts those in progress on all threads, so that most calls need not ask C about their own.
var callbacks atomic.Int64

func inCallback() bool { return callbacks.Load() > 0 && C.epc_in_callback() != 0 }

// callBack calls a function of the caller's, which returns 0 unless it fails.
func callBack(name string, function func() C.int) error {
	callbacks.Add(1)
	defer callbacks.Add(-1)
	if code := function(); code != 0 {
		return explain(errCallback, "the callback %s returned %d", name, code)
	}
	return nil
}

// gate lets the callbacks that come from a mesh's own goroutines through, until the mesh is closed.
type gate struct {
	mu   sync.RWMutex
	shut bool
}

func (g *gate) callBack(name string, function func() C.int) error {
	g.mu.RLock()
	defer g.mu.RUnlock()
	if g.shut {
		return explain(errCallback, "the callback %s is not called after its mesh has closed", name)
	}
	return callBack(name, function)
}

// close returns when no callback is running.
func (g *gate) close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.shut = true
}

// callersThread is the way back to the thread that made a call, if the call's work is on another.
type callersThread struct{ calls chan func() }

func (t *callersThread) callBack(name string, function func() C.int) error {
	if t.calls == nil {
		return callBack(name, function)
	}
	done := make(chan error)
	t.calls <- func() { done <- callBack(name, function) }
	return <-done
}
