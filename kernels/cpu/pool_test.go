package cpu

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/wire"
)

func newEngine(t testing.TB, threads int) device.CPU {
	e, err := Device{Threads: threads}.NewEngine(device.Setup{
		Layout: &wire.Layout{PrivateBytes: 64}, HostWindow: func() ([]byte, error) { return nil, nil },
	})
	require.NoError(t, err)
	return e.(device.CPU)
}

// openEngine returns an engine that closes with the test, and lets four of its workers run at once on any machine.
func openEngine(t *testing.T, threads int) device.CPU {
	e, was := newEngine(t, threads), runtime.GOMAXPROCS(4)
	t.Cleanup(func() {
		assert.NoError(t, e.Close())
		runtime.GOMAXPROCS(was)
	})
	return e
}

// requireCovers checks one Split. Its counts are plain, so that the race detector checks the ordering too.
func requireCovers(t *testing.T, e device.CPU, items, itemBytes int) {
	visits, busy := make([]int, items), make([]atomic.Int32, e.Threads())
	e.Split(func(worker, from, to int) {
		assert.EqualValues(t, 1, busy[worker].Add(1), "concurrent calls for one worker")
		assert.Less(t, from, to)
		runtime.Gosched()
		for i := from; i < to; i++ {
			visits[i]++
		}
		busy[worker].Add(-1)
	}, items, itemBytes)
	require.Equal(t, slices.Repeat([]int{1}, items), visits)
}

// countWorkers returns how many workers exist, and how many of them are asleep.
func countWorkers() (all, asleep int) {
	stacks := make([]byte, 1<<20)
	for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
		if strings.Contains(stack, "(*pool).serve") {
			all++
			asleep += strings.Count(stack, "[chan receive")
		}
	}
	return all, asleep
}

func TestThreadsAreCheckedAndNamed(t *testing.T) {
	for _, threads := range []int{-1, maxThreads + 1} {
		_, err := Device{Threads: threads}.NewEngine(device.Setup{})
		require.ErrorIs(t, err, mesh.ErrBadInput)
		assert.ErrorContains(t, err, fmt.Sprintf("Threads is %d, outside 0..1024", threads))
	}
	for threads, suffix := range []string{")", ")", ", 2 threads)"} {
		assert.Equal(t, "cpu ("+ISA()+suffix, Device{Threads: threads}.String())
		assert.Equal(t, max(threads, 1), openEngine(t, threads).Threads())
	}
}

func TestSplitCoversEveryItemOnce(t *testing.T) {
	for _, threads := range []int{1, 2, 3, maxThreads} {
		e := openEngine(t, threads)
		for range 10 {
			for _, items := range []int{0, 1, 2, 3, 17, 301} {
				for _, itemBytes := range []int{0, 1, 7168, rangeBytes + 1, 1 << 22} {
					requireCovers(t, e, items, itemBytes)
				}
			}
		}
	}
}

func TestSplitIsOneDirectCallWhenSharingCannotPay(t *testing.T) {
	retired := openEngine(t, 4)
	retired.Retire()
	for e, itemBytes := range map[device.CPU]int{openEngine(t, 1): 1 << 22, openEngine(t, 4): 64, retired: 1 << 22} {
		var calls [][3]int
		for _, items := range []int{0, 100} {
			e.Split(func(worker, from, to int) { calls = append(calls, [3]int{worker, from, to}) }, items, itemBytes)
		}
		assert.Equal(t, [][3]int{{0, 0, 100}}, calls)
	}
}

func TestSplitRunsTheCallerAndEveryWorkerAtOnce(t *testing.T) {
	e := openEngine(t, 4)
	var arrived atomic.Int32
	e.Split(func(worker, _, _ int) {
		arrived.Or(1 << worker)
		assert.Eventually(t, func() bool { return arrived.Load() == 0b1111 }, 30*time.Second, time.Millisecond)
	}, 4, bytesPerWorker)
	assert.EqualValues(t, 0b1111, arrived.Load())
}

func TestSplitAllocatesNothing(t *testing.T) {
	// AllocsPerRun would leave one processor, and so nobody to share with.
	e, work := openEngine(t, 4), func(_, _, _ int) { runtime.Gosched() }
	const runs = 1000
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for range runs {
		e.Split(work, 8, bytesPerWorker)
		e.Split(work, 8, 1)
	}
	runtime.ReadMemStats(&after)
	assert.Zero(t, (after.Mallocs-before.Mallocs)/runs)
}

func TestWorkersSleepWhenIdleAndEndWithTheEngine(t *testing.T) {
	requireAsleep := func(want int) {
		require.Eventually(t, func() bool {
			all, asleep := countWorkers()
			return all == want && asleep == want
		}, 30*time.Second, time.Millisecond)
	}
	retired, closed := openEngine(t, 4), newEngine(t, 3)
	requireCovers(t, retired, 64, bytesPerWorker)
	requireAsleep(5)
	retired.Retire()
	requireAsleep(2)
	require.NoError(t, closed.Close())
	requireAsleep(0)
}

func TestSplitCompletesWhileTheEngineRetires(t *testing.T) {
	for range 100 {
		e := openEngine(t, 4)
		var retiring sync.WaitGroup
		retiring.Go(e.Retire)
		for range 3 {
			requireCovers(t, e, 16, bytesPerWorker)
		}
		retiring.Wait()
	}
}

func BenchmarkSplitCopies(b *testing.B) {
	for _, rows := range []int{8, 160, 512, 4096} {
		const rowBytes = 2 * benchHidden
		from, to := slices.Repeat([]byte{1}, rows*rowBytes), make([]byte, rows*rowBytes)
		work := func(_, first, end int) {
			for row := first; row < end; row++ {
				copy(to[row*rowBytes:][:rowBytes], from[row*rowBytes:])
			}
		}
		for _, threads := range []int{1, 2, 64} {
			b.Run(fmt.Sprintf("%d rows/%d threads", rows, threads), func(b *testing.B) {
				e := newEngine(b, threads)
				b.SetBytes(int64(len(to)))
				b.ReportAllocs()
				for b.Loop() {
					e.Split(work, rows, rowBytes)
				}
				require.NoError(b, e.Close())
			})
		}
	}
}
