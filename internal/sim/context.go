//go:build cudasim

package sim

import "C"

import (
	"slices"
	"sync/atomic"
)

// A context is a device's primary context. Its handle outlives its contents.
type context struct {
	device     *device
	handle     uintptr
	references int
	streams    []*stream // the default stream first; destroyed ones stay until they drain

	sticky result
	fault  error
	stop   *atomic.Bool  // ends its kernels
	peers  atomic.Uint64 // the devices whose allocations it may use
}

// owner is embedded in whatever dies with its context.
type owner struct{ context *context }

func (o owner) belongsTo(c *context) bool { return o.context == c }

// inContext runs the body of an entry point that needs a current context in working order.
func inContext(body func(*context) result) result {
	t := thisThread()
	return initialised(func() result {
		if t.depth == 0 {
			return errInvalidContext
		}
		switch c := lookup[context](t.contexts[t.depth-1]); {
		case c.references == 0:
			return errContextIsDestroyed
		case c.sticky != success:
			return c.sticky
		default:
			return body(c)
		}
	})
}

func (c *context) work() (marks []mark) {
	for _, s := range c.streams {
		marks = append(marks, s.mark())
	}
	return marks
}

// synchronize waits for the work that is in the context now.
func (c *context) synchronize() result {
	for _, m := range c.work() {
		m.wait()
	}
	return c.sticky
}

func (c *context) fail(r result, fault error) {
	if !c.stop.Swap(true) {
		c.sticky, c.fault = r.because(fault), fault
	}
}

// destroy empties the context before it waits for anything, so that it can be retained again meanwhile.
func (c *context) destroy() {
	c.stop.Store(true)
	work := c.work()
	for _, s := range c.streams {
		s.close()
	}
	captures = slices.DeleteFunc(captures, func(k *capture) bool { return k.belongsTo(c) })
	for handle, object := range handles {
		if o, ok := object.(interface{ belongsTo(*context) bool }); ok && o.belongsTo(c) {
			delete(handles, handle)
		}
	}
	memory := space.detach(func(a *allocation) bool { return a.belongsTo(c) })
	for _, d := range devices {
		d.primary.peers.And(^c.device.bit())
	}
	c.peers.Store(0)
	c.streams, c.sticky, c.fault = nil, success, nil
	for _, m := range work {
		m.wait()
	}
	releaseAll(memory)
}

//export cuDevicePrimaryCtxRetain
func cuDevicePrimaryCtxRetain(handle *uintptr, ordinal int32) result {
	return onDevice(ordinal, func(d *device) result {
		c := d.primary
		if c.references++; c.references == 1 {
			c.stop = new(atomic.Bool)
			c.newStream()
		}
		*handle = c.handle
		return success
	})
}

//export cuDevicePrimaryCtxRelease_v2
func cuDevicePrimaryCtxRelease_v2(ordinal int32) result {
	return onDevice(ordinal, func(d *device) result {
		c := d.primary
		if c.references == 0 {
			return errInvalidContext
		}
		if c.references--; c.references == 0 {
			c.destroy()
		}
		return success
	})
}

//export cuCtxPushCurrent_v2
func cuCtxPushCurrent_v2(handle uintptr) result {
	t := thisThread()
	return initialised(func() result {
		switch {
		case lookup[context](handle) == nil:
			return errInvalidContext
		case t.depth == len(t.contexts):
			return errOutOfMemory
		}
		t.contexts[t.depth] = handle
		t.depth++
		return success
	})
}

//export cuCtxPopCurrent_v2
func cuCtxPopCurrent_v2(popped *uintptr) result {
	t := thisThread()
	if t.depth == 0 {
		return errInvalidContext
	}
	if t.depth--; popped != nil {
		*popped = t.contexts[t.depth]
	}
	return success
}

//export cuCtxGetCurrent
func cuCtxGetCurrent(handle *uintptr) result {
	t := thisThread()
	return initialised(func() result {
		if *handle = 0; t.depth > 0 {
			*handle = t.contexts[t.depth-1]
		}
		return success
	})
}

// cuCtxSetCurrent replaces the top of the thread's stack, or pops it for a null handle.
//
//export cuCtxSetCurrent
func cuCtxSetCurrent(handle uintptr) result {
	t := thisThread()
	return initialised(func() result {
		switch {
		case handle == 0:
			t.depth = max(t.depth, 1) - 1
		case lookup[context](handle) == nil:
			return errInvalidContext
		default:
			t.depth = max(t.depth, 1)
			t.contexts[t.depth-1] = handle
		}
		return success
	})
}

//export cuCtxSynchronize
func cuCtxSynchronize() result {
	return outsideCapture(func(c *context) result {
		if invalidate(func(k *capture) bool { return k.belongsTo(c) }) {
			return errCaptureUnsupported
		}
		return c.synchronize()
	})
}

//export cuCtxEnablePeerAccess
func cuCtxEnablePeerAccess(handle uintptr, flags uint32) result {
	return inContext(func(c *context) result {
		switch peer := lookup[context](handle); {
		case peer == nil || peer.references == 0:
			return errInvalidContext
		case flags != 0:
			return errInvalidValue
		case peer == c || !c.device.reaches(peer.device):
			return errPeerAccessUnsupported
		case c.peers.Or(peer.device.bit())&peer.device.bit() != 0:
			return errPeerAlreadyEnabled
		}
		return success
	})
}
