// Package usage marks the errors that are the user's to fix, for which epbench exits with status 2.
package usage

import (
	"errors"
	"fmt"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
)

type marked struct{ error }

func (m marked) Unwrap() error { return m.error }

// Errorf is fmt.Errorf for bad usage or bad input.
func Errorf(format string, args ...any) error { return marked{fmt.Errorf(format, args...)} }

// Mark returns err as bad usage or bad input, and nil for nil.
func Mark(err error) error {
	if err == nil {
		return nil
	}
	return marked{err}
}

// Is reports whether err is marked, or is the library's refusal of an input or of ranks that disagree.
func Is(err error) bool {
	return errors.As(err, new(marked)) || errors.Is(err, ep.ErrBadInput) || errors.Is(err, channels.ErrMismatch)
}

// Failure is an error on its way to another process.
type Failure struct {
	Text  string
	Usage bool
}

// Pack turns an error that is not nil into a Failure.
func Pack(err error) *Failure { return &Failure{Text: err.Error(), Usage: Is(err)} }

// Err returns an error with the text and the kind of the one that was packed.
func (f *Failure) Err() error {
	if f.Usage {
		return marked{errors.New(f.Text)}
	}
	return errors.New(f.Text)
}
