//go:build cgo

package ep_test

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/kernels/cuda"
)

var graphBackends = []string{"grid/inproc", "device/inproc", "device/tcp", "host/copy"}

// recording is a graph on each member, whose experts return their rows unchanged.
type recording struct {
	c       *cluster
	tokens  []int // of each step
	vary    func(*layer)
	graphs  []*cuda.Graph
	flights [][]*flight // by rank and step
}

// record captures one step for each of the numbers of tokens. With overlap, two are in flight at a time.
// The layers pass through vary, if it is set.
func record(c *cluster, overlap bool, vary func(*layer), tokens ...int) *recording {
	c.t.Helper()
	rec := &recording{c: c, tokens: tokens, vary: vary, graphs: make([]*cuda.Graph, c.maxRanks), flights: make([][]*flight, c.maxRanks)}
	layers := rec.layers()
	c.each(func(r *rank) {
		var flights []*flight
		for _, l := range layers {
			flights = append(flights, r.newFlight(l))
		}
		graph, err := r.cuda().Capture(r.stream, func() (err error) {
			for i, f := range flights {
				var refused error
				f.step, refused = r.group.Dispatch(r.ctx, f.batch)
				f.look()
				err = errors.Join(err, refused, f.step.SetOut(f.in))
				if !overlap {
					err = errors.Join(err, f.combine())
				} else if i%2 == 1 {
					err = errors.Join(err, flights[i-1].combine(), f.combine())
				}
			}
			return err
		})
		require.NoError(r, err)
		rec.graphs[r.number], rec.flights[r.number] = graph, flights
	})
	c.t.Cleanup(func() {
		for _, graph := range rec.graphs {
			if graph != nil {
				require.NoError(c.t, graph.Close())
			}
		}
	})
	return rec
}

func (rec *recording) layers() (layers []*layer) {
	for step, n := range rec.tokens {
		tokens := make([]int, rec.c.maxRanks)
		for rank := range tokens {
			tokens[rank] = n
		}
		l := rec.c.layerOf(tokens...)
		l.tag = uint64(step) // a graph keeps its tags
		for expert := range l.gains {
			l.gains[expert] = 1
		}
		if rec.vary != nil {
			rec.vary(l)
		}
		layers = append(layers, l)
	}
	return layers
}

// launch replays a rank's graph on new tokens, and checks the results and the last step's rows.
func (rec *recording) launch(r *rank, layers []*layer, times int) error {
	flights := rec.flights[r.number]
	for i, f := range flights {
		f.load(layers[i])
	}
	for range times {
		require.NoError(r, rec.graphs[r.number].Launch(r.stream))
	}
	err := r.outcome(nil)
	for _, f := range flights {
		f.checkResult(err)
	}
	flights[len(flights)-1].checkRows(func(int, int, []byte, []byte) {})
	return err
}

func (rec *recording) replay(times int) {
	rec.c.t.Helper()
	layers := rec.layers()
	rec.c.each(func(r *rank) { require.NoError(r, rec.launch(r, layers, times)) })
}

func TestGraphsOfAnyLengthAndSizeMixWithEagerSteps(t *testing.T) {
	onBackends(t, graphBackends, func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		one, two, three := record(c, false, nil, 6), record(c, true, nil, 1, 4), record(c, false, nil, 3, 0, 2)
		steps := uint64(0)
		for i, rec := range []*recording{one, one, three, two, one, two, three} {
			times := 1 + i/6
			rec.replay(times)
			c.rounds(i % 2)
			steps += uint64(times*len(rec.tokens) + i%2)
		}
		c.each(func(r *rank) {
			stats, err := r.group.Stats()
			require.NoError(r, err)
			require.Equal(r, steps, stats.Steps, "a capture takes no step, and a replay does")
		})
	})
}

func TestAGraphReplaysAfterTheHostThreadHasGoneIdle(t *testing.T) {
	onBackends(t, []string{"device/tcp", "host/copy", "host/rma"}, func(t *testing.T, b backend) {
		rec := record(start(t, b, small, 2), false, nil, 3)
		for range 2 {
			time.Sleep(150 * time.Millisecond)
			rec.replay(1)
		}
	})
}

func TestOneGraphServesAnyNumberOfValidTokens(t *testing.T) {
	onBackends(t, mainGPUs, func(t *testing.T, b backend) {
		valid := 2
		rec := record(start(t, b, small, 2), false, func(l *layer) {
			for rank := range l.inputs {
				in := &l.inputs[rank]
				in.tokens, in.spare = valid, in.tokens-valid
			}
		}, 6)
		for _, valid = range []int{6, 0, 3} {
			rec.replay(1)
		}
	})
}

