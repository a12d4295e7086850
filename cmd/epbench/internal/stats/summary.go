// Package stats turns timings into figures with known noise, and compares settings fairly.
package stats

import (
	"fmt"
	"math"
	"slices"
	"sort"
	"time"

	"gonum.org/v1/gonum/stat"
	"gonum.org/v1/gonum/stat/distuv"
)

// Microseconds returns a time as a sample.
func Microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

// Figure formats a measurement with three significant digits or more.
func Figure(value float64) string {
	switch {
	case value < 10:
		return fmt.Sprintf("%.2f", value)
	case value < 1000:
		return fmt.Sprintf("%.1f", value)
	}
	return fmt.Sprintf("%.0f", value)
}

// Summary describes a set of samples.
type Summary struct {
	P50  float64 `json:"p50"`
	P99  float64 `json:"p99"`
	Mean float64 `json:"mean"`
	Min  float64 `json:"min"`
	Max  float64 `json:"max"`
}

// Summarize describes samples, of which there must be one at least. Its quantiles are among the samples.
func Summarize(samples []float64) Summary {
	sorted := slices.Sorted(slices.Values(samples))
	return Summary{
		P50: stat.Quantile(0.5, stat.Empirical, sorted, nil), P99: stat.Quantile(0.99, stat.Empirical, sorted, nil),
		Mean: stat.Mean(sorted, nil), Min: sorted[0], Max: sorted[len(sorted)-1],
	}
}

// Interval is a low and a high bound.
type Interval [2]float64

// Overlaps reports whether two intervals have a value in common.
func (i Interval) Overlaps(other Interval) bool { return i[0] <= other[1] && other[0] <= i[1] }

// Contains reports whether a value is within the bounds.
func (i Interval) Contains(value float64) bool { return i[0] <= value && value <= i[1] }

// Spread returns the factor by which either bound differs from the interval's geometric middle.
func (i Interval) Spread() float64 {
	return math.Sqrt(math.Max(i[1], resolution) / math.Max(i[0], resolution))
}

// Percent returns Spread as the percentage by which the high bound is above the middle.
func (i Interval) Percent() float64 { return 100 * (i.Spread() - 1) }

// resolution is a nanosecond, in the µs that samples are in. No clock here tells less from nothing.
const resolution = 1e-3

// MedianInterval returns a 95% interval around the median of all the batches' samples. Neighbouring samples
// share their luck, so the unit of noise is the batch: the width is Student's, from the logarithms of the
// batches' own medians, since times vary by factors and are never negative. One batch says nothing of noise,
// and gives an interval of no width.
func MedianInterval(batches [][]float64) Interval {
	return batchInterval(batches, func(s Summary) float64 { return s.P50 })
}

func batchInterval(batches [][]float64, statistic func(Summary) float64) Interval {
	centre := statistic(Summarize(slices.Concat(batches...)))
	if len(batches) < 2 {
		return Interval{centre, centre}
	}
	logs := make([]float64, len(batches))
	for i, batch := range batches {
		logs[i] = math.Log(math.Max(statistic(Summarize(batch)), resolution))
	}
	n := float64(len(logs))
	half := distuv.StudentsT{Sigma: 1, Nu: n - 1}.Quantile(0.975) * stat.StdErr(stat.StdDev(logs, nil), n)
	return Interval{max(centre/math.Exp(half), min(centre, resolution)), centre * math.Exp(half)}
}

// TailSamples is the fewest samples whose largest is above the true p99 nineteen times in twenty.
const TailSamples = 300

// TailInterval returns a 95% interval around the p99 of all the batches' samples, or the zero Interval if they are
// fewer than TailSamples. It covers two kinds of noise: how the batches' own p99s differ, as in MedianInterval, and
// how many samples happened to fall in the tail, which is binomial.
func TailInterval(batches [][]float64) Interval {
	sorted := slices.Sorted(slices.Values(slices.Concat(batches...)))
	if len(sorted) < TailSamples {
		return Interval{}
	}
	below := distuv.Binomial{N: float64(len(sorted)), P: 0.99} // how many samples are below the true p99
	quantile := func(p float64) int {
		return sort.Search(len(sorted)-1, func(k int) bool { return below.CDF(float64(k)) >= p })
	}
	between := batchInterval(batches, func(s Summary) float64 { return s.P99 })
	return Interval{min(between[0], sorted[quantile(0.025)-1]), max(between[1], sorted[quantile(0.975)])}
}

// Batches splits samples into at most ten runs of neighbours, for MedianInterval.
func Batches(samples []float64) [][]float64 {
	batches := make([][]float64, min(10, len(samples)))
	for i := range batches {
		batches[i] = samples[i*len(samples)/len(batches) : (i+1)*len(samples)/len(batches)]
	}
	return batches
}
