package exchange

import (
	"sync/atomic"
	"time"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/wire"
)

// The proxy's longest naps. A replayed graph cannot wake it, so when it has to send for the
// kernels, the first step after a long pause is late by up to the shorter one.
const (
	longestNapSending = 5 * time.Millisecond
	longestNap        = 20 * time.Millisecond
)

// closingGrace is how long a kernel of a group that is closing may wait for a peer, so that a step which
// was enqueued just before still ends whole if its peers are on time.
const closingGrace = 100 * time.Millisecond

// proxy is the host thread of a group on a GPU. It sends what kernels have signalled to the peers that
// do not map the window, and judges the peers that kernels wait for. It makes no CUDA call that waits
// for the device, so nothing that a kernel needs can be stuck behind that kernel. A nil proxy does nothing.
type proxy struct {
	g                 *Group
	gpu               device.GPU
	dispatch, combine Operation
	spans             Spans
	arrived           []arrivedSignal // of relay
	sending           atomic.Bool
	wakeUp            chan struct{}
	quit              chan struct{}
	done              chan struct{}
}

func startProxy(g *Group, gpu device.GPU, dispatch, combine Operation) *proxy {
	w := &proxy{
		g: g, gpu: gpu, dispatch: dispatch, combine: combine,
		wakeUp: make(chan struct{}, 1), quit: make(chan struct{}), done: make(chan struct{}),
	}
	w.runOnce()
	go w.run()
	return w
}

func (w *proxy) wake() {
	if w == nil || !w.sending.Load() {
		return
	}
	select {
	case w.wakeUp <- struct{}{}:
	default:
	}
}

func (w *proxy) stop() {
	if w != nil {
		close(w.quit)
		<-w.done
	}
}

func (w *proxy) run() {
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
			w.endWatchdogs()
			return
		default:
		}
	}
}

func (w *proxy) endWatchdogs() {
	w.g.proxyMu.Lock()
	defer w.g.proxyMu.Unlock()
	for rank := range w.g.sessions {
		if p := w.g.sessions[rank].Load(); p != nil {
			p.kernelWatchdog.End()
		}
	}
}

// runOnce looks at every active session, and reports whether it passed anything on. Any goroutine may call it.
func (w *proxy) runOnce() bool {
	if w == nil {
		return false
	}
	g := w.g
	g.proxyMu.Lock()
	defer g.proxyMu.Unlock()
	w.gpu.StatusBlock().SetTimeout(min(g.mesh.Timeout(), 24*time.Hour) * (mesh.MaxTimeouts + 1))
	sending, sent := false, w.relay()
	for rank := range g.sessions {
		p := g.sessions[rank].Load()
		if p == nil {
			continue
		}
		if !p.active.Load() || !w.judge(p) {
			p.kernelWatchdog.End()
			continue
		}
		if p.Sent() && p.cause() == nil { // after a verdict, kernels may overwrite what would be sent
			sending, sent = true, w.forward(p) || sent
		}
	}
	w.sending.Store(sending)
	return sent
}

// judge keeps the watchdog for a kernel's wait, and reports whether the session is still active.
func (w *proxy) judge(p *Session) bool {
	status := w.gpu.StatusBlock()
	if status.Masked(p.Rank) == p.id {
		if p.cause() == nil {
			p.peer.Drop(mesh.Explain(mesh.ErrTimeout, "rank %d did not answer within the kernels' own deadline", p.Rank))
		}
		w.g.end(p, p.cause())
		return false
	}
	if wait := status.Waiting(p.Rank); wait != p.kernelWait {
		p.kernelWatchdog.End()
		if p.kernelWait = wait; wait != 0 {
			p.kernelWatchdog.Begin(p.peer)
			p.kernelWaitFrom = mesh.Now()
		}
	}
	if p.kernelWatchdog.Active() {
		p.kernelWatchdog.Check()
		w.cutShort(p)
		p.compareCalls(p.kernelWaitFrom, func() (stall, bool) { return p.kernelStall(status) })
	}
	if p.cause() != nil {
		if p.relayed != nil { // a peer may signal and then leave
			w.relay()
		}
		status.GiveUp(p.Rank, p.id)
	}
	return true
}

// arrivedSignal is one whose rows are in device memory, where kernels may not see them yet.
type arrivedSignal struct {
	*Session
	word  int
	value uint64
}

// relay passes peers' signals on to the kernels, after one flush that comes after all of them were read.
func (w *proxy) relay() bool {
	if !w.gpu.NeedsFlush() {
		return false
	}
	w.arrived = w.arrived[:0]
	for rank := range w.g.sessions {
		p := w.g.sessions[rank].Load()
		if p == nil || p.relayed == nil || !p.active.Load() {
			continue
		}
		for word := wire.Dispatch; word < wire.Barrier; word++ {
			if value := p.theirs[word].Load(); value != p.relayed[word].Load() {
				w.arrived = append(w.arrived, arrivedSignal{p, word, value})
			}
		}
	}
	if len(w.arrived) == 0 {
		return false
	}
	err := w.gpu.Flush()
	for _, s := range w.arrived {
		if err == nil {
			s.relayed[s.word].Store(s.value)
		} else {
			s.peer.Drop(mesh.Explain(mesh.ErrGone, "the rows of rank %d cannot be made visible to the kernels: %v", s.Rank, err))
		}
	}
	return err == nil
}

// cutShort ends a kernel's wait if the group is closing. What is on its way to the peer must have left first.
func (w *proxy) cutShort(p *Session) {
	switch waited := mesh.Now() - p.kernelWaitFrom; {
	case waited < closingGrace || !w.g.closing.Load():
	case !p.Sent() || p.sender.Idle():
		p.rule(ErrClosed)
	case waited > closingGrace+mesh.Linger:
		p.peer.Leave(ErrClosed)
	}
}

// forward sends the data and the signal of each half that a kernel has staged, and what is ready of any that runs.
func (w *proxy) forward(p *Session) (sent bool) {
	for area := range w.g.Layout.Areas {
		sent = w.forwardHalf(p, w.dispatch, wire.Dispatch+area, area, "epmesh proxy: dispatch") || sent
		sent = w.forwardHalf(p, w.combine, wire.Combine+area, area, "epmesh proxy: combine") || sent
	}
	return sent
}

func (w *proxy) forwardHalf(p *Session, operation Operation, word, area int, name string) (sent bool) {
	value, early := p.ours[word].Load(), &p.early[word]
	ended := value != 0 && value != p.sent[word]
	if !ended && !early.advance() {
		return false
	}
	w.gpu.Mark(name)
	defer w.gpu.Unmark()
	if !ended {
		if operation.SpansAhead(&w.spans, p, area, &early.Ahead, early.ready); len(w.spans.Rows) > 0 {
			p.send(&w.spans, word, 0)
		}
		return true
	}
	if value&wire.Withheld == 0 {
		operation.Spans(&w.spans, p, area, &early.Ahead)
	}
	early.finish()
	p.sent[word] = value
	p.send(&w.spans, word, value)
	return true
}