func TestAGraphFollowsAChangeOfPlacement(t *testing.T) {
	onBackends(t, graphBackends, func(t *testing.T, b backend) {
		config := small
		config.MaxLocalExperts, config.Combine = config.Experts, ep.Local
		c := start(t, b, config, 2)
		var table ep.Table
		rec := record(c, false, func(l *layer) { l.table = table }, 5)
		for _, table = range []ep.Table{
			ep.SpreadTable(8, []int{1}, 1), ep.SpreadTable(8, c.members, 2), {{1}, {0}, {0, 1}, {0}, {0}, {1}, {0}, {0}},
		} {
			c.place(table)
			rec.replay(1)
		}
	})
}

func TestAGraphOutlivesChangesOfMembership(t *testing.T) {
	onBackends(t, graphBackends, func(t *testing.T, b backend) {
		c := newCluster(t, b, roomy, 3)
		c.open(0, 1)
		rec := record(c, false, nil, 4)
		rec.replay(1)

		// The newcomer is on the CPU, which reads only host memory, and takes its steps eagerly.
		c.backend.devices = nil
		c.admit(2)
		step := func(check func(*rank, error)) {
			layers := rec.layers()
			c.each(func(r *rank) {
				if r.gpu == nil {
					check(r, r.attempt(layers[0]))
				} else {
					check(r, rec.launch(r, layers, 1))
				}
			})
		}
		step(func(r *rank, err error) { require.NoError(r, err) })

		c.on([]int{1}, func(r *rank) { require.NoError(r, r.mesh.Close()) })
		c.members = []int{0, 2}
		c.place(ep.SpreadTable(small.Experts, c.members, 1))
		rec.vary = func(l *layer) { l.troubled = true }
		step(func(r *rank, err error) { r.requireLoss(err, channels.ErrGone, 1) })
		rec.vary = nil
		step(func(r *rank, err error) { require.NoError(r, err) })
	})
}

func TestAPanicEndsACapture(t *testing.T) {
	onBackends(t, []string{"device/inproc"}, func(t *testing.T, b backend) {
		c := start(t, b, small, 1)
		r := c.ranks[0]
		require.Panics(t, func() { _, _ = r.cuda().Capture(r.stream, func() error { panic("in the experts") }) })
		c.rounds(1)
	})
}

// A replay reads its routing when it runs, so one graph serves any batch within its bounds.
func TestAStreamCanBeCaptured(t *testing.T) {
	const most = 7
	onBackends(t, graphBackends, func(t *testing.T, b backend) {
		c := startStreaming(t, b, chunked, 2)
		layerOf := func(tokens ...int) *layer {
			l := c.layerOf(tokens...)
			for expert := range l.gains {
				l.gains[expert] = 1
			}
			l.inputs[0].spare, l.inputs[1].spare = most-tokens[0], most-tokens[1]
			return l
		}
		first, flights, graphs := layerOf(1, 1), make([]*flight, 2), make([]*cuda.Graph, 2)
		c.each(func(r *rank) {
			f := r.newFlight(first)
			routing, delivery := f.routing(most), f.delivery()
			var err error
			graphs[r.number], err = r.cuda().Capture(r.stream, func() (err error) {
				unbounded := routing
				unbounded.MostTokens = 0
				_, err = r.group.Route(r.ctx, unbounded)
				require.ErrorContains(r, err, "set MostTokens")
				f.routes, err = r.group.Route(r.ctx, routing)
				back := ep.Return{Outputs: delivery.In, Y: f.y, Stream: r.stream}
				return errors.Join(err, r.group.DispatchAlong(r.ctx, f.routes, delivery), r.group.CombineAlong(r.ctx, f.routes, back))
			})
			require.NoError(r, err)
			f.counts, f.offsets, flights[r.number] = f.routes.Counts(), f.routes.Offsets(), f
		})
		for _, l := range []*layer{layerOf(most, 2), layerOf(0, 5), layerOf(most, most)} {
			c.each(func(r *rank) {
				f := flights[r.number]
				f.load(l)
				require.NoError(r, r.outcome(graphs[r.number].Launch(r.stream)))
				f.checkRows(func(int, int, []byte, []byte) {})
				f.checkResult(nil)
			})
		}
		require.NoError(t, errors.Join(graphs[0].Close(), graphs[1].Close()))
	})
}
