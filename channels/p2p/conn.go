package p2p

import (
	"cmp"
	"slices"
	"time"

	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

// conn is all that goes on with one incarnation of one rank. It is under the endpoint's lock.
type conn struct {
	endpoint *Endpoint
	rank     int
	peer     *mesh.Peer // nil for this rank itself
	heard    bool       // the peer has an endpoint

	unmatched queues[*job]
	announced queues[announcement]
	jobs      []*job
	feeding   map[uint64]*job // by sink
	flights   [window]*flight

	sinks            map[uint64]*sink
	due              map[*sink]bool // those that the peer must attend to now
	unannounced      []*sink
	offered, cleared []*arrival

	imported map[uint64]*memory
	revoked  []*memory
	senders  []link.Sender

	broadcasts broadcasts

	moved    time.Duration // when the peer last did its part, or had none to do
	judged   time.Duration // what moved was when the watchdog began
	watchdog mesh.Watchdog

	failure           error // the connection's, when this turn began
	ending            error // why it takes no more work
	saidBye, heardBye bool
	closed            chan struct{}
}

// connTo returns a working conn to a rank.
func (e *Endpoint) connTo(rank int) (*conn, error) {
	if e.closing {
		return nil, errClosed
	}
	if err := e.mesh.CheckRanks(rank); err != nil {
		return nil, badInput("%v", err)
	}
	peer := e.mesh.Peer(rank)
	switch {
	case peer == nil && rank != e.rank:
		return nil, mesh.Explain(mesh.ErrGone, "rank %d is not connected", rank)
	case peer != nil && peer.Err() != nil:
		return nil, peer.Err()
	}
	l := e.connOf(peer)
	return l, l.ending
}

func (e *Endpoint) connOf(peer *mesh.Peer) *conn {
	if l := e.byPeer[peer]; l != nil {
		return l
	}
	l := &conn{
		endpoint: e, rank: e.rank, peer: peer, moved: mesh.Now(), closed: make(chan struct{}),
		unmatched: queues[*job]{}, announced: queues[announcement]{}, feeding: map[uint64]*job{},
		sinks: map[uint64]*sink{}, due: map[*sink]bool{}, imported: map[uint64]*memory{},
	}
	e.byPeer[peer], e.conns = l, append(e.conns, l)
	if peer != nil {
		l.rank = peer.Rank
		go func(closed <-chan struct{}) {
			select {
			case <-peer.Done():
				e.wake()
			case <-closed:
			}
		}(l.closed)
	}
	l.post(&frame{kind: frameHello})
	return l
}

func (l *conn) post(f *frame) {
	switch {
	case l.ending != nil && f.kind != frameBye:
	case l.peer == nil:
		l.endpoint.deliver(nil, f)
	default:
		l.peer.Send(topic, f.encode())
	}
}

func (l *conn) peerErr() error {
	if l.peer == nil {
		return nil
	}
	return l.peer.Err()
}

func (l *conn) maps() bool { return l.peer == nil || l.peer.Link.Maps() }

// gated reports whether closing an inbox stops the peer's writes. A put cannot be stopped.
func (l *conn) gated() bool {
	way := l.peer.Link.Way()
	return way == "tcp" || way == "inproc"
}

// refuse drops a peer that has broken the protocol.
func (l *conn) refuse(what string) {
	l.drop(mesh.Explain(mesh.ErrMismatch, "rank %d sent %s", l.rank, what))
}

func (l *conn) drop(why error) {
	if l.peer != nil {
		l.peer.Drop(why)
	}
	l.ending = cmp.Or(l.ending, l.peerErr(), why)
}

func (l *conn) take(f *frame) {
	switch e := l.endpoint; {
	case f == nil:
		l.refuse("a message that cannot be read")
	case f.kind == frameBye:
		l.heardBye = true
		l.ending = cmp.Or(l.ending, mesh.Explain(mesh.ErrGone, "rank %d has closed its endpoint", l.rank))
	case f.kind == frameNotify:
		e.notifications = append(e.notifications, Notification{l.rank, f.body})
		e.spreadNews()
	case l.ending != nil:
	case f.kind == frameHello:
		for _, s := range l.unannounced {
			l.announce(s)
		}
		l.heard, l.unannounced = true, nil
	case f.kind == frameAnnounce:
		l.takeAnnouncement(f)
	case f.kind == frameCease:
		l.broadcasts.cease(f.tag, ceased{cmp.Or(f.err, canceledBy(l.rank))})
	default:
		l.moved = mesh.Now()
		l.takeWork(f)
	}
}

func (l *conn) takeWork(f *frame) {
	switch f.kind {
	case frameFetch:
		l.takeFetch(f)
	case frameWithdraw:
		f.err = cmp.Or(f.err, canceledBy(l.rank))
		l.takeWithdrawal(f)
	case frameAbort:
		if s := l.sinks[f.sink]; s != nil {
			l.endSink(s, cmp.Or(f.err, canceledBy(l.rank)))
		}
	case frameOffer:
		l.takeOffer(f)
	case frameClear:
		l.takeClearance(f)
	case frameAck:
		l.takeAck(f)
	case frameAsk:
		l.takeAsk(f)
	case frameExport:
		l.takeExport(f)
	case frameRevoke:
		l.takeRevoke(f)
	case frameReturn:
		if m := l.endpoint.regions[f.region]; m != nil {
			l.endExport(m)
		}
	}
}

// sending reports whether the channels still read this rank's memory.
func (l *conn) sending() bool {
	return slices.ContainsFunc(l.senders, func(o link.Sender) bool { return !o.Idle() })
}

// waiting reports whether a transfer is under way that needs the peer.
func (l *conn) waiting() bool {
	return len(l.due) > 0 || len(l.cleared) > 0 || l.flights != [window]*flight{} || l.sending() ||
		len(l.jobs) > 0 && len(l.jobs[0].remote) > 0 && l.jobs[0].remote[0].awaited
}

// judge keeps a watchdog while the peer holds something up, and reports whether it needs calling again.
func (l *conn) judge(now time.Duration) bool {
	const dragging = time.Millisecond
	waiting := l.peer != nil && l.waiting()
	if !waiting {
		l.moved = now
	}
	if now-l.moved < dragging {
		l.watchdog.End()
		return waiting
	}
	if !l.watchdog.Active() || l.judged != l.moved {
		l.watchdog.End()
		l.watchdog.Begin(l.peer)
		l.judged = l.moved
	}
	l.watchdog.Check()
	return true
}

// windDown says bye once nothing more is being written, and reports whether the conn can be closed.
func (l *conn) windDown() bool {
	if l.peerErr() != nil {
		return true
	}
	if !l.saidBye && !l.sending() {
		l.saidBye = true
		l.post(&frame{kind: frameBye})
	}
	return l.saidBye && (l.heardBye || !l.heard || l.peer == nil)
}

// close shuts the peer out, and only then fails the requests and so gives back their buffers.
// Nothing may be left to send.
func (l *conn) close() {
	e, why := l.endpoint, l.ending
	l.watchdog.End()
	for _, m := range e.allocations {
		l.endExport(m)
	}
	for _, m := range l.imported {
		m.dead = why
		l.forget(m)
	}
	for _, a := range slices.Concat(l.offered, l.cleared) {
		l.abandon(a, why)
	}
	for _, s := range l.sinks {
		l.endSink(s, why)
	}
	for _, c := range l.flights {
		if c != nil {
			l.land(c, why)
		}
	}
	for _, j := range l.jobs {
		l.stop(j, why)
	}
	for _, jobs := range l.unmatched {
		for _, j := range jobs {
			l.stop(j, why)
		}
	}
	close(l.closed)
	*l = conn{endpoint: e, rank: l.rank, peer: l.peer, ending: why}
	if l.peerErr() != nil {
		delete(e.byPeer, l.peer)
	}
	e.spreadNews()
}
