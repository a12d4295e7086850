package ucx

// #include "binding.h"
import "C"

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/epmesh/epmesh/internal/mesh/link"
)

// sender cuts spans into messages, and deals them to the channels in turn. Each transfer starts on the
// first channel, whose worker the caller drives, so a small one wakes no other thread.
type sender struct {
	link      *peerLink
	inbox     descriptor
	keys      []remoteKey // for puts: one for each channel
	unsent    atomic.Int64
	transfers [link.Signals]transfer
}

// transfer is the messages that lead up to one signal.
type transfer struct {
	open     message // not yet full
	messages int
	bytes    int

	// For puts: the signal goes out when the last flush is back.
	signal    int
	value     atomic.Uint64
	unflushed atomic.Int32
}

func (l *peerLink) OpenSender(packed []byte) (link.Sender, error) {
	theirs, err := decodeDescriptor(packed)
	if err != nil {
		return nil, err
	}
	o := &sender{link: l, inbox: theirs}
	for i := range o.transfers {
		o.transfers[i].signal = i
	}
	for i := 0; l.puts && i < len(l.channels); i++ {
		key, err := l.channels[i].unpack(theirs.Key)
		if err != nil {
			o.Close()
			return nil, err
		}
		o.keys = append(o.keys, key)
	}
	return o, nil
}

func (o *sender) Send(source link.Region, spans []link.Span, signal int, value uint64) {
	r, t := source.(*region), &o.transfers[signal]
	m, maxSpans := &t.open, o.link.channels[0].worker.maxSpans
	base := uintptr(unsafe.Pointer(unsafe.SliceData(r.bytes)))
	if o.link.puts && m.bytes > 0 && m.c.source != r.handle { // the puts of one message share a registration
		o.deal(t)
	}
	for _, s := range spans {
		if s.From < 0 || s.To < 0 || s.From+s.Bytes > len(r.bytes) || s.To+s.Bytes > o.inbox.Size {
			o.link.report(fmt.Errorf("%d bytes at %d do not fit its inbox of %d", s.Bytes, s.To, o.inbox.Size))
			return
		}
		for s.Bytes > 0 {
			if m.bytes == messageBytes || int(m.c.head.spans) == maxSpans {
				o.deal(t)
			}
			n, i := min(s.Bytes, messageBytes-m.bytes), m.c.head.spans
			m.c.from[i], m.c.head.span[i] = C.uint64_t(base+uintptr(s.From)), C.uint64_t(s.To<<C.EPM_SPAN_SHIFT|n)
			m.c.head.spans, m.bytes, m.c.source, m.gpu = i+1, m.bytes+n, r.handle, r.gpu
			s.From, s.To, s.Bytes = s.From+n, s.To+n, s.Bytes-n
		}
	}
	if value != 0 {
		o.finish(t, value)
	}
	for i := len(o.link.driver.workers) - 1; i >= 0; i-- { // the first last, since that takes this thread
		if w := o.link.driver.workers[i]; w.hasWoken.Load() {
			w.start()
		}
	}
}

// deal queues the open message on the transfer's next channel.
func (o *sender) deal(t *transfer) {
	m, i := &t.open, t.messages%len(o.link.channels)
	m.c.kind = C.EPM_SEND
	if o.link.puts {
		m.c.kind, m.c.inbox, m.c.rkey = C.EPM_PUT, C.uint64_t(o.inbox.Address), o.keys[i].handle
	}
	m.c.head.gate, m.c.head.token, m.c.head.signal = C.uint32_t(o.inbox.Gate), C.uint64_t(o.inbox.Token), C.uint16_t(t.signal)
	m.sender = o
	o.link.channels[i].enqueue(m)
	t.messages, t.bytes = t.messages+1, t.bytes+m.bytes
	m.c.head.spans, m.c.head.value, m.bytes, m.gpu = 0, 0, 0, nil
}

// finish ends a transfer. An active message carries the signal with the total, and the receiver counts.
// Puts are flushed on every channel that had some, and only then is the signal put.
func (o *sender) finish(t *transfer, value uint64) {
	if !o.link.puts {
		t.open.c.head.value, t.open.c.head.total = C.uint64_t(value), C.uint64_t(t.bytes+t.open.bytes)
	}
	o.deal(t)
	used := o.link.channels[:min(t.messages, len(o.link.channels))]
	t.messages, t.bytes = 0, 0
	if !o.link.puts {
		return
	}
	t.value.Store(value)
	t.unflushed.Store(int32(len(used)))
	flush := message{c: C.epm_message{kind: C.EPM_FLUSH}, receipt: receipt{sender: o, flushes: t}}
	for _, ch := range used {
		ch.enqueue(&flush)
	}
}

// left is told of each message that has left, under its worker's lock.
func (o *sender) left(ch *channel, flushed *transfer) {
	if flushed == nil || flushed.unflushed.Add(-1) > 0 {
		return
	}
	m := message{receipt: receipt{sender: o}}
	m.c.kind, m.c.inbox, m.c.rkey = C.EPM_PUT_SIGNAL, C.uint64_t(o.inbox.Address), o.keys[ch.index].handle
	m.c.head.signal, m.c.head.value = C.uint16_t(flushed.signal), C.uint64_t(flushed.value.Load())
	ch.enqueue(&m)
}

func (o *sender) Idle() bool { return o.unsent.Load() == 0 }

func (o *sender) Close() {
	for _, key := range o.keys {
		key.Close()
	}
}
