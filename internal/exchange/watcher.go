package exchange

import (
	"sync/atomic"
	"time"

	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

// The watcher's longest naps. A replayed graph cannot wake it, so when it has to send for the
// kernels, the first step after a long pause is late by up to the shorter one.
const (
	longestNapSending = 5 * time.Millisecond
	longestNap        = 20 * time.Millisecond
)

// watcher is the host thread of a group on a GPU. It sends what kernels have signalled to the peers that
// do not map the window, and judges the peers that kernels wait for. It makes no CUDA call that waits
// for the device, so nothing that a kernel needs can be stuck behind that kernel. A nil watcher does nothing.
type watcher struct {
	g       *Group
	spans   []link.Span
	sending atomic.Bool
	wakeUp  chan struct{}
	quit    chan struct{}
	done    chan struct{}
}

func startWatcher(g *Group) *watcher {
	w := &watcher{g: g, wakeUp: make(chan struct{}, 1), quit: make(chan struct{}), done: make(chan struct{})}
	w.runOnce()
	go w.run()
	return w
}

func (w *watcher) wake() {
	if w == nil || !w.sending.Load() {
		return
	}
	select {
	case w.wakeUp <- struct{}{}:
	default:
	}
}

func (w *watcher) stop() {
	if w != nil {
		close(w.quit)
		<-w.done
	}
}

func (w *watcher) run() {
	defer close(w.done)
	driver, timer := w.g.driver, time.NewTimer(0)
	moved, polling := mesh.Now(), false
	for {
		busy := w.runOnce()
		sending, idle := w.sending.Load(), mesh.Now()-moved
		nap := min(mesh.Nap(idle), longestNapSending)
		if !sending {
			nap = longestNap
		}
		if nap == 0 {
			polling = true
			busy = driver.Poll() || busy
		} else if polling {
			polling = false
			driver.Release()
		}

		switch {
		case busy:
			moved = mesh.Now()
		case nap < time.Millisecond:
			mesh.Pause(idle, driver.InProcess())
		default:
			timer.Reset(nap)
			select {
			case <-timer.C:
			case <-w.wakeUp:
				moved = mesh.Now()
			case <-w.quit:
			}
		}
		select {
		case <-w.wakeUp:
			moved = mesh.Now()
		case <-w.quit:
			w.endVigils()
			return
		default:
		}
	}
}

func (w *watcher) endVigils() {
	w.g.watching.Lock()
	defer w.g.watching.Unlock()
	for rank := range w.g.pairs {
		if p := w.g.pairs[rank].Load(); p != nil {
			p.kernelVigil.End()
		}
	}
}

// runOnce looks at every active pair, and reports whether it sent anything. Any goroutine may call it.
func (w *watcher) runOnce() (sent bool) {
	if w == nil {
		return false
	}
	g := w.g
	g.watching.Lock()
	defer g.watching.Unlock()
	g.Queue.Mail().SetPatience(min(g.mesh.Timeout(), 24*time.Hour) * (mesh.MaxTimeouts + 1))
	sending := false
	for rank := range g.pairs {
		p := g.pairs[rank].Load()
		if p == nil {
			continue
		}
		if !p.active.Load() || !w.judge(p) {
			p.kernelVigil.End()
			continue
		}
		if p.outlet != nil {
			sending, sent = true, w.forward(p) || sent
		}
	}
	w.sending.Store(sending)
	return sent
}

// judge keeps the vigil for a kernel's wait, and reports whether the pair is still active.
func (w *watcher) judge(p *Pair) bool {
	mail := w.g.Queue.Mail()
	if mail.Masked(p.Rank) == p.session {
		if p.cause() == nil {
			p.peer.Drop(mesh.Explain(mesh.ErrTimeout, "rank %d did not answer within the kernels' own deadline", p.Rank))
		}
		w.g.end(p, p.cause())
		return false
	}
	if wait := mail.Waiting(p.Rank); wait != p.kernelWait {
		p.kernelVigil.End()
		if p.kernelWait = wait; wait != 0 {
			p.kernelVigil.Begin(p.peer)
		}
	}
	if p.kernelVigil.Active() {
		p.kernelVigil.Check()
	}
	if p.cause() != nil {
		mail.GiveUp(p.Rank, p.session)
	}
	return true
}

// forward sends the data and the signal of each half that a kernel has signalled in our own window.
func (w *watcher) forward(p *Pair) (sent bool) {
	g := w.g
	for area := range g.Layout.Areas {
		for _, half := range [...]int{wire.Dispatch, wire.Combine} {
			value := p.ours[half+area].Load()
			if value == p.sent[half+area] || uint32(value>>32) != p.session {
				continue
			}
			w.spans = w.spans[:0]
			if half == wire.Dispatch {
				w.spans = g.config.GatherDispatch(w.spans, g, p, area)
			} else if value&wire.Withheld == 0 {
				w.spans = g.config.GatherCombine(w.spans, g, p, area)
			}
			p.sent[half+area], sent = value, true
			p.outlet.Send(p.source, w.spans, half+area, value)
		}
	}
	return sent
}
