package ep

import (
	"errors"
	"fmt"

	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/mesh"
)

// The kinds of failure that a group adds to those of package channels, for [errors.Is].
var (
	// ErrBadInput is for a call that was refused for its arguments, and so changed nothing.
	ErrBadInput = mesh.ErrBadInput
	// ErrOutOfOrder is for a call that was refused because a step is not ready for it, or is over.
	ErrOutOfOrder = errors.New("call out of order")

	// ErrMasked is for a slot whose expert is only on ranks that are not active.
	ErrMasked = exchange.ErrMasked
	// ErrAbandoned is for a slot on a rank that abandoned the step.
	ErrAbandoned = exchange.ErrAbandoned
	// ErrAgreeing is for a peer that has gone into [Group.Agree], and waits for this rank to follow.
	ErrAgreeing = exchange.ErrAgreeing
	// ErrNoQuorum is from an Agree that leaves fewer ranks than the config's Quorum, and then from every
	// dispatch until [Group.Activate] has made up the number.
	ErrNoQuorum = exchange.ErrNoQuorum
)

// PartialError says that a call went on without some ranks. [errors.Is] finds the reasons in it.
type PartialError struct {
	// Ranks failed, or had experts that tokens could not reach. They are in order.
	Ranks []int
	// Tokens lost a slot, so their results must not be used. They are in order.
	// The results of all other tokens are right.
	Tokens []int

	faults mesh.Faults
}

func (e *PartialError) Error() string {
	switch {
	case len(e.Tokens) == 0:
		return "ep: " + e.faults.Error()
	case len(e.faults) == 0:
		return fmt.Sprintf("ep: %d of this rank's tokens lost a slot", len(e.Tokens))
	}
	return fmt.Sprintf("ep: %v (%d of this rank's tokens lost a slot)", e.faults, len(e.Tokens))
}

// Unwrap returns one reason for each rank.
func (e *PartialError) Unwrap() []error { return e.faults.Unwrap() }

func partial(faults mesh.Faults, tokens []int) error {
	if len(faults) == 0 && len(tokens) == 0 {
		return nil
	}
	e := &PartialError{Ranks: faults.Ranks(), Tokens: tokens}
	errors.As(faults.Err(), &e.faults)
	return e
}

func reported(r *exchange.Report) error {
	if r == nil {
		return nil
	}
	return partial(r.Faults, r.Tokens)
}

func wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("ep: %w", err)
}

func badInput(err error) error { return mesh.Explain(ErrBadInput, "ep: %v", err) }

func outOfOrder(format string, args ...any) error {
	return mesh.Explain(ErrOutOfOrder, "ep: "+format, args...)
}
