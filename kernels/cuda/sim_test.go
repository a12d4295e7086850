//go:build cudasim

package cuda_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/sim"
	"github.com/epmesh/epmesh/kernels/cuda"
	"github.com/epmesh/epmesh/kernels/cuda/internal/nvtx/nvtxtest"
)

func TestANewStreamHasDoneWork(t *testing.T) {
	require.NoError(t, sim.Install())
	gpu, err := cuda.Open(0, cuda.Config{})
	require.NoError(t, err)
	defer gpu.Close()
	stream, err := gpu.NewStream()
	require.NoError(t, err)
	require.Positive(t, sim.Completed(uintptr(stream)))
}

// emptyStep takes a step on a rank of two, which is on a GPU if it is rank 0.
func emptyStep(ctx context.Context, config channels.Config) error {
	layer := ep.Config{Experts: 2, TopK: 1, Hidden: 1, MaxTokens: 1}
	if config.Rank == 0 {
		gpu, err := cuda.Open(0, cuda.Config{})
		if err != nil {
			return err
		}
		defer gpu.Close()
		layer.Device = gpu
	}
	mesh, err := channels.Connect(ctx, config)
	if err != nil {
		return err
	}
	defer mesh.Close()
	group, err := ep.Open(ctx, mesh, layer)
	if err != nil {
		return err
	}
	step, err := group.Dispatch(ctx, ep.Batch{})
	if err == nil {
		err = step.Combine(ctx, ep.Tensor{})
	}
	if gpu, ok := layer.Device.(*cuda.Device); ok {
		err = errors.Join(err, gpu.Synchronize(0))
	}
	return err
}

func TestAProfilerSeesTheHalvesAndTheProxy(t *testing.T) {
	ranges := nvtxtest.Record(t, func() {
		require.NoError(t, sim.Install())
		store, network := rendezvous.Memory(), &inproc.Network{Copy: true}
		var errs [2]error
		var both sync.WaitGroup
		for rank := range errs {
			both.Go(func() {
				errs[rank] = emptyStep(t.Context(), channels.Config{Rank: rank, Ranks: 2, Store: store, Transport: network})
			})
		}
		both.Wait()
		require.NoError(t, errors.Join(errs[:]...))
	})
	require.Equal(t, []string{
		"epmesh combine receive", "epmesh combine send", "epmesh dispatch receive", "epmesh dispatch send",
		"epmesh proxy: combine", "epmesh proxy: dispatch",
	}, slices.Sorted(slices.Values(ranges)))
}
