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
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

// secondStreams gives each member another stream.
func secondStreams(t *testing.T, c *cluster) []ep.Stream {
	streams := make([]ep.Stream, c.maxRanks)
	for _, number := range c.members {
		gpu := c.ranks[number].gpu
		stream, err := gpu.NewStream()
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, gpu.DestroyStream(stream)) })
		streams[number] = stream
	}
	return streams
}

// echoes puts new layers on every member, whose experts return their rows unchanged. It returns them by rank.
func echoes(c *cluster, steps int) [][]*flight {
	flights := make([][]*flight, c.maxRanks)
	for range steps {
		l := c.layer()
		for expert := range l.gains {
			l.gains[expert] = 1
		}
		c.each(func(r *rank) { flights[r.number] = append(flights[r.number], r.newFlight(l)) })
	}
	return flights
}

// echo enqueues a whole step on a stream, and waits for nothing.
func (f *flight) echo(stream ep.Stream) (err error) {
	f.batch.Stream = stream
	if f.step, err = f.group.Dispatch(f.ctx, f.batch); err != nil {
		return err
	}
	return errors.Join(f.step.BindOut(f.step.In()), f.combine())
}

func (r *rank) capture(stream ep.Stream, enqueue func() error) *cuda.Graph {
	graph, err := r.cuda().Capture(stream, enqueue)
	require.NoError(r, err)
	r.t.Cleanup(func() { require.NoError(r.t, graph.Close()) })
	return graph
}

// Rank 0 enqueues all its steps while the first still waits for rank 1, so only their order keeps them apart.
func TestConsecutiveStepsMayBeOnDifferentStreams(t *testing.T) {
	type enqueue func() error
	ways := map[string]func(r *rank, f []*flight, a, b ep.Stream) enqueue{
		"eager": func(_ *rank, f []*flight, a, b ep.Stream) enqueue {
			return func() error { return errors.Join(f[0].echo(a), f[1].echo(b), f[2].echo(a)) }
		},
		"in one capture": func(r *rank, f []*flight, a, b ep.Stream) enqueue {
			graph := r.capture(a, func() error { return errors.Join(f[0].echo(a), f[1].echo(b), f[2].echo(a)) })
			return func() error { return graph.Launch(a) }
		},
		"in a capture that ends on the other stream": func(r *rank, f []*flight, a, b ep.Stream) enqueue {
			graph := r.capture(a, func() error { return errors.Join(f[0].echo(a), f[1].echo(b), f[2].echo(b)) })
			return func() error { return graph.Launch(b) }
		},
		"graphs between eager steps": func(r *rank, f []*flight, a, b ep.Stream) enqueue {
			graph := r.capture(b, func() error { return f[1].echo(b) })
			return func() error { return errors.Join(f[0].echo(a), graph.Launch(b), graph.Close(), f[2].echo(a)) }
		},
		"graphs": func(r *rank, f []*flight, a, b ep.Stream) enqueue {
			first, second := r.capture(a, func() error { return f[0].echo(a) }), r.capture(a, func() error { return errors.Join(f[1].echo(a), f[2].echo(a)) })
			return func() error { return errors.Join(first.Launch(a), second.Launch(b)) }
		},
	}
	onBackends(t, graphBackends, func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		others := secondStreams(t, c)
		for name, prepare := range ways {
			flights, launches := echoes(c, 3), make([]enqueue, 2)
			c.each(func(r *rank) { launches[r.number] = prepare(r, flights[r.number], r.stream, others[r.number]) })
			require.NoError(t, launches[0](), name)
			time.Sleep(20 * time.Millisecond)
			require.NoError(t, launches[1](), name)
			c.each(func(r *rank) {
				require.NoError(r, r.gpu.Synchronize(others[r.number]), name)
				require.NoError(r, r.outcome(nil), name)
				for _, f := range flights[r.number] {
					f.checkResult(nil)
				}
			})
		}
	})
}

// A step holds one area while a long call takes the other. The short call after it finds the first area free.
func TestCallsAlongRoutesKeepTheirOrderInAnyArea(t *testing.T) {
	onBackends(t, []string{"grid/inproc", "host/copy"}, func(t *testing.T, b backend) {
		c := startStreaming(t, b, small, 2)
		streams, layers := secondStreams(t, c), []*layer{c.layerOf(40, 40), c.layerOf(2, 2)}
		flights, deliveries := make([][]*flight, 2), make([][]ep.Delivery, 2)
		c.each(func(r *rank) {
			for _, l := range layers {
				f := r.streamed(l, 0)
				flights[r.number], deliveries[r.number] = append(flights[r.number], f), append(deliveries[r.number], f.delivery())
			}
		})
		for _, r := range c.ranks { // rank 0 has enqueued all before rank 1 begins
			f, d, other := flights[r.number], deliveries[r.number], streams[r.number]
			step, err := r.group.Dispatch(c.ctx, ep.Batch{Stream: other})
			require.NoError(t, err)
			require.NoError(t, r.group.DispatchAlong(c.ctx, f[0].routes, d[0]))
			require.NoError(t, step.Combine(c.ctx, ep.Tensor{}))
			d[1].Stream = other
			require.NoError(t, r.group.DispatchAlong(c.ctx, f[1].routes, d[1]))
			time.Sleep(20 * time.Millisecond)
		}
		c.each(func(r *rank) {
			require.NoError(r, r.outcome(r.gpu.Synchronize(streams[r.number])))
			for _, f := range flights[r.number] {
				require.NoError(r, f.giveBack())
			}
		})
	})
}

