package main

// #include "front.h"
import "C"

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
)

// handle has a kind in its top byte, then the generation of a slot of the table, then the slot's index.
type handle = C.epmesh_handle

const (
	indexBits = 24
	kindShift = 56
)

type kind uint8

// The numbers are such that neither a small integer nor an address passes for a handle.
const (
	meshKind kind = 0xe0 + iota
	groupKind
	stepKind
	placementKind
	endpointKind
	storeKind // from here on, callbacks may use them
	deviceKind
	routesKind
	regionKind
	requestKind
	holdKind
)

var kindNames = [...]string{"mesh", "group", "step", "placement", "endpoint", "store", "device", "routes", "region", "request", "hold"}

func kindOf(h handle) kind { return kind(h >> kindShift) }

func (k kind) String() string { return kindNames[k-meshKind] }

type slot struct {
	handle handle // the one that is open, or else the next without its kind
	parent handle // whose closing closes it
	object any    // may have a method close
}

var table struct {
	sync.Mutex
	slots []slot
	free  []int
}

// slotOf returns nil for a handle that is not open. The table must be locked.
func slotOf(h handle) *slot {
	if index := int(h & (1<<indexBits - 1)); index < len(table.slots) && table.slots[index].handle == h {
		return &table.slots[index]
	}
	return nil
}

func addHandle(k kind, parent handle, object any) (handle, error) {
	table.Lock()
	defer table.Unlock()
	if parent != 0 && slotOf(parent) == nil {
		return 0, explain(channels.ErrClosed, "the %v has been closed", kindOf(parent))
	}
	if len(table.free) == 0 {
		if len(table.slots) == 1<<indexBits {
			return 0, errors.New("epmesh: all 16,777,216 handles are in use: close routes and requests when they are done")
		}
		table.free = append(table.free, len(table.slots))
		table.slots = append(table.slots, slot{handle: handle(len(table.slots))})
	}
	last := len(table.free) - 1
	s := &table.slots[table.free[last]]
	table.free = table.free[:last]
	*s = slot{s.handle | handle(k)<<kindShift, parent, object}
	return s.handle, nil
}

// publish gives the caller a handle for a new object, or else closes that.
func publish(to *handle, k kind, parent handle, object any) (err error) {
	if *to, err = addHandle(k, parent, object); err != nil {
		return errors.Join(err, closeObject(object))
	}
	return nil
}

// removeHandle returns the object, or nil if the handle was not open.
func removeHandle(h handle) any {
	table.Lock()
	defer table.Unlock()
	s := slotOf(h)
	if s == nil {
		return nil
	}
	object := s.object
	*s = slot{handle: (h + 1<<indexBits) & (1<<kindShift - 1)}
	table.free = append(table.free, int(h&(1<<indexBits-1)))
	return object
}

func childrenOf(parent handle) (children []handle) {
	table.Lock()
	defer table.Unlock()
	for _, s := range table.slots {
		if s.parent == parent {
			children = append(children, s.handle)
		}
	}
	return children
}

// usable checks all that a handle's number tells.
func (a *args) usable(h handle, want kind) bool {
	switch k := kindOf(h); {
	case k < meshKind || k > holdKind:
		a.fail(errBadHandle, "the %v is %#x, which is not a handle", want, uint64(h))
	case k != want:
		a.fail(errBadHandle, "the %v is %#x, which is a handle of the kind %v", want, uint64(h), k)
	case k < endpointKind && inCallback():
		a.fail(ep.ErrOutOfOrder, "a callback cannot use a %v: do that after the call that it came from", k)
	default:
		return true
	}
	return false
}

// find returns the object of a handle, or else nil.
func find[T any](a *args, h handle, k kind) *T {
	if !a.usable(h, k) {
		return nil
	}
	table.Lock()
	defer table.Unlock()
	switch s := slotOf(h); {
	case s != nil:
		return s.object.(*T)
	case k == stepKind:
		a.fail(ep.ErrOutOfOrder, "the step has ended")
	default:
		a.fail(channels.ErrClosed, "the %v has been closed", k)
	}
	return nil
}

// optional is find for a handle that may be 0.
func optional[T any](a *args, h handle, k kind) *T {
	if h == 0 {
		return nil
	}
	return find[T](a, h, k)
}

func closeObject(object any) error {
	if c, ok := object.(interface{ close() error }); ok {
		return c.close()
	}
	return nil
}

func closeHandle(h handle) error {
	object := removeHandle(h)
	err := closeObject(object)
	if k := kindOf(h); object != nil && (k == meshKind || k == groupKind || k == endpointKind) {
		for _, child := range childrenOf(h) {
			err = errors.Join(err, closeHandle(child))
		}
	}
	return err
}

//export goClose
func goClose(h handle) C.int {
	return call(func() error {
		switch k := kindOf(h); {
		case h == 0:
			return nil
		case k < meshKind || k > holdKind:
			return explain(errBadHandle, "%#x is not a handle", uint64(h))
		case k == stepKind:
			return explain(errBadHandle, "a step cannot be closed: combine, abandon or discard it")
		case k == placementKind:
			return nil // it lasts as long as its group
		case k <= endpointKind && inCallback():
			return explain(ep.ErrOutOfOrder, "a callback cannot close a %v: do that after the call that it came from", k)
		}
		return closeHandle(h)
	})
}

// shared is something that is freed when the last of its users lets go. It starts with one.
type shared struct {
	released atomic.Int64 // less those that were acquired
	free     func() error
}

// acquire fails if it has been freed.
func (s *shared) acquire() bool {
	for n := s.released.Load(); n < 1; n = s.released.Load() {
		if s.released.CompareAndSwap(n, n-1) {
			return true
		}
	}
	return false
}

func (s *shared) release() error {
	if s.released.Add(1) == 1 {
		return s.free()
	}
	return nil
}

type hold struct{ memory *shared }

func (h hold) close() error { return h.memory.release() }

//export goHold
func goHold(owner handle, to *handle) C.int {
	return call(func() error {
		var a args
		to = result(&a, "hold", to)
		var memory *shared
		if kindOf(owner) == regionKind {
			if r := find[region](&a, owner, regionKind); r != nil {
				memory = &r.memory
			}
		} else if g := a.group(owner); g != nil {
			memory = &g.memory
		}
		if a.err != nil {
			return a.err
		}
		if !memory.acquire() {
			return explain(channels.ErrClosed, "the %v has been closed", kindOf(owner))
		}
		return publish(to, holdKind, 0, hold{memory})
	})
}
