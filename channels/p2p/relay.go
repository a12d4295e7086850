package p2p

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"slices"
	"time"

	"github.com/epmesh/epmesh/internal/mesh"
)

const (
	defaultBucketBytes = 16 << 20
	minBucketBytes     = 4 << 10
)

// broadcasts is what a conn knows of the broadcasts that both of its ranks are in. Each pair of ranks
// counts its calls on a ring, so that nothing of a failed one can pass for part of its retry.
type broadcasts struct {
	calls   map[uint64]uint64
	running map[tag]context.CancelCauseFunc
	ceased  map[tag]error // before this rank has called
}

func (b *broadcasts) prepare() {
	if b.calls == nil {
		*b = broadcasts{map[uint64]uint64{}, map[tag]context.CancelCauseFunc{}, map[tag]error{}}
	}
}

func (b *broadcasts) begin(ring uint64, cancel context.CancelCauseFunc) tag {
	b.prepare()
	t := tag{ring, b.calls[ring]}
	b.calls[ring], b.running[t] = t.number+1, cancel
	if why := b.ceased[t]; why != nil {
		delete(b.ceased, t)
		cancel(why)
	}
	return t
}

func (b *broadcasts) cease(t tag, why error) {
	b.prepare()
	if cancel := b.running[t]; cancel != nil {
		cancel(why)
	} else if t.number >= b.calls[t.ring] {
		b.ceased[t] = why
	}
}

// member is another rank of a broadcast.
type member struct {
	conn *conn
	peer *mesh.Peer
	rank int
	tag  tag
}

// relay is one rank's part in one broadcast.
type relay struct {
	endpoint       *Endpoint
	ctx            context.Context
	members        []*member
	previous, next *member // nil at the ends

	bucketBytes int
	buckets     *Region
	sends       [2]*Request
	receiving   *Request
}

func (e *Endpoint) checkRing(ring Ring, sending bool) error {
	position := slices.Index(ring.Ranks, e.rank)
	switch err := e.mesh.CheckRanks(ring.Ranks...); {
	case err != nil:
		return badInput("%v", err)
	case position < 0:
		return badInput("rank %d is not in the ring %v", e.rank, ring.Ranks)
	case len(slices.Compact(slices.Sorted(slices.Values(ring.Ranks)))) < len(ring.Ranks):
		return badInput("the ring %v has a rank twice", ring.Ranks)
	case sending != (position == 0):
		return badInput("rank %d is at position %d of the ring: the first calls Broadcast, and the others ReceiveBroadcast", e.rank, position)
	}
	return nil
}

// broadcast runs pass between the start and the end that all ranks of a ring share.
func (e *Endpoint) broadcast(ctx context.Context, ring Ring, sending bool, pass func(*relay) error) error {
	if err := e.checkRing(ring, sending); err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	r := &relay{endpoint: e, ctx: ctx, bucketBytes: cmp.Or(ring.BucketBytes, defaultBucketBytes)}
	failure := canceledBy(e.rank) // stands if the caller's function panics
	defer func() { r.leave(failure) }()
	err := r.join(ring, cancel)
	if err == nil {
		err = r.allocate()
	}
	if err == nil {
		err = pass(r)
	}
	if err == nil {
		err = r.confirm()
	}
	failure = err
	return err
}

// join counts the call with every rank that it can, since those must hear of a failure.
func (r *relay) join(ring Ring, cancel context.CancelCauseFunc) (err error) {
	e, hash := r.endpoint, fnv.New64a()
	fmt.Fprint(hash, ring.Ranks, ring.Tag)
	position := slices.Index(ring.Ranks, e.rank)
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closing {
		return errClosed
	}
	e.relays[r] = cancel
	for i, rank := range ring.Ranks {
		if i == position {
			continue
		}
		l, failure := e.connTo(rank)
		if err = cmp.Or(err, failure); failure != nil {
			continue
		}
		m := &member{l, l.peer, rank, l.broadcasts.begin(hash.Sum64()|1, cancel)}
		switch r.members = append(r.members, m); i {
		case position - 1:
			r.previous = m
		case position + 1:
			r.next = m
		}
	}
	return err
}