func TestOnMovesTheRestOfAStepToAnotherStream(t *testing.T) {
	onBackends(t, graphBackends, func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		others, flights := secondStreams(t, c), echoes(c, 2)
		c.each(func(r *rank) {
			f := flights[r.number][0]
			require.NoError(r, f.do(sendDispatch, receiveDispatch)) // which synchronises the first stream
			f.step = f.step.On(others[r.number])
		})

		// The combine waits on the second stream for rank 1, and leaves the first one free.
		early, late := flights[0], flights[1]
		require.NoError(t, early[0].combine())
		require.NoError(t, early[0].gpu.Synchronize(early[0].stream))
		require.NoError(t, early[1].echo(early[1].stream))
		require.NoError(t, errors.Join(late[0].combine(), late[1].echo(late[1].stream)))
		c.each(func(r *rank) {
			require.NoError(r, r.outcome(nil)) // the later step has waited for the other stream
			flights[r.number][0].checkResult(nil)
			flights[r.number][1].checkResult(nil)
		})
	})
}

func TestACaptureThatFailsDiscardsItsSteps(t *testing.T) {
	onBackends(t, mainGPUs, func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		failure := errors.New("in the experts")
		for _, fail := range []func(*rank) error{
			func(*rank) error { return failure },
			func(*rank) error { panic(failure) },
			func(r *rank) error { _ = r.gpu.Synchronize(r.stream); return nil }, // which ruins a capture
		} {
			l := c.layer()
			c.on([]int{0}, func(r *rank) {
				f, err := r.newFlight(l), failure
				var steps [2]ep.Step
				func() {
					defer func() { _ = recover() }()
					_, err = r.cuda().Capture(r.stream, func() error {
						steps[0], _ = r.group.Dispatch(r.ctx, f.batch)
						steps[1], _ = r.group.SendDispatch(f.batch)
						return fail(r)
					})
				}()
				require.Error(r, err)
				for _, step := range steps {
					require.ErrorContains(r, step.Abandon(r.ctx), "a step that has ended")
				}
			})
			c.rounds(1)
		}
	})
}

func TestAStepThatTheCallersOwnCaptureLeftOpenHarmsNoPeer(t *testing.T) {
	onBackends(t, mainGPUs, func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		driver, err := launcher.Load(internalKey)
		require.NoError(t, err)
		gpu, err := driver.Open(0)
		require.NoError(t, err)
		defer gpu.Close()
		for _, abandon := range []bool{true, false, true} {
			l := c.layer()
			c.on([]int{0}, func(r *rank) {
				f := r.newFlight(l)
				require.NoError(r, gpu.BeginCapture(uintptr(r.stream), launcher.CaptureRelaxed))
				require.NoError(r, f.do(sendDispatch))
				graph, err := gpu.EndCapture(uintptr(r.stream))
				require.NoError(r, errors.Join(err, gpu.DestroyGraph(graph)))
				if abandon {
					require.NoError(r, r.outcome(f.step.Abandon(r.ctx)))
				} else {
					require.NoError(r, f.step.Discard())
				}
				require.ErrorIs(r, f.step.Discard(), ep.ErrOutOfOrder)
				require.Equal(r, c.members, r.group.Active())
			})
			c.rounds(1)
		}
	})
}

func TestCloseEndsAKernelsWaitAndHoldsUpNothing(t *testing.T) {
	onBackends(t, append([]string{"device/tcp"}, mainGPUs...), func(t *testing.T, b backend) {
		for _, wholeMesh := range []bool{false, true} {
			c := start(t, b, small, 2)
			flights := echoes(c, 3)
			r := c.ranks[0]
			for _, f := range flights[0] {
				require.NoError(t, f.echo(r.stream))
			}
			closed := make(chan error)
			go func() { closed <- map[bool]func() error{false: r.group.Close, true: r.mesh.Close}[wholeMesh]() }()
			require.Eventually(t, func() bool {
				_, err := r.group.Stats()
				return r.group.Active() == nil && errors.Is(err, channels.ErrClosed)
			}, longTimeout/4, time.Millisecond)
			select {
			case err := <-closed:
				require.NoError(t, err)
			case <-time.After(longTimeout / 4):
				require.FailNow(t, "Close is waiting for the timeout")
			}

			// The peer finds the first dispatch, and must not take a later step's rows for its outputs.
			c.on([]int{1}, func(r *rank) {
				f := flights[1][0]
				err := r.outcome(f.echo(r.stream))
				r.requireLoss(err, channels.ErrGone, 0)
				f.checkResult(err)
			})
			c.close()
		}
	})
}
