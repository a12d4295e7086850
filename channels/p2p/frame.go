package p2p

import (
	"encoding/binary"

	"github.com/epmesh/epmesh/internal/mesh"
)

// topic is that of all frames, so that they stay in order.
const topic = "p2p"

// A transfer crosses in chunks. The sender offers each one; the receiver copies it out of the sender's
// memory if it maps that, and otherwise clears the sender to write it to a place that it names. Then it
// acknowledges. So only a Write changes memory that its owner has not just asked to have changed.
type frameKind uint8

const (
	frameHello frameKind = iota // the sender has an endpoint
	frameBye                    // it will write no more

	frameAnnounce // sink is a buffer of size bytes for a message with tag
	frameFetch    // sink wants the ranges in from
	frameWithdraw // sink wants no more, because of err
	frameAbort    // sink gets no more, because of err

	frameOffer // chunk has size bytes for sink or for the ranges in to, and lies in from if that is set
	frameClear // write chunk to the ranges in to
	frameAck   // chunk has arrived, or failed with err

	frameAsk    // export me region
	frameExport // region has size bytes, and body and inbox describe it to the link
	frameRevoke // region is released
	frameReturn // I have let go of region

	frameNotify // body is a notification
	frameCease  // the broadcast with tag has failed with err
)

// frame is a control message. It never holds payload.
type frame struct {
	kind                frameKind
	last                bool // this chunk ends its transfer
	sent                bool // this chunk has not waited to be cleared
	sink, chunk, region uint64
	tag                 tag
	size                int
	from, to            []place
	body, inbox         []byte
	err                 error
}

// place is a range of a region, as its owner and its peers both know it.
type place struct {
	region       uint64
	offset, size int
}

func bit(set bool) uint64 {
	if set {
		return 1
	}
	return 0
}

func (f *frame) encode() []byte {
	var failure uint64
	var reason []byte
	if f.err != nil {
		failure, reason = uint64(1+kindOf(f.err)), []byte(f.err.Error())
	}
	out := make([]byte, 0, 96)
	for _, n := range [...]uint64{
		uint64(f.kind), bit(f.last), bit(f.sent), f.sink, f.chunk, f.region, f.tag.ring, f.tag.number, uint64(f.size), failure,
	} {
		out = binary.AppendUvarint(out, n)
	}
	for _, places := range [...][]place{f.from, f.to} {
		out = binary.AppendUvarint(out, uint64(len(places)))
		for _, p := range places {
			out = binary.AppendUvarint(binary.AppendUvarint(binary.AppendUvarint(out, p.region), uint64(p.offset)), uint64(p.size))
		}
	}
	for _, text := range [...][]byte{f.body, f.inbox, reason} {
		out = append(binary.AppendUvarint(out, uint64(len(text))), text...)
	}
	return out
}

// decodeFrame returns nil for anything but a frame whose sizes and offsets are within 0..maxBytes.
func decodeFrame(packed []byte) *frame {
	d := decoder{rest: packed}
	f := &frame{
		kind: frameKind(d.upTo(int(frameCease))), last: d.upTo(1) == 1, sent: d.upTo(1) == 1,
		sink: d.number(), chunk: d.number(), region: d.number(), tag: tag{d.number(), d.number()}, size: d.upTo(maxBytes),
	}
	failure := d.upTo(len(kinds))
	f.from, f.to, f.body, f.inbox = d.places(), d.places(), d.bytes(), d.bytes()
	if reason := d.bytes(); failure > 0 {
		f.err = mesh.Explain(kinds[failure-1], "%s", reason)
	}
	if d.bad || len(d.rest) > 0 {
		return nil
	}
	return f
}

type decoder struct {
	rest []byte
	bad  bool
}

func (d *decoder) number() uint64 {
	n, width := binary.Uvarint(d.rest)
	d.rest, d.bad = d.rest[max(width, 0):], d.bad || width <= 0
	return n
}

func (d *decoder) upTo(bound int) int {
	if n := d.number(); n <= uint64(bound) {
		return int(n)
	}
	d.bad = true
	return 0
}

func (d *decoder) places() []place {
	places := make([]place, d.upTo(min(maxBlocks, len(d.rest))))
	for i := range places {
		places[i] = place{d.number(), d.upTo(maxBytes), d.upTo(maxBytes)}
	}
	return places
}

func (d *decoder) bytes() []byte {
	n := d.upTo(mesh.MaxBody)
	if n > len(d.rest) {
		d.bad = true
		return nil
	}
	text := d.rest[:n:n]
	d.rest = d.rest[n:]
	return text
}
