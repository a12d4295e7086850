package exchange

import (
	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/wire"
)

// Step is the state of one area. All but the call is for a group on a CPU.
type Step struct {
	device.Call
	Sources    []Source
	LostTokens []int

	number uint64
	faults mesh.Faults
}

// Source is one rank's part in one step.
type Source struct {
	Usable      bool // its data has arrived and fits ours
	Lost        bool // a slot on it was left out of a sum, or its rows out of a dispatch along routes
	Skipped     bool // the two ranks need no such chunk, so they neither signal nor wait
	Records     int  // that were taken from it
	FirstRecord int  // the number of its first among those of all sources
}

// Report says what a step, or on a GPU a run of steps, went without.
type Report struct {
	Faults mesh.Faults
	Tokens []int // that lost a slot
}

// NewStep returns the state for an area, to be used by one step after another.
func (g *Group) NewStep(area int) *Step {
	return &Step{Call: device.Call{Area: area}, Sources: make([]Source, g.Layout.Ranks)}
}

// Begin counts a step on a CPU, once its batch has been accepted.
func (g *Group) Begin(s *Step) {
	s.number, s.faults = g.steps.Add(1), nil
	for rank := range s.Sources {
		s.Sources[rank] = Source{Usable: g.Peers[rank].Active}
	}
}

// BeginChunk is Begin for a chunk. The first counts as a step, and has every active rank. chunks says how many
// there are with each.
func (g *Group) BeginChunk(s *Step, chunks []int) {
	if s.Chunk == 0 {
		g.alongStep = g.steps.Add(1)
	}
	s.number, s.faults = g.alongStep, nil
	for rank := range s.Sources {
		skipped := s.Chunk > 0 && s.Chunk >= chunks[rank]
		s.Sources[rank] = Source{Usable: g.Peers[rank].Active && !skipped, Skipped: skipped}
	}
}

// RoutesSerial is the number by which peers know the routes that a step on a CPU keeps.
func (s *Step) RoutesSerial() uint32 { return wire.RoutesSerial(s.number) }

// Wake is for after a GPU's kernels have been enqueued: the thread that sends for them may be asleep.
func (g *Group) Wake() { g.backend.wake() }

// Reject leaves a rank out of the rest of the step.
func (s *Step) Reject(rank int, why error) {
	s.Sources[rank].Usable = false
	if !s.faults.Has(rank) {
		s.faults = append(s.faults, mesh.Fault{Rank: rank, Err: why})
	}
}

// Finish ends a step on a CPU, and returns nil if it was whole.
func (g *Group) Finish(s *Step) *Report {
	faults := s.faults
	for rank := range s.Sources {
		if s.Sources[rank].Lost && !faults.Has(rank) {
			faults = append(faults, mesh.Fault{Rank: rank, Err: g.absence(rank)})
		}
	}
	if len(faults) > 0 && (g.failedStep == 0 || s.number < g.failedStep) {
		g.failedStep = s.number
	}
	tokens := s.LostTokens
	s.LostTokens = nil
	return g.report(faults, tokens)
}

// Status returns what a GPU's kernels have reported since the last call, without waiting for them.
func (g *Group) Status() (report *Report, refusal error) { return g.backend.status() }

func (g *Group) report(faults mesh.Faults, tokens []int) *Report {
	for _, fault := range g.takeUnreported() {
		if !faults.Has(fault.Rank) {
			faults = append(faults, fault)
		}
	}
	if len(faults) == 0 && len(tokens) == 0 {
		return nil
	}
	return &Report{Faults: faults, Tokens: tokens}
}

func (g *Group) takeUnreported() (faults mesh.Faults) {
	faults, g.unreported = g.unreported, nil
	return faults
}

// absence says why a rank returned no outputs.
func (g *Group) absence(rank int) error {
	switch p := g.sessions[rank].Load(); {
	case rank == g.Rank:
		return mesh.Explain(ErrAbandoned, "rank %d had no room for its own rows", rank)
	case p == nil:
		return mesh.Explain(ErrMasked, "rank %d is not active, but the placement has experts on it", rank)
	case p.active.Load():
		return mesh.Explain(ErrAbandoned, "rank %d has abandoned the step, or could not take this rank's rows or routes", rank)
	default:
		return p.cause()
	}
}

// TagError is for two ranks whose steps have different tags.
func TagError(peer int, theirs uint64, rank int, ours uint64) error {
	return mesh.Explain(mesh.ErrMismatch, "rank %d has Tag %d but rank %d has %d", peer, theirs, rank, ours)
}

// PlacementError is for two ranks whose calls have different placements, formats or routes.
func PlacementError(peer, rank int) error {
	return mesh.Explain(mesh.ErrMismatch, "rank %d has another placement than rank %d, or another format, routes or kind of call", peer, rank)
}

// CorruptError is for a peer whose counts or records make no sense.
func CorruptError(peer int) error {
	return mesh.Explain(mesh.ErrMismatch, "rank %d sent counts or routes that are out of range", peer)
}

// OverflowError is for a source whose tokens do not fit in the slab that this rank chose.
func OverflowError(peer, rank int) error {
	return mesh.Explain(mesh.ErrMismatch, "the tokens of rank %d do not fit in the SlabRows of rank %d: give a larger one", peer, rank)
}

func revokedError(peer int) error {
	return mesh.Explain(mesh.ErrDropped, "rank %d gave up on this rank while its rows were being read", peer)
}
