package ucx

// #include "binding.h"
import "C"

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

const (
	// standByFor is how often the first worker's thread looks whether a caller still drives it.
	standByFor = 2 * time.Millisecond
	// lingerFor is how long a thread goes on polling after the last thing moved, before it sleeps.
	lingerFor = 50 * time.Microsecond
	// settleFor is how long a worker must have been quiet before it is destroyed.
	settleFor = time.Millisecond
	// napMillis bounds a sleep that an event may fail to end.
	napMillis = 1
)

// worker is a UCP worker on each rail, and the thread that drives them when no caller does.
type worker struct {
	mu       sync.Mutex // held for every call into UCX
	rails    []*C.epm_worker
	closed   bool
	channels []*channel
	busy     []*channel // with something queued or in flight
	failures C.int
	maxSpans int
	onGPU    []*region
	saved    link.SavedContext

	queueMu  sync.Mutex // guards the channels' queues, so that a sender need not wait for progress
	woken    []*channel // have become busy since the last round
	hasWoken atomic.Bool

	sleepsUnbound bool

	first  bool
	polled atomic.Bool // by a caller, since the thread last looked
	asleep atomic.Bool
	quit   atomic.Bool
	bell   int // an eventfd that wakes the thread
	done   chan struct{}

	released chan struct{} // wakes the thread while it stands by
}

func openWorker(d *driver, contexts []C.ucp_context_h, first bool) (w *worker, addresses [][]byte, err error) {
	w = &worker{first: first, maxSpans: C.EPM_MAX_SPANS, sleepsUnbound: d.sleepsUnbound, done: make(chan struct{}), released: make(chan struct{}, 1)}
	if w.bell, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
		return nil, nil, err
	}
	for _, context := range contexts {
		address, err := w.addRail(context, &d.gates[0])
		if err != nil {
			w.destroy()
			return nil, nil, err
		}
		addresses = append(addresses, address)
	}
	go w.run()
	return w, addresses, nil
}

func (w *worker) addRail(context C.ucp_context_h, gates *C.epm_gate) (address []byte, err error) {
	c := (*C.epm_worker)(C.calloc(1, C.sizeof_epm_worker))
	if err := loggedError(C.epm_open_worker(context, gates, c)); err != nil {
		C.free(unsafe.Pointer(c))
		return nil, err
	}
	w.rails = append(w.rails, c)
	w.maxSpans = max(1, min(w.maxSpans, (int(c.max_head)-int(unsafe.Offsetof(C.epm_head{}.span)))/8))

	var packed *C.ucp_address_t
	var size C.size_t
	if err := statusError(C.ucp_worker_get_address(c.handle, &packed, &size)); err != nil {
		return nil, err
	}
	defer C.ucp_worker_release_address(c.handle, packed)
	return C.GoBytes(unsafe.Pointer(packed), C.int(size)), nil
}

func (w *worker) close() {
	w.quit.Store(true)
	w.ring()
	<-w.done
	w.mu.Lock()
	defer w.mu.Unlock()
	// UCX 1.13 aborts if it still owes a reply to a peer whose wire-up came after we closed its channels.
	for start, moved := mesh.Now(), mesh.Now(); mesh.Now()-moved < settleFor && mesh.Now()-start < mesh.Linger; {
		if w.progress() {
			moved = mesh.Now()
		}
	}
	w.destroy()
}

func (w *worker) destroy() {
	w.closed = true
	for _, c := range w.rails {
		C.ucp_worker_destroy(c.handle)
		C.free(unsafe.Pointer(c))
	}
	unix.Close(w.bell)
}

func (w *worker) ring() {
	one := [8]byte{1}
	_, _ = unix.Write(w.bell, one[:]) // a full counter wakes the thread as well
}

// poll is a caller's turn at the first worker.
func (w *worker) poll() bool {
	if !w.polled.Load() {
		w.polled.Store(true)
	}
	return w.tryProgress()
}

// tryProgress does nothing if another thread has the worker.
func (w *worker) tryProgress() bool {
	if !w.mu.TryLock() {
		return false
	}
	w.enter()
	defer w.unlock()
	moved := w.progress()
	if !w.first && len(w.busy) > 0 && w.asleep.Swap(false) { // it may have gone to sleep without seeing these
		w.ring()
	}
	return moved
}

// release hands the first worker back to its thread.
func (w *worker) release() {
	w.polled.Store(false)
	select {
	case w.released <- struct{}{}:
	default:
	}
}

// start gets newly queued messages going.
func (w *worker) start() {
	if w.first {
		w.polled.Store(true)
		w.lock()
		w.pump()
		left := len(w.busy)
		w.unlock()
		if left == 0 {
			return
		}
	}
	if w.asleep.Swap(false) {
		w.ring()
	}
}

// progress does one round of receiving and sending, and reports whether anything moved.
func (w *worker) progress() bool {
	if w.closed {
		return false
	}
	moved, failures := false, C.int(0)
	for _, c := range w.rails {
		if C.epm_turn(c) != 0 {
			moved = true
		}
		failures += c.failures
	}
	if w.failures != failures {
		w.failures = failures
		for _, ch := range w.channels {
			if ch.c.failure != C.UCS_OK {
				ch.fail(ch.c.failure)
			}
		}
	}
	return w.pump() || moved
}

// pump gives each busy channel a turn, and reports whether a message has left.
func (w *worker) pump() (moved bool) {
	if w.hasWoken.Load() {
		w.queueMu.Lock()
		w.busy, w.woken = append(w.busy, w.woken...), w.woken[:0]
		w.hasWoken.Store(false)
		w.queueMu.Unlock()
	}
	w.busy = slices.DeleteFunc(w.busy, func(ch *channel) bool {
		sent, idle := ch.pump()
		moved = moved || sent
		return idle
	})
	return moved
}

func (w *worker) run() {
	defer close(w.done)
	fds := []unix.PollFd{{Fd: int32(w.bell), Events: unix.POLLIN}}
	for _, c := range w.rails {
		fds = append(fds, unix.PollFd{Fd: int32(c.fd), Events: unix.POLLIN})
	}
	moved, standBy := mesh.Now(), time.NewTimer(0)
	for !w.quit.Load() {
		if w.polled.Swap(false) {
			// Watching UCX's descriptor now would wake this thread for each message that the caller takes.
			// And a timed system call would keep the runtime's monitor awake, which takes the caller's core.
			standBy.Reset(standByFor)
			select {
			case <-standBy.C:
			case <-w.released:
			}
			continue
		}
		w.lock()
		progress := w.progress()
		idle := mesh.Now() - moved
		armed := !progress && idle > lingerFor && w.arm()
		timeout := napMillis
		if w.sleepsUnbound && len(w.busy) == 0 { // not every completion has an event
			timeout = -1
		}
		w.asleep.Store(armed)
		w.unlock()

		switch {
		case progress:
			moved = mesh.Now()
		case armed && !w.hasWoken.Load():
			w.wait(fds, timeout)
		default:
			mesh.Pause(idle, false)
		}
		w.asleep.Store(false)
	}
}

// arm asks each rail for an event at its next arrival, and reports whether none has work left.
func (w *worker) arm() bool {
	for _, c := range w.rails {
		if C.epm_arm(c) != C.UCS_OK {
			return false
		}
	}
	return true
}

func (w *worker) wait(fds []unix.PollFd, millis int) {
	if n, _ := unix.Poll(fds, millis); n > 0 && fds[0].Revents != 0 {
		var count [8]byte
		_, _ = unix.Read(w.bell, count[:])
	}
}
