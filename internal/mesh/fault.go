package mesh

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// The kinds of failure. Package channels exports and documents them.
var (
	ErrClosed   = errors.New("closed")
	ErrGone     = errors.New("peer is gone")
	ErrTimeout  = errors.New("peer timed out")
	ErrDropped  = errors.New("dropped by a peer")
	ErrMismatch = errors.New("ranks disagree")
)

// ErrBadInput is the one value that packages ep and p2p export under this name.
var ErrBadInput = errors.New("bad input")

// ErrAgreeing is for a peer that waits for this rank to follow it into an agreement. Package ep documents it.
var ErrAgreeing = errors.New("peer is waiting in Agree")

type explained struct {
	kind error
	text string
}

func (e *explained) Error() string { return e.text }
func (e *explained) Unwrap() error { return e.kind }

// Explain returns an error of the given kind that has only the given words.
func Explain(kind error, format string, args ...any) error {
	return &explained{kind, fmt.Sprintf(format, args...)}
}

// Fault is what went wrong with one rank. Err's text names the rank.
type Fault struct {
	Rank int
	Err  error
}

// Faults is an error about several ranks.
type Faults []Fault

// Err returns nil if there are no faults. Disagreements come first, as they tend to cause the rest.
func (f Faults) Err() error {
	if len(f) == 0 {
		return nil
	}
	sorted := slices.Clone(f)
	slices.SortStableFunc(sorted, func(a, b Fault) int {
		switch {
		case isRefusal(a.Err) == isRefusal(b.Err):
			return a.Rank - b.Rank
		case isRefusal(a.Err):
			return -1
		}
		return 1
	})
	return sorted
}

// Has reports whether there is a fault for rank.
func (f Faults) Has(rank int) bool {
	return slices.ContainsFunc(f, func(fault Fault) bool { return fault.Rank == rank })
}

// Ranks returns the ranks in order, each once.
func (f Faults) Ranks() []int {
	ranks := make([]int, len(f))
	for i, fault := range f {
		ranks[i] = fault.Rank
	}
	slices.Sort(ranks)
	return slices.Compact(ranks)
}

func (f Faults) Error() string {
	const inFull = 4
	var parts []string
	for _, fault := range f[:min(len(f), inFull)] {
		parts = append(parts, fault.Err.Error())
	}
	if len(f) > inFull {
		parts = append(parts, fmt.Sprintf("also ranks %v", f[inFull:].Ranks()))
	}
	return strings.Join(parts, "; ")
}

func (f Faults) Unwrap() []error {
	errs := make([]error, len(f))
	for i, fault := range f {
		errs[i] = fault.Err
	}
	return errs
}
