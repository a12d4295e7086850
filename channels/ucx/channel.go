package ucx

// #include "binding.h"
import "C"

import (
	"fmt"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/epmesh/epmesh/internal/mesh/link"
)

// channel is one endpoint and its queue. UCX is given one message at a time, so that what is queued can
// still be discarded, and nothing is allocated while a peer is slow.
type channel struct {
	link   *peerLink
	worker *worker
	index  int // in the link
	rails  railPair
	sent   atomic.Uint64
	held   atomic.Bool // sends nothing for now; for tests

	// Under the worker's lock.
	c        *C.epm_channel // nil once closed
	inFlight bool
	current  receipt

	// Under the worker's queue lock.
	queue  []message
	head   int
	listed bool // in the worker's woken or busy list
	dead   bool
}

type message struct {
	c C.epm_message
	receipt
}

// receipt says whom to tell when a message has left.
type receipt struct {
	sender  *sender
	awaited *transfer // whose signal waits for this message
	bytes   int
	gpu     link.GPU // that holds the source, if one does
}

// enqueue copies a message into the queue. The caller then starts the worker.
func (ch *channel) enqueue(m *message) {
	w := ch.worker
	w.queueMu.Lock()
	defer w.queueMu.Unlock()
	if ch.dead {
		return
	}
	m.sender.unsent.Add(1)
	if ch.head > 0 && len(ch.queue) == cap(ch.queue) {
		ch.queue, ch.head = slices.Delete(ch.queue, 0, ch.head), 0
	}
	ch.queue = append(ch.queue, *m)
	if !ch.listed {
		ch.listed, w.woken = true, append(w.woken, ch)
		w.hasWoken.Store(true)
	}
}

// next moves the oldest message to where UCX reads it. If there is none, the channel leaves the lists.
func (ch *channel) next() bool {
	ch.worker.queueMu.Lock()
	defer ch.worker.queueMu.Unlock()
	if ch.head == len(ch.queue) {
		ch.queue, ch.head, ch.listed = ch.queue[:0], 0, false
		return false
	}
	m := &ch.queue[ch.head]
	ch.c.message, ch.current = m.c, m.receipt
	ch.head++
	return true
}

// burst is how many messages a channel may send in one turn, so that receiving gets its turn too.
const burst = 4

// pump sends what it can without waiting.
func (ch *channel) pump() (moved, idle bool) {
	if ch.c == nil {
		return false, true
	}
	if ch.held.Load() {
		return false, false
	}
	for sent := 0; ; sent++ {
		var status C.ucs_status_t
		switch {
		case ch.inFlight:
			status = C.epm_check(ch.c)
		case sent == burst:
			return true, false
		case !ch.next():
			return sent > 0, true
		default:
			status = ch.post()
		}
		if ch.inFlight = status == C.UCS_INPROGRESS; ch.inFlight {
			return sent > 0, false
		}
		if status == C.UCS_OK {
			ch.sent.Add(uint64(ch.current.bytes))
			ch.current.sender.left(ch, ch.current.awaited)
		} else {
			ch.fail(status)
		}
		ch.current.sender.unsent.Add(-1)
	}
}

func (ch *channel) fail(status C.ucs_status_t) {
	ch.discard()
	err := statusError(status)
	if status == C.UCS_ERR_ENDPOINT_TIMEOUT {
		err = fmt.Errorf("%w: %s", err, ch.link.driver.Advice())
	}
	ch.link.report(err)
}

func (ch *channel) discard() {
	ch.worker.queueMu.Lock()
	defer ch.worker.queueMu.Unlock()
	for _, m := range ch.queue[ch.head:] {
		m.sender.unsent.Add(-1)
	}
	ch.queue, ch.head, ch.dead = nil, 0, true
}

func (ch *channel) close() {
	ch.discard()
	w := ch.worker
	w.lock()
	defer w.unlock()
	if ch.c == nil {
		return
	}
	defer ourCalls()()
	if C.epm_close_channel(ch.c) != 0 {
		C.free(unsafe.Pointer(ch.c))
	}
	if ch.inFlight {
		ch.current.sender.unsent.Add(-1)
	}
	ch.c, ch.inFlight = nil, false
	w.channels = slices.DeleteFunc(w.channels, func(other *channel) bool { return other == ch })
}
