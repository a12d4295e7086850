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

// sender cuts spans into messages, and deals them to the channels.
type sender struct {
	link      *peerLink
	inbox     descriptor
	size      int        // of the inbox, with its tail
	routes    []putRoute // for puts: one for each channel
	keys      []remoteKey
	unsent    atomic.Int64
	transfers [link.Signals]transfer
}

// putRoute is how one channel reaches the inbox.
type putRoute struct{ inbox, tail C.epm_target }

// transfer is the messages that lead up to one signal.
type transfer struct {
	open    message       // not yet full
	source  []C.ucp_mem_h // the registrations of its source, by rail
	stripes stripes

	// For puts: the signal goes out when the last channel's have landed.
	signal   int
	value    atomic.Uint64
	unlanded atomic.Int32
}

func (l *peerLink) OpenSender(packed []byte) (link.Sender, error) {
	theirs, err := decodeDescriptor(packed)
	if err != nil {
		return nil, err
	}
	o := &sender{link: l, inbox: theirs, size: theirs.Size}
	if theirs.Tail != nil {
		if o.size += theirs.Tail.Size; !l.path.puts {
			return nil, errSplitWithoutPuts
		}
	}
	for i := range o.transfers {
		o.transfers[i].signal, o.transfers[i].stripes.dealt = i, make([]int, len(l.channels))
	}
	for i := 0; l.path.puts && i < len(l.channels); i++ {
		var route putRoute
		route.inbox, err = o.reach(l.channels[i], &theirs)
		if err == nil && theirs.Tail != nil {
			route.tail, err = o.reach(l.channels[i], theirs.Tail)
		}
		if err != nil {
			o.Close()
			return nil, err
		}
		o.routes = append(o.routes, route)
	}
	return o, nil
}

func (o *sender) reach(ch *channel, theirs *descriptor) (C.epm_target, error) {
	key, err := ch.unpack(onRail(theirs.Keys, ch.rails.theirs))
	if err != nil {
		return C.epm_target{}, err
	}
	o.keys = append(o.keys, key)
	return C.epm_target{address: C.uint64_t(theirs.Address), key: key.handle}, nil
}

func (o *sender) Send(source link.Region, spans []link.Span, signal int, value uint64) {
	r, t := source.(*region), &o.transfers[signal]
	m, maxSpans := &t.open, o.link.channels[0].worker.maxSpans
	base := uintptr(unsafe.Pointer(unsafe.SliceData(r.bytes)))
	undealt := m.bytes
	for _, s := range spans {
		if s.From < 0 || s.To < 0 || s.From+s.Bytes > len(r.bytes) || s.To+s.Bytes > o.size {
			o.link.report(fmt.Errorf("%d bytes at %d do not fit its inbox of %d", s.Bytes, s.To, o.size))
			return
		}
		undealt += s.Bytes
	}
	t.stripes.expect(undealt)
	if o.link.path.puts && m.bytes > 0 && !slices.Equal(t.source, r.handles) { // the puts of one message share a registration
		o.deal(t)
	}
	for _, s := range spans {
		for s.Bytes > 0 {
			if m.bytes >= t.stripes.room() || int(m.c.head.spans) == maxSpans {
				o.deal(t)
			}
			n, i := min(s.Bytes, t.stripes.room()-m.bytes), m.c.head.spans
			if s.To < o.inbox.Size { // a put goes to one region
				n = min(n, o.inbox.Size-s.To)
			}
			m.c.from[i], m.c.head.span[i] = C.uint64_t(base+uintptr(s.From)), C.uint64_t(s.To<<C.EPM_SPAN_SHIFT|n)
			m.c.head.spans, m.bytes, t.source, m.gpu = i+1, m.bytes+n, r.handles, r.gpu
			s.From, s.To, s.Bytes = s.From+n, s.To+n, s.Bytes-n
		}
	}
	if value != 0 {
		o.finish(t, value)
	}
	for i := len(o.link.workers) - 1; i >= 0; i-- { // the first last, since that takes this thread
		if w := o.link.workers[i]; w.hasWoken.Load() {
			w.start()
		}
	}
}

// deal queues the open message on the transfer's next channel.
func (o *sender) deal(t *transfer) {
	m, i := &t.open, t.stripes.deal(t.open.bytes)
	m.c.kind = C.EPM_SEND
	if o.link.path.puts {
		o.aim(m, C.EPM_PUT, i)
		m.c.source = onRail(t.source, o.link.channels[i].rails.ours)
	}
	m.c.head.gate, m.c.head.token, m.c.head.signal = C.uint32_t(o.inbox.Gate), C.uint64_t(o.inbox.Token), C.uint16_t(t.signal)
	m.sender = o
	o.link.channels[i].enqueue(m)
	m.c.head.spans, m.c.head.value, m.bytes, m.gpu, t.source = 0, 0, 0, nil, nil
}

// aim makes a message a one-sided operation on the inbox, for the channel with the given index.
func (o *sender) aim(m *message, kind C.epm_kind, channel int) {
	m.c.kind, m.c.inbox, m.c.tail, m.c.tail_at = kind, o.routes[channel].inbox, o.routes[channel].tail, C.uint64_t(o.inbox.Size)
}

// finish ends a transfer. An active message carries the signal with the total, and the receiver counts.
//
// Puts are flushed on every channel that had some. On a NIC that shows only that the peer's NIC has them, so each of
// those channels then reads from the inbox. The signal is put when the last channel is done.
func (o *sender) finish(t *transfer, value uint64) {
	path, bytes := &o.link.path, t.stripes.bytes+t.open.bytes
	if !path.puts {
		t.open.c.head.value, t.open.c.head.total = C.uint64_t(value), C.uint64_t(bytes)
	}
	o.deal(t)
	used := o.link.channels[:t.stripes.used]
	t.stripes.reset()
	if !path.puts {
		return
	}
	t.value.Store(value)
	t.unlanded.Store(int32(len(used)))
	for i, ch := range used {
		m := message{c: C.epm_message{kind: C.EPM_FLUSH}, receipt: receipt{sender: o}}
		if path.nic && bytes > 0 {
			ch.enqueue(&m)
			o.aim(&m, C.EPM_READ_BACK, i)
		}
		m.awaited = t
		ch.enqueue(&m)
	}
}

// left is told of each message that has left, under its worker's lock.
func (o *sender) left(ch *channel, t *transfer) {
	if t == nil || t.unlanded.Add(-1) > 0 {
		return
	}
	m := message{receipt: receipt{sender: o}}
	o.aim(&m, C.EPM_PUT_SIGNAL, ch.index)
	m.c.head.signal, m.c.head.value = C.uint16_t(t.signal), C.uint64_t(t.value.Load())
	ch.enqueue(&m)
}

func (o *sender) Idle() bool { return o.unsent.Load() == 0 }

func (o *sender) Close() {
	for _, key := range o.keys {
		key.Close()
	}
}
