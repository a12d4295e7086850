package stats

import (
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gonum.org/v1/gonum/stat/distuv"
)

func TestSummaryTakesItsQuantilesFromTheSamples(t *testing.T) {
	samples := make([]float64, 200)
	for i := range samples {
		samples[i] = float64(200 - i)
	}
	assert.Equal(t, Summary{P50: 100, P99: 198, Mean: 100.5, Min: 1, Max: 200}, Summarize(samples))
	assert.Equal(t, 200.0, samples[0], "the samples were reordered")
	assert.Equal(t, samples, slices.Concat(Batches(samples)...))
	assert.Len(t, Batches(samples[:3]), 3)
	assert.Equal(t, Interval{7, 7}, MedianInterval(Batches([]float64{7})))
	assert.Equal(t, resolution, MedianInterval([][]float64{{10}, {1e5}})[0], "a bound below any clock's tick")
}

func TestIntervalsCoverTheTrueMedianNineteenTimesInTwenty(t *testing.T) {
	const experiments, truth = 2000, 50.0
	random, covered := rand.New(rand.NewPCG(1, 2)), 0
	for range experiments {
		trials := make(Trials, 5)
		for i := range trials {
			luck := 0.1 * random.NormFloat64() // shared by a repeat's samples
			for range 21 {
				trials[i] = append(trials[i], truth*math.Exp(luck+0.1*random.NormFloat64()))
			}
		}
		if trials.Interval().Overlaps(Interval{truth, truth}) {
			covered++
		}
	}
	assert.InDelta(t, 0.95, float64(covered)/experiments, 0.025)
}

func TestInterleaveFinishesAPassBeforeTheNext(t *testing.T) {
	var order []int
	trials, err := Interleave(4, 3, func(setting int) ([]float64, error) {
		order = append(order, setting)
		return []float64{float64(setting)}, nil
	})
	require.NoError(t, err)
	assert.Equal(t, []int{0, 1, 2, 3, 1, 0, 3, 2, 2, 3, 0, 1}, order)
	assert.Equal(t, Trials{{2}, {2}, {2}}, trials[2])

	broken := errors.New("broken")
	_, err = Interleave(4, 3, func(int) ([]float64, error) { return nil, broken })
	assert.ErrorIs(t, err, broken)
}

func TestVerdictSeparatesOnlyWhatTheIntervalsDo(t *testing.T) {
	slow, near, fast := Contender{"slow", 15, Interval{14, 16}}, Contender{"near", 12, Interval{10.5, 14}}, Contender{"fast", 10, Interval{9, 11}}
	assert.Equal(t, Verdict{
		Work: "8 tokens", Best: "fast", Tied: []string{"near"}, Slower: []string{"slow"},
		Text: "At 8 tokens, the best setting is fast (10.0 µs). These can't be told from it: near. The rest are slower, by 50% or more.",
	}, Judge("8 tokens", []Contender{slow, near, fast}))
	assert.Contains(t, Judge("", []Contender{slow, fast}).Text, "Every other is slower")
	assert.Contains(t, Judge("", []Contender{near, fast}).Text, "No other can be told from it")
	assert.Contains(t, Judge("", []Contender{near}).Text, "only setting")
}

func TestTailIntervalsCoverTheTrueP99(t *testing.T) {
	const experiments, luck, scatter = 400, 0.1, 0.3
	truth := math.Exp(distuv.UnitNormal.Quantile(0.99) * math.Hypot(luck, scatter))
	random := rand.New(rand.NewPCG(1, 2))
	for _, rounds := range []int{TailSamples / 5, 400} {
		covered, width := 0, 0.0
		for range experiments {
			trials := make(Trials, 5)
			for i := range trials {
				shared := luck * random.NormFloat64()
				for range rounds {
					trials[i] = append(trials[i], math.Exp(shared+scatter*random.NormFloat64()))
				}
			}
			interval := TailInterval(trials)
			if width += interval.Percent() / experiments; interval.Contains(truth) {
				covered++
			}
		}
		assert.GreaterOrEqual(t, float64(covered)/experiments, 0.93, "%d rounds", rounds)
		assert.Less(t, width, 30.0, "%d rounds", rounds)
	}
	assert.Zero(t, TailInterval(Batches(make([]float64, TailSamples-1))))
}

func TestPassesEndAtThePrecisionOrTheTimeLimit(t *testing.T) {
	// passes returns when a goal ends, if a pass takes a second and the last setting's repeats are a factor apart.
	passes := func(goal Goal, factor float64) (int, Ending) {
		all := make([]Trials, 2)
		for n := 1; ; n++ {
			require.NoError(t, Pass(all, goal.Repeats, func(setting int) ([]float64, error) {
				return []float64{100 * math.Pow(factor, float64(setting*(n%2)))}, nil
			}))
			if ending := goal.Ending(all, time.Duration(n)*time.Second); ending != "" {
				return n, ending
			}
		}
	}
	for _, c := range []struct {
		goal   Goal
		factor float64
		passes int
		ending Ending
	}{
		{Goal{Repeats: 5}, 3, 5, ByRepeats},
		{Goal{5, 5, time.Hour}, 1, 5, ByPrecision},
		{Goal{5, 5, time.Hour}, 1.2, 17, ByPrecision}, // t(16) × ln 1.2 × 0.5145 / √17 = 0.0482, and ln 1.05 = 0.0488
		{Goal{5, 5, 10500 * time.Millisecond}, 1.2, 10, ByTimeLimit},
		{Goal{5, 5, time.Nanosecond}, 1.2, 2, ByTimeLimit},
		{Goal{5, 5, time.Nanosecond}, 1, 2, ByPrecision},
	} {
		n, ending := passes(c.goal, c.factor)
		assert.Equal(t, []any{c.passes, c.ending}, []any{n, ending}, "%+v", c)
	}
	wide := slices.Repeat(Trials{{1}, {100}}, MaxRepeats/2)
	assert.Equal(t, ByRepeats, Goal{5, 1, time.Hour}.Ending([]Trials{wide}, time.Second))
}
