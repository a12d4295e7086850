package eptest_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/ep/eptest"
)

const ranks, tokens = 3, 9

func shaped(c ep.Config) ep.Config {
	c.Experts, c.TopK, c.Hidden, c.MaxTokens, c.MaxLocalExperts = 7, 4, 600, tokens, 5
	return c
}

func open(t *testing.T, config ep.Config) *eptest.Cluster {
	cluster, err := eptest.Open(t.Context(), ranks, config)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, cluster.Close()) })
	return cluster
}

// mix reads every part of a row, so that any misplaced byte shows.
func mix(output []float32, expert int, row eptest.Row) {
	for i := range output {
		if row.Values != nil {
			output[i] = row.Values[(i+expert)%len(output)] / float32(expert+3)
		} else {
			output[i] = float32(row.Bytes[(i+expert)%len(row.Bytes)]) - float32(row.Scales[i%len(row.Scales)])/7
		}
	}
}

func fill[T any](n int, next func() T) []T {
	all := make([]T, n)
	for i := range all {
		all[i] = next()
	}
	return all
}

func randomBatch(c ep.Config, rank int) (batch ep.Batch, addend ep.Tensor) {
	random, element := rand.New(rand.NewPCG(1, uint64(rank))), max(c.Element, ep.BF16)
	value, bits := func() float32 { return float32(random.NormFloat64()) }, func() byte { return byte(random.Uint32()) }
	ids := fill(tokens*c.TopK, func() int32 { return random.Int32N(int32(c.Experts)+1) - 1 })
	batch = ep.Batch{
		Tokens:  eptest.Encode(element, fill(tokens*c.Hidden, value), tokens, c.Hidden),
		Experts: ep.Host([]ep.DType{ep.I32, ep.U32}[rank%2], ids, tokens, c.TopK),
		Weights: ep.Host(ep.F32, fill(tokens*c.TopK, value), tokens, c.TopK),
	}
	if c.Wire == ep.Opaque {
		batch.Tokens = ep.Host(ep.U8, fill(tokens*c.RowBytes, bits), tokens, c.RowBytes)
		batch.Scales = ep.Host(ep.U8, fill(tokens*c.ScaleBytes, bits), tokens, c.ScaleBytes)
	}
	return batch, eptest.Encode(element, fill(tokens*c.Hidden, value), tokens, c.Hidden)
}

func TestGroupMatchesReferenceInEveryMode(t *testing.T) {
	for name, config := range map[string]ep.Config{
		"plain":          {Alignment: 4},
		"f16 local":      {Element: ep.F16, Combine: ep.Local},
		"prefer local":   {Combine: ep.Local, PreferLocal: true},
		"fp8 columns":    {Wire: ep.FP8, ScaleLayout: ep.ColumnMajor, Combine: ep.Local},
		"fp8 batched":    {Wire: ep.FP8, Layout: ep.Batched},
		"packed batched": {Wire: ep.FP8Pow2, ScaleLayout: ep.PackedUE8M0, Layout: ep.Batched},
		"fp8 combine":    {CombineWire: ep.FP8},
		"per token":      {Wire: ep.FP8, Layout: ep.PerToken, Combine: ep.Local, CombineWire: ep.FP8},
		"opaque":         {Wire: ep.Opaque, RowBytes: 301, ScaleBytes: 7},
		"opaque columns": {Wire: ep.Opaque, RowBytes: 300, ScaleBytes: 12, ScaleLayout: ep.ColumnMajor, Layout: ep.Batched},
	} {
		t.Run(name, func(t *testing.T) {
			layer := eptest.Layer{Config: shaped(config), Expert: mix, Table: ep.SpreadTable(7, []int{0, 1, 2}, 2)}
			require.NoError(t, open(t, layer.Config).Run(t.Context(), func(ctx context.Context, rank int, group *ep.Group) (err error) {
				batch, addend := randomBatch(layer.Config, rank)
				batch.ValidTokens = ep.Host(ep.I32, []int32{int32(tokens - rank)}, 1)
				if batch.Placement, err = group.NewPlacement(layer.Table); err != nil {
					return err
				}
				step, err := group.Dispatch(ctx, batch)
				if err != nil {
					return err
				}
				y := ep.Host(addend.DType(), make([]uint16, addend.ByteSize()/2), tokens, layer.Config.Hidden)
				want, err := layer.Reference(rank, batch, addend)
				err = errors.Join(err, layer.RunExperts(step, batch.Placement), step.CombineAdd(ctx, y, addend))
				assert.Equal(t, ep.Data[uint16](want), ep.Data[uint16](y))
				return err
			}))
		})
	}
}

