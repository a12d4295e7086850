package ep_test

import (
	"bytes"
	"context"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/kernels/cpu"
)

// chunked streams in chunks of two tokens.
var chunked = ep.Config{Experts: 6, TopK: 3, Hidden: 24, MaxTokens: 2, MaxLocalExperts: 6, StreamOnly: true}

// Each set of routes is used twice: as the group is configured, and later with other rows, weights, formats and width.
func TestRandomStreamsAgreeWithTheReferenceToTheBit(t *testing.T) {
	onBackends(t, []string{""}, func(t *testing.T, b backend) {
		cases(t, b)
		rapid.Check(t, func(t *rapid.T) {
			d := newDice(t, b)
			config, ranks := d.config(b)
			most := config.MaxTokens + 2
			config.MaxTokens, config.StreamOnly = d.upTo(max(1, most/pick(d, 1, 3))), d.oneIn(2)
			t.Logf("%d ranks, %+v", ranks, config)
			c := startStreaming(t, b, config, ranks)
			c.seed = d.Uint64()

			var later []*layer
			flights := make([][]*flight, ranks)
			for range 2 {
				tokens := make([]int, ranks)
				for rank := range tokens {
					tokens[rank] = pick(d, 0, 1, d.upTo(most), most)
				}
				l, bound := d.manners(c.layerOf(tokens...), most), pick(d, 0, most)
				if config.Layout == ep.Batched {
					l.slab = l.rows()
				}
				if config.MaxLocalExperts != 0 {
					l.table = d.table(config.Experts, ranks)
				}
				c.each(func(r *rank) {
					require.NoError(r, r.group.Placement().Set(l.table, r.stream))
					flights[r.number] = append(flights[r.number], r.streamed(l, bound))
				})
				later = append(later, d.other(c, l, tokens))
			}
			for i, l := range later {
				t.Logf("then %+v", l.Config)
				c.each(func(r *rank) {
					f := flights[r.number][i].along(l)
					require.NoError(r, f.deliver())
					require.NoError(r, f.giveBack())
				})
			}
		})
	})
}

// other returns a layer for another's routes, whose rows fit the group's buffers.
func (d dice) other(c *cluster, first *layer, tokens []int) *layer {
	config := c.config
	if config.MaxTokens >= 8 || config.Wire == ep.Plain && config.CombineWire == ep.Plain && config.Hidden >= 64 {
		config.Hidden, config.CombineWire = d.upTo(config.Hidden), pick(d, ep.Plain, ep.FP8)
		if config.Wire != ep.Opaque {
			config.Wire, config.ScaleLayout = pick(d, ep.Plain, ep.FP8, ep.FP8Pow2), ep.RowMajor
		}
	}
	l := c.layerIn(config, tokens...).follow(first)
	for rank := range l.inputs {
		in := &l.inputs[rank]
		in.spare, in.skew, in.late, in.add = first.inputs[rank].spare, d.IntN(2), d.oneIn(2), pick(d, addNothing, addTensor, addInPlace)
		if in.late = in.late || first.inputs[rank].late; in.late {
			for i := range in.weights {
				in.weights[i] = d.Float32()
			}
		}
	}
	return l
}

func TestNoTokenIsDroppedWhenAllGoToOneExpert(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		c := startStreaming(t, b, chunked, 3)
		l := c.layerOf(21, 0, 8).route(func(int, int, int) int { return 3 })
		c.each(func(r *rank) { require.Equal(r, []int{0, 29, 0}[r.number], r.streamed(l, 0).routes.Rows()) })
	})
}

