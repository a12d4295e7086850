package cuda

import (
	"errors"
	"slices"

	"github.com/epmesh/epmesh/kernels"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

// Graph is captured work that can be run again and again.
type Graph struct {
	device  *Device
	handle  launcher.Graph
	replays *replays
}

// replays is what orders a graph's replays with the other steps of its areas.
type replays struct {
	done  launcher.Event
	areas []*areaOrder
}

// capture is a call of Capture in progress. Its lists are under the device's lock.
type capture struct {
	id     uint64
	stream uintptr
	event  launcher.Event // forks and joins the other streams
	others []uintptr
	steps  []capturedStep
}

type capturedStep struct {
	engine *engine
	area   int
	serial uint64
	begins bool // and otherwise it ends here
}

// Capture records what enqueue puts on a stream, and runs none of it. Once a group has had a step in the
// capture, its later steps are recorded too, whatever their streams.
//
// A step that enqueue starts and does not end can end in a later capture. If enqueue fails or panics, or the
// capture does, the steps that it has started are discarded, and the group is as it was.
func (d *Device) Capture(stream kernels.Stream, enqueue func() error) (graph *Graph, err error) {
	k, err := d.beginCapture(uintptr(stream))
	if err != nil {
		return nil, wrap(err)
	}
	succeeded := false
	defer func() { // also when enqueue panics
		var ending error
		graph, ending = d.endCapture(k, succeeded)
		err = errors.Join(err, wrap(ending))
	}()
	err = enqueue()
	succeeded = err == nil
	return nil, err
}

func (d *Device) beginCapture(stream uintptr) (k *capture, err error) {
	k = &capture{stream: stream}
	if k.event, err = d.context.CreateEvent(false); err != nil {
		return nil, err
	}
	if err := d.context.BeginCapture(stream, launcher.CaptureRelaxed); err != nil {
		return nil, errors.Join(err, d.context.DestroyEvent(k.event))
	}
	if k.id, err = d.context.CaptureID(stream); err != nil {
		_, ending := d.endCapture(k, false)
		return nil, errors.Join(err, ending)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.captures = append(d.captures, k)
	return k, nil
}

func (d *Device) endCapture(k *capture, keep bool) (*Graph, error) {
	d.mu.Lock()
	d.captures = slices.DeleteFunc(d.captures, func(other *capture) bool { return other == k })
	d.mu.Unlock()

	var err error
	for _, other := range k.others {
		err = errors.Join(err, d.link(k.event, other, k.stream))
	}
	handle, ending := d.context.EndCapture(k.stream)
	g := &Graph{device: d, handle: handle, replays: &replays{done: k.event}}
	if err = errors.Join(err, ending); err == nil && keep {
		for _, s := range k.steps {
			if area := &s.engine.order[s.area]; !slices.Contains(g.replays.areas, area) {
				g.replays.areas = append(g.replays.areas, area)
			}
		}
		return g, nil
	}

	for _, s := range k.steps {
		if s.begins {
			s.engine.discard(s.area, s.serial)
		}
	}
	if handle != 0 {
		err = errors.Join(err, d.context.DestroyGraph(handle))
	}
	return nil, errors.Join(err, d.context.DestroyEvent(k.event))
}

// link makes what comes next on one stream follow what is now on another.
func (d *Device) link(event launcher.Event, from, to uintptr) error {
	if err := d.context.RecordEvent(event, from); err != nil {
		return err
	}
	return d.context.WaitEvent(to, event)
}

// joinCapture draws a stream into the capture in which a group has had a step, and returns its id, or 0 for none.
func (d *Device) joinCapture(e *engine, stream uintptr) (uint64, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	k := d.captureOf(e)
	if k == nil {
		return 0, nil
	}
	k.others = append(k.others, stream)
	return k.id, d.link(k.event, k.stream, stream)
}

// captureOf returns the capture in which a group has had a step, or nil. The device must be locked.
func (d *Device) captureOf(e *engine) *capture {
	for _, k := range d.captures {
		if slices.ContainsFunc(k.steps, func(s capturedStep) bool { return s.engine == e }) {
			return k
		}
	}
	return nil
}

// noteCaptured does nothing in a capture that another library has begun.
func (d *Device) noteCaptured(id uint64, step capturedStep) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, k := range d.captures {
		if k.id == id {
			k.steps = append(k.steps, step)
		}
	}
}

// Launch enqueues one replay, after the earlier steps of its groups on any stream.
// The groups and the memory that it uses must still be there.
func (g *Graph) Launch(stream kernels.Stream) error {
	if g.handle == 0 {
		return errors.New("cuda: the graph is closed")
	}
	context, r := g.device.context, g.replays
	for _, area := range r.areas {
		if err := area.follow(context, uintptr(stream), r.done); err != nil { // CUDA orders one graph's replays
			return wrap(err)
		}
	}
	if err := context.LaunchGraph(g.handle, uintptr(stream)); err != nil || len(r.areas) == 0 {
		return wrap(err)
	}
	for _, area := range r.areas {
		area.last.Store(uintptr(r.done))
	}
	return wrap(context.RecordEvent(r.done, uintptr(stream)))
}

// Close releases the graph. Replays already enqueued still run. Calling it again does nothing.
func (g *Graph) Close() error {
	if g.handle == 0 {
		return nil
	}
	d := g.device
	err := d.context.DestroyGraph(g.handle)
	g.handle = 0

	d.mu.Lock()
	defer d.mu.Unlock()
	d.spent = slices.DeleteFunc(append(d.spent, g.replays), func(r *replays) bool {
		needed := slices.ContainsFunc(r.areas, func(a *areaOrder) bool { return a.last.Load() == uintptr(r.done) })
		if !needed {
			err = errors.Join(err, d.context.DestroyEvent(r.done))
		}
		return !needed
	})
	return wrap(err)
}
