package membership

import (
	"encoding/binary"
	"slices"
)

// kind is a message's first byte. The rest is in little-endian order.
type kind uint8

const (
	// The rounds of a handshake. See handshake.go.
	kindOffer  kind = iota + 1 // nonce, steps, shift, agreements, payload
	kindAnswer                 // the receiver's nonce, payload
	kindInbox                  // the receiver's nonce, payload
	kindReady                  // the receiver's nonce
	kindGo                     // the receiver's nonce

	kindWithdraw // the receiver's nonce or 0, a reason, text: the sender's offer no longer stands
	kindHurry    // the receiver's nonce: the sender's group is agreeing, so wait for no more offers
	kindAgain    // the receiver's nonce: the sender has closed, and its next group needs that offer again
	kindPart     // a reason: the sender has no session with the receiver

	kindVote     // a ballot
	kindDecision // a ballot, whose ranks go on. It is the last that the sender says in that agreement
)

// reason says why an offer or a session has ended.
type reason uint8

const (
	reasonLeft reason = iota
	reasonMasked
	reasonRefused
	reasonMismatch
	reasonAgreeing
)

// maxCount bounds the counts in a message, so that sums of them do not overflow.
const maxCount = 1 << 60

type offer struct {
	nonce                    uint32 // tells the sender's calls apart, and is never 0
	steps, shift, agreements uint64
	payload                  []byte
}

// ballot is what one rank says of itself in one round of an agreement. A decision says the same of all its ranks.
type ballot struct {
	resume, steps uint64 // the first step that it lacks, and how many it has started
	shift         uint64 // see Machine.shift
	newcomer      bool
	ranks         set // that the sender still counts on, itself included
	droppedBy     set // that have given up on the sender
}

type message struct {
	kind    kind
	nonce   uint32
	reason  reason
	payload []byte
	offer   offer
	ballot  ballot
}

var le = binary.LittleEndian

const (
	flagNewcomer = 1 << iota
	flagDropped
)

func appendCounts(to []byte, a, b, c uint64) []byte {
	return le.AppendUint64(le.AppendUint64(le.AppendUint64(to, a), b), c)
}

func head(k kind, nonce uint32, room int) []byte {
	return le.AppendUint32(append(make([]byte, 0, 5+room), byte(k)), nonce)
}

func (o offer) encode() []byte {
	return append(appendCounts(head(kindOffer, o.nonce, 24+len(o.payload)), o.steps, o.shift, o.agreements), o.payload...)
}

func encodeRound(k kind, nonce uint32, payload []byte) []byte {
	return append(head(k, nonce, len(payload)), payload...)
}

func encodeWithdrawal(nonce uint32, why reason, text string) []byte {
	return append(append(head(kindWithdraw, nonce, 1+len(text)), byte(why)), text...)
}

func (b ballot) encode(k kind) []byte {
	body := append(make([]byte, 0, 26+2*len(b.ranks)), byte(k), 0)
	body = append(appendCounts(body, b.resume, b.steps, b.shift), b.ranks...)
	if b.newcomer {
		body[1] |= flagNewcomer
	}
	if b.droppedBy.count() > 0 {
		body[1] |= flagDropped
		body = append(body, b.droppedBy...)
	}
	return body
}

// reader takes a message apart. Once it has failed, all that it returns is zero.
type reader struct {
	rest []byte
	bad  bool
}

var zeros [8]byte

func (r *reader) take(n int) []byte {
	if r.bad = r.bad || n > len(r.rest); r.bad {
		return zeros[:]
	}
	taken := r.rest[:n:n]
	r.rest = r.rest[n:]
	return taken
}

func (r *reader) byteUpTo(most uint8) uint8 {
	b := r.take(1)[0]
	r.bad = r.bad || b > most
	return b
}

func (r *reader) count() uint64 {
	n := le.Uint64(r.take(8))
	r.bad = r.bad || n > maxCount
	return n
}

func (r *reader) set(ranks int) set {
	s := r.take(setBytes(ranks))
	r.bad = r.bad || ranks%8 != 0 && s[len(s)-1]>>(ranks%8) != 0
	return s
}

// decode checks a message against the group's capacity. The result points into the body.
func decode(body []byte, ranks int) (m message, ok bool) {
	r := reader{rest: body}
	switch m.kind = kind(r.take(1)[0]); m.kind {
	case kindOffer:
		m.offer = offer{nonce: le.Uint32(r.take(4)), steps: r.count(), shift: r.count(), agreements: r.count()}
		m.offer.payload = r.rest
		return m, !r.bad && m.offer.nonce != 0
	case kindAnswer, kindInbox, kindReady, kindGo, kindHurry, kindAgain, kindWithdraw:
		if m.nonce = le.Uint32(r.take(4)); m.kind == kindWithdraw {
			m.reason = reason(r.byteUpTo(uint8(reasonAgreeing)))
		}
		m.payload = r.rest
		return m, !r.bad
	case kindPart:
		m.reason = reason(r.byteUpTo(uint8(reasonMasked)))
	case kindVote, kindDecision:
		flags := r.byteUpTo(flagNewcomer | flagDropped)
		m.ballot = ballot{resume: r.count(), steps: r.count(), shift: r.count(), ranks: r.set(ranks), newcomer: flags&flagNewcomer != 0}
		if flags&flagDropped != 0 {
			m.ballot.droppedBy = r.set(ranks)
		}
		r.bad = r.bad || m.ballot.resume == 0
	default:
		return m, false
	}
	return m, !r.bad && len(r.rest) == 0
}

// same reports whether two decisions make the same agreement.
func (b ballot) same(other ballot) bool {
	return b.resume == other.resume && b.steps == other.steps && slices.Equal(b.ranks, other.ranks)
}
