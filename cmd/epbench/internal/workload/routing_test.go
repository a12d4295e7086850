package workload

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/epmesh/epmesh/internal/dtype"
)

var (
	defaults  = Shape{Hidden: 7168, Experts: 256, TopK: 8}
	otherKeys = []Key{{Seed: 1}, {Rank: 1}, {Round: 1}}
)

func load(t testing.TB, name string) *Routing {
	routing, err := LoadRouting(name)
	require.NoError(t, err)
	return routing
}

func router(t testing.TB, name string, given Shape) *Router {
	routing := load(t, name)
	r, err := routing.Router(routing.Complete(given, defaults))
	require.NoError(t, err)
	return r
}

// shares returns the fraction of tokens that name each expert.
func shares(r *Router, key Key) []float64 {
	const tokens = 20000
	ids, _ := r.Route(key, tokens)
	found := make([]float64, r.experts)
	for _, id := range ids {
		found[id] += 1.0 / tokens
	}
	return found
}

func TestGeneratedIDsAreDistinctAndNeverOfAnUnusedExpert(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		positive := rapid.Float64Range(math.SmallestNonzeroFloat64, 1e30)
		counts := rapid.SliceOfN(positive, 1, 200).Draw(t, "counts")
		topK := rapid.IntRange(1, min(len(counts), maxTopK)).Draw(t, "topK")
		counts = append([]float64{0}, counts...)
		r, err := (&Routing{layers: []recordedLayer{{counts: counts}}}).Router(Shape{Experts: len(counts), TopK: topK})
		require.NoError(t, err)
		ids, weights := r.Route(Key{Seed: rapid.Uint64().Draw(t, "seed")}, 20)
		for token := range slices.Chunk(ids, topK) {
			slices.Sort(token)
			require.Len(t, slices.Compact(token), topK)
			require.Positive(t, token[0])
		}
		require.Positive(t, slices.Min(weights))
	})
}

func TestExpertsAreChosenAsOftenAsTheirCountsSay(t *testing.T) {
	for name, want := range map[string][]float64{
		"uniform":                          {.4, .4, .4, .4, .4},
		file(t, "[90, 50, 0, 40, 20]"):     {.9, .5, 0, .4, .2},
		file(t, "[1e6, 0.5, 0, 0.4, 0.1]"): {1, .5, 0, .4, .1},
	} {
		assert.InDeltaSlice(t, want, shares(router(t, name, Shape{Experts: 5, TopK: 2}), Key{}), 0.015)
	}
}

func TestUniformTokensMeetRanksAsIndependentDrawsWould(t *testing.T) {
	const tokens = 20000
	ids, _ := router(t, "uniform", Shape{Experts: 256, TopK: 2}).Route(Key{}, tokens)
	together := 0.0
	for pair := range slices.Chunk(ids, 2) {
		if pair[0]/128 == pair[1]/128 {
			together++
		}
	}
	assert.InDelta(t, 127.0/255, together/tokens, 0.015)
}

func TestSkewedRanksShareTheirHotExperts(t *testing.T) {
	r := router(t, "skewed", Shape{})
	first := shares(r, Key{})
	assert.Greater(t, slices.Max(first), 4*8.0/256)
	assert.InDeltaSlice(t, first, shares(r, Key{Rank: 3, Round: 5}), 0.03)
}

func TestRouteDependsOnTheKeyAlone(t *testing.T) {
	for _, name := range []string{"uniform", "skewed"} {
		ids, weights := router(t, name, Shape{}).Route(Key{}, 7)
		r := router(t, name, Shape{})
		for _, key := range otherKeys {
			otherIDs, otherWeights := r.Route(key, 7)
			assert.NotEqual(t, ids, otherIDs)
			assert.NotEqual(t, weights, otherWeights)
		}
		moreIDs, moreWeights := r.Route(Key{}, 30)
		assert.Equal(t, ids, moreIDs[:7*8])
		assert.Equal(t, weights, moreWeights[:7*8])
	}
}

