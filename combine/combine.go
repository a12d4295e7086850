// Package combine brings the experts' outputs back to their tokens, and sums them. Package ep calls it, and
// others cannot.
//
// In the exact combine the send half only signals that Out is ready: a source that maps the window reads
// each of its rows there, where the dispatch said that it would be, and any other is sent them. In the local
// combine the send half first sums each token's outputs on this rank into one row. The receive half waits
// for every active rank, then reads each row once.
package combine

import (
	"context"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

// Operation is the combine of one group, on its device.
type Operation interface {
	exchange.Operation

	// CopyOutputs copies the rows in use from the step's Outputs to Out.
	CopyOutputs(*exchange.Step) error
	// Send is the send half. It takes the rows from the step's Outputs.
	Send(*exchange.Step) error
	// Receive is the receive half, and ends the step or the chunk. On a CPU it returns what the step went without, or nil.
	// If the context ends, Receive may be called again.
	Receive(context.Context, *exchange.Step) (*exchange.Report, error)
}

// New returns the operation for the group's device.
func New(g *exchange.Group) Operation {
	if gpu, ok := g.Engine.(device.GPU); ok {
		return &onGPU{copies: copies{g.Layout, g.Rank}, group: g, gpu: gpu}
	}
	return newOnCPU(g)
}

// sums reports whether a call has a result. Otherwise its combine runs empty.
func sums(c *device.Call) bool { return !c.Abandon && c.Layout.Variant.Along != wire.DispatchAlong }
