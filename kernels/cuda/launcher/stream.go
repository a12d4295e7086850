package launcher

// #include "calls.h"
import "C"

import "time"

// CreateStream returns a stream that does not synchronise with the default stream.
func (c *Context) CreateStream() (uintptr, error) {
	r := C.ep_stream_create(c.scope)
	return uintptr(r.value), c.check(r.status)
}

// DestroyStream releases a stream. Work already on it still runs.
func (c *Context) DestroyStream(stream uintptr) error {
	return c.check(C.ep_stream_destroy(c.scope, C.uintptr_t(stream)))
}

// SynchronizeStream waits for everything enqueued on stream.
func (c *Context) SynchronizeStream(stream uintptr) error {
	return c.check(C.ep_stream_synchronize(c.scope, C.uintptr_t(stream)))
}

// QueryStream reports, without waiting, whether everything enqueued on stream has finished.
func (c *Context) QueryStream(stream uintptr) (done bool, err error) {
	return c.ready(C.ep_stream_query(c.scope, C.uintptr_t(stream)))
}

// Event marks a point in a stream.
type Event uintptr

// CreateEvent returns an event. Only timed events work with Elapsed; the others are cheaper.
func (c *Context) CreateEvent(timed bool) (Event, error) {
	var flags C.uint
	if !timed {
		flags = C.EP_CU_EVENT_DISABLE_TIMING
	}
	r := C.ep_event_create(c.scope, flags)
	return Event(r.value), c.check(r.status)
}

// DestroyEvent releases an event.
func (c *Context) DestroyEvent(event Event) error {
	return c.check(C.ep_event_destroy(c.scope, C.uintptr_t(event)))
}

// RecordEvent makes event stand for the work now on stream.
func (c *Context) RecordEvent(event Event, stream uintptr) error {
	return c.check(C.ep_event_record(c.scope, C.uintptr_t(event), C.uintptr_t(stream)))
}

// SynchronizeEvent waits for the work that event stands for.
func (c *Context) SynchronizeEvent(event Event) error {
	return c.check(C.ep_event_synchronize(c.scope, C.uintptr_t(event)))
}

// QueryEvent reports, without waiting, whether the work that event stands for has finished.
func (c *Context) QueryEvent(event Event) (done bool, err error) {
	return c.ready(C.ep_event_query(c.scope, C.uintptr_t(event)))
}

// WaitEvent holds later work on stream until the work that event now stands for has finished.
func (c *Context) WaitEvent(stream uintptr, event Event) error {
	return c.check(C.ep_stream_wait(c.scope, C.uintptr_t(stream), C.uintptr_t(event)))
}

// Elapsed returns the device's time between two timed events that have both finished.
func (c *Context) Elapsed(start, end Event) (time.Duration, error) {
	r := C.ep_event_elapsed(c.scope, C.uintptr_t(start), C.uintptr_t(end))
	return time.Duration(float64(r.milliseconds) * float64(time.Millisecond)), c.check(r.status)
}

func (c *Context) ready(status C.ep_status) (bool, error) {
	if status.code == C.EP_CUDA_ERROR_NOT_READY {
		return false, nil
	}
	return status.code == 0, c.check(status)
}
