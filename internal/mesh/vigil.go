package mesh

import "time"

// MaxTimeouts bounds any one wait, in timeouts, whatever excuses the peer gives. Ranks that wait
// for each other in a circle would otherwise excuse each other for ever.
const MaxTimeouts = 8

// probesPerTimeout is how often a late peer is asked whether it is waiting for another.
const probesPerTimeout = 8

var epoch = time.Now()

// Now is a monotonic clock.
func Now() time.Duration { return time.Since(epoch) }

// Vigil judges one wait for one peer. The peer is dropped when it has been late for a whole timeout in
// which it did not say that it was itself waiting for a third rank. Deadlines alone would make every
// rank that waits behind a dead one look dead too. The zero Vigil watches nobody.
type Vigil struct {
	peer                   *Peer
	start, checked, probed time.Duration
	woke                   time.Duration
	paused                 bool
}

// Begin starts the clock, unless Pause has left it running, and makes this rank's own lateness excusable
// to everyone but p.
func (v *Vigil) Begin(p *Peer) {
	now := Now()
	p.mesh.countWait(p.Rank, 1)
	if !v.paused {
		*v = Vigil{peer: p, start: now, checked: now, probed: now}
		return
	}
	unanswered := v.probed > max(v.start, time.Duration(p.excusedAt.Load()))
	if now-v.checked > p.mesh.Timeout()/2 && !unanswered { // nobody has asked it for an excuse meanwhile
		v.woke, v.probed = now, now
		p.Send(topicProbe, nil)
	}
	v.peer, v.paused, v.checked = p, false, now
}

// Pause is End for a wait that the caller will take up again, which must not put off the timeout.
func (v *Vigil) Pause() {
	if v.Active() {
		v.End()
		v.paused = true
	}
}

// Active reports whether the vigil has begun and not ended.
func (v *Vigil) Active() bool { return v.peer != nil }

// End may be called on any vigil.
func (v *Vigil) End() {
	if v.peer != nil {
		v.peer.mesh.countWait(v.peer.Rank, -1)
		v.peer = nil
	}
	v.paused = false
}

// Check probes or drops the peer when that is due. Call it at least every CheckInterval.
func (v *Vigil) Check() {
	p, now := v.peer, Now()
	timeout := p.mesh.Timeout()
	if now-v.checked > timeout/2 && v.woke <= v.start {
		v.woke = now // this process was stopped, and has heard nothing through no fault of the peer's
	}
	v.checked = now

	switch since := max(v.start, v.woke, time.Duration(p.excusedAt.Load())); {
	case now-since >= timeout:
		p.Drop(Explain(ErrTimeout, "rank %d did not answer within %v", p.Rank, timeout))
	case (now-max(v.start, v.woke))/MaxTimeouts >= timeout:
		p.Drop(Explain(ErrTimeout, "rank %d has waited for others for %d times %v: do all ranks make their calls in one order?",
			p.Rank, MaxTimeouts, timeout))
	case now-v.probed >= timeout/probesPerTimeout:
		v.probed = now
		p.Send(topicProbe, nil)
	}
}

// CheckInterval is how often a vigil wants to be checked.
func (m *Mesh) CheckInterval() time.Duration {
	return min(max(m.Timeout()/(2*probesPerTimeout), time.Millisecond), 50*time.Millisecond)
}

func (m *Mesh) countWait(rank int, delta int32) {
	m.waits.Add(delta)
	m.waitsOn[rank].Add(delta)
}
