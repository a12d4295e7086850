package verify

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/kernels/cpu"
)

func layerSpec(tokens, chunkTokens int) Spec {
	return Spec{Only: "^layer/", Layer: &Layer{Workload: bench.Workload{Routing: "uniform", Options: layer.Options{
		Tokens: tokens, ChunkTokens: chunkTokens, Hidden: 130, Experts: 9, TopK: 3,
		IDType: "int32", DType: "fp8", Combine: "exact", CombineDType: "bf16", Layout: "contiguous", Alignment: 1,
	}}}}
}

func TestTheUsersLayerIsStreamedInMemoryThatDoesNotGrowWithIt(t *testing.T) {
	registered := func(tokens, chunkTokens, cases int) int {
		report, err := Run(t.Context(), inProcess(3), layerSpec(tokens, chunkTokens), nil)
		require.NoError(t, err)
		require.Equal(t, cases, report.Passed, report.Wrong)
		full := report.Cases[0]
		assert.Equal(t, []int{tokens, chunkTokens, 130, 9, 3}, []int{full.Tokens, full.ChunkTokens, full.Hidden, full.Experts, full.TopK})
		return full.RegisteredBytes
	}
	streamed := registered(1000, 50, 3)
	assert.Equal(t, streamed, registered(100, 50, 3))
	assert.Greater(t, registered(1000, 0, 2), 4*streamed)
}

// In the garbling job, rank 1's kernels change one bit of a row far into its first batch.
var garbling = harness.NewJob("garbling", func(ctx context.Context, r *harness.Rank, spec Spec) (Report, error) {
	if r.Rank == 1 {
		r.Device.Kernels = &garblingCPU{rows: 900}
	}
	return work(ctx, r, spec)
})

type garblingCPU struct {
	cpu.Device
	rows int
}

func (g *garblingCPU) NewEngine(setup device.Setup) (device.Engine, error) {
	engine, err := g.Device.NewEngine(setup)
	return garblingEngine{engine.(device.CPU), g}, err
}

type garblingEngine struct {
	device.CPU
	owner *garblingCPU
}

func (e garblingEngine) Quantize(codes []byte, scales []float32, row []uint16, next *uint16, f16, pow2 bool) {
	e.CPU.Quantize(codes, scales, row, next, f16, pow2)
	if e.owner.rows--; e.owner.rows == -1 {
		codes[0] ^= 1
	}
}

func TestOneWrongBitLateInALongBatchFailsItsCase(t *testing.T) {
	report, err := garbling.Do(t.Context(), inProcess(2), layerSpec(1000, 50), nil)
	require.NoError(t, err)
	assert.Equal(t, []int{1, 2}, []int{report.Failed, report.Passed})
	assert.Regexp(t, `^case layer/full: .*token 900\b`, report.Wrong)
}