func TestWiderRowsGoInShorterChunks(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		config := chunked
		config.Hidden, config.MaxTokens, config.Wire, config.CombineWire = 128, 6, ep.FP8, ep.FP8
		c := startStreaming(t, b, config, 2)
		l := c.layerOf(7, 4)
		config.Hidden, config.Wire, config.CombineWire = 250, ep.Plain, ep.Plain
		wide := c.layerIn(config, 7, 4).follow(l)
		config.Hidden = 2000
		tooWide := c.layerIn(config, 7, 4).follow(l)
		c.each(func(r *rank) {
			first := r.streamed(l, 0)
			f := first.along(tooWide)
			require.ErrorContains(r, r.group.DispatchAlong(r.ctx, f.routes, f.delivery()), "a row takes 4032 bytes but the group has room for 1152")
			f = first.along(wide)
			require.NoError(r, f.deliver())
			require.NoError(r, f.giveBack())
		})
	})
}

func TestAStreamGoesPastAStepInFlight(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		c := startStreaming(t, b, small, 2)
		decode, prefill := c.layer(), c.layerOf(20, 9)
		c.each(func(r *rank) {
			f := r.newFlight(decode)
			require.NoError(r, f.do(sendDispatch))
			r.streamed(prefill, 0)
			require.NoError(r, f.do(wholeStep[1:]...))
		})
	})
}

// The combine's backward pass scales each row by InWeights and sends a number home for each slot. The dispatch's
// counts each row once.
func TestTheBackwardPassTakesTheSameRoutes(t *testing.T) {
	onBackends(t, append([]string{"host/tcp"}, mainBackends...), func(t *testing.T, b backend) {
		for _, config := range []ep.Config{{Alignment: 4}, {Combine: ep.Local, Layout: ep.Batched}, {Combine: ep.Local, Layout: ep.PerToken}} {
			config.Experts, config.TopK, config.Hidden, config.MaxTokens = 5, 4, 8, 3
			c := startStreaming(t, b, config, 3)
			forward := c.layerOf(8, 2, 5)
			if config.Layout == ep.Batched {
				forward.slab = forward.rows()
			}
			backward := c.layerOf(8, 2, 5).follow(forward)
			c.each(func(r *rank) { takeBackward(r.streamed(forward, 0).along(backward)) })
			c.close()
		}
	})
}

func takeBackward(f *flight) {
	require.NoError(f, f.deliver())
	l, back := f.l, f.returning()
	mark := func(source, token int, expert int64) float32 {
		return float32(1 + 1000*source + 10*token + int(expert))
	}

	sources, inWeights := valuesOf[int32](f.read(f.sources)), valuesOf[float32](f.read(f.inWeights))
	gradients := make([]float32, len(inWeights))
	if l.Layout == ep.PerToken {
		for i, expert := range valuesOf[int32](f.read(f.inExperts)) {
			if from := sources[i/l.TopK*2:]; expert >= 0 {
				gradients[i] = mark(int(from[0]), int(from[1]), int64(l.local(f.number)[expert]))
			}
		}
	} else {
		f.checkRows(func(expert, row int, _, _ []byte) {
			source, token, sum := int(sources[2*row]), int(sources[2*row+1]), float32(0)
			for k, id := range l.slots(source, token) {
				if id == int64(expert) {
					sum += l.inputs[source].weights[token*l.TopK+k]
				}
			}
			require.Equal(f, sum, inWeights[row], "the weight of row %d", row)
			gradients[row] = mark(source, token, int64(expert))
		})
	}
	back.Unweighted, back.Gradients = true, true
	back.RowGradients, back.SlotGradients = f.perRow(ep.F32, 0, f.slotWidth()), f.blank(ep.F32, 0, f.input.tokens, l.TopK)
	f.write(back.RowGradients, bytesOf(gradients))
	require.NoError(f, f.outcome(f.group.CombineAlong(f.ctx, f.routes, back)))

	once := *l
	once.inputs = slices.Clone(l.inputs)
	in, want := &once.inputs[f.number], make([]float32, len(f.input.ids))
	in.weights = slices.Clone(in.weights)
	for i, id := range in.ids {
		if id >= 0 {
			want[i] = mark(f.number, i/l.TopK, id)
		}
		if l.Layout == ep.PerToken { // whose rows the experts have weighted
			continue
		}
		if in.weights[i] = 0; slices.Index(l.slots(f.number, i/l.TopK), id) == i%l.TopK {
			in.weights[i] = 1
		}
	}
	require.Equal(f, want, valuesOf[float32](f.read(back.SlotGradients)))
	f.l = &once
	f.checkResult(nil)
}