func (r *relay) allocate() (err error) {
	if r.bucketBytes < minBucketBytes || r.bucketBytes > maxBytes/4 {
		return badInput("BucketBytes is %d, outside %d..%d", r.bucketBytes, minBucketBytes, maxBytes/4)
	}
	r.buckets, err = r.endpoint.alloc(2 * align(r.bucketBytes))
	return err
}

func (r *relay) bucket(i int) []byte {
	return r.buckets.Bytes()[i*align(r.bucketBytes):][:r.bucketBytes]
}

func (r *relay) forward(i, used int) {
	if r.next != nil {
		r.sends[i] = r.endpoint.postMessage(r.next.rank, r.next.tag, Host(r.bucket(i)[:used]), (*conn).isend)
	}
}

func (r *relay) receive(i int) {
	r.receiving = r.endpoint.postMessage(r.previous.rank, r.previous.tag, Host(r.bucket(i)), (*conn).irecv)
}

// confirm passes the news that all is taken from the ring's last rank back to its first.
func (r *relay) confirm() error {
	if err := cmp.Or(r.wait(r.sends[0], r.next), r.wait(r.sends[1], r.next)); err != nil {
		return err
	}
	if m := r.next; m != nil {
		r.receiving = r.endpoint.postMessage(m.rank, m.tag, Buffer{}, (*conn).irecv)
		if err := r.wait(r.receiving, m); err != nil {
			return err
		}
	}
	if m := r.previous; m != nil {
		r.sends[0] = r.endpoint.postMessage(m.rank, m.tag, Buffer{}, (*conn).isend)
		return r.wait(r.sends[0], m)
	}
	return nil
}

// wait keeps a watchdog of its own, since in a broadcast even an unmatched message is overdue.
func (r *relay) wait(request *Request, m *member) error {
	if request == nil || r.ctx.Err() != nil {
		return context.Cause(r.ctx)
	}
	var watchdog mesh.Watchdog
	watchdog.Begin(m.peer)
	defer watchdog.End()
	tick := time.NewTicker(r.endpoint.mesh.CheckInterval())
	defer tick.Stop()
	for {
		select {
		case <-request.done:
			if request.err == nil {
				return nil
			}
			if errors.Is(request.err, ErrReleased) { // shared memory shows that a rank has left before its reason arrives
				select {
				case <-r.ctx.Done():
				case <-m.peer.Done():
				case <-time.After(mesh.Linger):
				}
			}
			return cmp.Or(context.Cause(r.ctx), request.err)
		case <-r.ctx.Done():
			return context.Cause(r.ctx)
		case <-tick.C:
			if summons := r.endpoint.mesh.Summons(); summons != nil {
				return summons
			}
			watchdog.Check()
		}
	}
}

// leave waits for nobody: the buckets stay in being for as long as a peer may touch them.
func (r *relay) leave(failure error) {
	e := r.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, m := range r.members {
		delete(m.conn.broadcasts.running, m.tag)
		if failure != nil {
			m.conn.post(&frame{kind: frameCease, tag: m.tag, err: blame(e.rank, failure)})
		}
	}
	for _, request := range []*Request{r.sends[0], r.sends[1], r.receiving} {
		if request != nil && request.cancel != nil {
			request.cancel()
		}
	}
	if r.buckets != nil {
		e.release(r.buckets.memory)
	}
	delete(e.relays, r)
	e.wake()
}

// blame words a failure for the other ranks. One that came from another rank is passed on as it is.
func blame(rank int, failure error) error {
	if _, heard := failure.(ceased); heard {
		return failure
	}
	return fmt.Errorf("rank %d has given up the broadcast: %w", rank, failure)
}

// ceased is the failure of another rank's broadcast.
type ceased struct{ error }

func (c ceased) Unwrap() error { return c.error }
