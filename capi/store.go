package main

// #include "front.h"
import "C"

import (
	"context"
	"unsafe"

	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/channels/rendezvous"
)

type store struct {
	own     rendezvous.Store // nil if it is the caller's
	callers callersStore
	network inproc.Network
}

//export goStoreOpen
func goStoreOpen(config *C.epmesh_store_config, to *handle) C.int {
	return call(func() (err error) {
		var a args
		c := input(&a, "config", config)
		to = result(&a, "store", to)
		s := &store{callers: callersStore{get: *word(&c.get), swap: *word(&c.swap), user: *word(&c.user)}}
		switch {
		case a.err != nil:
		case (c.get == nil) != (c.swap == nil):
			a.refuse("the store has only one of get and swap: give both")
		case c.get != nil && c.directory != nil:
			a.refuse("the store has both a directory and callbacks: give one")
		case c.job != nil && c.directory == nil:
			a.refuse("the store has a job but no directory")
		case c.directory != nil && *c.directory == 0:
			a.refuse("the store's directory is empty: name one that all ranks can reach")
		case c.directory != nil:
			s.own, a.err = rendezvous.Dir(C.GoString(c.directory), C.GoString(c.job))
		case c.get == nil:
			s.own = rendezvous.Memory()
		}
		if a.err != nil {
			return a.err
		}
		return publish(to, storeKind, 0, s)
	})
}

// through returns the store as one mesh uses it.
func (s *store) through(g *gate) rendezvous.Store {
	if s.own != nil {
		return s.own
	}
	callers := s.callers
	callers.gate = g
	return callers
}

// callersStore is a store of callbacks.
type callersStore struct {
	get, swap, user uintptr
	gate            *gate
}

const (
	usualValueBytes = 4 << 10
	maxValueBytes   = 1 << 20
)

func (s callersStore) Get(ctx context.Context, key string) ([]byte, error) {
	var b block
	defer b.free()
	name := b.text(key)
	for value := make([]byte, usualValueBytes); ctx.Err() == nil; {
		var count C.int64_t
		err := s.gate.callBack("get", func() C.int {
			return C.epc_get(C.uintptr_t(s.get), C.uintptr_t(s.user), name, unsafe.Pointer(&value[0]), C.int64_t(len(value)), &count)
		})
		switch {
		case err != nil || count == 0:
			return nil, err
		case count < 0 || count > maxValueBytes:
			return nil, explain(errCallback, "the callback get gave a count of %d, outside 0..%d", count, maxValueBytes)
		case int(count) <= len(value):
			return value[:count], nil
		}
		value = make([]byte, count)
	}
	return nil, context.Cause(ctx)
}

func (s callersStore) Swap(ctx context.Context, key string, old, value []byte) (bool, error) {
	if ctx.Err() != nil {
		return false, context.Cause(ctx)
	}
	var b block
	defer b.free()
	name, from, to := b.text(key), b.bytes(old), b.bytes(value)
	var swapped C.int64_t
	err := s.gate.callBack("swap", func() C.int {
		return C.epc_swap(C.uintptr_t(s.swap), C.uintptr_t(s.user), name, &from, &to, &swapped)
	})
	return err == nil && swapped != 0, err
}