// checkArrived holds that every row of a rank that was not reported has come, and is right.
func (f *flight) checkArrived(err error) {
	var gone []int
	if err != nil {
		gone = f.partial(err).Ranks
		f.lostTokens(err)
	}
	in, sources, offsets := f.read(f.in), valuesOf[int32](f.read(f.sources)), valuesOf[int32](f.read(f.offsets))
	for i, expert := range f.l.local(f.number) {
		for n, from := range f.l.arrivals(f.number, f.active)[expert] {
			if row := int(offsets[i]) + n; !slices.Contains(gone, int(from[0])) {
				require.Equal(f, from[:], sources[2*row:][:2])
				f.checkRow(row, from, in[row*f.l.rowBytes():][:f.l.rowBytes()], nil)
			}
		}
	}
}

func TestRoutesThroughARankThatHasGoneLoseItsTokensAlone(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		c := startStreaming(t, b, chunked, 3)
		l := c.layerOf(7, 5, 6).route(func(_, token, slot int) int { return (token + slot/2) % 6 })
		flights := make([]*flight, 3)
		c.each(func(r *rank) { flights[r.number] = r.streamed(l, 0) })
		l.troubled = true
		again := func(r *rank, reason error) {
			f := flights[r.number]
			err := f.deliver()
			r.requireLoss(err, reason, 1)
			f.checkArrived(err)
			require.NotContains(r, slices.Collect(everyOther(valuesOf[int32](r.read(f.sources)))), int32(1))
			r.requireLoss(f.giveBack(), reason, 1)
		}

		c.members = []int{0, 2}
		c.each(func(r *rank) { require.NoError(r, r.group.Mask(1)) })
		c.each(func(r *rank) { again(r, ep.ErrMasked) })

		// Its successor has neither the routes nor the rows.
		require.NoError(t, c.ranks[1].mesh.Close())
		c.admit(1)
		c.each(func(r *rank) {
			if r.number != 1 {
				again(r, ep.ErrAbandoned)
				return
			}
			require.NoError(r, r.outcome(r.group.DispatchAlong(r.ctx, ep.Routes{}, ep.Delivery{Tag: l.tag, Stream: r.stream})))
			require.NoError(r, r.outcome(r.group.CombineAlong(r.ctx, ep.Routes{}, ep.Return{Tag: l.tag, Stream: r.stream})))
		})
		fresh := c.layerOf(3, 9, 0)
		c.each(func(r *rank) { r.streamed(fresh, 0) })
	})
}

func everyOther(values []int32) func(func(int32) bool) {
	return func(yield func(int32) bool) {
		for i := 0; i < len(values) && yield(values[i]); i += 2 {
		}
	}
}

// The victim dies at one of the rows that it writes, in the dispatch or in the combine.
func TestARankMayDieInMidStream(t *testing.T) {
	const victim, tokens = 1, 9
	onBackends(t, []string{"cpu/inproc", "cpu/copy", "mixed/inproc", "mixed/copy", "grid-mixed/inproc"}, func(t *testing.T, b backend) {
		stride, struck := 1, 0
		if b.onGPU() || short() {
			stride = 5
		}
		for rows := 0; rows < 3*tokens; rows += stride {
			c, flights := newCluster(t, b, chunked, 3), make([]*flight, 3)
			var seen atomic.Int64
			glass := &glassCPU{before: func(half) {
				if seen.Add(1) == int64(rows+1) {
					c.network().Kill(victim)
				}
			}}
			c.prepare = func(r *rank, _ *channels.Config, config *ep.Config) {
				if r.number == victim {
					config.Device = glass
				}
			}
			c.open(0, 1, 2)
			l := c.layerOf(tokens, tokens, tokens).route(func(_, token, slot int) int { return (token + 2*(slot/2)) % 6 })
			l.troubled, l.midway = true, true
			c.each(func(r *rank) {
				flights[r.number] = r.newFlight(l)
				require.NoError(r, flights[r.number].route(0))
			})
			var losses atomic.Int64
			c.each(func(r *rank) {
				f := flights[r.number]
				if r.number == victim {
					_ = f.deliver()
					back := f.returning()
					glass.y = back.Y
					_ = r.group.CombineAlong(r.ctx, f.routes, back)
					return
				}
				err := f.deliver()
				f.checkArrived(err)
				if err := f.giveBack(); err != nil {
					require.Equal(r, []int{victim}, r.partial(err).Ranks)
					losses.Add(1)
				}
			})
			if seen.Load() > int64(rows) {
				require.Positive(t, losses.Load(), "after %d rows", rows)
				struck++
			}
			c.close()
		}
		require.Greater(t, struck, tokens/stride)
	})
}

