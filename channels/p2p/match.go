package p2p

import (
	"slices"

	"github.com/epmesh/epmesh/internal/mesh"
)

// tag keeps the messages of each broadcast apart from the caller's, whose ring is 0.
type tag struct{ ring, number uint64 }

// announcement is a buffer that the peer has posted.
type announcement struct {
	sink     uint64
	capacity int
}

// queues holds what waits for its match, oldest first.
type queues[T any] map[tag][]T

func (q queues[T]) push(t tag, item T) { q[t] = append(q[t], item) }

func (q queues[T]) pop(t tag) (item T, found bool) {
	items := q[t]
	if len(items) == 0 {
		return item, false
	}
	item, items[0] = items[0], item
	q.set(t, items[1:])
	return item, true
}

func (q queues[T]) remove(t tag, is func(T) bool) (found bool) {
	i := slices.IndexFunc(q[t], is)
	if i >= 0 {
		q.set(t, slices.Delete(q[t], i, i+1))
	}
	return i >= 0
}

func (q queues[T]) set(t tag, items []T) {
	if q[t] = items; len(items) == 0 {
		delete(q, t)
	}
}

// Isend posts a message to a rank, which may be this one. The nth send to a rank with a tag matches that
// rank's nth receive from here with that tag, whichever is posted first.
// Nothing is buffered, so the request is done only when the message has been received.
func (e *Endpoint) Isend(rank int, tag uint64, message Buffer) *Request {
	return e.postMessage(rank, userTag(tag), message, (*conn).isend)
}

// Irecv posts a buffer for a message from a rank. A shorter message fills the start of the buffer, and
// [Request.Size] gives its length. A longer one is not sent, and both ranks get [ErrTooLarge].
func (e *Endpoint) Irecv(rank int, tag uint64, buffer Buffer) *Request {
	return e.postMessage(rank, userTag(tag), buffer, (*conn).irecv)
}

func userTag(number uint64) tag { return tag{number: number} }

func (e *Endpoint) postMessage(rank int, t tag, buffer Buffer, post func(*conn, *Request, tag, extents)) *Request {
	r := e.newRequest()
	e.mu.Lock()
	defer e.mu.Unlock()
	l, err := e.connTo(rank)
	if err != nil {
		return r.finish(0, err)
	}
	x, err := e.resolve(buffer)
	if err != nil {
		return r.finish(0, err)
	}
	post(l, r, t, extents{}.add(x))
	return r
}

func (l *conn) isend(r *Request, t tag, message extents) {
	j := newJob(r, message)
	if a, found := l.announced.pop(t); found {
		l.match(j, t, a)
		return
	}
	l.unmatched.push(t, j)
	r.cancel = func() {
		l.unmatched.remove(t, func(other *job) bool { return other == j })
		r.finish(0, canceledBy(l.endpoint.rank))
	}
}

// irecv holds its announcement back until the peer has an endpoint, so that canceling needs no answer
// from a rank that cannot give one.
func (l *conn) irecv(r *Request, t tag, buffer extents) {
	s := l.newSink(r, buffer)
	s.tag = t
	if l.heard {
		l.announce(s)
	} else {
		l.unannounced = append(l.unannounced, s)
	}
}

func (l *conn) announce(s *sink) {
	l.post(&frame{kind: frameAnnounce, sink: s.id, tag: s.tag, size: s.room})
}

func (l *conn) takeAnnouncement(f *frame) {
	a := announcement{f.sink, f.size}
	if j, found := l.unmatched.pop(f.tag); found {
		l.match(j, f.tag, a)
	} else {
		l.announced.push(f.tag, a)
	}
}

func (l *conn) match(j *job, t tag, a announcement) {
	j.sink = a.sink
	l.start(j)
	if j.size > a.capacity {
		l.stop(j, mesh.Explain(ErrTooLarge, "rank %d sends %d bytes with tag %d but the buffer of rank %d has %d",
			l.endpoint.rank, j.size, t.number, l.rank, a.capacity))
	}
}

// takeWithdrawal needs no answer if the last chunk is on its way: that ends the sink.
func (l *conn) takeWithdrawal(f *frame) {
	if l.announced.remove(f.tag, func(a announcement) bool { return a.sink == f.sink }) {
		l.post(&frame{kind: frameAbort, sink: f.sink, err: f.err})
	} else if j := l.feeding[f.sink]; j != nil {
		l.stop(j, f.err)
	}
}
