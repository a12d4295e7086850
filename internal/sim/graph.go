//go:build cudasim

package sim

import "C"

type graph struct {
	owner
	branches [][]op
}

// An executable replays branch 0 on the stream that it is launched on, and the others on streams of its own.
type executable struct {
	graph
	starts []mark // where each branch of the replay being enqueued begins
	last   mark   // the end of the previous replay, which the next one waits for
}

//export cuGraphInstantiateWithFlags
func cuGraphInstantiateWithFlags(executableHandle *uintptr, handle uintptr, flags uint64) result {
	return inContext(func(*context) result {
		g := lookup[graph](handle)
		switch {
		case g == nil:
			return errInvalidValue
		case flags != 0:
			return errNotSupported
		}
		e := &executable{graph: *g, starts: make([]mark, len(g.branches))}
		for index := 1; index < len(g.branches); index++ {
			e.starts[index].stream = g.context.newStream()
		}
		*executableHandle = newHandle(e)
		return success
	})
}

//export cuGraphLaunch
func cuGraphLaunch(handle, streamHandle uintptr) result {
	return onStream(streamHandle, func(s *stream) result {
		e := lookup[executable](handle)
		switch {
		case e == nil || !e.belongsTo(s.context):
			return errInvalidValue
		case s.capture != nil:
			return s.refuseCapture()
		}
		s.enqueue(op{kind: opWait, after: e.last})
		e.starts[0] = s.mark()
		for index := 1; index < len(e.starts); index++ {
			e.starts[index] = e.starts[index].stream.mark()
		}
		for index, ops := range e.branches {
			for _, o := range ops {
				if o.kind == opWait {
					o.after = mark{e.starts[o.branch].stream, e.starts[o.branch].count + o.after.count}
				}
				e.starts[index].stream.enqueue(o)
			}
		}
		e.last = s.mark()
		return success
	})
}

//export cuGraphDestroy
func cuGraphDestroy(handle uintptr) result {
	return initialised(func() result {
		if lookup[graph](handle) == nil {
			return errInvalidValue
		}
		delete(handles, handle)
		return success
	})
}

//export cuGraphExecDestroy
func cuGraphExecDestroy(handle uintptr) result {
	return initialised(func() result {
		e := lookup[executable](handle)
		if e == nil {
			return errInvalidValue
		}
		for _, start := range e.starts[1:] {
			start.stream.close()
		}
		delete(handles, handle)
		return success
	})
}
