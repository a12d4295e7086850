package balance

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func skewed(experts int, seed uint64) []int64 {
	random := rand.New(rand.NewPCG(seed, 0))
	counts := make([]int64, experts)
	for i := range counts {
		counts[i] = int64(1e4 * math.Exp(random.NormFloat64()))
	}
	return counts
}

// imbalance is the busiest rank's load over the mean.
func imbalance(counts []int64, placement [][]int, ranks int) float64 {
	load, total := make([]float64, ranks), 0.0
	for expert, holders := range placement {
		total += float64(counts[expert])
		for _, rank := range holders {
			load[rank] += float64(counts[expert]) / float64(len(holders))
		}
	}
	return slices.Max(load) * float64(ranks) / total
}

func TestPlanIsValidAndDeterministic(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		counts := rapid.SliceOfN(rapid.Int64Min(0), 1, 40).Draw(t, "counts")
		ranks := rapid.SliceOfNDistinct(rapid.IntRange(0, 1023), 1, 12, rapid.ID).Draw(t, "ranks")
		spare := rapid.OneOf(rapid.IntRange(0, 60), rapid.Just(math.MaxInt)).Draw(t, "spare")
		placement, err := Plan(counts, ranks, spare)
		require.NoError(t, err)
		require.Len(t, placement, len(counts))

		held, total := make([]int, len(ranks)), 0
		for _, holders := range placement {
			require.NotEmpty(t, holders)
			require.IsIncreasing(t, holders)
			require.Subset(t, ranks, holders)
			for _, rank := range holders {
				held[slices.Index(ranks, rank)]++
				total++
			}
		}
		require.Equal(t, len(counts)+min(spare, len(counts)*(len(ranks)-1)), total)
		require.LessOrEqual(t, slices.Max(held)-slices.Min(held), 1)

		slices.Reverse(ranks)
		again, err := Plan(counts, ranks, spare)
		require.NoError(t, err)
		require.Equal(t, placement, again)
	})
}

func TestPlanEvensOutSkewedCounts(t *testing.T) {
	for _, size := range []struct{ experts, ranks, spare int }{{64, 8, 8}, {256, 32, 32}, {896, 256, 384}} {
		for seed := range uint64(10) {
			counts := skewed(size.experts, seed)
			placement, err := Plan(counts, upTo(size.ranks), size.spare)
			require.NoError(t, err)
			assert.Less(t, imbalance(counts, placement, size.ranks), 1.05, "%+v, seed %d", size, seed)
		}
	}
}

func TestPlanRefusesBadInput(t *testing.T) {
	refusal := func(counts []int64, ranks []int, spare int) error {
		_, err := Plan(counts, ranks, spare)
		return err
	}
	assert.ErrorContains(t, refusal(nil, []int{0}, 0), "no counts")
	assert.ErrorContains(t, refusal([]int64{1}, nil, 0), "no ranks")
	assert.ErrorContains(t, refusal([]int64{1}, []int{0, -2}, 0), "rank -2")
	assert.ErrorContains(t, refusal([]int64{1}, []int{3, 0, 3}, 0), "rank 3 is listed twice")
	assert.ErrorContains(t, refusal([]int64{1}, []int{0}, -1), "spare is -1")
	assert.ErrorContains(t, refusal([]int64{1, -5}, []int{0}, 0), "expert 1 has count -5")
}

func TestSpreadGivesBlocksThenTheFollowingRanks(t *testing.T) {
	ranks := []int{7, 0, 4}
	assert.Equal(t, [][]int{{0}, {0}, {4}, {4}, {7}}, Spread(5, ranks, 1))
	assert.Equal(t, [][]int{{0}, {4}}, Spread(2, ranks, 0))
	assert.Equal(t, [][]int{{0, 4}, {0, 4}, {4, 7}, {0, 7}}, Spread(4, ranks, 2))
	assert.Equal(t, [][]int{{0, 4, 7}}, Spread(1, ranks, 9))
	assert.Nil(t, Spread(4, nil, 1))
	assert.Equal(t, []int{7, 0, 4}, ranks)
}

func BenchmarkPlan(b *testing.B) {
	counts, ranks := skewed(896, 1), upTo(256)
	for b.Loop() {
		_, err := Plan(counts, ranks, 256)
		require.NoError(b, err)
	}
}
