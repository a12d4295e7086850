package wire

import (
	"encoding/binary"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"
)

// Line starts an inbox, and holds the signals of the peer that writes there.
//
// A rank holds a lease on a peer's rows for as long as that peer waits for it before it overwrites them.
// The peer ends the lease by setting the word Revoked, so a reader that finds 0 there after reading has
// read the right step.
//
// A signal is the session in the high half, then a count of the pair's uses of that word, then the
// Withheld bit. Both ranks count alike, so each waits for the value that it has just sent.
type Line [LineBytes / 8]atomic.Uint64

// The words of a line. All but the first and the last come in twos: by area, or for barriers by turns.
const (
	Revoked  = 0
	Dispatch = 1
	Combine  = 3
	Barrier  = 5
	Probed   = 7 // the probe of a self-test has arrived
)

// Two more lines follow the first, for a GPU and its own proxy. No peer writes them.
const (
	// RelayedAt has a copy of the peer's signals, which the proxy makes once kernels can see the rows.
	RelayedAt = LineBytes
	// AnnouncedAt, in a staging inbox, has for each word of a step the stamp of the latest half whose rows may be
	// sent as they get that stamp.
	AnnouncedAt = 2 * LineBytes
)

// ProbeBytes is enough that a transport sends it as it does rows, and not inside a request.
const ProbeBytes = 4096

// Probe returns the bytes that a self-test sends, which nobody may change. No two of its words are alike.
var Probe = sync.OnceValue(func() (probe []byte) {
	for word := uint64(1); len(probe) < ProbeBytes; word++ {
		probe = binary.LittleEndian.AppendUint64(probe, word*0x9e3779b97f4a7c15)
	}
	return probe
})

// Withheld marks a combine signal that comes without outputs.
const Withheld = 1

// FirstSignal is the value that a session's counts start from. It is never sent.
func FirstSignal(session uint32) uint64 { return uint64(session) << 32 }

// NextSignal advances the count of a signal, and keeps its session.
func NextSignal(last uint64) uint64 { return last>>32<<32 | uint64(uint32(last)&^Withheld+2) }

// SameSignal reports whether two signals have one session and count.
func SameSignal(a, b uint64) bool { return a|Withheld == b|Withheld }

// The room for each of the structures below.
const (
	HeaderBytes       = 64
	ReplyBytes        = 16
	RunBytes          = 8
	SlotBytes         = 16
	RoutesHeadBytes   = 24
	RoutesSourceBytes = 12
)

// Header describes a dispatch to one rank. Ranks pair up only if Tag and Placement are equal.
type Header struct {
	Records, Experts uint32 // how many records and counts follow
	Tag              uint64
	Placement        uint64 // its hash and the layout's; along routes, the layout's plus the chunk's number
	HeaderTail
}

// HeaderTail is what a GPU writes only if somebody needs it.
type HeaderTail struct {
	// For the sender's own proxy. Each is 0 if no such things are to be sent.
	RowStride, RecordWords uint32

	// For routes. Two ranks have routes in common if each has the other's serial number from the same step.
	Tokens             uint32 // of the whole batch
	Serial, YourSerial uint32
	FirstRecord        uint32 // the number, in the whole batch, of a chunk's first record for this rank
}

// Reply answers a Header.
type Reply struct {
	Records, Experts uint32 // Experts is the number of runs
	// For the proxy of a combine along routes, whose rows are in a share and have no runs. Otherwise they are 0.
	RowStride, Gradients uint32
}

// RoutesHead starts kept routes.
type RoutesHead struct {
	Serial          uint32 // 0 in routes that hold nothing
	Tokens, Experts uint32 // of this rank
	Rows            uint32
	MostTokens      uint32 // of any rank
	ID              uint32 // on a GPU: the host's number for the call that made them, which a replay does not change
}

// RoutesSource is what kept routes know of one rank.
type RoutesSource struct {
	Serial               uint32 // of its own routes; 0 if it is left out
	FirstRecord, Records uint32
}

// RoutesSerial is the number by which peers know the routes that a step keeps.
func RoutesSerial(step uint64) uint32 { return uint32(step) | 1<<31 }

// Run is the consecutive rows in which one expert has the outputs for one source.
type Run struct{ First, Rows uint32 }

// Slot is what a rank keeps of one of its own slots between dispatch and combine.
type Slot struct {
	Route Route
	// Index is the slot's position. In a chunk it is the number of its returned row instead.
	Index  uint32
	Weight float32
	Record uint32 // among those for its rank
}

// PairShift is the position of the first of the two numbers in a Route or a Target.
const PairShift = 16

// Route names a replica: a rank, and the expert's number among that rank's.
type Route int32

// NoRoute is an empty slot.
const NoRoute Route = -1

// NewRoute returns a route.
func NewRoute(rank, localExpert int) Route { return Route(rank<<PairShift | localExpert) }

// Rank is -1 for an empty slot.
func (r Route) Rank() int { return int(r >> PairShift) }

// Expert is the expert's number on its rank.
func (r Route) Expert() int { return int(uint16(r)) }

// Target tells a receiver where a slot's row goes: a local expert, and the token's position among those
// that its source sends to that expert. Slots that repeat an expert have the same target.
type Target uint32

// NoTarget is a slot that is empty or goes to another rank.
const NoTarget = ^Target(0)

// NewTarget returns a target.
func NewTarget(localExpert, position int) Target { return Target(localExpert<<PairShift | position) }

// Expert is the expert's number on the receiver.
func (t Target) Expert() int { return int(t >> PairShift) }

// Position counts from 0.
func (t Target) Position() int { return int(uint16(t)) }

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

// DistinctTargets counts the rows that a record's targets name.
func DistinctTargets(targets []Target) (rows int) {
	for k, target := range targets {
		if target != NoTarget && !slices.Contains(targets[:k], target) {
			rows++
		}
	}
	return rows
}
