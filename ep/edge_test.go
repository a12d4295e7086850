package ep_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
)

func TestRanksMayHaveAndReceiveNothing(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		c := start(t, b, ep.Config{Experts: 2, TopK: 2, Hidden: 5, MaxTokens: 4, Wire: ep.FP8}, 3)
		for i, l := range []*layer{
			c.layerOf(0, 0, 0),
			c.layerOf(4, 0, 2).route(func(_, _, _ int) int { return 1 }),
			c.layerOf(0, 4, 1).route(func(_, _, _ int) int { return -1 }),
		} {
			l.inputs[i/2].nilTensors = true
			c.each(func(r *rank) { r.round(l) })
		}
	})
}

func TestEveryIDTypeGivesTheSameResult(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "device/inproc"}, func(t *testing.T, b backend) {
		c := start(t, b, ep.Config{Experts: math.MaxInt16, TopK: 3, Hidden: 8, MaxTokens: 4, InFlight: 1}, 1)
		l := c.layer()
		copy(l.inputs[0].ids, []int64{math.MaxInt16 - 1, -1, 0})
		l.inputs[0].weights[0], l.inputs[0].weights[2] = 1, 2
		for _, l.inputs[0].idType = range []ep.DType{ep.I16, ep.U32, ep.I32, ep.I64} {
			c.each(func(r *rank) { r.round(l) })
		}
	})
}

func TestBuffersHoldTheWorstCaseAndThenNothingStale(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		for _, config := range []ep.Config{{Alignment: 5}, {Layout: ep.Batched, Combine: ep.Local}} {
			config.Experts, config.TopK, config.Hidden, config.MaxTokens = 8, 4, 16, 7
			c := start(t, b, config, 2)
			for _, l := range []*layer{
				c.layer().route(func(_, _, slot int) int { return slot }),
				c.layerOf(1, 0),
				c.layer().route(func(_, _, _ int) int { return 7 }),
			} {
				c.each(func(r *rank) { r.round(l) })
			}
			c.close()
		}
	})
}

func TestNaNAndInfStayInTheirToken(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "device/inproc"}, func(t *testing.T, b backend) {
		for _, config := range []ep.Config{{}, {Wire: ep.FP8}, {Wire: ep.FP8Pow2, ScaleLayout: ep.PackedUE8M0, Element: ep.F16, Combine: ep.Local}} {
			config.Experts, config.TopK, config.Hidden, config.MaxTokens = 4, 2, 130, 5
			c := start(t, b, config, 2)
			l := c.layer().route(func(_, token, slot int) int { return (token + slot) % 4 })
			inf, in := uint16(0x7f80), &l.inputs[0]
			if config.Element == ep.F16 {
				inf = 0x7c00
			}
			x := valuesOf[uint16](in.x)
			x[0], x[2*130+129], x[3*130+64], in.nonFinite = inf, 0x7fff, 0x8000|inf, []int{0, 2, 3}
			c.each(func(r *rank) { r.round(l) })
			c.close()
		}
	})
}

// requireRefusal holds that a batch is refused as bad input, with the given words.
func (r *rank) requireRefusal(batch ep.Batch, want string) {
	step, err := r.group.Dispatch(r.ctx, batch)
	require.ErrorIs(r, err, ep.ErrBadInput, want)
	require.ErrorContains(r, err, want)
	require.Zero(r, step)
}

func TestAnIDOutOfRangeIsNamedAtFullWidth(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "cpu/copy", "device/inproc"}, func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		for _, bad := range []struct {
			idType ep.DType
			id     int64
		}{{ep.I16, 8}, {ep.I32, -2}, {ep.U32, 1<<32 - 2}, {ep.I64, 1<<32 + 1}, {ep.I64, 1<<32 - 1}} {
			l := c.layerOf(3, 2)
			in := &l.inputs[0]
			in.idType, in.ids[7] = bad.idType, bad.id
			var f *flight
			c.on([]int{0}, func(r *rank) { f = r.newFlight(l) })
			in.ids[7] = -1 // as a GPU takes it

			want := fmt.Sprintf("ep: token 2, slot 1: expert %d is outside 0..7 (use -1 for none)", bad.id)
			c.each(func(r *rank) {
				if r.number == 0 && r.gpu != nil {
					require.NoError(r, f.do(sendDispatch, receiveDispatch))
					err := r.outcome(f.combine())
					require.ErrorIs(r, err, ep.ErrBadInput)
					require.EqualError(r, err, want)
					f.checkResult(nil)
					return
				}
				if r.number == 0 {
					r.requireRefusal(f.batch, want)
				}
				r.round(l)
			})
		}
	})
}

