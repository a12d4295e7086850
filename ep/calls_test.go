package ep_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
)

func startOf(t ep.Tensor) any {
	if data := ep.Data[byte](t); len(data) > 0 {
		return &data[0]
	}
	return t.Address()
}

func TestBuffersAreKnownBeforeReceive(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		for _, config := range []ep.Config{{Layout: ep.Batched}, {Alignment: 4}, {Layout: ep.PerToken, Combine: ep.Local}} {
			config.Experts, config.TopK, config.Hidden, config.MaxTokens, config.MaxLocalExperts, config.Wire = 4, 2, 130, 3, 3, ep.FP8
			c := start(t, b, config, 2)
			first := make([]ep.Buffers, 2)
			for step := range 2 {
				l := c.layer()
				c.each(func(r *rank) {
					f := r.newFlight(l)
					require.NoError(r, f.do(sendDispatch))
					require.Zero(r, f.step.In())
					early := f.step.Buffers()
					if step == 0 {
						first[r.number] = early
					}
					require.True(r, startOf(first[r.number].In) == startOf(early.In))
					require.NoError(r, f.do(receiveDispatch))
					for i, pair := range [][2]ep.Tensor{
						{early.In, f.in}, {early.Scales, f.scales}, {early.Counts, f.counts}, {early.Offsets, f.offsets},
						{early.Sources, f.sources}, {early.InExperts, f.inExperts}, {early.InWeights, f.inWeights}, {early.Out, f.step.Out()},
					} {
						require.True(r, startOf(pair[0]) == startOf(pair[1]), "tensor %d", i)
						require.GreaterOrEqual(r, pair[0].ByteSize(), pair[1].ByteSize(), "tensor %d", i)
					}
					require.Zero(r, valuesOf[int32](r.read(early.Counts))[2], "the count of the spare expert")
					require.IsNonDecreasing(r, valuesOf[int32](r.read(early.Offsets)))
					require.NoError(r, f.do(receiveCombine))
					require.Zero(r, f.step.Buffers())
				})
			}
			c.close()
		}
	})
}

func TestCloseKeepsBuffersThatHaveBeenGivenOut(t *testing.T) {
	c := start(t, plainBackend(), small, 1)
	c.each(func(r *rank) {
		f := r.newFlight(c.layer())
		require.NoError(r, f.do(sendDispatch))
		buffers := f.step.Buffers()
		require.NoError(r, r.group.Close())
		f.spoil(buffers.In)
		f.spoil(buffers.Out)
		require.ErrorIs(r, f.step.Receive(r.ctx), channels.ErrClosed)
	})
}

func TestLateWeightsMustComeBeforeTheCombine(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		l := c.layer()
		l.inputs[0].late = true
		c.each(func(r *rank) {
			f := r.newFlight(l)
			require.NoError(r, f.do(sendDispatch, receiveDispatch, sendCombine))
			if r.number == 0 {
				require.ErrorIs(r, f.step.Combine(r.ctx, f.y), ep.ErrOutOfOrder)
				require.ErrorIs(r, f.step.BindWeights(f.y), ep.ErrBadInput)
			}
			require.NoError(r, f.do(receiveCombine))
		})
	})
}

func TestAStepRefusesWhatItsGroupCannotDo(t *testing.T) {
	config := ep.Config{Experts: 4, TopK: 2, Hidden: 256, MaxTokens: 4, Wire: ep.FP8, Combine: ep.Local, Layout: ep.Batched}
	c := start(t, plainBackend(), config, 1)
	c.each(func(r *rank) {
		f := r.newFlight(c.layer())
		for want, spoil := range map[string]func(*ep.Batch){
			"open it with the widest":         func(b *ep.Batch) { b.Format = &ep.Format{} },
			"Wire is 9":                       func(b *ep.Batch) { b.Format = &ep.Format{Wire: 9} },
			"this rank's own tokens":          func(b *ep.Batch) { b.SlabRows = 3 },
			"the group's slabs have 4":        func(b *ep.Batch) { b.SlabRows = 5 },
			"sends its weights with the":      func(b *ep.Batch) { b.LateWeights, b.Weights = true, ep.Tensor{} },
			"but the routes of 4 tokens take": func(b *ep.Batch) { b.Keep = r.blank(ep.U8, 0, 16) },
		} {
			batch := f.batch
			spoil(&batch)
			r.requireRefusal(batch, want)
		}
		require.NoError(r, f.do(sendDispatch))
		require.ErrorIs(r, f.step.BindWeights(f.weights), ep.ErrBadInput)
		require.NoError(r, f.do(wholeStep[1:]...))
	})
}

func TestRanksThatChooseDifferentFormatsExchangeNoRows(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		config := small
		config.Hidden = 128
		c := start(t, b, config, 2)
		plain := fanned(c)
		fp8 := *plain
		plain.troubled, fp8.troubled, fp8.Wire = true, true, ep.FP8
		c.each(func(r *rank) {
			r.requireLoss(r.attempt([]*layer{plain, &fp8}[r.number]), channels.ErrMismatch, 1-r.number)
		})
		c.rounds(1)
	})
}

func TestTokensThatDoNotFitASmallerSlabAreReported(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		c := start(t, b, ep.Config{Experts: 4, TopK: 1, Hidden: 8, MaxTokens: 6, Layout: ep.Batched}, 2)
		l := c.layerOf(4, 3).route(func(int, int, int) int { return 1 })
		l.slab, l.troubled = 6, true
		c.each(func(r *rank) {
			if err := r.attempt(l); r.number == 0 {
				r.requireLoss(err, channels.ErrMismatch, 1)
				require.ErrorContains(r, err, "do not fit in the SlabRows of rank 0")
			} else {
				require.Equal(r, sequence(3), r.partial(err).Tokens)
			}
		})
		l.slab, l.troubled = 7, false
		c.each(func(r *rank) { r.round(l) })
		c.rounds(1)
	})
}

func TestWriteActiveFollowsTheStepsBeforeIt(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "grid/inproc", "host/copy"}, func(t *testing.T, b backend) {
		c := newCluster(t, b, roomy, 4)
		c.open(0, 1, 2)
		require.NoError(t, c.ranks[1].mesh.Close())
		c.on([]int{0, 2}, func(r *rank) {
			active := r.blank(ep.I32, 0, 4)
			step, err := r.group.Dispatch(r.ctx, ep.Batch{Stream: r.stream})
			require.NoError(r, err)
			require.ErrorIs(r, r.group.WriteActive(step.Counts(), r.stream), ep.ErrBadInput)
			require.NoError(r, r.group.WriteActive(active, r.stream))
			require.Equal(r, []int32{1, 0, 1, 0}, valuesOf[int32](r.read(active)))
			require.Equal(r, []int{1}, r.partial(r.outcome(step.Combine(r.ctx, ep.Tensor{}))).Ranks)
		})
	})
}