func zeros(dtype ep.DType, shape ...int) ep.Tensor {
	bytes := dtype.Size()
	for _, length := range shape {
		bytes *= length
	}
	return ep.Host(dtype, ep.Data[byte](ep.Host(ep.U32, make([]uint32, (bytes+3)/4)))[:bytes], shape...)
}

func TestAStepMayHaveItsOwnFormatAndLateWeights(t *testing.T) {
	layer := eptest.Layer{Config: shaped(ep.Config{}), Expert: mix}
	require.NoError(t, open(t, layer.Config).Run(t.Context(), func(ctx context.Context, rank int, group *ep.Group) error {
		batch, _ := randomBatch(layer.Config, rank)
		batch.Format, batch.LateWeights = &ep.Format{Wire: ep.FP8Pow2, ScaleLayout: ep.PackedUE8M0}, true
		unweighted, y := batch, zeros(ep.BF16, tokens, layer.Config.Hidden)
		unweighted.Weights = ep.Tensor{}
		step, err := group.Dispatch(ctx, unweighted)
		if err != nil {
			return err
		}
		want, err := layer.Reference(rank, batch, ep.Tensor{})
		err = errors.Join(err, layer.RunExperts(step, group.Placement()), step.BindWeights(batch.Weights), step.Combine(ctx, y))
		assert.Equal(t, ep.Data[uint16](want), ep.Data[uint16](y))
		return err
	}))
}

// deliveryFor returns FP8 tensors for the routes' rows, and one for their outputs.
func deliveryFor(c ep.Config, routes ep.Routes, slabRows int) (d ep.Delivery, outputs ep.Tensor) {
	slabs, rows, blocks := []int{}, routes.Rows(), (c.Hidden+127)/128
	if c.Layout == ep.Batched {
		slabs, rows = []int{routes.Counts().Dim(0)}, slabRows
	}
	tensor := func(dtype ep.DType, height, width int) ep.Tensor {
		return zeros(dtype, append(slabs, height, width)...)
	}
	d.In, d.InScales = tensor(ep.E4M3, rows, c.Hidden), tensor(ep.F32, rows, blocks)
	if c.ScaleLayout == ep.ColumnMajor {
		d.InScales = tensor(ep.F32, blocks, (rows+3)/4*4)
	}
	if c.Layout == ep.PerToken {
		d.InExperts, d.InWeights = tensor(ep.I32, rows, c.TopK), tensor(ep.F32, rows, c.TopK)
	}
	return d, tensor(ep.BF16, rows, c.Hidden)
}

func TestAStreamedBatchMatchesReference(t *testing.T) {
	for name, config := range map[string]ep.Config{
		"aligned":         {Alignment: 4, CombineWire: ep.FP8},
		"columns":         {ScaleLayout: ep.ColumnMajor, Combine: ep.Local},
		"batched columns": {ScaleLayout: ep.ColumnMajor, Layout: ep.Batched},
		"per token":       {Layout: ep.PerToken, Combine: ep.Local},
	} {
		t.Run(name, func(t *testing.T) {
			config = shaped(config)
			config.Wire, config.MaxTokens, config.StreamOnly = ep.FP8, 2, true
			layer := eptest.Layer{Config: config, Expert: mix, Table: ep.SpreadTable(7, []int{0, 1, 2}, 1)}
			require.NoError(t, open(t, config).Run(t.Context(), func(ctx context.Context, rank int, group *ep.Group) error {
				batch, addend := randomBatch(config, rank)
				routing := ep.Routing{Experts: batch.Experts, Weights: batch.Weights}
				if config.Layout == ep.Batched {
					routing.SlabRows = ranks * tokens
				}
				routes, err := group.Route(ctx, routing)
				if err != nil {
					return err
				}
				delivery, outputs := deliveryFor(config, routes, routing.SlabRows)
				delivery.Tokens = batch.Tokens
				if err := group.DispatchAlong(ctx, routes, delivery); err != nil {
					return err
				}
				assert.ErrorContains(t, layer.RunExpertsAlong(routes, delivery, ep.Tensor{}, group.Placement()), "outputs' tensor is missing")
				assert.ErrorContains(t, layer.RunExpertsAlong(routes, ep.Delivery{}, outputs, group.Placement()), "In is missing")

				y := zeros(ep.BF16, tokens, config.Hidden)
				want, err := layer.Reference(rank, batch, addend)
				err = errors.Join(err, layer.RunExpertsAlong(routes, delivery, outputs, group.Placement()),
					group.CombineAlong(ctx, routes, ep.Return{Outputs: outputs, Y: y, Addend: addend}))
				assert.Equal(t, ep.Data[uint16](want), ep.Data[uint16](y))
				return err
			}))
		})
	}
}

