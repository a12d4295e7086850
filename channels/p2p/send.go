package p2p

import (
	"cmp"
	"slices"

	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

// A peer has at most window chunks in flight, so that is all the bulk data that a step's rows can find
// ahead of them on the channels.
const (
	chunkBytes = 1 << 20
	window     = 4
)

// job is a transfer that this rank drives: any that it is the source of, and a read of mapped memory.
type job struct {
	request      *Request // nil if it serves a peer's read
	notification []byte
	reads        bool

	local, remote extents // what is left; remote is for blocks only
	sink          uint64  // or else where the peer wants it
	size, left    int
	staged        bool

	flights int
	issued  bool // it will start no more chunks
	err     error
}

// flight is a chunk that has not been acknowledged. Its number is also its signal's value.
type flight struct {
	number   uint64
	job      *job
	from, to extents
}

func newJob(r *Request, local extents) *job {
	size := local.total()
	return &job{request: r, local: local, size: size, left: size, staged: !local.all(isAllocated)}
}

func (l *conn) start(j *job) {
	l.jobs = append(l.jobs, j)
	if j.sink != 0 {
		l.feeding[j.sink] = j
	}
	if j.request != nil {
		j.request.cancel = func() { l.stop(j, canceledBy(l.endpoint.rank)) }
	}
	l.endpoint.wake()
}

// stop ends a job early, unless its last chunk is on its way.
func (l *conn) stop(j *job, why error) {
	if j.issued {
		return
	}
	if j.sink != 0 {
		l.post(&frame{kind: frameAbort, sink: j.sink, err: why})
	}
	j.issued, j.err = true, cmp.Or(j.err, why)
	l.conclude(j)
}

// conclude ends a job if nothing of it is left.
func (l *conn) conclude(j *job) {
	if !j.issued || j.flights > 0 {
		return
	}
	delete(l.feeding, j.sink)
	l.complete(j.request, j.size, j.notification, j.err)
}

func (l *conn) complete(r *Request, size int, notification []byte, err error) {
	if err == nil && notification != nil {
		l.post(&frame{kind: frameNotify, body: notification})
	}
	if r != nil {
		r.finish(size, err)
	}
}

// issue starts the next chunk of the oldest job, and reports whether it could.
func (l *conn) issue() bool {
	for len(l.jobs) > 0 && l.jobs[0].issued {
		l.jobs[0], l.jobs = nil, l.jobs[1:]
	}
	if len(l.jobs) == 0 {
		return false
	}
	j := l.jobs[0]
	n := min(j.left, chunkBytes)
	if len(j.remote) == 0 {
		return l.offer(j, n)
	}
	switch theirs := j.remote[0].memory; {
	case theirs.awaited:
		return false
	case theirs.dead != nil:
		l.stop(j, theirs.dead)
	case isOnHost(theirs):
		l.copyMapped(j, sameWay(j.remote, n))
	case j.reads:
		j.issued = true
		l.fetch(j)
	default:
		return l.offer(j, sameWay(j.remote, n))
	}
	return true
}

// sameWay returns how many of the first n bytes can share a chunk: those of one allocation, or of none.
func sameWay(xs extents, n int) (run int) {
	for _, x := range xs {
		if run >= n || x.memory != xs[0].memory && (x.allocated || xs[0].allocated) {
			break
		}
		run += x.bytes
	}
	return min(run, n)
}

func (l *conn) copyMapped(j *job, n int) {
	to, from := j.remote.take(n), j.local.take(n)
	if j.reads {
		to, from = from, to
	}
	j.left -= n
	if err := cmp.Or(l.endpoint.copy(to, from), l.peerErr()); err != nil || j.left == 0 {
		l.stop(j, err)
	}
}

// offer starts a chunk of n bytes, if the window and the pool allow.
func (l *conn) offer(j *job, n int) bool {
	e, word := l.endpoint, slices.Index(l.flights[:], nil)
	if word < 0 {
		return false
	}
	var slot extents
	if j.staged {
		if slot = e.pool.take(n, true); slot == nil {
			return false
		}
	}
	c := &flight{number: e.newID()*window + uint64(word), job: j, from: j.local.take(n)}
	err := c.from.check()
	if j.staged {
		err, c.from = e.copy(slot, c.from), slot
	}
	f := &frame{kind: frameOffer, chunk: c.number, sink: j.sink, size: n, last: n == j.left}
	var to extents
	if j.sink == 0 {
		to = j.remote.take(n)
		f.to, f.sent = to.places(), to[0].allocated
	}
	if !f.sent && l.maps() {
		f.from = c.from.places()
		for i := 0; err == nil && i < len(c.from); i++ {
			err = l.export(c.from[i].memory)
		}
	}
	if f.sent && err == nil {
		err = l.transmit(c, to)
	}
	if err != nil {
		if j.staged {
			e.pool.give(slot, true)
		}
		l.stop(j, err)
		return true
	}
	c.from.use(1)
	l.flights[word], j.flights, j.left, j.issued = c, j.flights+1, j.left-n, f.last
	l.post(f)
	return true
}

// transmit writes a chunk over the channels to one of the peer's allocations.
func (l *conn) transmit(c *flight, to extents) error {
	e, target := l.endpoint, to[0].memory
	if target.sender == nil {
		sender, err := l.peer.Link.OpenSender(target.inbox)
		if err != nil { // exported memory stays for as long as its owner lives, and can go before its connection does
			return cmp.Or(l.peerErr(), mesh.Explain(mesh.ErrGone, "rank %d is gone: rank %d cannot write to it (%v)", l.rank, e.rank, err))
		}
		target.sender, l.senders = sender, append(l.senders, sender)
	}
	c.to = to
	to.use(1)
	word, source, spans := int(c.number%window), c.from[0].memory, e.spans[:0]
	for t, f := range pairs(to, c.from) {
		if f.memory != source {
			target.sender.Send(source.allocation, spans, word, 0)
			source, spans = f.memory, spans[:0]
		}
		spans = link.Append(spans, link.Span{From: e.headBytes + f.offset, To: e.headBytes - e.rank*lineBytes + t.offset, Bytes: t.bytes})
	}
	target.sender.Send(source.allocation, spans, word, c.number)
	e.spans = spans
	e.driving.Store(true)
	return nil
}

func (l *conn) flight(number uint64) *flight {
	if c := l.flights[number%window]; c != nil && c.number == number {
		return c
	}
	return nil
}

func (l *conn) takeClearance(f *frame) {
	c := l.flight(f.chunk)
	to, err := locate(f.to, l.imported, l.rank)
	if c == nil || c.to != nil || err != nil || !to.inOneAllocation() || to.total() != c.from.total() {
		l.refuse("a place that does not fit its chunk")
	} else if err := l.transmit(c, to); err != nil {
		l.drop(err)
	}
}

func (l *conn) takeAck(f *frame) {
	c := l.flight(f.chunk)
	if c == nil {
		l.refuse("an answer for an unknown chunk")
		return
	}
	l.land(c, f.err)
}

// land ends a flight whose source is no longer being read.
func (l *conn) land(c *flight, err error) {
	j := c.job
	l.flights[c.number%window] = nil
	c.from.use(-1)
	c.to.use(-1)
	if j.staged {
		l.endpoint.pool.give(c.from, true)
	}
	if err != nil {
		j.err = cmp.Or(j.err, err)
		l.stop(j, err)
	}
	j.flights--
	l.conclude(j)
}
