package cpu

import (
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// bytesPerWorker is the least work that pays for waking a worker.
	bytesPerWorker = 1 << 20
	// rangeBytes is about the size of a range. Short ranges let workers that start late finish together.
	rangeBytes = 128 << 10
	// finishSpin is how long the caller polls for the last ranges before it sleeps.
	finishSpin = 50 * time.Microsecond
)

// A pool shares a job between the calling goroutine and workers that sleep between jobs. Ranges are claimed, not
// assigned, so the caller never waits for a worker that has not been given a core.
type pool struct {
	leastBytes int             // a job must exceed this to be shared
	wake       []chan struct{} // one for each worker but the caller
	finished   chan struct{}   // a worker that finishes a job's last range sends here
	stopped    atomic.Bool
	running    sync.WaitGroup

	// The job may be read only while holding a range of it, since a worker can wake after its job has ended.
	work                      func(worker, from, to int)
	items, rangeItems, ranges int
	unclaimed, unfinished     atomic.Int64 // count ranges
}

func newPool(threads int) *pool {
	p := &pool{leastBytes: math.MaxInt, wake: make([]chan struct{}, threads-1), finished: make(chan struct{}, 1)}
	if threads > 1 {
		p.leastBytes = 2*bytesPerWorker - 1
	}
	for i := range p.wake {
		p.wake[i] = make(chan struct{}, 1)
		p.running.Go(func() { p.serve(i + 1) })
	}
	return p
}

func (p *pool) Threads() int { return len(p.wake) + 1 }

func (p *pool) Split(work func(worker, from, to int), items, itemBytes int) {
	if items*itemBytes > p.leastBytes {
		p.share(work, items, itemBytes)
	} else if items > 0 {
		work(0, 0, items)
	}
}

func (p *pool) share(work func(worker, from, to int), items, itemBytes int) {
	workers := min(p.Threads(), items, items*itemBytes/bytesPerWorker, runtime.GOMAXPROCS(0))
	if workers == 1 || p.stopped.Load() {
		work(0, 0, items)
		return
	}
	p.work, p.items, p.rangeItems = work, items, max(rangeBytes/itemBytes, 1)
	p.ranges = (items + p.rangeItems - 1) / p.rangeItems
	p.unfinished.Store(int64(p.ranges))
	p.unclaimed.Store(int64(p.ranges))
	p.wakeWorkers(workers - 1)
	if last := p.runRanges(0); !last {
		for start := time.Now(); p.unfinished.Load() > 0 && time.Since(start) < finishSpin; {
		}
		<-p.finished
	}
	p.work = nil
}

func (p *pool) wakeWorkers(count int) {
	for _, wake := range p.wake[:count] {
		select {
		case wake <- struct{}{}:
		default: // The worker has yet to take the last signal.
		}
	}
}

func (p *pool) serve(worker int) {
	for !p.stopped.Load() {
		<-p.wake[worker-1]
		if last := p.runRanges(worker); last {
			p.finished <- struct{}{}
		}
	}
}

// runRanges works until no range is left to claim, and reports whether it finished the job.
func (p *pool) runRanges(worker int) bool {
	for {
		left := p.unclaimed.Add(-1)
		if left < 0 {
			return false
		}
		from := (p.ranges - 1 - int(left)) * p.rangeItems
		p.work(worker, from, min(from+p.rangeItems, p.items))
		fenceStreams()
		if unfinished := p.unfinished.Add(-1); unfinished == 0 {
			return true
		}
	}
}

// stop ends the workers and waits for them. It may be called again, and during a Split, which still completes.
func (p *pool) stop() {
	p.stopped.Store(true)
	p.wakeWorkers(len(p.wake))
	p.running.Wait()
}