func TestARefusedBatchSendsNothingAndUsesNoStep(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "cpu/copy"}, func(t *testing.T, b backend) {
		c, other := start(t, b, small, 2), start(t, b, small, 1)
		raw := bytesOf(make([]int64, 100))
		host := func(dtype ep.DType, rows, width int) ep.Tensor {
			return ep.Host(dtype, raw[:rows*width*dtype.Size()], rows, width)
		}
		spoil := map[string]func(*ep.Batch){
			"batch has 7 tokens but MaxTokens is 6":                 func(b *ep.Batch) { b.Tokens = host(ep.BF16, 7, 24) },
			"Tokens is BF16 [2 25] but must be a dense BF16 [2 24]": func(b *ep.Batch) { b.Tokens = host(ep.BF16, 2, 25) },
			"Tokens is F16 [2 24] but must be a dense BF16 [2 24]":  func(b *ep.Batch) { b.Tokens = host(ep.F16, 2, 24) },
			"Tokens is BF16 [48] but must be [tokens, 24]":          func(b *ep.Batch) { b.Tokens = ep.Host(ep.BF16, raw[:96], 48) },
			"Tokens is BF16 [-2 24]":                                func(b *ep.Batch) { b.Tokens = ep.Host(ep.BF16, raw[:96], -2, 24) },
			"Tokens is BF16 of 4 dimensions":                        func(b *ep.Batch) { b.Tokens = ep.Host(ep.BF16, raw[:96], 1, 1, 2, 24) },
			"takes 96 bytes, but it was given 94":                   func(b *ep.Batch) { b.Tokens = ep.Host(ep.BF16, raw[:94], 2, 24) },
			"no multiple of its element's 2 bytes":                  func(b *ep.Batch) { b.Tokens = ep.Host(ep.BF16, raw[1:97], 2, 24) },
			"Tokens is in GPU memory but the group is on the CPU":   func(b *ep.Batch) { b.Tokens = ep.OnDevice(ep.BF16, 4096, 2, 24) },
			"Experts is I64 [2 3] but must be a dense I64 [0 3]":    func(b *ep.Batch) { b.Tokens = ep.Tensor{} },
			"Experts is F32 [2 3] but must be I16, I32, I64 or U32": func(b *ep.Batch) { b.Experts = host(ep.F32, 2, 3) },
			"Experts is missing":                                    func(b *ep.Batch) { b.Experts = ep.Tensor{} },
			"Experts is I32 [2 2] but must be a dense I32 [2 3]":    func(b *ep.Batch) { b.Experts = host(ep.I32, 2, 2) },
			"Weights is BF16 [2 3] but must be a dense F32 [2 3]":   func(b *ep.Batch) { b.Weights = host(ep.BF16, 2, 3) },
			"Scales is for the opaque wire, but Wire is plain":      func(b *ep.Batch) { b.Scales = host(ep.U8, 2, 4) },
			"ValidTokens is 3 but the batch has 2 rows":             func(b *ep.Batch) { b.ValidTokens = ep.Host(ep.I32, []int32{3}, 1) },
			"ValidTokens is I64 [1] but must be a dense I32 [1]":    func(b *ep.Batch) { b.ValidTokens = ep.Host(ep.I64, []int64{1}, 1) },
			"Placement belongs to another group":                    func(b *ep.Batch) { b.Placement = other.ranks[0].group.Placement() },
		}
		l := c.layerOf(2, 6)
		c.each(func(r *rank) {
			for want, change := range spoil {
				if batch := r.newFlight(l).batch; r.number == 0 {
					change(&batch)
					r.requireRefusal(batch, want)
				}
			}
			r.round(l)
			stats, err := r.group.Stats()
			require.NoError(r, err)
			require.EqualValues(r, 1, stats.Steps)
		})
	})
}

func TestARefusedTensorLeavesTheStepOpen(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "device/inproc"}, func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		l := c.layer()
		c.each(func(r *rank) {
			f, wrong := r.newFlight(l), r.tensor(ep.BF16, make([]byte, 10), 0, 1, 5)
			require.NoError(r, f.do(sendDispatch, receiveDispatch))
			for want, err := range map[string]error{
				"outputs is BF16 [1 5]":                           f.step.SetOut(wrong),
				"y is BF16 [1 5] but must be a dense BF16 [6 24]": f.step.Combine(r.ctx, wrong),
				"y is missing":                                    f.step.Combine(r.ctx, ep.Tensor{}),
				"addend is BF16 [1 5]":                            f.step.CombineAdd(r.ctx, f.y, wrong),
			} {
				require.ErrorIs(r, err, ep.ErrBadInput)
				require.ErrorContains(r, err, want)
			}
			require.NoError(r, f.do(receiveCombine))
		})
	})
}

