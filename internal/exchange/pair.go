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

// Pair is one session with one peer. Both ranks start it together, and either can end it.
type Pair struct {
	Rank   int
	Memory []byte // the peer's host window, or our inbox for it
	View   wire.View

	g            *Group
	peer         *mesh.Peer
	session      uint32
	way          string
	theirs, ours *wire.Line
	sent         [link.Signals]uint64 // the last signal on each word
	barriers     int
	inBarrier    bool

	active  atomic.Bool
	verdict atomic.Pointer[error] // why its signals will not come; the connection may know too
	agreed  bool                  // an agreement has taken its end into account

	vigil     mesh.Vigil // for a wait on the host
	vigilWord int        // the signal that it is for

	parted context.Context // ends when the peer says that it will not vote either
	part   context.CancelCauseFunc

	kernelVigil mesh.Vigil
	kernelWait  uint64 // the wait that kernelVigil is for

	releasing  sync.Mutex // guards theirs against the notice handler
	released   atomic.Bool
	hasInbox   bool
	memory     link.Mapping
	inbox      link.Inbox
	outlet     link.Outlet
	source     link.Region // of what the watcher sends
	attachment device.Attachment
}

// Sent reports whether the peer is sent copies, since it does not map our window.
func (p *Pair) Sent() bool { return p.outlet != nil }

// cause says why the peer's signals will not come, or is nil.
func (p *Pair) cause() error {
	if verdict := p.verdict.Load(); verdict != nil {
		return *verdict
	}
	return p.peer.Err()
}

func (p *Pair) rule(why error) { p.verdict.CompareAndSwap(nil, &why) }

func (p *Pair) granted() bool { return p.theirs[wire.Grant].Load() == uint64(p.session) }

// Push sends spans of the window ahead of a signal on the given word.
func (p *Pair) Push(spans []link.Span, word int) {
	p.g.spans = spans
	p.outlet.Send(p.g.region, spans, word, 0)
}

// Signal tells the peer that its data is there. If it is sent copies, spans are the last of them.
func (p *Pair) Signal(spans []link.Span, word int, withheld bool) {
	value := wire.NextSignal(p.sent[word])
	if withheld {
		value |= wire.Withheld
	}
	p.sent[word] = value
	if p.outlet == nil {
		p.ours[word].Store(value)
		return
	}
	p.g.spans = spans
	p.outlet.Send(p.g.region, spans, word, value)
}

// Spans returns an empty list to gather into, for the next Push or Signal.
func (g *Group) Spans() []link.Span { return g.spans[:0] }

// end stops waiting for the peer. The caller has seen to it that nothing more is being sent to it.
func (g *Group) end(p *Pair, why error) {
	p.rule(why)
	p.ours[wire.Grant].Swap(0) // unlike a store, this stays ahead of the writes that it allows
	if p.active.Swap(false) && !errors.Is(why, ErrMasked) && !errors.Is(why, ErrAgreeing) {
		g.counters[p.Rank].failures.Add(1)
		g.mesh.Logger().Info("masked a rank", "peer", p.Rank, "why", why)
	}
}

// mask ends a session from the host. On a GPU no step may be running.
func (g *Group) mask(p *Pair, why error) error {
	g.end(p, why)
	g.ranks[p.Rank].Active = false
	if g.Queue != nil {
		return g.Queue.SetPeer(p.Rank, device.Peer{})
	}
	return nil
}

// release frees what an ended pair holds. Nothing may read its memory any more.
func (p *Pair) release() {
	p.releasing.Lock()
	defer p.releasing.Unlock()
	if p.released.Swap(true) {
		return
	}
	for _, held := range []interface{ Close() }{p.attachment, p.outlet, p.inbox, p.memory} {
		if held != nil {
			held.Close()
		}
	}
}

// releaseRetired frees the memory of every session that has ended. On a GPU that waits for the device.
func (g *Group) releaseRetired() {
	for rank := range g.pairs {
		if p := g.pairs[rank].Load(); p != nil && !p.active.Load() && !p.released.Load() {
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

func (p *Pair) notify(kind noticeKind) {
	n := notice{Session: p.session, Kind: kind}
	if p.outlet != nil {
		p.g.watching.Lock()
		n.Last = p.sent
		p.g.watching.Unlock()
	}
	p.peer.Send(p.g.topic("notice"), mesh.Encode(n))
}

func (g *Group) takeNotice(from *mesh.Peer, body []byte) {
	var n notice
	p := g.pairs[from.Rank].Load()
	if json.Unmarshal(body, &n) != nil || p == nil || p.peer != from || p.session != n.Session {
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
	g.watcher.wake()
}

func (p *Pair) caughtUp(last [link.Signals]uint64) bool {
	p.releasing.Lock()
	defer p.releasing.Unlock()
	if p.released.Load() {
		return true
	}
	for word, value := range last {
		// A word that was never used holds FirstSignal at the sender and 0 here.
		if word != wire.Grant && uint32(value) != 0 && p.theirs[word].Load() != value {
			return false
		}
	}
	return true
}
