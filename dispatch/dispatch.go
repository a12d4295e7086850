// Package dispatch brings each token to the experts that it names. Package ep calls it, and others cannot.
//
// The send half packs each token once into the rank's outbox. It numbers its own slots, and pushes to each
// rank's inbox a count for each of that rank's experts, a record for each token that goes there, and a signal.
// The receive half waits for every active rank and adds up their counts, which gives each slot its row. It
// reads each token once, however many of its experts want it, and tells each source where its outputs will be.
package dispatch

import (
	"context"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

// Operation is the dispatch of one group, on its device.
type Operation interface {
	exchange.Operation

	// Send is the send half. If it refuses the batch, nothing has been sent.
	Send(*exchange.Step) error
	// Receive is the receive half. A peer's failure is noted in the step, and is no error here.
	// If the context ends, Receive may be called again.
	Receive(context.Context, *exchange.Step) error

	// SendChunk and ReceiveChunk are the halves for one chunk of a call along routes. They move rows only if
	// that call is a dispatch. The first chunk must be received before the second is sent.
	SendChunk(*exchange.Step) error
	ReceiveChunk(context.Context, *exchange.Step) error
	// Begin is for each area that such a call will use, before its first chunk.
	Begin(*exchange.Step) error
	// ReadRoutes returns the head of the routes that a received step has kept. A GPU knows it only if it may wait.
	ReadRoutes(routes device.Memory, stream uintptr, wait bool) (head wire.RoutesHead, known bool, err error)
	// CanWait reports whether the host can wait for a step on the stream, which it cannot during a capture.
	CanWait(stream uintptr) (bool, error)

	// Extent returns how many experts and contiguous rows a received step's tensors show.
	Extent(*exchange.Step) (experts, rows int)
	// Captured reports whether the step's send half was only recorded, in a capture.
	Captured(*exchange.Step) bool
}

// New returns the operation for the group's device.
func New(g *exchange.Group) Operation {
	if gpu, ok := g.Engine.(device.GPU); ok {
		return &onGPU{copies: copies{g.Layout}, group: g, gpu: gpu}
	}
	return newOnCPU(g)
}
