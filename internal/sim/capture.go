//go:build cudasim

package sim

import "C"

import (
	"maps"
	"slices"
)

const (
	captureGlobal = iota
	captureThreadLocal
	captureRelaxed
)

// A capture records a branch of ops for the stream that began it, and one for each that joins through an event.
type capture struct {
	owner
	mode           uint32
	id, thread     uint64
	branches       []*branch
	invalid, ended bool
}

type branch struct {
	stream *stream
	ops    []op
	seen   map[int]int // how much work of each branch, waits aside, comes before this branch's next op
}

// A point is the place in a capture that an event stands for.
type point struct {
	capture       *capture
	branch, count int
	seen          map[int]int
}

var (
	captures    []*capture
	lastCapture uint64
)

func (k *capture) admit(s *stream) {
	s.capture, s.branch = k, len(k.branches)
	k.branches = append(k.branches, &branch{stream: s, seen: map[int]int{}})
}

func (k *capture) record(index int, o op) result {
	if k.invalid {
		return errCaptureInvalidated
	}
	l := k.branches[index]
	o.bytes = slices.Clone(o.bytes)
	if l.ops = append(l.ops, o); o.kind != opWait {
		l.seen[index]++
	}
	return success
}

func (k *capture) point(index int) point {
	return point{k, index, len(k.branches[index].ops), maps.Clone(k.branches[index].seen)}
}

func (k *capture) end() {
	k.ended = true
	for _, l := range k.branches {
		l.stream.capture = nil
	}
	captures = slices.DeleteFunc(captures, func(other *capture) bool { return other == k })
}

// follow makes the stream's next ops wait for a captured point, drawing the stream into that capture.
func (s *stream) follow(p point) result {
	k := p.capture
	switch {
	case k.ended:
		return errInvalidValue
	case s == s.context.streams[0] || !k.belongsTo(s.context):
		k.invalid = true
		return errCaptureUnsupported
	case s.capture == nil:
		k.admit(s)
	case s.capture != k:
		k.invalid, s.capture.invalid = true, true
		return errCaptureMerge
	}
	seen := k.branches[s.branch].seen
	for index, work := range p.seen {
		seen[index] = max(seen[index], work)
	}
	return k.record(s.branch, op{kind: opWait, branch: p.branch, after: mark{count: uint64(p.count)}})
}

func (s *stream) refuseCapture() result {
	s.capture.invalid = true
	return errCaptureUnsupported
}

// invalidate ruins the captures that conflict, and reports whether there were any.
func invalidate(conflicts func(*capture) bool) (found bool) {
	for _, k := range captures {
		if conflicts(k) {
			k.invalid, found = true, true
		}
	}
	return found
}

// disturbsCapture applies the rules of cuThreadExchangeStreamCaptureMode to a "potentially unsafe" call.
func disturbsCapture() bool {
	if len(captures) == 0 {
		return false
	}
	t := thisThread()
	return t.captureMode != captureRelaxed && invalidate(func(k *capture) bool {
		if k.thread == t.id {
			return k.mode != captureRelaxed
		}
		return k.mode == captureGlobal && t.captureMode == captureGlobal
	})
}

// outsideCapture runs the body of an entry point that a capture may forbid.
func outsideCapture(body func(*context) result) result {
	return inContext(func(c *context) result {
		if disturbsCapture() {
			return errCaptureUnsupported
		}
		return body(c)
	})
}

//export cuThreadExchangeStreamCaptureMode
func cuThreadExchangeStreamCaptureMode(mode *uint32) result {
	if *mode > captureRelaxed {
		return errInvalidValue
	}
	t := thisThread()
	*mode, t.captureMode = t.captureMode, *mode
	return success
}

//export cuStreamBeginCapture_v2
func cuStreamBeginCapture_v2(handle uintptr, mode uint32) result {
	return onStream(handle, func(s *stream) result {
		switch {
		case mode > captureRelaxed:
			return errInvalidValue
		case s == s.context.streams[0]:
			return errCaptureUnsupported
		case s.capture != nil:
			return errIllegalState
		}
		lastCapture++
		k := &capture{id: lastCapture, owner: s.owner, mode: mode, thread: thisThread().id}
		k.admit(s)
		captures = append(captures, k)
		return success
	})
}

//export cuStreamEndCapture
func cuStreamEndCapture(handle uintptr, graphHandle *uintptr) result {
	*graphHandle = 0
	return onStream(handle, func(s *stream) result {
		k := s.capture
		switch {
		case k == nil:
			return errIllegalState
		case s.branch != 0:
			k.invalid = true
			return errCaptureUnmatched
		}
		k.end()
		switch {
		case k.mode != captureRelaxed && k.thread != thisThread().id:
			return errCaptureWrongThread
		case k.invalid:
			return errCaptureInvalidated
		}
		g := &graph{owner: k.owner}
		for index, l := range k.branches {
			if k.branches[0].seen[index] < l.seen[index] {
				return errCaptureUnjoined
			}
			g.branches = append(g.branches, l.ops)
		}
		*graphHandle = newHandle(g)
		return success
	})
}

//export cuStreamGetCaptureInfo_v2
func cuStreamGetCaptureInfo_v2(handle uintptr, status *uint32, id *uint64, graph, nodes, nodeCount *uintptr) result {
	const none, active, invalidated = 0, 1, 2
	if graph != nil || nodes != nil || nodeCount != nil {
		return errNotSupported
	}
	return anyStream(handle, func(_ *context, s *stream) result {
		switch {
		case s.capture == nil:
			*status = none
		case s.capture.invalid:
			*status = invalidated
		default:
			*status, *id = active, s.capture.id
		}
		return success
	})
}
