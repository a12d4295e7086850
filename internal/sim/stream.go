//go:build cudasim

package sim

import "C"

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/epmesh/epmesh/internal/sim/ptx"
)

type opKind int

const (
	opKernel opKind = iota
	opCopy
	opFill
	opRecord
	opWait
)

// An op is one piece of work on a stream.
type op struct {
	kind  opKind
	bytes []byte // a kernel's parameters, or the staged source of a copy

	function        *function
	blocks, threads int

	dst, src place
	size     uint64
	value    byte

	event  *event
	after  mark
	branch int // in a graph, the branch that after counts in
}

// A stream runs its ops in order on a goroutine of its own, which sleeps when there are none.
type stream struct {
	owner
	stop                *atomic.Bool
	ring                []op // op n is at n modulo its length
	enqueued, completed uint64
	changed             sync.Cond
	closed              bool

	capture *capture
	branch  int
}

// A mark stands for the first count ops of a stream.
type mark struct {
	stream *stream
	count  uint64
}

func (s *stream) mark() mark { return mark{s, s.enqueued} }

func (m mark) done() bool { return m.stream == nil || m.stream.completed >= m.count }

// wait returns the sticky error that the work left, if any.
func (m mark) wait() result {
	if m.stream == nil {
		return success
	}
	for !m.done() {
		m.stream.changed.Wait()
	}
	return m.stream.context.sticky
}

func (m mark) query() result {
	if !m.done() {
		return errNotReady
	}
	return m.wait()
}

func (c *context) newStream() *stream {
	s := &stream{owner: owner{c}, stop: c.stop, ring: make([]op, 8)}
	s.changed.L = &mu
	c.streams = append(c.streams, s)
	go s.serve()
	return s
}

func (s *stream) close() {
	s.closed = true
	s.changed.Broadcast()
}

func (s *stream) slot(n uint64) *op { return &s.ring[n%uint64(len(s.ring))] }

// enqueue copies o.bytes into a buffer that the stream reuses.
func (s *stream) enqueue(o op) {
	if old := s.ring; s.enqueued-s.completed == uint64(len(old)) {
		s.ring = make([]op, 2*len(old))
		for n := s.completed; n < s.enqueued; n++ {
			*s.slot(n) = old[n%uint64(len(old))]
		}
	}
	slot := s.slot(s.enqueued)
	o.bytes = append(slot.bytes[:0], o.bytes...)
	*slot = o
	s.enqueued++
	s.changed.Broadcast()
}

// submit enqueues o, or records it if the stream is capturing.
func (s *stream) submit(o op) result {
	if s.capture != nil {
		return s.capture.record(s.branch, o)
	}
	s.enqueue(o)
	return success
}

func (s *stream) serve() {
	mu.Lock()
	defer mu.Unlock()
	for !s.closed || s.completed < s.enqueued {
		if s.completed == s.enqueued {
			s.changed.Wait()
			continue
		}
		if !s.stop.Load() {
			s.execute(*s.slot(s.completed))
		}
		slot := s.slot(s.completed)
		*slot = op{bytes: slot.bytes}
		s.completed++
		s.changed.Broadcast()
	}
	c := s.context
	c.streams = slices.DeleteFunc(c.streams, func(other *stream) bool { return other == s })
}

func (s *stream) execute(o op) {
	var err error
	switch o.kind {
	case opWait:
		o.after.wait()
	case opRecord:
		if o.event.mark == (mark{s, s.completed + 1}) {
			o.event.time = time.Now()
		}
	case opKernel:
		err = s.runKernel(&o)
	default:
		if o.kind == opCopy && len(o.bytes) > 0 {
			o.src.pageable = o.bytes
		}
		counting.addTransfer(&o)
		mu.Unlock()
		err = o.transfer()
		mu.Lock()
	}
	if err != nil && !s.stop.Load() {
		s.context.fail(faultResult(err), err)
	}
}

func (s *stream) runKernel(o *op) error {
	if o.function.module.unloaded {
		return fmt.Errorf("a graph launched kernel %s after its module was unloaded", o.function.Name)
	}
	launch := ptx.Launch{
		Blocks:          o.blocks,
		Threads:         o.threads,
		Params:          o.bytes,
		Memory:          s.context,
		Multiprocessors: config.multiprocessors,
		Seed:            uint64(config.seed)*0x9e3779b97f4a7c15 + s.completed,
		Stop:            s.stop,
		ReleasePause:    s.context.device.traits.ReleasePause,
	}
	if c := counting; c != nil {
		launch.Meter = &ptx.Meter{Ranges: c.peers}
		defer c.addKernel(launch.Meter)
	}
	mu.Unlock()
	defer mu.Lock()
	if err := o.function.Run(launch); err != nil {
		return fmt.Errorf("simulated device %d, EPMESH_SIM_SEED=%d: %w", s.context.device.ordinal, config.seed, err)
	}
	return nil
}

func faultResult(err error) result {
	fault, ok := errors.AsType[*ptx.Fault](err)
	switch {
	case !ok || fault.Kind == ptx.OutOfBounds:
		return errIllegalAddress
	case fault.Kind == ptx.Misaligned:
		return errMisalignedAddress
	case fault.Kind == ptx.StepLimit:
		return errLaunchTimeout
	}
	return errLaunchFailed
}

// anyStream runs the body of an entry point that may name a stream of any context.
func anyStream(handle uintptr, body func(*context, *stream) result) result {
	const legacyStream = 1
	return inContext(func(c *context) result {
		if handle <= legacyStream {
			return body(c, c.streams[0])
		}
		if s := lookup[stream](handle); s != nil {
			return body(c, s)
		}
		return errInvalidHandle
	})
}

// onStream runs the body of an entry point that needs a stream of the current context.
func onStream(handle uintptr, body func(*stream) result) result {
	return anyStream(handle, func(c *context, s *stream) result {
		if !s.belongsTo(c) {
			return errInvalidHandle
		}
		return body(s)
	})
}

//export cuStreamCreate
func cuStreamCreate(handle *uintptr, flags uint32) result {
	const nonBlocking = 1
	return inContext(func(c *context) result {
		if flags != nonBlocking {
			return errNotSupported
		}
		*handle = newHandle(c.newStream())
		return success
	})
}

//export cuStreamDestroy_v2
func cuStreamDestroy_v2(handle uintptr) result {
	return inContext(func(*context) result {
		s := lookup[stream](handle)
		if s == nil {
			return errInvalidHandle
		}
		if k := s.capture; k != nil {
			if k.invalid = true; s.branch == 0 {
				k.end()
			}
		}
		delete(handles, handle)
		s.close()
		return success
	})
}

func observeStream(handle uintptr, observe func(mark) result) result {
	return anyStream(handle, func(_ *context, s *stream) result {
		if s.capture != nil {
			return s.refuseCapture()
		}
		if disturbsCapture() {
			return errCaptureUnsupported
		}
		return observe(s.mark())
	})
}

//export cuStreamSynchronize
func cuStreamSynchronize(handle uintptr) result { return observeStream(handle, mark.wait) }

//export cuStreamQuery
func cuStreamQuery(handle uintptr) result { return observeStream(handle, mark.query) }
