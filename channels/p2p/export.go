package p2p

import (
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

// Allocated memory is exported to a peer when that first needs it, and stays in being until the peer has
// returned it or failed: a put to memory that has gone would crash its target, or break the channel.
//
// Each allocation starts with one line for every rank, where that rank's inbox begins. The line has a
// signal for each chunk in flight, and a lease, by which a peer that maps the memory knows that it still may.
const (
	lineBytes = 8 * link.Signals
	leaseWord = link.Signals - 1

	leaseEnded    = 0
	leaseReleased = 1
)

func headBytes(ranks int) int {
	const page = 4096
	return (ranks*lineBytes + page - 1) / page * page
}

func (e *Endpoint) word(m link.Mapping, rank, word int) *atomic.Uint64 {
	return wire.At[atomic.Uint64](m.Bytes(), rank*lineBytes+8*word)
}

// endLease swaps the word, which unlike a store stays ahead of the writes that it allows on a weakly ordered CPU.
func (e *Endpoint) endLease(m *memory, rank int, why uint64) {
	e.word(m.allocation, rank, leaseWord).Swap(why)
}

// export lets the peer reach memory that is alive, unless it can already.
func (l *conn) export(m *memory) error {
	if _, exported := m.exports[l]; exported {
		return nil
	}
	e := l.endpoint
	f := &frame{kind: frameExport, region: m.id, size: m.size, chunk: e.newID(), body: m.allocation.Descriptor()}
	var inbox link.Inbox
	if l.peer != nil {
		var err error
		if inbox, err = l.peer.Link.OpenInboxAt(m.allocation, l.rank*lineBytes); err != nil {
			return fmt.Errorf("rank %d cannot open a region to rank %d: %w", e.rank, l.rank, err)
		}
		f.inbox = inbox.Descriptor()
	}
	m.exports[l] = inbox
	e.word(m.allocation, l.rank, leaseWord).Store(f.chunk)
	l.post(f)
	return nil
}

func (l *conn) takeAsk(f *frame) {
	m, err := l.endpoint.regions[f.region], releasedBy(l.endpoint.rank)
	if m != nil && m.dead == nil && m.allocated {
		err = l.export(m)
	}
	if err != nil {
		l.post(&frame{kind: frameRevoke, region: f.region, err: err})
	}
}

// endExport shuts the peer out of one of this rank's regions.
func (l *conn) endExport(m *memory) {
	inbox, exported := m.exports[l]
	if !exported {
		return
	}
	if inbox != nil {
		inbox.Close()
	}
	if m.dead == nil {
		l.endpoint.endLease(m, l.rank, leaseEnded)
	}
	delete(m.exports, l)
}

// importMemory returns one of the peer's allocations, which it asks for if need be.
func (l *conn) importMemory(d Descriptor) *memory {
	if l.imported[d.id] == nil {
		l.imported[d.id] = &memory{id: d.id, owner: l.rank, size: d.size, allocated: true, awaited: true}
		l.post(&frame{kind: frameAsk, region: d.id})
	}
	return l.imported[d.id]
}

func (l *conn) takeExport(f *frame) {
	e, m := l.endpoint, l.imported[f.region]
	if m != nil && !m.awaited {
		return
	}
	if m != nil && m.size != f.size {
		m.awaited, m.dead = false, badInput("the descriptor is for %d bytes but the region has %d", m.size, f.size)
		m = nil
	}
	if m == nil {
		m = &memory{id: f.region, owner: l.rank, size: f.size, allocated: true}
		l.imported[m.id] = m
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
		m.lease, m.leased = e.word(mapping, e.rank, leaseWord), f.chunk
	}
}

func (l *conn) takeRevoke(f *frame) {
	m := l.imported[f.region]
	if m == nil || slices.Contains(l.revoked, m) {
		return
	}
	if m.awaited, m.dead = false, f.err; f.err == nil {
		m.dead = releasedBy(l.rank)
	}
	l.revoked = append(l.revoked, m)
}

// returnRevoked lets go of the revoked regions that nothing is being sent to any more.
func (l *conn) returnRevoked() {
	l.revoked = slices.DeleteFunc(l.revoked, func(m *memory) bool {
		if m.uses > 0 || m.sender != nil && !m.sender.Idle() {
			return false
		}
		l.forget(m)
		l.post(&frame{kind: frameReturn, region: m.id})
		return true
	})
}

// forget closes what reaches a dead region of the peer's.
func (l *conn) forget(m *memory) {
	l.endpoint.awaitCallersCopies()
	if m.sender != nil {
		m.sender.Close()
		l.senders = slices.DeleteFunc(l.senders, func(o link.Sender) bool { return o == m.sender })
	}
	if m.mapping != nil {
		m.mapping.Close()
	}
	delete(l.imported, m.id)
}
