package cuda

import (
	"sync/atomic"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/wire"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

// areaOrder puts the steps of one area in order, whatever their streams. Events do that outside graphs and
// within one capture. Between replays there is only Graph.Launch to do it, since an event that a graph itself
// recorded or waited for would be a node of its own, and cut the chain of dependent launches.
type areaOrder struct {
	eager launcher.Event // ours, recorded after each step that is not captured
	last  atomic.Uintptr // the event after the area's latest work that runs: eager, or a graph's

	inCapture      launcher.Event // ours, recorded after each step that is captured
	capture        uint64         // in which that last happened
	capturedStream uintptr

	captured bool // the open step's dispatch is captured
}

func (e *engine) createEvents() (err error) {
	for i := range e.Areas {
		for _, event := range []*launcher.Event{&e.order[i].eager, &e.order[i].inCapture} {
			if *event, err = e.context.CreateEvent(false); err != nil {
				return err
			}
			e.onClose(func() error { return e.context.DestroyEvent(*event) })
		}
		e.onClose(func() error { e.order[i].last.Store(0); return nil })
	}
	return nil
}

// follow makes a stream wait for the area's latest work, unless that is the given event.
func (o *areaOrder) follow(context *launcher.Context, stream uintptr, unless launcher.Event) error {
	if last := launcher.Event(o.last.Load()); last != 0 && last != unless {
		return context.WaitEvent(stream, last)
	}
	return nil
}

func (e *engine) Begin(c *device.Call) error {
	o := &e.order[c.Area]
	id, err := e.context.CaptureID(c.Stream)
	if err == nil && id == 0 {
		id, err = e.device.joinCapture(e, c.Stream)
	}
	if o.captured = id != 0; err != nil {
		return err
	}
	for area := range e.Areas {
		// Calls along routes share their counts of chunks, whichever areas they take.
		if err == nil && (area == c.Area || c.Layout.Variant.Along != wire.Step) {
			err = e.followArea(area, c, id)
		}
	}
	return err
}

// followArea orders a call after an area's last, in the capture of the given id or else eagerly.
func (e *engine) followArea(area int, c *device.Call, id uint64) error {
	o := &e.order[area]
	if id == 0 {
		return o.follow(e.context, c.Stream, 0)
	}
	e.device.noteCaptured(id, capturedStep{e, area, c.Serial, area == c.Area})
	if id == o.capture && c.Stream != o.capturedStream {
		return e.context.WaitEvent(c.Stream, o.inCapture)
	}
	return nil
}

func (e *engine) End(c *device.Call) error {
	o := &e.order[c.Area]
	id, err := e.context.CaptureID(c.Stream)
	switch {
	case err != nil:
		return err
	case id == 0:
		o.last.Store(uintptr(o.eager))
		return e.context.RecordEvent(o.eager, c.Stream)
	}
	e.device.noteCaptured(id, capturedStep{e, c.Area, c.Serial, false})
	o.capture, o.capturedStream = id, c.Stream
	return e.context.RecordEvent(o.inCapture, c.Stream)
}

// noteStream finds out whether a kernel that waits holds up all of the group's later ones.
func (e *engine) noteStream(c *device.Call) {
	if e.order[c.Area].captured || e.launched && c.Stream != e.lastStream {
		e.status.unordered.Store(true)
	}
	e.launched, e.lastStream = true, c.Stream
}

func (e *engine) Capturing(stream uintptr) (bool, error) {
	id, err := e.context.CaptureID(stream)
	e.device.mu.Lock()
	defer e.device.mu.Unlock()
	return id != 0 || e.device.captureOf(e) != nil, err
}

func (e *engine) Captured(area int) bool { return e.order[area].captured }
