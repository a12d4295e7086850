package main

// #include "front.h"
import "C"

import (
	"context"
	"errors"
	"sync"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/p2p"
	"github.com/epmesh/epmesh/ep"
)

type member struct {
	*ep.Member
	syncing sync.Mutex
	thread  callersThread
	failure error // of the round so far, under the group's lock
}

// noting remembers a peer's failure for the next epmesh_sync, and returns it.
func (g *group) noting(err error) error {
	if partial := partialOf(err); partial != nil && g.member != nil {
		g.mu.Lock()
		defer g.mu.Unlock()
		if !errors.Is(g.member.failure, channels.ErrMismatch) { // which no later failure makes harmless
			g.member.failure = partial
		}
	}
	return err
}

func (a *args) member(h handle) *group {
	g := a.group(h)
	if g != nil && g.member == nil {
		a.refuse("the group is from epmesh_group_open, but this call is for one from epmesh_join")
	}
	return g
}

// setCallbacks leaves those that are NULL for package ep to refuse.
func (m *member) setCallbacks(config *ep.JoinConfig, c *C.epmesh_join_config) {
	user := C.uintptr_t(*word(&c.user))
	if load := C.uintptr_t(*word(&c.load)); load != 0 {
		config.Load = func(_ context.Context, layer, expert int) error {
			return m.thread.callBack("load", func() C.int { return C.epc_load(load, user, C.int64_t(layer), C.int64_t(expert)) })
		}
	}
	if keep := C.uintptr_t(*word(&c.keep)); keep != 0 {
		config.Keep = func(layer int, experts []int) error {
			var b block
			defer b.free()
			held := list(&b, experts)
			return m.thread.callBack("keep", func() C.int { return C.epc_keep(keep, user, C.int64_t(layer), &held) })
		}
	}
	if weights := C.uintptr_t(*word(&c.weights)); weights != 0 {
		config.Weights = func(layer, expert int) (buffers []p2p.Buffer, err error) {
			given := zeroed[C.epmesh_list]()
			err = m.thread.callBack("weights", func() C.int { return C.epc_weights(weights, user, C.int64_t(layer), C.int64_t(expert), given) })
			if err != nil {
				return nil, err
			}
			var a args
			each := view[C.epmesh_buffer](&a, "the weights", &given.data, given.count)
			for i := range each {
				buffers = append(buffers, a.buffer("a buffer of weights", &each[i]))
			}
			return buffers, a.callbackError()
		}
	}
}

// callbackError is err for what a callback has given. That is no refusal of the call, which has changed things.
func (a *args) callbackError() error {
	if a.err == nil {
		return nil
	}
	return errors.Join(a.err, errCallback)
}

func newSyncResult(from ep.SyncResult) *C.epmesh_sync_result {
	r, b := newSized[C.epmesh_sync_result]()
	r.round, r.moved = C.int64_t(from.Round), C.int64_t(from.Moved)
	r.committed, r.joined, r.left = flagOf(from.Committed), flagOf(from.Joined), flagOf(from.Left)
	r.value, r.lost = b.bytes(from.Value), b.table(from.Lost)
	return r
}

//export goJoin
func goJoin(mesh handle, c *C.epmesh_join_config, until *C.epmesh_wait, to *handle, outcome **C.epmesh_sync_result) C.int {
	return call(func() error {
		var a args
		on, c, w := a.mesh(mesh), input(&a, "config", c), a.wait(until)
		to, outcome = result(&a, "group", to), result(&a, "result", outcome)
		groupConfig, d := a.groupConfig("the config's group", c.group)
		config := ep.JoinConfig{
			Group: groupConfig, Layers: int(c.layers), MinReplicas: int(c.min_replicas), Spare: int(c.spare),
			Host: C.GoString(c.host), Stream: streamOf(&c.stream),
		}
		if e := optional[endpoint](&a, c.endpoint, endpointKind); e != nil {
			config.Endpoint = e.Endpoint
		}
		if a.err != nil {
			return a.err
		}
		m := new(member)
		m.setCallbacks(&config, c)

		var joined ep.SyncResult
		err := openGroup(to, mesh, d, func(g *group) ([]*ep.Placement, error) {
			err := w.sleepWithCallbacks(&m.thread, func(ctx context.Context) (err error) {
				m.Member, joined, err = ep.Join(ctx, on.Mesh, config)
				return err
			})
			if err != nil {
				return nil, err
			}
			g.Group, g.member = m.Group(), m
			return m.Placements(), nil
		})
		if err == nil {
			*outcome = newSyncResult(joined)
		}
		return err
	})
}

//export goSync
func goSync(h handle, r *C.epmesh_sync_request, until *C.epmesh_wait, to **C.epmesh_sync_result) C.int {
	return call(func() error {
		var a args
		g, r, w, to := a.member(h), input(&a, "request", r), a.wait(until), result(&a, "result", to)
		request := ep.SyncRequest{Value: a.bytes("value", &r.value), Rebalance: a.flag("rebalance", r.rebalance), Leave: a.flag("leave", r.leave)}
		if a.err != nil {
			return a.err
		}
		m := g.member
		m.syncing.Lock()
		defer m.syncing.Unlock()
		g.mu.Lock()
		request.Err = m.failure
		g.mu.Unlock()

		var synced ep.SyncResult
		err := w.sleepWithCallbacks(&m.thread, func(ctx context.Context) (err error) {
			synced, err = m.Sync(ctx, request)
			return err
		})
		if err != nil {
			return total{err}
		}
		g.mu.Lock()
		defer g.mu.Unlock()
		m.failure, *to = nil, newSyncResult(synced)
		return nil
	})
}

//export goWaiting
func goWaiting(h handle, to **C.epmesh_list) C.int {
	return call(func() error {
		var a args
		g, to := a.member(h), result(&a, "ranks", to)
		if a.err == nil {
			*to = newList(g.member.Waiting())
		}
		return a.err
	})
}
