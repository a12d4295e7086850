package exchange

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

// Peer says where the host finds one rank's data.
type Peer struct {
	Active bool
	// Inbox is ours for it. TheirInbox is its own for us, or if it is sent copies, where those are staged.
	Inbox, TheirInbox []byte
	Rows              []byte // its host window, or our inbox for its copies
	View              wire.View
}

// Session is one spell of steps with one peer. Both ranks start it together, and either can end it.
type Session struct {
	Rank int
	Peer // but for Active

	g            *Group
	peer         *mesh.Peer
	id           uint32
	way          way
	theirs, ours *wire.Line           // in host memory: its signals to us, and ours to it
	sent         [link.Signals]uint64 // the last signal on each word
	barriers     int
	inBarrier    bool

	active  atomic.Bool
	verdict atomic.Pointer[error] // why its signals will not come; the connection may know too

	summonedAt atomic.Int64          // when the peer said that it waits in Agree, or answered if it no longer does
	claim      atomic.Pointer[stall] // the peer's latest word of a wait that drags
	claimedAt  atomic.Int64          // when this rank last sent one

	watchdog     mesh.Watchdog // for a wait on the host
	watchdogWord int           // the signal that it is for

	// For a peer whose host memory is not mapped. If the two share device windows, it is sent only the host's signals.
	sender     link.Sender
	staging    *inbox[link.Region] // if it is sent copies
	source     link.Region         // of the rows
	registered int                 // bytes, in inboxes of its own

	// On a GPU.
	deviceInbox    uintptr // the peer's for us, if that is in device memory
	kernelWatchdog mesh.Watchdog
	kernelWait     uint64 // the wait that kernelWatchdog is for
	kernelWaitFrom time.Duration
	relayed        *wire.Line          // where kernels await its signals, if its rows must be flushed first
	early          [wire.Barrier]early // by word, if it is sent copies

	releasing sync.Mutex // guards theirs against the notice handler
	released  atomic.Bool
	held      []interface{ Close() } // in the order of taking
}

// Sent reports whether the peer is sent copies, since the two do not read each other's windows.
func (p *Session) Sent() bool { return p.staging != nil }

// hold adds to what the session releases.
func (p *Session) hold(resource interface{ Close() }) { p.held = append(p.held, resource) }

// cause says why the peer's signals will not come, or is nil.
func (p *Session) cause() error {
	if verdict := p.verdict.Load(); verdict != nil {
		return *verdict
	}
	return p.peer.Err()
}

func (p *Session) rule(why error) { p.verdict.CompareAndSwap(nil, &why) }

// leased reports whether the peer still waits for us before it overwrites its rows.
func (p *Session) leased() bool { return p.theirs[wire.Revoked].Load() == 0 }

// revoke ends the peer's lease on our rows.
func (p *Session) revoke() {
	p.ours[wire.Revoked].Swap(1) // unlike a store, this stays ahead of the writes that it allows
}

// Spans lists what a peer is sent.
type Spans struct {
	Staged, Rows []link.Span
}

// AddStaged adds bytes of the session's TheirInbox, which go to the same offset in the real one.
func (s *Spans) AddStaged(at, bytes int) {
	s.Staged = link.Append(s.Staged, link.Span{From: at, To: at, Bytes: bytes})
}

// AddRows adds bytes of the window.
func (s *Spans) AddRows(from, to, bytes int) {
	s.Rows = link.Append(s.Rows, link.Span{From: from, To: to, Bytes: bytes})
}

// Spans returns an empty list for the next Push or Signal.
func (g *Group) Spans() *Spans { return &g.spans }

// send hands spans to the channels and empties the list. Unless value is 0, the signal follows them.
func (p *Session) send(spans *Spans, word int, value uint64) {
	if len(spans.Staged) > 0 {
		for i := range spans.Staged {
			spans.Staged[i].From += p.staging.offset
		}
		p.sender.Send(p.staging.memory, spans.Staged, word, 0)
	}
	p.sender.Send(p.source, spans.Rows, word, value)
	spans.Staged, spans.Rows = spans.Staged[:0], spans.Rows[:0]
}

// Push sends the group's Spans ahead of a signal on the given word.
func (p *Session) Push(word int) { p.send(&p.g.spans, word, 0) }

// Signal tells the peer that its data is there. If it is sent copies, the group's Spans are the last of them.
func (p *Session) Signal(word int, withheld bool) {
	value := wire.NextSignal(p.sent[word])
	if withheld {
		value |= wire.Withheld
	}
	if p.sent[word] = value; p.sender != nil {
		p.send(&p.g.spans, word, value)
	} else if p.peer.Err() == nil { // or two ranks that are disconnected could go on through their mappings
		p.ours[word].Store(value)
	}
}

// end stops waiting for the peer. The caller has seen to it that nothing more is being sent to it.
func (g *Group) end(p *Session, why error) {
	p.rule(why)
	p.revoke()
	if p.active.Swap(false) && !errors.Is(why, ErrMasked) && !errors.Is(why, ErrAgreeing) {
		g.counters[p.Rank].failures.Add(1)
		g.mesh.Logger().Info("masked a rank", "peer", p.Rank, "why", why)
	}
}

// mask ends a session from the host, unless it is long over. On a GPU no step may be running.
func (g *Group) mask(p *Session, why error) error {
	if p.released.Load() {
		p.rule(why)
		return nil
	}
	g.end(p, why)
	g.Peers[p.Rank].Active = false
	return g.backend.mask(p)
}

// release frees what an ended session holds. Nothing may use its memory any more.
func (p *Session) release() {
	p.releasing.Lock()
	defer p.releasing.Unlock()
	if !p.released.Swap(true) {
		p.letGo(0)
	}
}

// letGo frees all but the first so many of the session's resources.
func (p *Session) letGo(keep int) { p.held = closeFrom(p.held, keep) }

// closeFrom closes the resources from an index on, the last first, and returns the others.
func closeFrom(held []interface{ Close() }, keep int) []interface{ Close() } {
	for _, resource := range slices.Backward(held[keep:]) {
		resource.Close()
	}
	return held[:keep]
}
