package ep_test

import (
	"errors"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/ep"
)

// allocations counts, by function, what this module's own code has allocated while the rate was 1.
// What the simulator takes to stand in for a driver is left out.
func allocations() map[string]int64 {
	for range 3 { // the profile lags by up to two collections
		runtime.GC()
	}
	n, _ := runtime.MemProfile(nil, true)
	records := make([]runtime.MemProfileRecord, 2*n+100)
	n, _ = runtime.MemProfile(records, true)
	counts := map[string]int64{}
	for _, record := range records[:n] {
		for frames, more := runtime.CallersFrames(record.Stack()), true; more; {
			var frame runtime.Frame
			frame, more = frames.Next()
			name, ours := strings.CutPrefix(frame.Function, "github.com/epmesh/epmesh/")
			if !ours {
				continue
			}
			if !strings.HasPrefix(name, "internal/sim") && !strings.HasPrefix(name, "ep_test") {
				counts[name] += record.AllocObjects
			}
			break
		}
	}
	return counts
}

func TestASteadyStepAllocatesNothing(t *testing.T) {
	if raced {
		t.Skip("the race detector moves the buffers of system calls to the heap")
	}
	onBackends(t, []string{"cpu/", "device/inproc", "host/tcp", "device/direct"}, func(t *testing.T, b backend) {
		for _, config := range []ep.Config{{Wire: ep.FP8}, {Combine: ep.Local, Layout: ep.Batched}} {
			config.Experts, config.TopK, config.Hidden, config.MaxTokens = 4, 2, 16, 2
			c := start(t, b, config, 2)
			l, flights := c.layer(), make([]*flight, 2)
			l.inputs[0].add = addTensor
			long, streams := c.layerOf(5, 3), make([]func() error, 2)
			if config.Layout == ep.Batched {
				long.slab = long.rows()
			}
			c.each(func(r *rank) { flights[r.number], streams[r.number] = r.newFlight(l), bareStream(r.streamed(long, 0)) })
			run := func(steps int) {
				c.each(func(r *rank) {
					for step := range steps {
						require.NoError(r, bareStep(flights[r.number], step%2 == 0))
						require.NoError(r, streams[r.number]())
					}
				})
			}
			steps := 200
			if b.onGPU() && simulated {
				steps = 8
			}
			run(steps)

			before, rate := allocations(), runtime.MemProfileRate
			runtime.MemProfileRate = 1
			run(steps)
			after := allocations()
			runtime.MemProfileRate = rate
			for function, count := range after {
				// The runtime makes a timer for a goroutine's first sleep, and a queue may yet grow once.
				require.Less(t, count-before[function], int64(steps/2), "allocations in %s", function)
			}
			c.close()
		}
	})
}

// bareStream returns a function that takes a flight's three calls again.
func bareStream(f *flight) func() error {
	back, routing, delivery := f.returning(), f.routing(0), f.delivery()
	routing.Memory = f.blank(ep.U8, 0, f.group.RoutesBytes(f.input.tokens))
	return func() error {
		routes, err := f.group.Route(f.ctx, routing)
		return f.outcome(errors.Join(err, f.group.DispatchAlong(f.ctx, routes, delivery), f.group.CombineAlong(f.ctx, routes, back)))
	}
}

// bareStep makes every call of a step and checks nothing.
func bareStep(f *flight, split bool) (err error) {
	if split {
		if f.step, err = f.group.SendDispatch(f.batch); err == nil {
			err = f.step.Receive(f.ctx)
		}
	} else {
		f.step, err = f.group.Dispatch(f.ctx, f.batch)
	}
	f.look()
	if split {
		err = errors.Join(err, f.step.SetOut(f.step.Out()), f.step.SendCombine())
	}
	return errors.Join(err, f.outcome(f.combine()))
}