func TestTraceIsPlayedInOrderHoweverItWasSaved(t *testing.T) {
	for _, text := range savedAs(`["a heading"]
{"type": "meta", "loss": NaN, "topk_ids": null}
{"topk_ids": [0, 9], "topk_weights": [0.75, 0.25]}
{"topk_ids": []}
{"topk_ids": [[1, -1], [2, 2]], "topk_weights": [[0, NaN], [-1, 2e0]]}
{"topk_ids": [3, 4]}`) {
		path := file(t, text)
		assert.Equal(t, Shape{Experts: 10, TopK: 2}, load(t, path).Implied())
		ids, weights := router(t, path, Shape{}).Route(Key{Rank: 1}, 8)
		start := slices.Index(ids, 0)
		assert.Equal(t, []int32{0, 9, 1, -1, 2, 2, 3, 4}, ids[start:start+8])
		weights = weights[start:]
		assert.Equal(t, []float32{0.75, 0.25, 0, weights[3], -1, 2}, weights[:6])
		assert.InDelta(t, 1, weights[6]+weights[7], 1e-6)
	}
}

func TestTraceLinesMayBeVeryLong(t *testing.T) {
	text := `{"topk_ids": [` + strings.Repeat("[100, 200], ", 100_000) + "[5, 300]]}"
	assert.Equal(t, Shape{Experts: 301, TopK: 2}, load(t, file(t, text)).Implied())
}

func TestFileFillsInTheShapeButNeverOverridesIt(t *testing.T) {
	counts, trace := load(t, file(t, "[3, 0, 1]")), load(t, file(t, "\n"+`{"topk_ids": [0, 9]}`))
	assert.Equal(t, Shape{7168, 3, 2}, counts.Complete(Shape{TopK: 2}, defaults))
	assert.Equal(t, Shape{16, 64, 2}, trace.Complete(Shape{Hidden: 16, Experts: 64}, defaults))
	for _, c := range []struct {
		routing *Routing
		given   Shape
		want    string
	}{
		{counts, Shape{Experts: 4}, "counts for 3 experts but 4 were asked for"},
		{counts, Shape{TopK: 3}, "only 2 experts have a count"},
		{trace, Shape{TopK: 8}, "top-k is 2 but 8 was asked for"},
		{trace, Shape{Experts: 9}, "line 2: expert 9 is outside 0..8"},
		{load(t, "uniform"), Shape{Experts: 4, TopK: 5}, "only 4 experts"},
		{load(t, "uniform"), Shape{Experts: 40000}, "1 to 32767"},
		{load(t, "uniform"), Shape{TopK: -1}, "1 to 64"},
	} {
		_, err := c.routing.Router(c.routing.Complete(c.given, defaults))
		assert.ErrorContains(t, err, c.want)
	}
}

func TestRowsAreRepeatableDistinctAndInRange(t *testing.T) {
	row := func(key Key, token, hidden int) []uint16 {
		values := make([]uint16, hidden)
		key.Row(values, token)
		return values
	}
	long := row(Key{}, 0, 7169)
	for _, hidden := range []int{0, 1, 7, 130} {
		assert.Equal(t, long[:hidden], row(Key{}, 0, hidden))
	}
	assert.NotEqual(t, long[:8], row(Key{}, 1, 8))
	for _, key := range otherKeys {
		assert.NotEqual(t, long[:8], row(key, 0, 8))
	}
	magnitudes := make([]float64, len(long))
	negative := 0
	for i, bits := range long {
		magnitudes[i] = math.Abs(float64(dtype.FromBF16(bits)))
		negative += int(bits >> 15)
	}
	assert.GreaterOrEqual(t, slices.Min(magnitudes), 0x1p-10)
	assert.Less(t, slices.Max(magnitudes), 0x1p5)
	assert.InEpsilon(t, len(long)/2, negative, 0.1)
}

func TestUnevenTokensCoverTheRange(t *testing.T) {
	seen := map[int]bool{}
	for rank := 1; rank < 100; rank++ {
		seen[Key{Rank: rank}.UnevenTokens(3)] = true
	}
	assert.Equal(t, map[int]bool{0: true, 1: true, 2: true, 3: true}, seen)
	assert.Equal(t, 128, Key{Seed: 5, Round: 2}.UnevenTokens(128))
}

func BenchmarkRoute(b *testing.B) {
	r := router(b, "skewed", Shape{})
	for b.Loop() {
		r.Route(Key{}, 4096)
	}
}

func BenchmarkRow(b *testing.B) {
	row := make([]uint16, 7168)
	for b.Loop() {
		Key{}.Row(row, 0)
	}
}
