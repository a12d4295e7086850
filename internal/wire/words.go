package wire

import (
	"sync/atomic"
	"unsafe"
)

// Line holds what one rank tells one peer. Only the teller writes it.
//
// The lease is the pair's session for as long as the teller waits for the peer before it overwrites
// anything. A reader that finds the lease unchanged after reading has therefore read the right step.
//
// A signal is the session in the high half, then a count of the pair's uses of that word, then the
// Withheld bit. Both ranks count alike, so each waits for the value that it has just sent.
type Line [LineBytes / 8]atomic.Uint64

// The words of a line. All but the lease come in twos: by area, or for barriers by turns.
const (
	Lease    = 0
	Dispatch = 1
	Combine  = 3
	Barrier  = 5
)

// Withheld marks a combine signal that comes without outputs.
const Withheld = 1

// FirstSignal is the value that a session's counts start from. It is never sent.
func FirstSignal(session uint32) uint64 { return uint64(session) << 32 }

// NextSignal advances the count of a signal, and keeps its session.
func NextSignal(last uint64) uint64 { return last>>32<<32 | uint64(uint32(last)&^Withheld+2) }

// SameSignal reports whether two signals have one session and count.
func SameSignal(a, b uint64) bool { return a|Withheld == b|Withheld }

// HeaderBytes is the room for a Header at the start of an outbox.
const HeaderBytes = 32

// Header describes a dispatch. Ranks pair up only if tag and placement are equal.
type Header struct {
	Tokens    uint32
	_         uint32
	Tag       uint64
	Placement uint64
}

// Route says where a slot goes: a rank, the first of the token's slots that names the same expert,
// and the expert's number among that rank's. A negative route is an empty slot.
type Route int32

// The positions of a route's fields.
const (
	RouteRankShift = 21
	RouteSlotShift = 15
)

// NoRoute is an empty slot.
const NoRoute Route = -1

// NewRoute returns a route with a first slot of 0.
func NewRoute(rank, localExpert int) Route { return Route(rank<<RouteRankShift | localExpert) }

// WithSlot fills in the first slot of a route from NewRoute.
func (r Route) WithSlot(slot int) Route { return r | Route(slot<<RouteSlotShift) }

// Rank is -1 or less for an empty slot.
func (r Route) Rank() int { return int(r >> RouteRankShift) }

// Slot is the first slot with this expert, the only one that is delivered.
func (r Route) Slot() int { return int(r >> RouteSlotShift & (MaxTopK - 1)) }

// Expert is the expert's number on its rank.
func (r Route) Expert() int { return int(r & (1<<RouteSlotShift - 1)) }

// Slice views n values at an offset of memory. Like any slicing, it panics if they do not fit.
func Slice[T any](memory []byte, at, n int) []T {
	var value T
	bytes := memory[at : at+n*int(unsafe.Sizeof(value)) : len(memory)]
	if n == 0 {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&bytes[0])), n)
}

// At views one value at an offset of memory.
func At[T any](memory []byte, at int) *T { return &Slice[T](memory, at, 1)[0] }
