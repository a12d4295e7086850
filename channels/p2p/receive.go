package p2p

import (
	"cmp"
	"slices"
)

// sink is where a transfer that the peer drives ends up: the buffer of an Irecv, or the blocks of a Read.
type sink struct {
	id           uint64
	tag          tag
	request      *Request
	notification []byte

	to         extents // what is left
	room, size int

	arrivals  int
	withdrawn bool
	ended     bool // the peer will offer no more
	err       error
}

// arrival is a chunk that has been offered and not yet acknowledged.
type arrival struct {
	number  uint64
	sink    *sink // nil for a Write
	to      extents
	landing extents // where the peer writes it: to itself, or a slot
	staged  bool
}

func (l *conn) newSink(r *Request, to extents) *sink {
	s := &sink{id: l.endpoint.newID(), request: r, to: to, room: to.total()}
	l.sinks[s.id] = s
	r.cancel = func() { l.withdraw(s, canceledBy(l.endpoint.rank)) }
	return s
}

// withdraw leaves it to the peer to end the sink, so that both ranks see the same outcome.
func (l *conn) withdraw(s *sink, why error) {
	if i := slices.Index(l.unannounced, s); i >= 0 {
		l.unannounced = slices.Delete(l.unannounced, i, i+1)
		l.endSink(s, why)
	} else if !s.withdrawn {
		s.withdrawn, l.due[s] = true, true
		l.post(&frame{kind: frameWithdraw, sink: s.id, tag: s.tag, err: why})
	}
}

// endSink notes that no more chunks will come, and completes the sink if none is outstanding.
func (l *conn) endSink(s *sink, err error) {
	if s.ended, s.err = true, cmp.Or(s.err, err); s.arrivals == 0 {
		delete(l.sinks, s.id)
		delete(l.due, s)
		l.complete(s.request, s.size, s.notification, s.err)
	}
}

func (l *conn) takeOffer(f *frame) {
	e, a := l.endpoint, &arrival{number: f.chunk, sink: l.sinks[f.sink]}
	var err error
	if f.sink == 0 {
		a.to, err = locate(f.to, e.regions, e.rank)
	} else if s := a.sink; s != nil && !s.ended && f.size <= s.room {
		a.to, err = s.to.take(f.size), s.err
		s.room, s.size, s.ended, s.arrivals, l.due[s] = s.room-f.size, s.size+f.size, f.last, s.arrivals+1, true
	} else {
		l.refuse("a chunk that was not asked for")
		return
	}
	from, unknown := locate(f.from, l.imported, l.rank)

	switch {
	case f.size > chunkBytes || err == nil && a.to.total() != f.size || f.sent && !a.to.inOneAllocation(),
		unknown != nil || len(from) > 0 && from.total() != f.size:
		l.cleared = append(l.cleared, a) // so that it ends with the conn
		l.refuse("a chunk whose ranges do not fit")
	case f.sent:
		l.expect(a, a.to)
	case err != nil || f.size == 0:
		l.acknowledge(a, err)
	case from.check() != nil:
		l.acknowledge(a, from.check())
	case len(from) > 0 && from.all(isOnHost):
		l.acknowledge(a, e.copy(a.to, from))
	default:
		l.offered = append(l.offered, a)
	}
}

// clear tells the peer where to write its oldest offer, and reports whether it could. It writes straight
// to the caller's memory only if its writes can be stopped should it fail.
func (l *conn) clear() bool {
	if len(l.offered) == 0 {
		return false
	}
	e, a := l.endpoint, l.offered[0]
	landing := a.to
	if a.staged = !a.to.inOneAllocation() || !l.gated(); a.staged {
		if landing = e.pool.take(a.to.total(), false); landing == nil {
			a.staged = false
			return false
		}
	}
	l.offered = slices.Delete(l.offered, 0, 1)
	err := a.to.check()
	if err == nil {
		err = l.export(landing[0].memory)
	}
	if err != nil {
		if a.staged {
			e.pool.give(landing, false)
		}
		l.acknowledge(a, err)
		return true
	}
	l.expect(a, landing)
	l.post(&frame{kind: frameClear, chunk: a.number, to: landing.places()})
	return true
}

func (l *conn) expect(a *arrival, landing extents) {
	a.landing, l.cleared = landing, append(l.cleared, a)
	landing.use(1)
}

// collect acknowledges the chunks whose signals have come, and reports whether there were any.
func (l *conn) collect() bool {
	e, before := l.endpoint, len(l.cleared)
	l.cleared = slices.DeleteFunc(l.cleared, func(a *arrival) bool {
		if e.word(a.landing[0].allocation, l.rank, int(a.number%window)).Load() != a.number {
			return false
		}
		err := a.to.check()
		if a.staged {
			err = e.copy(a.to, a.landing)
			e.pool.give(a.landing, false)
		}
		a.landing.use(-1)
		l.acknowledge(a, err)
		return true
	})
	return len(l.cleared) < before
}

func (l *conn) acknowledge(a *arrival, err error) {
	s := a.sink
	if s != nil {
		s.err, s.arrivals = cmp.Or(s.err, err), s.arrivals-1
	}
	l.post(&frame{kind: frameAck, chunk: a.number, err: err})
	if s != nil && s.ended {
		l.endSink(s, nil)
	}
}

// abandon gives up an arrival from a peer that has been shut out as far as can be.
func (l *conn) abandon(a *arrival, why error) {
	a.landing.use(-1)
	if a.staged && l.gated() {
		l.endpoint.pool.give(a.landing, false)
	} else if a.staged {
		l.endpoint.replaceSlot(a.landing[0])
	}
	l.acknowledge(a, why)
}
