package ep_test

import (
	"context"
	"fmt"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
)

func TestAWaitCanBeResumedAfterItsContextHasEnded(t *testing.T) {
	onBackends(t, []string{"cpu/"}, func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		for _, abandon := range []bool{false, true} {
			l := c.layer()
			l.inputs[0].add = addInPlace
			var early, late *flight
			c.on([]int{0}, func(r *rank) {
				early = r.newFlight(l)
				var err error
				early.step, err = r.group.Dispatch(ended(), early.batch)
				require.ErrorIs(r, err, context.Canceled)
				require.ErrorIs(r, early.step.Receive(ended()), context.Canceled)
			})
			c.on([]int{1}, func(r *rank) {
				late = r.newFlight(l)
				require.NoError(r, late.do(sendDispatch, receiveDispatch))
			})
			c.on([]int{0}, func(r *rank) {
				require.NoError(r, early.do(receiveDispatch))
				require.ErrorIs(r, early.step.CombineAdd(ended(), early.y, early.addend), context.Canceled)
				if abandon {
					require.ErrorIs(r, early.step.Abandon(ended()), context.Canceled)
					require.ErrorIs(r, early.combine(), ep.ErrOutOfOrder)
					early.input.abandon = receiveCombine
				}
			})
			c.each(func(r *rank) { require.NoError(r, []*flight{early, late}[r.number].do(receiveCombine)) })
		}

		for range 2 {
			require.ErrorIs(t, c.ranks[0].group.Barrier(ended()), context.Canceled)
		}
		for range 2 {
			c.each(func(r *rank) { require.NoError(r, r.group.Barrier(r.ctx)) })
		}
	})
}

func TestCloseEndsAWait(t *testing.T) {
	waits := map[string]func(*rank) error{
		"Dispatch": func(r *rank) error { _, err := r.group.Dispatch(r.ctx, ep.Batch{}); return err },
		"Barrier":  func(r *rank) error { return r.group.Barrier(r.ctx) },
		"Agree":    func(r *rank) error { _, err := r.group.Agree(r.ctx); return err },
		"Activate": func(r *rank) error { return r.group.Activate(r.ctx, 1) },
		"Await":    func(r *rank) error { return r.group.Activate(r.ctx, 2) },
		"Open": func(r *rank) error {
			_, err := ep.Open(r.ctx, r.mesh, ep.Config{Experts: 1, TopK: 1, Hidden: 1, MaxTokens: 1, Name: "other"})
			return err
		},
	}
	onBackends(t, []string{"cpu/inproc", "cpu/tcp"}, func(t *testing.T, b backend) {
		for name, wait := range waits {
			for _, wholeMesh := range []bool{name == "Open", true} {
				c := newCluster(t, b, small, 3)
				c.open(0, 1)
				c.each(func(r *rank) {
					if r.number == 0 {
						require.ErrorIs(r, wait(r), channels.ErrClosed, name)
					} else if time.Sleep(5 * time.Millisecond); wholeMesh {
						require.NoError(r, c.ranks[0].mesh.Close())
					} else {
						require.NoError(r, c.ranks[0].group.Close())
					}
				})
				c.close()
			}
		}
	})
}

func TestEveryCallAfterCloseIsAnError(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "device/inproc"}, func(t *testing.T, b backend) {
		c := start(t, b, small, 1)
		l := c.layer()
		c.each(func(r *rank) {
			f, g := r.newFlight(l), r.group
			require.NoError(r, f.do(sendDispatch, receiveDispatch))
			require.NoError(r, g.Close())
			require.NoError(r, g.Close())
			second := func(_ any, err error) error { return err }
			for i, err := range []error{
				second(g.Dispatch(r.ctx, f.batch)), second(g.SendDispatch(f.batch)), second(g.Agree(r.ctx)), second(g.Stats()),
				second(g.NewPlacement(l.table)), g.Placement().Set(l.table, r.stream), g.Status(), g.Barrier(r.ctx), g.Mask(), g.Activate(r.ctx),
				f.step.Receive(r.ctx), f.step.SetOut(f.y), f.step.SendCombine(), f.combine(), f.step.Abandon(r.ctx),
			} {
				require.ErrorIs(r, err, channels.ErrClosed, "call %d", i)
			}
			require.Zero(r, f.step.Out())
			require.Nil(r, g.Active())

			require.NoError(r, r.mesh.Close())
			require.ErrorIs(r, second(ep.Open(r.ctx, r.mesh, small)), channels.ErrClosed)
		})
	})
}

func TestASlowerPeerStillGetsItsLastStepFromARankThatHasClosed(t *testing.T) {
	onBackends(t, []string{"cpu/", "device/inproc", "device/tcp", "host/"}, func(t *testing.T, b backend) {
		c := start(t, b, ep.Config{Experts: 4, TopK: 4, Hidden: 2048, MaxTokens: 16}, 2)
		l, flights := c.layer(), make([]*flight, 2)
		c.each(func(r *rank) {
			f := r.newFlight(l)
			require.NoError(r, f.do(sendDispatch, receiveDispatch))
			if flights[r.number] = f; r.number == 1 {
				require.NoError(r, f.do(sendCombine))
			}
		})
		c.on([]int{0}, func(r *rank) {
			require.NoError(r, flights[0].combine())
			require.NoError(r, r.mesh.Close())
		})
		c.on([]int{1}, func(r *rank) {
			require.NoError(r, flights[1].do(receiveCombine))
			r.requireLoss(r.group.Barrier(r.ctx), channels.ErrGone, 0)
		})
	})
}

func TestStatsAndActiveMayComeAtAnyTime(t *testing.T) {
	onBackends(t, []string{"cpu/copy", "cpu/tcp", "host/copy"}, func(t *testing.T, b backend) {
		c := start(t, b, roomy, 2)
		group, done := c.ranks[0].group, make(chan error)
		go func() {
			for ; ; time.Sleep(100 * time.Microsecond) {
				group.Active()
				if _, err := group.Stats(); err != nil {
					done <- err
					return
				}
			}
		}()
		for range 3 {
			c.rounds(2)
			c.agree(c.members, c.members)
		}
		c.close()
		require.ErrorIs(t, <-done, channels.ErrClosed)
	})
}

var libraryFrame = regexp.MustCompile(`(?m)^github.com/epmesh/epmesh/(ep\.|channels|kernels|internal/(mesh|exchange))`)

// leakedGoroutines is for when all tests have ended, and have closed every mesh.
func leakedGoroutines() error {
	for deadline := time.Now().Add(10 * time.Second); ; time.Sleep(10 * time.Millisecond) {
		stacks := make([]byte, 1<<22)
		var leaked []string
		for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
			if libraryFrame.MatchString(stack) {
				leaked = append(leaked, stack)
			}
		}
		if len(leaked) == 0 {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("%d goroutines have outlived their meshes, such as %s", len(leaked), leaked[0])
		}
	}
}