func TestCallsOutOfOrderAreRefused(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "device/inproc"}, func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		layers := []*layer{c.layer(), c.layer(), c.layer()}
		c.each(func(r *rank) {
			refused := func(errs ...error) {
				for i, err := range errs {
					require.ErrorIs(r, err, ep.ErrOutOfOrder, "call %d", i)
				}
			}
			f, second := r.newFlight(layers[0]), r.newFlight(layers[1])
			dead := func() {
				refused(f.step.Receive(r.ctx), f.step.SetOut(f.y), f.step.SendCombine(), f.combine(), f.step.Abandon(r.ctx))
				f.look()
				require.Zero(r, f.received)
				require.Zero(r, f.step.Out())
			}
			dead()

			require.NoError(r, f.do(sendDispatch))
			_, agreeing := r.group.Agree(r.ctx)
			refused(f.step.SetOut(f.y), f.step.SendCombine(), f.combine(), agreeing, r.group.Barrier(r.ctx), r.group.Mask(1-r.number),
				r.group.Activate(r.ctx, 1-r.number), r.group.Placement().Set(layers[0].table, r.stream))
			require.Zero(r, f.step.In())

			require.NoError(r, second.do(sendDispatch))
			_, third := r.group.Dispatch(r.ctx, ep.Batch{})
			require.ErrorContains(r, third, "2 steps are in flight and InFlight is 2")
			require.NoError(r, f.do(receiveDispatch))
			refused(third, f.step.Receive(r.ctx))
			require.NoError(r, f.do(sendCombine))
			refused(f.step.SendCombine(), f.step.SetOut(f.y))
			require.Zero(r, f.step.Out())
			require.NoError(r, f.do(receiveCombine))
			dead()

			successor := r.newFlight(layers[2]) // it takes the same buffers
			require.NoError(r, successor.do(sendDispatch, receiveDispatch))
			dead()
			require.NoError(r, second.do(wholeStep[1:]...))
			require.NoError(r, successor.do(receiveCombine))
		})
	})
}

func TestAbandonKeepsTheGroupInLine(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		for _, config := range []ep.Config{small, {Experts: 4, TopK: 2, Hidden: 8, MaxTokens: 4, Combine: ep.Local}} {
			c := start(t, b, config, 2)
			for _, instead := range wholeStep[1:] {
				l := c.layer().route(func(_, token, slot int) int { return (token + slot) % config.Experts })
				l.inputs[1].abandon = instead
				c.each(func(r *rank) {
					if err := r.newFlight(l).do(wholeStep...); r.number == 1 || instead == receiveCombine {
						require.NoError(r, err)
					} else {
						r.requireLoss(err, ep.ErrAbandoned, 1)
					}
					require.Equal(r, c.members, r.group.Active())
				})
			}
			c.rounds(1)
			c.close()
		}
	})
}

func TestRanksThatDisagreeOnAStepExchangeNoRows(t *testing.T) {
	onBackends(t, append([]string{"mixed/inproc"}, mainBackends...), func(t *testing.T, b backend) {
		c := start(t, b, small, 3)
		odd := ep.SpreadTable(small.Experts, c.members, 1)
		odd[0], odd[3] = odd[3], odd[0]
		oddPlacement, err := c.ranks[2].group.NewPlacement(odd)
		require.NoError(t, err)

		for _, want := range []string{"has Tag 77", "has another placement"} {
			l := c.layer()
			l.troubled = true
			c.each(func(r *rank) {
				own := *l
				f := r.newFlight(&own)
				if r.number < 2 {
					err := f.do(wholeStep...)
					r.requireLoss(err, channels.ErrMismatch, 2)
					require.ErrorContains(r, err, "rank 2 "+want)
					return
				}
				if want == "has Tag 77" {
					f.batch.Tag = 77
				} else {
					f.batch.Placement, own.table = oddPlacement, odd
				}
				r.requireLoss(f.do(wholeStep...), channels.ErrMismatch, 0, 1)
			})
		}
		c.rounds(1)
	})
}
