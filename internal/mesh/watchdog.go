package mesh

import "time"

// MaxTimeouts bounds any one wait, in timeouts, however often the peer says that it is blocked on a third rank.
// Ranks that wait for each other in a circle would otherwise wait for ever.
const MaxTimeouts = 8

// probesPerTimeout is how often a late peer is asked whether it is waiting for another.
const probesPerTimeout = 8

var epoch = time.Now()

// Now is a monotonic clock.
func Now() time.Duration { return time.Since(epoch) }

// Watchdog judges one wait for one peer. The peer is dropped when it has been late for a whole timeout in
// which it did not say that it was itself waiting for a third rank. Deadlines alone would make every
// rank that waits behind a dead one look dead too. The zero Watchdog watches nobody.
type Watchdog struct {
	peer                   *Peer
	start, checked, probed time.Duration
	woke                   time.Duration
	paused                 bool
}

// Begin starts the clock, unless Pause has left it running, and makes this rank report itself as blocked
// to everyone but p.
func (w *Watchdog) Begin(p *Peer) {
	now := Now()
	p.mesh.countWait(p.Rank, 1)
	if !w.paused {
		*w = Watchdog{peer: p, start: now, checked: now, probed: now}
		return
	}
	unanswered := w.probed > max(w.start, time.Duration(p.blockedAt.Load()))
	if now-w.checked > p.mesh.Timeout()/2 && !unanswered { // nobody has probed it meanwhile
		w.woke, w.probed = now, now
		p.Send(topicProbe, nil)
	}
	w.peer, w.paused, w.checked = p, false, now
}

// Pause is End for a wait that the caller will take up again, which must not put off the timeout.
func (w *Watchdog) Pause() {
	if w.Active() {
		w.End()
		w.paused = true
	}
}

// Active reports whether the watchdog has begun and not ended.
func (w *Watchdog) Active() bool { return w.peer != nil }

// End may be called on any watchdog.
func (w *Watchdog) End() {
	if w.peer != nil {
		w.peer.mesh.countWait(w.peer.Rank, -1)
		w.peer = nil
	}
	w.paused = false
}

// Check probes or drops the peer when that is due. Call it at least every CheckInterval.
func (w *Watchdog) Check() {
	if late := w.Judge(MaxTimeouts); late != nil {
		w.peer.Drop(late)
	}
}

// Judge is Check for a caller that drops the peer itself, if at all. It returns why the peer is too late, and
// excuses one that is blocked on a third rank for the given number of timeouts.
func (w *Watchdog) Judge(timeouts int) error {
	p, now := w.peer, Now()
	timeout := p.mesh.Timeout()
	if now-w.checked > timeout/2 && w.woke <= w.start {
		w.woke = now // this process was stopped, and has heard nothing through no fault of the peer's
	}
	w.checked = now

	switch since := max(w.start, w.woke, time.Duration(p.blockedAt.Load())); {
	case now-since >= timeout:
		return Explain(ErrTimeout, "rank %d did not answer within %v", p.Rank, timeout)
	case (now-max(w.start, w.woke))/time.Duration(timeouts) >= timeout:
		return Explain(ErrTimeout, "rank %d has waited for others for %d times %v: do all ranks make their calls in one order?",
			p.Rank, timeouts, timeout)
	case now-w.probed >= timeout/probesPerTimeout:
		w.probed = now
		p.Send(topicProbe, nil)
	}
	return nil
}

// Excuse makes this rank report itself as blocked to every peer, until the function returned is called.
// It is for a wait that is making progress.
func (m *Mesh) Excuse() (end func()) {
	m.countWait(m.Rank(), 1)
	return func() { m.countWait(m.Rank(), -1) }
}

// CheckInterval is how often a watchdog wants to be checked.
func (m *Mesh) CheckInterval() time.Duration {
	return min(max(m.Timeout()/(2*probesPerTimeout), time.Millisecond), 50*time.Millisecond)
}

func (m *Mesh) countWait(rank int, delta int32) {
	m.waits.Add(delta)
	m.waitsOn[rank].Add(delta)
}
