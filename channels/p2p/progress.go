package p2p

import (
	"cmp"
	"slices"
	"time"

	"github.com/epmesh/epmesh/internal/mesh"
)

// pendingFrame is a frame that has not been dealt with. The frame is nil if it could not be read.
type pendingFrame struct {
	from  *mesh.Peer
	frame *frame
}

// deliver runs on a peer's reader, so it does not wait for the endpoint's lock.
func (e *Endpoint) deliver(from *mesh.Peer, f *frame) {
	e.pendingMu.Lock()
	defer e.pendingMu.Unlock()
	if e.pendingClosed {
		turnAway(pendingFrame{from, f})
		return
	}
	e.pending = append(e.pending, pendingFrame{from, f})
	e.wake()
}

// turnAway answers for an endpoint that has closed.
func turnAway(l pendingFrame) {
	if l.from != nil && l.frame != nil && l.frame.kind == frameHello {
		l.from.Send(topic, (&frame{kind: frameBye}).encode())
	}
}

func (e *Endpoint) wake() {
	select {
	case e.woken <- struct{}{}:
	default:
	}
}

func (e *Endpoint) takeMail() (found bool) {
	e.pendingMu.Lock()
	pending := e.pending
	e.pending = nil
	e.pendingMu.Unlock()
	for _, m := range pending {
		if e.closing && e.byPeer[m.from] == nil {
			turnAway(m)
		} else {
			e.connOf(m.from).take(m.frame)
		}
	}
	return len(pending) > 0
}

// outlook is what a turn has found.
type outlook struct {
	moved   bool
	polling bool // something will happen that wakes nobody: a signal, or bytes leaving
	judging bool
}

// turn gives every conn one step, so that a long transfer holds up neither other peers nor callers.
func (e *Endpoint) turn() (o outlook) {
	// A peer's failure counts only once all that it sent before has been read.
	for _, l := range e.conns {
		l.failure = l.peerErr()
	}
	o.moved = e.takeMail()
	now := mesh.Now()
	e.conns = slices.DeleteFunc(e.conns, func(l *conn) bool {
		if l.ending = cmp.Or(l.ending, l.failure); l.ending == nil {
			if l.collect() {
				l.moved, o.moved = now, true
			}
			o.moved = l.clear() || o.moved
			o.moved = l.issue() || o.moved
			l.returnRevoked()
		} else if l.windDown() {
			l.close()
			o.moved = true
			return true
		}
		o.polling = o.polling || len(l.cleared) > 0 || l.sending() || l.ending != nil
		o.judging = l.judge(now) || o.judging
		return false
	})
	if n := len(e.conns); n > 1 && o.moved { // the first connection has the first pick of the pool
		first := e.conns[0]
		copy(e.conns, e.conns[1:])
		e.conns[n-1] = first
	}
	e.freeReleased()
	return o
}

// run is the endpoint's goroutine. It drives the transport while bytes are on their way, and else sleeps.
func (e *Endpoint) run() {
	defer close(e.stopped)
	driver, timer, moved := e.mesh.Driver(), time.NewTimer(0), mesh.Now()
	for {
		e.mu.Lock()
		o := e.turn()
		over := e.closing && e.finishClosing()
		e.mu.Unlock()

		idle := mesh.Now() - moved
		nap := mesh.Nap(idle)
		if o.polling && (o.moved || nap == 0) {
			e.driving.Store(true)
			o.moved = driver.Poll() || o.moved
		} else if (over || !o.moved) && e.driving.Swap(false) {
			driver.Release()
		}

		switch {
		case over:
			return
		case o.moved:
			moved = mesh.Now()
		case o.polling && nap == 0:
			mesh.Pause(idle, driver.InProcess())
		case o.polling:
			e.sleep(timer, min(nap, time.Millisecond))
		case o.judging:
			e.sleep(timer, e.mesh.CheckInterval())
		default:
			<-e.woken
		}
	}
}

func (e *Endpoint) sleep(timer *time.Timer, span time.Duration) {
	timer.Reset(span)
	select {
	case <-timer.C:
	case <-e.woken:
		timer.Stop()
	}
}
