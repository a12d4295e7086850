//go:build cudasim

package sim

import "C"

import "time"

type event struct {
	owner
	timed bool
	mark  mark
	time  time.Time
	point point // if it was last recorded in a capture
}

func onEvent(handle uintptr, body func(*event) result) result {
	return inContext(func(*context) result {
		if e := lookup[event](handle); e != nil {
			return body(e)
		}
		return errInvalidHandle
	})
}

//export cuEventCreate
func cuEventCreate(handle *uintptr, flags uint32) result {
	const disableTiming = 2
	return inContext(func(c *context) result {
		if flags&^disableTiming != 0 {
			return errNotSupported
		}
		*handle = newHandle(&event{owner: owner{c}, timed: flags == 0})
		return success
	})
}

//export cuEventDestroy_v2
func cuEventDestroy_v2(handle uintptr) result {
	return onEvent(handle, func(*event) result {
		delete(handles, handle)
		return success
	})
}

//export cuEventRecord
func cuEventRecord(handle, streamHandle uintptr) result {
	return onStream(streamHandle, func(s *stream) result {
		switch e := lookup[event](handle); {
		case e == nil || !e.belongsTo(s.context):
			return errInvalidHandle
		case s.capture == nil:
			s.enqueue(op{kind: opRecord, event: e})
			e.mark, e.point = s.mark(), point{}
		case s.capture.invalid:
			return errCaptureInvalidated
		default:
			e.mark, e.point = mark{}, s.capture.point(s.branch)
		}
		return success
	})
}

//export cuStreamWaitEvent
func cuStreamWaitEvent(streamHandle, handle uintptr, flags uint32) result {
	return onStream(streamHandle, func(s *stream) result {
		switch e := lookup[event](handle); {
		case e == nil:
			return errInvalidHandle
		case flags != 0:
			return errNotSupported
		case e.point.capture != nil:
			return s.follow(e.point)
		case e.mark.stream == nil:
		case s.capture != nil:
			s.capture.invalid = true
			return errCaptureIsolation
		default:
			s.enqueue(op{kind: opWait, after: e.mark})
		}
		return success
	})
}

// observable refuses an event that stands for captured work, which never runs as such.
func (e *event) observable() result {
	switch k := e.point.capture; {
	case k == nil:
		return success
	case k.ended:
		return errInvalidValue
	default:
		k.invalid = true
		return errCapturedEvent
	}
}

func observeEvent(handle uintptr, observe func(mark) result) result {
	return onEvent(handle, func(e *event) result {
		if r := e.observable(); r != success {
			return r
		}
		if disturbsCapture() {
			return errCaptureUnsupported
		}
		return observe(e.mark)
	})
}

//export cuEventSynchronize
func cuEventSynchronize(handle uintptr) result { return observeEvent(handle, mark.wait) }

//export cuEventQuery
func cuEventQuery(handle uintptr) result { return observeEvent(handle, mark.query) }

//export cuEventElapsedTime
func cuEventElapsedTime(milliseconds *float32, startHandle, endHandle uintptr) result {
	return onEvent(startHandle, func(start *event) result {
		end := lookup[event](endHandle)
		if end == nil || !end.belongsTo(start.context) {
			return errInvalidHandle
		}
		for _, e := range [...]*event{start, end} {
			switch r := e.observable(); {
			case r != success:
				return r
			case !e.timed || e.mark.stream == nil:
				return errInvalidHandle
			case !e.mark.done():
				return errNotReady
			}
		}
		*milliseconds = float32(end.time.Sub(start.time).Seconds() * 1000)
		return success
	})
}
