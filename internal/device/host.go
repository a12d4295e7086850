package device

import "github.com/epmesh/epmesh/internal/wire"

// Rank is where host kernels find one rank's data. This rank is among them.
type Rank struct {
	Active bool
	Memory []byte // its window, or our inbox for it
	View   wire.View
}

// Source is one rank's part in one step.
type Source struct {
	Usable  bool // its data has arrived and fits ours
	Tokens  int  // that it dispatched; 0 unless it was usable
	Corrupt bool // set by Receive
	Lost    bool // set by Sum: a slot on this rank was left out
}

// HostStep is a step on the host.
type HostStep struct {
	Call
	Ranks      []Rank
	Sources    []Source
	LostTokens []int // set by Sum
}

// Host is an engine whose kernels run on the calling goroutine. The caller signals and waits.
type Host interface {
	Engine

	// Route checks the ids, and writes the header, routes and weights to the outbox.
	Route(s *HostStep) error
	// Pack writes the rows of tokens from..to-1 to the outbox.
	Pack(s *HostStep, from, to int)
	// Receive sorts the sources' tokens into In.
	Receive(s *HostStep)
	// CopyOutputs copies the rows in use from s.Outputs to Out.
	CopyOutputs(s *HostStep)
	// SumLocal writes the local combine's partial sums for tokens from..to-1 of one source.
	SumLocal(s *HostStep, source, from, to int)
	// Sum fills s.Y.
	Sum(s *HostStep)
	// MarkLost lists the lost tokens afresh, after more sources have turned out to be unusable.
	MarkLost(s *HostStep)
}
