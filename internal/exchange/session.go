package exchange

import (
	"context"
	"encoding/json"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

// Session is one session with one peer. Both ranks start it together, and either can end it.
type Session struct {
	Rank   int
	Memory []byte // the peer's host window, or our inbox for it
	View   wire.View

	g            *Group
	peer         *mesh.Peer
	id           uint32
	way          string
	theirs, ours *wire.Line
	sent         [link.Signals]uint64 // the last signal on each word
	barriers     int
	inBarrier    bool

	active  atomic.Bool
	verdict atomic.Pointer[error] // why its signals will not come; the connection may know too
	agreed  bool                  // an agreement has taken its end into account

	watchdog     mesh.Watchdog // for a wait on the host
	watchdogWord int           // the signal that it is for

	parted context.Context // ends when the peer says that it will not vote either
	part   context.CancelCauseFunc

	kernelWatchdog mesh.Watchdog
	kernelWait     uint64 // the wait that kernelWatchdog is for

	releasing  sync.Mutex // guards theirs against the notice handler
	released   atomic.Bool
	hasInbox   bool
	memory     link.Mapping
	inbox      link.Inbox
	sender     link.Sender
	source     link.Region // of what the proxy sends
	attachment device.Attachment
}

// Sent reports whether the peer is sent copies, since it does not map our window.
func (p *Session) Sent() bool { return p.sender != nil }

// cause says why the peer's signals will not come, or is nil.
func (p *Session) cause() error {
	if verdict := p.verdict.Load(); verdict != nil {
		return *verdict
	}
	return p.peer.Err()
}

func (p *Session) rule(why error) { p.verdict.CompareAndSwap(nil, &why) }

func (p *Session) leased() bool { return p.theirs[wire.Lease].Load() == uint64(p.id) }

// Push sends spans of the window ahead of a signal on the given word.
func (p *Session) Push(spans []link.Span, word int) {
	p.g.spans = spans
	p.sender.Send(p.g.region, spans, word, 0)
}

// Signal tells the peer that its data is there. If it is sent copies, spans are the last of them.
func (p *Session) Signal(spans []link.Span, word int, withheld bool) {
	value := wire.NextSignal(p.sent[word])
	if withheld {
		value |= wire.Withheld
	}
	p.sent[word] = value
	if p.sender == nil {
		p.ours[word].Store(value)
		return
	}
	p.g.spans = spans
	p.sender.Send(p.g.region, spans, word, value)
}

// Spans returns an empty list to gather into, for the next Push or Signal.
func (g *Group) Spans() []link.Span { return g.spans[:0] }

// end stops waiting for the peer. The caller has seen to it that nothing more is being sent to it.
func (g *Group) end(p *Session, why error) {
	p.rule(why)
	p.ours[wire.Lease].Swap(0) // unlike a store, this stays ahead of the writes that it allows
	if p.active.Swap(false) && !errors.Is(why, ErrMasked) && !errors.Is(why, ErrAgreeing) {
		g.counters[p.Rank].failures.Add(1)
		g.mesh.Logger().Info("masked a rank", "peer", p.Rank, "why", why)
	}
}

// mask ends a session from the host. On a GPU no step may be running.
func (g *Group) mask(p *Session, why error) error {
	g.end(p, why)
	g.ranks[p.Rank].Active = false
	if g.Queue != nil {
		return g.Queue.SetPeer(p.Rank, device.Peer{})
	}
	return nil
}

// release frees what an ended pair holds. Nothing may read its memory any more.
func (p *Session) release() {
	p.releasing.Lock()
	defer p.releasing.Unlock()
	if p.released.Swap(true) {
		return
	}
	for _, held := range []interface{ Close() }{p.attachment, p.sender, p.inbox, p.memory} {
		if held != nil {
			held.Close()
		}
	}
}

// releaseRetired frees the memory of every session that has ended. On a GPU that waits for the device.
func (g *Group) releaseRetired() {
	for rank := range g.sessions {
		if p := g.sessions[rank].Load(); p != nil && !p.active.Load() && !p.released.Load() {
			g.retired = append(g.retired, p)
		}
	}
	g.drain(g.retired)
	for _, p := range g.retired {
		p.release()
	}
	g.retired = nil
}

// A notice says that its sender will signal no more in a session.
type notice struct {
	Session uint32
	Kind    noticeKind
	Last    [link.Signals]uint64 // signals that may still be on their way
}

type noticeKind int

const (
	noticeClosed noticeKind = iota
	noticeMasked
	noticeAgreeing
)

func (p *Session) notify(kind noticeKind) {
	n := notice{Session: p.id, Kind: kind}
	if p.sender != nil {
		p.g.proxyMu.Lock()
		n.Last = p.sent
		p.g.proxyMu.Unlock()
	}
	p.peer.Send(p.g.topic("notice"), mesh.Encode(n))
}

func (g *Group) takeNotice(from *mesh.Peer, body []byte) {
	var n notice
	p := g.sessions[from.Rank].Load()
	if json.Unmarshal(body, &n) != nil || p == nil || p.peer != from || p.id != n.Session {
		return
	}
	// A notice travels apart from the data, and must not overtake the sender's last step.
	for start := mesh.Now(); !p.caughtUp(n.Last) && mesh.Now()-start < mesh.Linger; {
		time.Sleep(time.Millisecond)
	}
	why := mesh.Explain(mesh.ErrGone, "rank %d has closed its group", p.Rank)
	switch n.Kind {
	case noticeMasked:
		why = mesh.Explain(mesh.ErrDropped, "rank %d has masked this rank", p.Rank)
	case noticeAgreeing:
		why = mesh.Explain(ErrAgreeing, "rank %d is waiting in Agree: call it here too", p.Rank)
	}
	if p.rule(why); n.Kind != noticeAgreeing {
		p.part(why)
	}
	g.proxy.wake()
}

func (p *Session) caughtUp(last [link.Signals]uint64) bool {
	p.releasing.Lock()
	defer p.releasing.Unlock()
	if p.released.Load() {
		return true
	}
	for word, value := range last {
		// A word that was never used holds FirstSignal at the sender and 0 here.
		if word != wire.Lease && uint32(value) != 0 && p.theirs[word].Load() != value {
			return false
		}
	}
	return true
}
