package ucx

// #include "binding.h"
import "C"

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

// peerLink is the channels to one peer. Neighbours in the list are on different workers, and on different rails.
type peerLink struct {
	driver   *driver
	channels []*channel
	workers  []*worker // that they are on
	path     path
	pairs    string // describes the rails that they take, if either rank has several
	local    bool   // the peer has our System V segments
	maps     atomic.Bool

	firstWorker []byte // the peer's address

	broken    func(error)
	reporting sync.Once
	failure   atomic.Pointer[error]
}

func (d *driver) Connect(ctx context.Context, rank int, packed []byte, broken func(error)) (link.Link, error) {
	d.life.RLock()
	defer d.life.RUnlock()
	if d.closed {
		return nil, errClosed
	}
	way := d.config.Way
	refuse := func(why any) error {
		return mesh.Explain(mesh.ErrMismatch, "transport %v cannot be had to rank %d: %v", way, rank, why)
	}
	theirs, ok := decodeAddress(packed, len(d.workers))
	if !ok {
		return nil, refuse("its address cannot be read")
	}
	if way == SHM && !d.host.sharesMemory(theirs.Host) {
		return nil, refuse("it is on another host")
	}

	l := &peerLink{driver: d, broken: broken, firstWorker: theirs.Rails[0].Workers[0], local: d.host.sharesMemory(theirs.Host)}
	if l.local {
		d.orphans.watch(theirs.Process)
	}
	l.maps.Store(way == SHM || way == Auto && d.host == theirs.Host)
	d.local.mapped.CompareAndSwap(false, l.Maps())
	count, pairs := d.config.Channels*len(d.workers), pairRails(&d.address, &theirs)
	pairs = pairs[:min(len(pairs), count)]
	if l.workers = d.workers; l.Maps() && d.loopback != nil && theirs.Loopback != nil {
		l.workers, pairs, theirs.Rails = []*worker{d.loopback}, []railPair{{}}, []railAddress{{Workers: [][]byte{theirs.Loopback}}}
	} else {
		l.pairs = describePairs(pairs, &d.address, &theirs)
	}
	for i := range count {
		w, pair := i%len(l.workers), pairs[i%len(pairs)]
		if err := l.addChannel(l.workers[w], pair, theirs.Rails[pair.theirs].Workers[w]); err != nil {
			l.Close()
			return nil, refuse(l.withPairs(fmt.Sprintf("UCX finds no path on devices %q (%v)", d.config.devices(), err)))
		}
	}
	if err := l.choosePath(); err != nil {
		l.Close()
		return nil, err
	}
	if way == RMA && !l.path.rma {
		l.Close()
		return nil, refuse("UCX has neither an RDMA nor a shared-memory lane to it")
	}
	// UCX 1.13 aborts if a channel ends while a reply to the peer's wire-up waits for it to connect.
	if err := l.onEachChannel(ctx, C.EPM_FLUSH); err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

func (l *peerLink) addChannel(w *worker, rails railPair, address []byte) error {
	if len(address) == 0 {
		return statusError(C.UCS_ERR_INVALID_ADDR)
	}
	ch := &channel{link: l, index: len(l.channels), worker: w, rails: rails, c: (*C.epm_channel)(C.calloc(1, C.sizeof_epm_channel))}
	w.mu.Lock()
	defer w.mu.Unlock()
	defer ourCalls()()
	if err := loggedError(C.epm_open_channel(w.rails[rails.ours], unsafe.Pointer(&address[0]), ch.c)); err != nil {
		C.free(unsafe.Pointer(ch.c))
		return err
	}
	l.channels, w.channels = append(l.channels, ch), append(w.channels, ch)
	return nil
}

// choosePath takes the most cautious of the channels' paths, which are as a rule alike.
func (l *peerLink) choosePath() error {
	way := l.driver.config.Way
	if way != RMA && way != Auto {
		return nil
	}
	nic := false
	for i, ch := range l.channels {
		p, err := ch.facts().choosePath(way == RMA)
		if err != nil {
			return err
		}
		if i == 0 || l.path.puts && !p.native {
			l.path = p
		}
		nic = nic || p.nic
	}
	l.path.nic = nic // puts on any NIC need the reads
	return nil
}

// WireUp does now what UCX would do at the first large message. Only then are the lanes final.
func (l *peerLink) WireUp(ctx context.Context) error {
	if err := l.onEachChannel(ctx, C.EPM_WIRE_UP); err != nil {
		return err
	}
	return l.choosePath()
}

// onEachChannel posts a message without payload on every channel, and waits for them all.
func (l *peerLink) onEachChannel(ctx context.Context, kind C.epm_kind) error {
	probe := &sender{link: l}
	for _, ch := range l.channels {
		ch.enqueue(&message{c: C.epm_message{kind: kind}, receipt: receipt{sender: probe}})
		ch.worker.ring()
	}
	for !probe.Idle() && l.failure.Load() == nil {
		if ctx.Err() != nil {
			return fmt.Errorf("its channels did not open: %w", ctx.Err())
		}
		time.Sleep(time.Millisecond)
	}
	if failure := l.failure.Load(); failure != nil {
		return fmt.Errorf("its channels did not open: %w", *failure)
	}
	return nil
}

func (l *peerLink) report(err error) {
	l.reporting.Do(func() {
		l.failure.Store(&err)
		go l.broken(err)
	})
}

func (l *peerLink) Maps() bool { return l.maps.Load() }

func (l *peerLink) Way() string {
	if l.Maps() {
		return SHM.String()
	}
	return l.CopyWay()
}

func (l *peerLink) CopyWay() string {
	if l.path.rma {
		return RMA.String()
	}
	return TCP.String()
}

func (l *peerLink) Reason() string {
	if l.Maps() {
		return l.wayReason()
	}
	return l.withPairs(l.wayReason())
}

func (l *peerLink) withPairs(text string) string {
	if l.pairs == "" {
		return text
	}
	return text + "; " + l.pairs
}

func (l *peerLink) wayReason() string {
	switch way := l.driver.config.Way; {
	case way == RMA:
		return "transport rma was asked for; " + l.path.how
	case way != Auto:
		return fmt.Sprintf("transport %v was asked for", way)
	case l.Maps():
		return "it is on this host"
	case l.workers[0] == l.driver.loopback:
		return "its memory cannot be mapped, though it is on this host"
	case l.path.rma:
		return "its memory cannot be mapped, and UCX has an RDMA path to it; " + l.path.how
	}
	return "its memory cannot be mapped, and UCX has no RDMA path to it"
}

func (l *peerLink) MayShare() bool { return l.driver.config.Way == Auto || l.driver.config.Way == SHM }

func (l *peerLink) ChannelBytes() []uint64 {
	bytes := make([]uint64, len(l.channels))
	for i, ch := range l.channels {
		bytes[i] = ch.sent.Load()
	}
	return bytes
}

func (l *peerLink) Close() {
	l.reporting.Do(func() {})
	for _, ch := range l.channels {
		ch.close()
	}
	if l.local {
		l.driver.orphans.sweep()
	}
}