func TestRanksThatTakeDifferentRoutesExchangeNoRows(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		c := startStreaming(t, b, chunked, 2)
		layers := []*layer{c.layerOf(7, 7), c.layerOf(7, 7)}
		layers[1].tag = layers[0].tag
		c.each(func(r *rank) {
			flights := []*flight{r.streamed(layers[0], 0), r.streamed(layers[1], 0)}
			f := flights[r.number]
			r.requireLoss(f.deliver(), channels.ErrMismatch, 1-r.number)
			require.NotContains(r, slices.Collect(everyOther(valuesOf[int32](r.read(f.sources)))), int32(1-r.number))
			require.NoError(r, flights[0].deliver())
			require.NoError(r, flights[0].giveBack())
		})
	})
}

func TestAContextThatEndsInMidStreamMasksThePeers(t *testing.T) {
	c := start(t, plainBackend(), chunked, 2)
	l, flights := c.layerOf(5, 5), make([]*flight, 2)
	c.each(func(r *rank) { flights[r.number] = r.streamed(l, 0) })
	c.on([]int{0}, func(r *rank) {
		f := flights[0]
		require.ErrorIs(r, r.group.DispatchAlong(ended(), f.routes, f.delivery()), context.Canceled)
		require.Equal(r, []int{0, 1}, r.group.Active(), "the call had not begun")

		ctx, cancel := context.WithTimeout(r.ctx, brief)
		defer cancel()
		require.ErrorIs(r, r.group.DispatchAlong(ctx, f.routes, f.delivery()), context.DeadlineExceeded)
		require.Equal(r, []int{0}, r.group.Active())
	})
}

