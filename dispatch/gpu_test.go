package dispatch

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/device/devicetest"
	"github.com/epmesh/epmesh/internal/wire"
)

func TestAChunkFitsItsBlockAndSomeBlocksAreLeftToPack(t *testing.T) {
	for _, budget := range []int{0, 1, 2, 20} {
		for _, topK := range []int{1, 7, 8, 64} {
			for _, tokens := range []int{0, 1, 128, 129, 65536} {
				shape, geometry := devicetest.DeepSeek(8, 65536), devicetest.H100(budget)
				shape.TopK = topK
				l := planSend(wire.NewLayout(shape), geometry, tokens)
				require.LessOrEqual(t, l.ChunkTokens*topK, l.Threads*device.ThreadSlots)
				require.Positive(t, l.ChunkTokens)
				require.Positive(t, l.NumberingBlocks)
				require.LessOrEqual(t, l.Blocks, geometry.Largest[l.Kernel].Blocks)
				require.Equal(t, tokens > 0 && budget != 1, l.Blocks > l.NumberingBlocks, "%+v", l)
			}
		}
	}
}

func TestTheReceiveHalfIsOneLaunchThatLeavesMultiprocessorsFree(t *testing.T) {
	for _, ranks := range []int{2, 8, 32, 72, 256} {
		for _, tokens := range []int{1, 128, 4096} {
			l := wire.NewLayout(devicetest.DeepSeek(ranks, tokens))
			launches, n := planReceive(l, devicetest.H100(0), device.ExpectedRecords(l, &device.Call{}))
			require.Equal(t, 1, n)
			require.LessOrEqual(t, launches[0].Blocks, 132-16)
			require.GreaterOrEqual(t, launches[0].Threads, ranks)
		}
	}
}

func TestOneBlockWaitsUnderABudgetOrForATableThatSharedMemoryCannotHold(t *testing.T) {
	roomy := devicetest.DeepSeek(64, 128)
	roomy.MaxLocal = roomy.Experts
	for _, c := range []struct {
		shape  wire.Shape
		budget int
	}{{devicetest.DeepSeek(8, 128), 20}, {roomy, 0}, {devicetest.DeepSeek(1024, 1), 0}} {
		geometry := devicetest.H100(c.budget)
		launches, n := planReceive(wire.NewLayout(c.shape), geometry, 1000)
		require.Equal(t, 2, n)
		require.Equal(t, []device.Kernel{device.DispatchPlan, device.DispatchScatter}, []device.Kernel{launches[0].Kernel, launches[1].Kernel})
		require.Equal(t, 1, launches[0].Blocks)
		require.GreaterOrEqual(t, launches[0].Threads, c.shape.Ranks)
		require.LessOrEqual(t, launches[1].Blocks, geometry.Largest[device.DispatchScatter].Blocks)
	}
}
