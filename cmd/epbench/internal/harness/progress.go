package harness

import (
	"sync"
	"sync/atomic"
	"time"
)

// Progress counts a rank's work. Advancing it is one atomic add, so a timed loop can afford it.
type Progress struct{ done, total atomic.Int64 }

// Expect sets the total.
func (p *Progress) Expect(total int) { p.total.Store(int64(total)) }

// Advance counts one unit as done.
func (p *Progress) Advance() { p.done.Add(1) }

// ProgressFunc hears how far the work has got, a few times a second.
type ProgressFunc func(done, total int)

// watch calls w, unless it is nil, until stop returns.
func (p *Progress) watch(w ProgressFunc) (stop func()) {
	if w == nil {
		return func() {}
	}
	stopped := make(chan struct{})
	var watching sync.WaitGroup
	watching.Go(func() {
		for tick := time.Tick(200 * time.Millisecond); ; {
			select {
			case <-tick:
				w(int(p.done.Load()), int(p.total.Load()))
			case <-stopped:
				return
			}
		}
	})
	return func() {
		close(stopped)
		watching.Wait()
	}
}