func TestARefusedCallAlongRoutesChangesNothing(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "device/inproc"}, func(t *testing.T, b backend) {
		c := startStreaming(t, b, chunked, 2)
		l, opaque := c.layerOf(5, 5).route(func(_, token, _ int) int { return token }), ep.Opaque
		l.inputs[0].late, l.inputs[1].late = true, true
		c.each(func(r *rank) {
			f := r.streamed(l, 0)
			refuse := func(err error, want string) {
				require.ErrorIs(r, err, ep.ErrBadInput)
				require.ErrorContains(r, err, want)
			}
			back := f.returning()
			for want, spoil := range map[string]func(*ep.Delivery){
				"but its tensors have 1":        func(d *ep.Delivery) { d.In = r.blank(ep.BF16, 0, 1, 24) },
				"In is missing":                 func(d *ep.Delivery) { d.In = ep.Tensor{} },
				"must be a dense BF16 [5 24]":   func(d *ep.Delivery) { d.Tokens = r.blank(ep.BF16, 0, 4, 24) },
				"Hidden is -1":                  func(d *ep.Delivery) { d.Hidden = -1 },
				"has no scales":                 func(d *ep.Delivery) { d.Format = &ep.Format{ScaleLayout: ep.ColumnMajor} },
				"made without weights":          func(d *ep.Delivery) { d.Weights = ep.Tensor{} },
				"is for the per-token layout":   func(d *ep.Delivery) { d.InExperts = f.perRow(ep.I32, 0, 3) },
				"no multiple of 8 bytes":        func(d *ep.Delivery) { d.Sources = f.perRow(ep.I32, 1, 2) },
				"InWeights overlaps Sources":    func(d *ep.Delivery) { d.InWeights = reshaped(d.Sources, ep.F32, d.In.Dim(0), 1) },
				"InScales is F32 [1] but must ": func(d *ep.Delivery) { d.InScales = r.blank(ep.F32, 0, 1) },
			} {
				d := f.delivery()
				spoil(&d)
				refuse(r.group.DispatchAlong(r.ctx, f.routes, d), want)
			}
			for want, spoil := range map[string]func(*ep.Return){
				"made without weights":    func(b *ep.Return) { b.Weights = ep.Tensor{} },
				"its sum is unweighted":   func(b *ep.Return) { b.Unweighted = true },
				"must be plain or fp8":    func(b *ep.Return) { b.Wire = &opaque },
				"Gradients is not set":    func(b *ep.Return) { b.SlotGradients = f.weights },
				"RowGradients is missing": func(b *ep.Return) { b.Gradients = true },
				"Y is missing":            func(b *ep.Return) { b.Y = ep.Tensor{} },
				"Y overlaps Weights":      func(b *ep.Return) { b.Weights = reshaped(b.Y, ep.F32, 5, 3) },
			} {
				spoiled := back
				spoil(&spoiled)
				refuse(r.group.CombineAlong(r.ctx, f.routes, spoiled), want)
			}
			for want, spoil := range map[string]func(*ep.Routing){
				"but MostTokens is 4":       func(o *ep.Routing) { o.MostTokens = 4 },
				"the limit is 65536":        func(o *ep.Routing) { o.MostTokens = 65537 },
				"is for the batched layout": func(o *ep.Routing) { o.SlabRows = 9 },
				"the routes of 5 tokens":    func(o *ep.Routing) { o.Memory = r.blank(ep.U8, 0, 64) },
				"no multiple of 16 bytes":   func(o *ep.Routing) { o.Memory = r.blank(ep.U8, 8, r.group.RoutesBytes(5)) },
			} {
				routing := f.routing(0)
				spoil(&routing)
				_, err := r.group.Route(r.ctx, routing)
				refuse(err, want)
			}
			_, err := r.group.Dispatch(r.ctx, ep.Batch{})
			refuse(err, "the group is StreamOnly")
			require.NoError(r, f.deliver())
			require.NoError(r, f.giveBack())
		})
	})
}

// reshaped returns a tensor that starts where another does.
func reshaped(t ep.Tensor, dtype ep.DType, shape ...int) ep.Tensor {
	on := ep.OnDevice(dtype, t.Address(), shape...)
	if t.Address() != 0 {
		return on
	}
	return ep.Host(dtype, ep.Data[byte](t)[:on.ByteSize()], shape...)
}

func TestAGPURefusesABoundThatIsTooLow(t *testing.T) {
	onBackends(t, mainGPUs, func(t *testing.T, b backend) {
		c := startStreaming(t, b, chunked, 2)
		l := c.layerOf(5, 5).route(func(int, int, int) int { return 0 })
		c.each(func(r *rank) {
			f := r.newFlight(l)
			require.NoError(r, f.route(5))
			require.Equal(r, -1, f.routes.Rows())
			in := r.blank(ep.BF16, 0, 9, 24)
			err := r.outcome(r.group.DispatchAlong(r.ctx, f.routes, ep.Delivery{Tokens: f.batch.Tokens, In: in, Stream: r.stream}))
			require.Equal(r, sequence(5), r.partial(err).Tokens)
			if r.number == 0 {
				require.ErrorIs(r, err, ep.ErrBadInput)
				require.ErrorContains(r, err, "the routes have 10 rows on this rank but its tensors have 9")
			}
			require.NoError(r, f.deliver())
			require.NoError(r, f.giveBack())
		})
	})
}

