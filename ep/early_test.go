//go:build cudasim

package ep_test

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/sim"
	"github.com/epmesh/epmesh/internal/wire"
	"github.com/epmesh/epmesh/kernels/cuda"
)

// long has rows of two pieces, and more of them than a budget of one multiprocessor takes at a time.
var long = ep.Config{Experts: 6, TopK: 3, Hidden: 1040, MaxTokens: 40}

// earlyRows starts a GPU as rank 0 and a CPU as rank 1. It calls seen, on the proxy's thread, for rows that rank 0
// sends without a signal, with the half that they belong to. Nothing more is sent once that has returned false.
func earlyRows(t *testing.T, config ep.Config, staged bool, seen func(n *nic, half int) bool) *cluster {
	t.Cleanup(sim.SetTraits(0, sim.Traits{ReleasePause: time.Millisecond}))
	c := newCluster(t, backend{"simulated/", []opener{openerOn(0, cuda.Config{Multiprocessors: 1}), nil}, transports["direct"]}, config, 2)
	shape := wire.Shape{Ranks: 2, Experts: config.Experts, TopK: config.TopK, Hidden: 1, MaxTokens: config.MaxTokens, MaxLocal: 1, Areas: 2, Alignment: 1}
	n, rowsAt := c.transport.(*nic), wire.NewLayout(shape).HeadBytes
	if staged {
		n.refusal = errors.New("it stages")
	}
	var stopped atomic.Bool
	n.before = func(p *put) bool {
		switch {
		case p.from != 0 || stopped.Load():
		case p.signal == 0 && len(p.pieces) > 0 && p.pieces[0].at >= rowsAt:
			stopped.Store(!seen(n, wire.Dispatch+(p.word-wire.Dispatch)/wire.MaxAreas*wire.MaxAreas))
			return true
		}
		return p.from != 0 || !stopped.Load()
	}
	c.open(0, 1)
	return c
}

// until takes steps until the proxy, which the machine may leave unscheduled for a whole kernel, has done something.
func until(t *testing.T, done func() bool, step func()) {
	for deadline := time.Now().Add(longTimeout); !done(); step() {
		require.True(t, time.Now().Before(deadline), "no rows left ahead of their signal")
	}
}

func TestRowsLeaveWhileTheKernelThatWritesThemStillRuns(t *testing.T) {
	for name, change := range map[string]func(*ep.Config){
		"staged exact":     func(c *ep.Config) { c.Wire = ep.FP8 },
		"staged per-token": func(c *ep.Config) { c.Combine, c.Layout = ep.Local, ep.PerToken },
		"direct local":     func(c *ep.Config) { c.Combine = ep.Local },
		"direct opaque":    func(c *ep.Config) { c.Wire, c.RowBytes, c.ScaleBytes, c.CombineWire = ep.Opaque, 2100, 6, ep.FP8 },
	} {
		t.Run(name, func(t *testing.T) {
			config := long
			change(&config)

			// Rank 0 waits for each half, so a send half's kernel is the last that its stream finishes before the next.
			var stream atomic.Uintptr
			var finishedAtSend atomic.Uint64
			c := earlyRows(t, config, strings.HasPrefix(name, "staged"), func(*nic, int) bool {
				finishedAtSend.CompareAndSwap(math.MaxUint64, sim.Completed(stream.Load()))
				return true
			})
			stream.Store(uintptr(c.ranks[0].stream))
			during := map[half]bool{}
			until(t, func() bool { return during[sendDispatch] && during[sendCombine] }, func() {
				l := c.layer()
				c.each(func(r *rank) {
					if r.number == 1 {
						r.round(l)
						return
					}
					f := r.newFlight(l)
					for _, h := range wholeStep {
						finishedAtSend.Store(math.MaxUint64)
						require.NoError(r, f.do(h))
						r.synchronize()
						during[h] = during[h] || finishedAtSend.Load() < sim.Completed(stream.Load())
					}
				})
			})

			// What is left of a long step's stamps must not pass for a short one's.
			l := c.layerOf(5, 2)
			c.each(func(r *rank) { r.round(l) })
		})
	}
}

func TestRowsThatLeftEarlyAreNotUsedIfTheirSignalNeverComes(t *testing.T) {
	for _, half := range []int{wire.Dispatch, wire.Combine} {
		for what, reason := range map[mishap]error{kill: channels.ErrGone, cut: channels.ErrTimeout} {
			t.Run(fmt.Sprint(what, " in half ", half), func(t *testing.T) {
				var struck atomic.Bool
				var c *cluster
				c = earlyRows(t, long, true, func(n *nic, in int) bool {
					if in != half {
						return true
					}
					if struck.Store(true); what == kill {
						go n.Kill(0)
					} else {
						n.Cut(0, 1)
						c.setTimeout(300 * time.Millisecond)
					}
					return false
				})
				until(t, struck.Load, func() {
					l := c.layer()
					l.troubled = true
					c.each(func(r *rank) {
						if err := r.attempt(l); r.number == 1 && struck.Load() { // attempt has checked all tokens that it kept
							r.requireLoss(err, reason, 0)
						}
					})
				})
			})
		}
	}
}
