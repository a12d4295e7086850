package p2p

import (
	"errors"
	"fmt"
	"slices"

	"github.com/epmesh/epmesh/internal/mesh"
)

// The kinds of failure that transfers add to those of package channels, for [errors.Is].
var (
	// ErrBadInput is for a call that was refused for its arguments, such as a block outside its region.
	ErrBadInput = mesh.ErrBadInput
	// ErrTooLarge is for a message that does not fit the buffer that it was matched with.
	ErrTooLarge = errors.New("message too large")
	// ErrReleased is for a region that its owner has released.
	ErrReleased = errors.New("region released")
	// ErrCanceled is for a transfer that this rank or a peer has given up.
	ErrCanceled = errors.New("transfer canceled")
)

var errClosed = mesh.Explain(mesh.ErrClosed, "the endpoint is closed")

// kinds numbers the failures for the wire. The first stands for all others, since a peer that fails for
// reasons of its own has given up.
var kinds = []error{
	ErrCanceled, ErrBadInput, ErrTooLarge, ErrReleased, mesh.ErrGone, mesh.ErrTimeout, mesh.ErrMismatch, mesh.ErrAgreeing,
}

func kindOf(err error) int {
	return max(0, slices.IndexFunc(kinds, func(kind error) bool { return errors.Is(err, kind) }))
}

func badInput(format string, args ...any) error { return mesh.Explain(ErrBadInput, format, args...) }

func canceledBy(rank int) error {
	return mesh.Explain(ErrCanceled, "rank %d has canceled the transfer", rank)
}

func releasedBy(rank int) error {
	return mesh.Explain(ErrReleased, "rank %d has released the region", rank)
}

func wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("p2p: %w", err)
}