func TestThreadsGiveTheSameBits(t *testing.T) {
	if short() {
		t.Skip("the reference takes a while")
	}
	onBackends(t, []string{"cpu/inproc", "cpu/copy"}, func(t *testing.T, b backend) {
		for _, config := range []ep.Config{{Wire: ep.FP8, CombineWire: ep.FP8}, {Combine: ep.Local, Layout: ep.PerToken}} {
			config.Experts, config.TopK, config.Hidden, config.MaxTokens, config.Device = 4, 2, 4096, 200, cpu.Device{Threads: 3}
			c := start(t, b, config, 2)
			step, stream := c.layerOf(200, 3), c.layerOf(3, 260)
			c.each(func(r *rank) {
				r.round(step)
				r.streamed(stream, 0)
			})
			c.close()
		}
	})
}

func TestAStreamingGroupHasNoMemoryThatGrowsWithTheBatch(t *testing.T) {
	config := ep.Config{Experts: 256, TopK: 8, Hidden: 7168, MaxTokens: 128, Wire: ep.FP8, StreamOnly: true}
	for ranks, limit := range map[int]int{8: 1 << 30, 64: 3 << 30} {
		for _, config.Combine = range []ep.CombineMode{ep.Exact, ep.Local} {
			size, err := ep.SizeOf(config, ranks)
			require.NoError(t, err)
			require.LessOrEqual(t, size.Window+size.Private+(ranks-1)*size.Inbox, limit, "%d ranks, %v", ranks, config.Combine)
		}
	}
}

func TestRoutesWhoseMemoryWasUsedAgainAreRefused(t *testing.T) {
	onBackends(t, append([]string{"cpu/inproc"}, mainGPUs...), func(t *testing.T, b backend) {
		c := startStreaming(t, b, chunked, 2)
		first, second := c.layerOf(3, 3), c.layerOf(9, 9)
		c.each(func(r *rank) {
			memory, flights := r.blank(ep.U8, 0, r.group.RoutesBytes(9)), []*flight{r.newFlight(first), r.newFlight(second)}
			for i, f := range flights {
				routing := f.routing(3 * (1 - i)) // with MostTokens, the host never reads the routes
				routing.Memory = memory
				var err error
				f.routes, err = r.group.Route(r.ctx, routing)
				require.NoError(r, err)
			}
			require.ErrorContains(r, r.outcome(r.group.DispatchAlong(r.ctx, flights[0].routes, flights[0].delivery())), "has been overwritten")
			require.NoError(r, flights[1].deliver())
			back := flights[1].returning()
			r.write(memory, bytes.Repeat([]byte{filler}, memory.ByteSize()))
			require.ErrorIs(r, r.outcome(r.group.CombineAlong(r.ctx, flights[1].routes, back)), ep.ErrBadInput)
		})
	})
}

func TestAReturnTakesNeitherOutNorWeightsThatWereReplaced(t *testing.T) {
	c := start(t, plainBackend(), small, 1)
	l := c.layer()
	l.keep = true
	c.each(func(r *rank) {
		f := r.newFlight(l)
		require.NoError(r, f.do(sendDispatch, receiveDispatch))
		out := f.step.Out()
		require.NoError(r, f.step.BindWeights(f.weights))
		routes := f.step.Routes()
		require.NoError(r, f.do(receiveCombine))
		back := ep.Return{Outputs: out, Y: f.y}
		require.ErrorContains(r, r.group.CombineAlong(r.ctx, routes, back), "give Weights")
		back.Weights = f.weights
		require.ErrorContains(r, r.group.CombineAlong(r.ctx, routes, back), "Outputs overlaps memory of the group's")
	})
}

func TestALongBatchNeedsABoundInTheBatchedLayout(t *testing.T) {
	config := chunked
	config.Layout = ep.Batched
	c := start(t, plainBackend(), config, 1)
	c.each(func(r *rank) {
		require.ErrorContains(r, r.newFlight(c.layerOf(3)).route(0), "set MostTokens or SlabRows")
		r.streamed(c.layerOf(2), 0)
	})
}
