package p2p

import (
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

// Allocated memory is lent to a peer when that first needs it, and stays in being until the peer has
// returned it or failed: a put to memory that has gone would crash its target, or break the channel.
//
// Each allocation starts with one line for every rank, where that rank's inbox begins. The line has a
// signal for each chunk in flight, and a grant, by which a peer that maps the memory knows that it still may.
const (
	lineBytes = 8 * link.Signals
	grantWord = link.Signals - 1

	grantEnded    = 0
	grantReleased = 1
)

func headBytes(ranks int) int {
	const page = 4096
	return (ranks*lineBytes + page - 1) / page * page
}

func (e *Endpoint) word(m link.Mapping, rank, word int) *atomic.Uint64 {
	return wire.At[atomic.Uint64](m.Bytes(), rank*lineBytes+8*word)
}

// lend lets the peer reach memory that is alive, unless it can already.
func (l *lane) lend(m *memory) error {
	if _, lent := m.loans[l]; lent {
		return nil
	}
	e := l.endpoint
	f := &frame{kind: frameLend, region: m.id, size: m.size, chunk: e.newID(), body: m.allocation.Descriptor()}
	var inbox link.Inbox
	if l.peer != nil {
		var err error
		if inbox, err = l.peer.Link.OpenInboxAt(m.allocation, l.rank*lineBytes); err != nil {
			return fmt.Errorf("rank %d cannot open a region to rank %d: %w", e.rank, l.rank, err)
		}
		f.inbox = inbox.Descriptor()
	}
	m.loans[l] = inbox
	e.word(m.allocation, l.rank, grantWord).Store(f.chunk)
	l.post(f)
	return nil
}

func (l *lane) takeAsk(f *frame) {
	m, err := l.endpoint.regions[f.region], releasedBy(l.endpoint.rank)
	if m != nil && m.dead == nil && m.allocated {
		err = l.lend(m)
	}
	if err != nil {
		l.post(&frame{kind: frameRevoke, region: f.region, err: err})
	}
}

// endLoan shuts the peer out of one of this rank's regions.
func (l *lane) endLoan(m *memory) {
	inbox, lent := m.loans[l]
	if !lent {
		return
	}
	if inbox != nil {
		inbox.Close()
	}
	if m.dead == nil {
		l.endpoint.word(m.allocation, l.rank, grantWord).Store(grantEnded)
	}
	delete(m.loans, l)
}

// borrow returns one of the peer's allocations, which it asks for if need be.
func (l *lane) borrow(d Descriptor) *memory {
	if l.borrowed[d.id] == nil {
		l.borrowed[d.id] = &memory{id: d.id, owner: l.rank, size: d.size, allocated: true, awaited: true}
		l.post(&frame{kind: frameAsk, region: d.id})
	}
	return l.borrowed[d.id]
}

func (l *lane) takeLend(f *frame) {
	e, m := l.endpoint, l.borrowed[f.region]
	if m != nil && !m.awaited {
		return
	}
	if m != nil && m.size != f.size {
		m.awaited, m.dead = false, badInput("the descriptor is for %d bytes but the region has %d", m.size, f.size)
		m = nil
	}
	if m == nil {
		m = &memory{id: f.region, owner: l.rank, size: f.size, allocated: true}
		l.borrowed[m.id] = m
	}
	m.awaited, m.inbox = false, f.inbox

	var mapping link.Mapping
	var err error
	if l.peer == nil {
		mapping = e.regions[m.id].allocation
	} else if m.mapping, err = l.peer.Link.Map(f.body); err != nil {
		m.dead = fmt.Errorf("rank %d cannot map a region of rank %d: %w", e.rank, l.rank, err)
	} else {
		mapping = m.mapping
	}
	switch {
	case mapping == nil:
	case len(mapping.Bytes()) < e.headBytes+m.size:
		l.refuse("a region that is shorter than it says")
	default:
		m.host = mapping.Bytes()[e.headBytes:][:m.size]
		m.grant, m.granted = e.word(mapping, e.rank, grantWord), f.chunk
	}
}

func (l *lane) takeRevoke(f *frame) {
	m := l.borrowed[f.region]
	if m == nil || slices.Contains(l.revoked, m) {
		return
	}
	if m.awaited, m.dead = false, f.err; f.err == nil {
		m.dead = releasedBy(l.rank)
	}
	l.revoked = append(l.revoked, m)
}

// returnRevoked lets go of the revoked regions that nothing is being sent to any more.
func (l *lane) returnRevoked() {
	l.revoked = slices.DeleteFunc(l.revoked, func(m *memory) bool {
		if m.uses > 0 || m.outlet != nil && !m.outlet.Idle() {
			return false
		}
		l.forget(m)
		l.post(&frame{kind: frameReturn, region: m.id})
		return true
	})
}

// forget closes what reaches a dead region of the peer's.
func (l *lane) forget(m *memory) {
	l.endpoint.awaitCallersCopies()
	if m.outlet != nil {
		m.outlet.Close()
		l.outlets = slices.DeleteFunc(l.outlets, func(o link.Outlet) bool { return o == m.outlet })
	}
	if m.mapping != nil {
		m.mapping.Close()
	}
	delete(l.borrowed, m.id)
}
