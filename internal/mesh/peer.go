package mesh

import (
	"bufio"
	"cmp"
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/epmesh/epmesh/internal/mesh/link"
)

// maxUnread bounds the messages that a peer may have waiting here.
const maxUnread = 4 * MaxBody

// Peer is a connection to one incarnation of a rank. Once failed, it stays failed.
type Peer struct {
	Rank int
	Link link.Link

	mesh  *Mesh
	conn  net.Conn
	token string
	ready chan struct{} // closed when the connection is in use

	failing   sync.Once
	err       atomic.Pointer[error]
	done      chan struct{}
	leaving   atomic.Bool  // the connection is about to end
	aliveAt   atomic.Int64 // when it last answered a probe
	blockedAt atomic.Int64 // when it last said that it was waiting for a third rank

	delivering  sync.Mutex // keeps a topic's messages in order
	mu          sync.Mutex
	unsent      []byte
	writing     bool
	flushed     chan struct{} // if not nil, closed when all of unsent has been written
	wakeWriter  chan struct{}
	unread      map[string][][]byte
	unreadBytes int
	arrived     chan struct{} // closed and replaced when unread grows
}

func newPeer(m *Mesh, conn net.Conn, h hello) *Peer {
	return &Peer{
		Rank: h.Rank, mesh: m, conn: conn, token: h.Token,
		ready: make(chan struct{}), done: make(chan struct{}), wakeWriter: make(chan struct{}, 1),
		unread: map[string][][]byte{}, arrived: make(chan struct{}),
	}
}

// Err says why the connection failed, or is nil. By the time it is set, the link is closed.
func (p *Peer) Err() error {
	if err := p.err.Load(); err != nil {
		return *err
	}
	return nil
}

// Stays reports whether the connection works, and neither end has begun to close it.
func (p *Peer) Stays() bool { return !p.leaving.Load() }

// Answers reports whether the peer's process has answered a probe lately, whatever its caller is doing.
func (p *Peer) Answers() bool {
	at := time.Duration(p.aliveAt.Load())
	return at != 0 && Now()-at < p.mesh.Timeout()/2
}

// Done is closed when the connection has failed.
func (p *Peer) Done() <-chan struct{} { return p.done }

// Drop gives up on the peer, and tells it so in case it is only slow.
func (p *Peer) Drop(why error) { p.fail(why, topicDropped) }

// Leave hangs up as a closing mesh does, but at once.
func (p *Peer) Leave(why error) { p.fail(why, topicBye) }

func (p *Peer) fail(why error, lastWord string) {
	p.failing.Do(func() {
		if p.leaving.Store(true); lastWord != "" {
			p.Send(lastWord, nil)
		}
		p.Link.Close()
		p.err.Store(&why)
		_ = p.conn.SetWriteDeadline(time.Now().Add(Linger)) // fails only if it is closed already
		close(p.done)
		for _, w := range p.mesh.watches.Range {
			w.(*Watch).note(p)
		}
		p.mesh.Logger().Debug("connection ended", "peer", p.Rank, "why", why)
	})
}

// channelBroke lets the control connection speak first, since it can tell why.
func (p *Peer) channelBroke(err error) {
	select {
	case <-p.ready:
	case <-p.done:
	}
	select {
	case <-time.After(50 * time.Millisecond):
		p.fail(Explain(ErrGone, "a channel to rank %d broke: %v", p.Rank, err), "")
	case <-p.done:
	}
}

// Send queues a message of at most MaxBody bytes. Messages arrive in order, unless the connection fails.
func (p *Peer) Send(topic string, body []byte) {
	if p.Err() != nil {
		return
	}
	p.mu.Lock()
	p.unsent = appendFrame(p.unsent, topic, body)
	p.mu.Unlock()
	p.wake()
}

func (p *Peer) wake() {
	select {
	case p.wakeWriter <- struct{}{}:
	default:
	}
}

// Flush waits, for at most Linger, until the operating system has all that was sent to the peers. A call that
// peers depend on ends with it, since the process may exit as soon as the call returns.
func (m *Mesh) Flush() {
	var linger <-chan time.Time
	for _, p := range m.Peers() {
		flushed := p.pendingWrites()
		if flushed == nil {
			continue
		}
		if linger == nil {
			linger = time.After(Linger)
		}
		select {
		case <-flushed:
		case <-p.done:
		case <-linger:
			return
		}
	}
}