func TestAnErrorOnOneRankReleasesTheOthers(t *testing.T) {
	broken := errors.New("broken")
	err := open(t, shaped(ep.Config{})).Run(t.Context(), func(ctx context.Context, rank int, group *ep.Group) error {
		if rank == 2 {
			return broken
		}
		return group.Barrier(ctx)
	})
	require.ErrorIs(t, err, broken)
	assert.EqualError(t, err, "rank 2: broken")
}

func TestARankCanDieInMidStep(t *testing.T) {
	cluster := open(t, shaped(ep.Config{}))
	require.NoError(t, cluster.Run(t.Context(), func(ctx context.Context, rank int, group *ep.Group) error {
		step, err := group.Dispatch(ctx, ep.Batch{})
		if err != nil {
			return err
		}
		if rank == 1 {
			assert.NoError(t, cluster.Kill(rank))
			return errors.New("the dead are not heard")
		}
		assert.ErrorIs(t, step.Combine(ctx, ep.Tensor{}), channels.ErrGone)
		_, err = group.Agree(ctx)
		return err
	}))
	assert.Equal(t, []int{0, 2}, cluster.Group(0).Active())
	assert.EqualError(t, cluster.Kill(ranks), "eptest: rank 3 is outside 0..2")
	assert.Nil(t, cluster.Group(ranks))
}

func TestBadInputIsExplained(t *testing.T) {
	_, err := eptest.Open(t.Context(), 0, shaped(ep.Config{}))
	require.ErrorContains(t, err, "0 ranks")

	for want, spoil := range map[string]func(*eptest.Layer, *ep.Batch){
		"has no Expert":         func(l *eptest.Layer, _ *ep.Batch) { l.Expert = nil },
		"needs a Table":         func(l *eptest.Layer, _ *ep.Batch) { l.Config.Combine = ep.Local },
		"Tokens is BF16":        func(l *eptest.Layer, _ *ep.Batch) { l.Config.Element = ep.F16 },
		"Weights is missing":    func(_ *eptest.Layer, b *ep.Batch) { b.Weights = ep.Tensor{} },
		"given to BindWeights":  func(_ *eptest.Layer, b *ep.Batch) { b.Weights, b.LateWeights = ep.Tensor{}, true },
		"bytes of host memory":  func(_ *eptest.Layer, b *ep.Batch) { b.Weights = ep.OnDevice(ep.F32, 256, tokens, 4) },
		"slot 1: expert 7":      func(_ *eptest.Layer, b *ep.Batch) { ep.Data[int32](b.Experts)[1] = 7 },
		"ValidTokens is 10, ou": func(_ *eptest.Layer, b *ep.Batch) { b.ValidTokens = ep.Host(ep.I32, []int32{10}, 1) },
	} {
		layer := eptest.Layer{Config: shaped(ep.Config{}), Expert: mix}
		batch, _ := randomBatch(layer.Config, 0)
		spoil(&layer, &batch)
		_, err := layer.Reference(0, batch, ep.Tensor{})
		assert.ErrorContains(t, err, want)
	}
}
