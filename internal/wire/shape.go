// Package wire says where every byte of a group's memory lies and what it means.
// CPU and CUDA ranks follow the same layout, so they can share a group.
package wire

// Version changes with any change that ranks of one group could not overlook.
const Version = 3

// Limits of a shape.
const (
	MaxHidden  = 65536
	MaxTopK    = 64
	MaxExperts = 32767
	MaxRanks   = 1024
	MaxTokens  = 65536
	MaxAreas   = 2
)

// Block is the number of channels that share one FP8 scale.
const Block = 128

// Format is how a token travels.
type Format uint8

// The formats.
const (
	Plain Format = iota
	FP8
	FP8Pow2
	Opaque
)

// ScaleOrder is how the scales of received rows are stored.
type ScaleOrder uint8

// The orders.
const (
	ScaleRows ScaleOrder = iota
	ScaleColumns
	ScaleUE8M0
)

// Shape holds a group's capacities. Nothing in it depends on who is active or on a step's size.
type Shape struct {
	Ranks, Experts, TopK, Hidden, MaxTokens int

	MaxLocal int // experts on this rank
	Areas    int // steps in flight

	Format                        Format
	OpaqueBytes, OpaqueScaleBytes int  // of one token, for Opaque
	F16                           bool // 16-bit values are F16, not BF16
	Local                         bool // the local combine

	PreferLocal bool // a token goes to a replica on its own rank if there is one

	ReturnFP8  bool // a combine's rows come back as FP8
	StreamOnly bool // there is no In or Out

	PerToken  bool
	Batched   bool
	Alignment int
	Scales    ScaleOrder
}

// Sums reports whether a rank sums each token's outputs before it returns them.
func (s *Shape) Sums() bool { return s.Local && !s.PerToken }

// Direct reports whether the rows that a combine returns are the outputs as they are.
func (s *Shape) Direct() bool { return !s.Sums() && !s.ReturnFP8 }

// RecordRows is the most rows that a combine returns for one record.
func (s *Shape) RecordRows() int {
	if s.Local {
		return 1
	}
	return min(s.TopK, s.MaxLocal)
}