// pendingWrites returns a channel that is closed when what has been sent so far is written, or nil if it is.
func (p *Peer) pendingWrites() <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.unsent) == 0 && !p.writing {
		return nil
	}
	if p.flushed == nil {
		p.flushed = make(chan struct{})
		p.wake()
	}
	return p.flushed
}

// write leaves it to the reader to notice a failure, so that the peer's last words are heard first.
func (p *Peer) write() {
	defer p.conn.Close()
	var batch []byte
	for last := false; !last; {
		select {
		case <-p.wakeWriter:
		case <-p.done:
			last = true
		}
		p.mu.Lock()
		flushed := p.flushed
		batch, p.unsent, p.flushed, p.writing = p.unsent, batch[:0], nil, true
		p.mu.Unlock()
		if len(batch) > 0 {
			_, _ = p.conn.Write(batch)
		}
		p.mu.Lock()
		p.writing = false
		p.mu.Unlock()
		if flushed != nil {
			close(flushed)
		}
	}
}

func (p *Peer) read() {
	in := bufio.NewReader(p.conn)
	for p.Err() == nil {
		topic, body, err := readFrame(in)
		switch {
		case err != nil:
			p.fail(Explain(ErrGone, "rank %d is gone: its connection ended (%v)", p.Rank, err), "")
		case topic == topicBye:
			p.fail(Explain(ErrGone, "rank %d has left", p.Rank), "")
		case topic == topicDropped:
			p.fail(Explain(ErrDropped, "rank %d has dropped this rank", p.Rank), "")
		case topic == topicProbe:
			if p.mesh.waits.Load() > p.mesh.waitsOn[p.Rank].Load() {
				p.Send(topicBlocked, nil)
			}
			p.Send(topicAlive, nil)
		case topic == topicBlocked:
			p.blockedAt.Store(int64(Now()))
		case topic == topicAlive:
			p.aliveAt.Store(int64(Now()))
		case topic == topicLeaving:
			p.leaving.Store(true)
		default:
			p.keep(topic, body)
			p.deliver(topic)
		}
	}
}

func (p *Peer) keep(topic string, body []byte) {
	p.mu.Lock()
	p.unread[topic] = append(p.unread[topic], body)
	p.unreadBytes += unreadCost(body)
	flooded := p.unreadBytes > maxUnread
	close(p.arrived)
	p.arrived = make(chan struct{})
	p.mu.Unlock()
	if w, watched := p.mesh.watches.Load(topic); watched {
		w.(*Watch).note(p)
	}
	if flooded {
		p.Drop(Explain(ErrGone, "rank %d sent over %d bytes of control messages that nothing here reads", p.Rank, maxUnread))
	}
}

func unreadCost(body []byte) int { return len(body) + 64 }

// take returns a topic's oldest message, or else a channel that is closed when another arrives.
func (p *Peer) take(topic string) (body []byte, more <-chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	queue := p.unread[topic]
	if len(queue) == 0 {
		return nil, p.arrived
	}
	if p.unread[topic] = queue[1:]; len(queue) == 1 {
		delete(p.unread, topic)
	}
	p.unreadBytes -= unreadCost(queue[0])
	return queue[0], nil
}

func (p *Peer) deliver(topic string) {
	p.delivering.Lock()
	defer p.delivering.Unlock()
	for {
		h, handled := p.mesh.handlers.Load(topic)
		if !handled {
			return
		}
		body, more := p.take(topic)
		if more != nil {
			return
		}
		h.(Handler)(p, body)
	}
}

// Receive waits for the next message of a topic that has no handler. A peer that is late is dropped.
// Messages that arrived before a failure, or before the context ended, are still returned.
func (p *Peer) Receive(ctx context.Context, topic string) ([]byte, error) {
	var watchdog Watchdog
	watchdog.Begin(p)
	defer watchdog.End()
	tick := time.NewTicker(p.mesh.CheckInterval())
	defer tick.Stop()
	for {
		failed := cmp.Or(p.Err(), context.Cause(ctx))
		body, more := p.take(topic)
		if more == nil {
			return body, nil
		}
		if failed != nil {
			return nil, failed
		}
		select {
		case <-more:
		case <-p.done:
		case <-tick.C:
			watchdog.Check()
		case <-ctx.Done():
		}
	}
}
