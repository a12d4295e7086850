package ep_test

import (
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/ep"
)

func benchmarkCPUBackends(b *testing.B, run func(*testing.B, backend)) {
	for _, on := range backendsOf("cpu", nil, "shm", "tcp", "rma") {
		b.Run(on.name, func(b *testing.B) { run(b, on) })
	}
}

// stepper returns a function that takes steps of 8 tokens on a new group of two ranks.
func stepper(b *testing.B, on backend, maxTokens int) func(steps int) time.Duration {
	c := start(b, on, ep.Config{Experts: 256, TopK: 8, Hidden: 7168, MaxTokens: maxTokens, Wire: ep.FP8}, 2)
	l, flights := c.layerOf(8, 8), make([]*flight, 2)
	c.each(func(r *rank) { r.round(l); flights[r.number] = r.newFlight(l) })
	return func(steps int) time.Duration {
		began := time.Now()
		c.each(func(r *rank) {
			for range steps {
				require.NoError(r, bareStep(flights[r.number], false))
			}
		})
		return time.Since(began)
	}
}

// BenchmarkSpareCapacity gives the time of the same steps with MaxTokens 4,096 over that with 8.
func BenchmarkSpareCapacity(b *testing.B) {
	benchmarkCPUBackends(b, func(b *testing.B, on backend) {
		tight, spare := stepper(b, on, 8), stepper(b, on, 4096)
		var ratios []float64
		for b.Loop() {
			ratios = append(ratios, float64(spare(100))/float64(tight(100)))
		}
		slices.Sort(ratios)
		b.ReportMetric(ratios[len(ratios)/2], "spare/tight")
	})
}

// BenchmarkIdleGroup gives the share of a core that both ranks together use between steps.
func BenchmarkIdleGroup(b *testing.B) {
	used := func() time.Duration {
		var usage syscall.Rusage
		require.NoError(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	benchmarkCPUBackends(b, func(b *testing.B, on backend) {
		stepper(b, on, 8)(10)
		began, before := time.Now(), used()
		for b.Loop() {
			time.Sleep(time.Second)
		}
		b.ReportMetric(100*float64(used()-before)/float64(time.Since(began)), "%core")
	})
}
