package p2p

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
)

const (
	maxBlocks       = 1 << 18
	maxNotification = 64 << 10

	// A copy of mapped memory up to this size is made by the caller, which is quicker than handing it over.
	callersCopyBytes = 4 << 20
)

// Block is a run of bytes on this rank, and a run of the same length in a peer's region.
type Block struct {
	Local  Buffer
	Remote Descriptor
	Offset int // in Remote
}

// Transfer is a list of blocks to read or write. The list and the notification may be reused once it is posted.
type Transfer struct {
	// Rank owns every block's Remote. It may be this rank.
	Rank int
	// Blocks, up to 262,144, move in no particular order. Each may have its own regions, on any device.
	Blocks []Block
	// Notification, unless it is nil, goes to Rank when all the blocks have moved, for
	// [Endpoint.AwaitNotification]. It has up to 64 KiB, and says nothing of other requests.
	Notification []byte
}

// Write posts a copy of each block's Local to the peer's region. When it is done, the bytes are there.
// A block outside its region is refused with [ErrBadInput] before any has moved.
func (e *Endpoint) Write(transfer Transfer) *Request { return e.postBlocks(transfer, false) }

// Read is Write the other way: it fills each block's Local from the peer's region.
func (e *Endpoint) Read(transfer Transfer) *Request { return e.postBlocks(transfer, true) }

func (e *Endpoint) postBlocks(t Transfer, reads bool) *Request {
	r := e.newRequest()
	e.mu.Lock()
	defer e.mu.Unlock()
	l, err := e.connTo(t.Rank)
	if err != nil {
		return r.finish(0, err)
	}
	local, remote, err := l.resolveBlocks(t, reads)
	if err != nil {
		return r.finish(0, err)
	}
	j := newJob(r, local)
	j.remote, j.reads, j.notification = remote, reads, bytes.Clone(t.Notification)
	switch {
	case j.size <= callersCopyBytes && local.all(isOnHost) && remote.all(isOnHost):
		l.complete(r, j.size, j.notification, l.copyAsCaller(j))
	case reads && !remote[0].allocated:
		l.fetch(j)
	default:
		l.start(j)
	}
	return r
}

func (l *conn) resolveBlocks(t Transfer, reads bool) (local, remote extents, err error) {
	switch {
	case len(t.Blocks) > maxBlocks:
		return nil, nil, badInput("the transfer has %d blocks but the limit is %d: split it", len(t.Blocks), maxBlocks)
	case len(t.Notification) > maxNotification:
		return nil, nil, badInput("the notification has %d bytes but the limit is %d", len(t.Notification), maxNotification)
	}
	local, remote = make(extents, 0, len(t.Blocks)), make(extents, 0, len(t.Blocks))
	var theirs *memory
	for i, b := range t.Blocks {
		ours, err := l.endpoint.resolve(b.Local)
		switch d := b.Remote; {
		case err != nil:
		case d.id == 0:
			err = badInput("its Remote is not set")
		case d.rank != t.Rank:
			err = badInput("its Remote is on rank %d but the transfer's Rank is %d", d.rank, t.Rank)
		case theirs != nil && theirs.id == d.id:
		case d.allocated && (!reads || l.maps()):
			theirs = l.importMemory(d)
		default:
			theirs = &memory{id: d.id, owner: d.rank, size: d.size}
		}
		if err == nil {
			err = cmp.Or(checkRange(b.Offset, ours.bytes, theirs.size), theirs.check())
		}
		if err != nil {
			return nil, nil, fmt.Errorf("block %d: %w", i, err)
		}
		local, remote = local.add(ours), remote.add(extent{theirs, b.Offset, ours.bytes})
	}
	return local, remote, nil
}

// copyAsCaller does a whole job on mapped memory, without the endpoint's lock for the length of the copy.
func (l *conn) copyAsCaller(j *job) error {
	e, to, from := l.endpoint, j.remote, j.local
	if j.reads {
		to, from = from, to
	}
	e.copying.RLock()
	e.mu.Unlock()
	for t, f := range pairs(to, from) {
		copyCached(t.slice(), f.slice())
	}
	e.copying.RUnlock()
	e.mu.Lock()
	return cmp.Or(l.ending, l.peerErr(), e.checkCopy(to, from))
}

// awaitCallersCopies comes between marking memory dead and letting go of it.
func (e *Endpoint) awaitCallersCopies() {
	e.copying.Lock()
	defer e.copying.Unlock()
}

// fetch has the peer send what is left of a read.
func (l *conn) fetch(j *job) {
	s := l.newSink(j.request, j.local)
	s.size, s.notification, l.due[s] = j.size-j.left, j.notification, true
	l.post(&frame{kind: frameFetch, sink: s.id, from: j.remote.places()})
	l.endpoint.wake()
}

func (l *conn) takeFetch(f *frame) {
	from, err := locate(f.from, l.endpoint.regions, l.endpoint.rank)
	j := newJob(nil, from)
	j.sink = f.sink
	if l.start(j); err != nil {
		l.stop(j, err)
	}
}

// AnyRank makes [Endpoint.AwaitNotification] take any rank's notification.
const AnyRank = -1

// Notification says that a peer's Read or Write is complete.
type Notification struct {
	Rank    int // that posted the transfer
	Message []byte
}

// AwaitNotification returns the oldest notification from a rank, or from [AnyRank], that has not been
// returned yet. If a rank is named and has failed, it returns what that had sent, and then the failure.
func (e *Endpoint) AwaitNotification(ctx context.Context, rank int) (Notification, error) {
	for {
		n, more, err := e.takeNotification(rank)
		if more == nil {
			return n, wrap(err)
		}
		select {
		case <-more:
		case <-ctx.Done():
			return Notification{}, fmt.Errorf("p2p: no notification has come: %w", context.Cause(ctx))
		}
	}
}

func (e *Endpoint) takeNotification(rank int) (n Notification, more <-chan struct{}, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closing {
		return n, nil, errClosed
	}
	if rank != AnyRank {
		if _, err = e.connTo(rank); err != nil {
			e.takeMail() // the rank's last words are there by now
			e.wake()
		}
	}
	switch i := slices.IndexFunc(e.notifications, func(n Notification) bool { return rank == AnyRank || n.Rank == rank }); {
	case i == 0:
		n, e.notifications = e.notifications[0], e.notifications[1:]
	case i > 0:
		n = e.notifications[i]
		e.notifications = slices.Delete(e.notifications, i, i+1)
	case err != nil:
		return n, nil, err
	default:
		more = e.news
	}
	return n, more, nil
}

// spreadNews wakes those who wait for a notification.
func (e *Endpoint) spreadNews() {
	close(e.news)
	e.news = make(chan struct{})
}
