// Package device is what passes between a group and the kernels of the device that it runs on.
package device

import (
	"unsafe"

	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/wire"
)

// Memory is host memory, or if Address is set, device memory. The zero value is none.
type Memory struct {
	Host    []byte
	Address uintptr
}

// From returns the part of m that starts at an offset.
func (m Memory) From(offset int) Memory {
	if m.Address != 0 {
		return Memory{Address: m.Address + uintptr(offset)}
	}
	return Memory{Host: m.Host[offset:]}
}

// Start returns the address of the first byte, on either device, or 0 for no memory.
func (m Memory) Start() uintptr {
	if m.Address != 0 {
		return m.Address
	}
	return uintptr(unsafe.Pointer(unsafe.SliceData(m.Host)))
}

// Placement is a table, and where a GPU has its copy.
type Placement struct {
	*wire.Placement
	Address uintptr
	Rows    Memory // a uint64 for each expert, which counts the rows that it receives here
}

// Call holds the checked arguments of one step.
type Call struct {
	Area      int
	Serial    uint64 // tells apart the steps of an area
	Stream    uintptr
	Tag       uint64
	Placement Placement
	Layout    *wire.Layout // the group's, or a variant of it

	Tokens                  int
	ValidTokens             uintptr // on a GPU: an int32 that lowers Tokens, or 0
	X, Scales, IDs, Weights Memory
	IDType                  dtype.Type

	// Where the rows go: to the group's memory in a step, and to the caller's along routes. Origins is the
	// tensor Sources. The last three may be none.
	In, InScales, Origins, InExperts, InWeights Memory

	// Outputs is where the experts' outputs are: Out, or a buffer of the caller's.
	Outputs Memory
	// OutputsStay says that they last until the step ends, so this rank's own need no copy in Out.
	OutputsStay bool
	Addend, Y   Memory
	LateWeights Memory // that replace the dispatch's in an exact combine
	Abandon     bool

	// Routes is where a step keeps its routes, or those that a chunk goes along. In a chunk, Tokens is a bound, and
	// the tensors with a row for each token start at the chunk's first.
	Routes                      Memory
	RoutesID                    uint32 // see wire.RoutesHead
	Chunk                       int
	RowCapacity                 int // of In or Outputs
	Unweighted                  bool
	RowGradients, SlotGradients Memory
}

// FirstToken is the position of a chunk's first token in its batch. It is 0 in a step.
func (c *Call) FirstToken() int { return c.Chunk * c.Layout.MostRecords }

// OwnInPlace reports whether the combine reads this rank's own outputs where the caller has them.
func (c *Call) OwnInPlace() bool { return c.OutputsStay && c.Layout.Direct() }

// Slots returns the Slots of a step's tokens: in its routes if it keeps them, and otherwise in the private memory.
func (c *Call) Slots(private Memory) Memory {
	if c.Layout.Variant.Keep {
		return c.Routes.From(c.Layout.Routes.Slots)
	}
	return private.From(c.Layout.Area[c.Area].Slots)
}

// Setup is what a device is given for a new group.
type Setup struct {
	Layout *wire.Layout
	Rank   int
	// HostWindow returns the window in host memory, which the first call allocates.
	HostWindow func() ([]byte, error)
	// Discard ends a step that was started in a capture that failed. No lock is held when it is called.
	Discard func(area int, serial uint64)
}

// Engine is one group's memory and kernels on one device. It is a CPU or a GPU as well.
type Engine interface {
	// Window is where the kernels keep the window, and Private the rest.
	Window() Memory
	Private() Memory

	// Check refuses a tensor's memory if the kernels cannot use it.
	Check(m Memory, bytes int) error

	// Place makes a table usable, in the order of the stream. The first call allocates p's memory.
	Place(p *Placement, table *wire.Placement, stream uintptr) error

	// ExpertRows reads a placement's Rows. Any goroutine may call it.
	ExpertRows(rows Memory) ([]uint64, error)

	// Retire says that the group has closed, and that the memory is kept only for a step that is still open.
	Retire()
	Close() error
}

// CPU is an engine whose kernels work on one row, on the calling goroutine. Package cpu has their contracts.
type CPU interface {
	Engine

	Quantize(codes []byte, scales []float32, row []uint16, next *uint16, f16, pow2 bool)
	Scatter(to []*byte, row []byte, stream bool)
	FenceStreams()
	Sum(to []uint16, rows []*uint16, weights []float32, f16 bool)
	SumFP8(to []uint16, rows []*byte, scalesAt int, weights []float32, addend *uint16, f16 bool)

	// Threads is the number of workers, at least 1. Worker 0 is the goroutine that calls Split.
	Threads() int

	// Split calls work on disjoint ranges [from, to) that cover the items, and returns when all are done. A worker may
	// get any number of ranges, one at a time and in any order. itemBytes is about how much memory one item touches,
	// and a small job is the one call work(0, 0, items). Only the caller's own streamed rows still need FenceStreams.
	// Calls must not overlap or nest. After Retire the caller does all the work.
	Split(work func(worker, from, to int), items, itemBytes int)
}

// BadID is the error for an expert id out of range.
func BadID(token, slot int, id int64, experts int) error {
	return mesh.Explain(mesh.ErrBadInput, "token %d, slot %d: expert %d is outside 0..%d (use -1 for none)", token, slot, id, experts-1)
}

// BadCount is the error for a number of valid tokens out of range.
func BadCount(count int32, rows int) error {
	return mesh.Explain(mesh.ErrBadInput, "ValidTokens is %d but the batch has %d rows", count, rows)
}

// Key is what a function outside internal/ asks for if only this module may call it.
type Key struct{ _ struct{} }

// ErrOverwritten is the error for routes whose memory has been used again.
var ErrOverwritten = mesh.Explain(mesh.ErrBadInput, "the memory of the routes has been overwritten: keep it for as long as they are used")

// BadRows is the error for a tensor with fewer rows than the routes have.
func BadRows(have, need int) error {
	return mesh.Explain(mesh.ErrBadInput, "the routes have %d rows on this rank but its tensors have %d", need, have)
}
