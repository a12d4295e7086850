package harness

import (
	"time"

	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

// leadInNodes makes the lead-in last over 200 µs, at the 1 to 2 µs that a GPU takes for each node of a chain.
const leadInNodes = 256

// Stopwatch times the work on a GPU's stream with events.
//
// An idle GPU records an event at once, and then waits for the host to enqueue the work, which would count
// as the work's time. So each measurement begins with a lead-in: a graph of tiny fills, one after the other,
// that keeps the stream busy meanwhile and leaves the caches as they are.
type Stopwatch struct {
	device  *Device
	leadIn  func() error
	leadIns int
	events  []launcher.Event
	spans   []time.Duration
}

// NewStopwatch returns a stopwatch for up to the given number of consecutive spans, which begin after as many
// lead-ins as the host needs to enqueue them. The device must be a GPU.
func (d *Device) NewStopwatch(spans, leadIns int) (*Stopwatch, error) {
	w := &Stopwatch{device: d, leadIns: leadIns, spans: make([]time.Duration, spans)}
	for range spans + 1 {
		event, err := d.Context.CreateEvent(true)
		if err != nil {
			return nil, err
		}
		d.own(func() { _ = d.Context.DestroyEvent(event) })
		w.events = append(w.events, event)
	}
	word, err := d.Alloc(4)
	if err != nil {
		return nil, err
	}
	w.leadIn, err = d.Capture(func() (err error) {
		for i := 0; i < leadInNodes && err == nil; i++ {
			err = d.Fill(word, byte(i))
		}
		return err
	})
	return w, err
}

// Time calls each function to enqueue its work, waits for it all, and returns the device's time for each,
// valid until the next call. It reports late if the clock started before the host had enqueued everything,
// in which case the times may include the host's. What untimed enqueues, unless it is nil, comes just before.
func (w *Stopwatch) Time(untimed func() error, enqueue ...func() error) (spans []time.Duration, late bool, err error) {
	gpu, stream := w.device.Context, uintptr(w.device.Stream)
	for range w.leadIns {
		if err := w.leadIn(); err != nil {
			return nil, false, err
		}
	}
	if untimed != nil {
		if err := untimed(); err != nil {
			return nil, false, err
		}
	}
	if err := gpu.RecordEvent(w.events[0], stream); err != nil {
		return nil, false, err
	}
	for i, work := range enqueue {
		if err := work(); err != nil {
			return nil, false, err
		}
		if err := gpu.RecordEvent(w.events[i+1], stream); err != nil {
			return nil, false, err
		}
	}
	if late, err = gpu.QueryEvent(w.events[0]); err == nil {
		err = w.device.Synchronize()
	}
	for i := 0; i < len(enqueue) && err == nil; i++ {
		w.spans[i], err = gpu.Elapsed(w.events[i], w.events[i+1])
	}
	return w.spans[:len(enqueue)], late, err
}
