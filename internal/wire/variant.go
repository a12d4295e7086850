package wire

import (
	"fmt"
	"math"
)

// Along says whether a call is a step, or goes along kept routes.
type Along uint8

// The kinds of call.
const (
	Step Along = iota
	DispatchAlong
	CombineAlong
)

// Variant is what may differ from one call of a group to the next.
type Variant struct {
	// All ranks must agree on these.
	Hidden                        int
	Format                        Format
	OpaqueBytes, OpaqueScaleBytes int
	ReturnFP8                     bool
	Keep                          bool // the step writes its routes
	CountOnly                     bool // and moves no rows
	MostTokens                    int  // with CountOnly: a bound on any rank's, or 0
	Along                         Along
	Gradients                     bool

	// These concern only the receiver.
	Scales   ScaleOrder
	SlabRows int // 0 for the group's own. Outside the batched layout, all of In is one slab.
}

func (v *Variant) hash() uint64 {
	bit := func(set bool) int {
		if set {
			return 1
		}
		return 0
	}
	var hash uint64
	for _, field := range [...]int{
		v.Hidden, int(v.Format), v.OpaqueBytes, v.OpaqueScaleBytes, bit(v.ReturnFP8), bit(v.Keep), bit(v.CountOnly),
		v.MostTokens, int(v.Along), bit(v.Gradients),
	} {
		hash = (hash + uint64(field) + 1) * 0x9e3779b97f4a7c15
		hash ^= hash >> 32
	}
	return hash
}

// Vary sets into to the layout of a call on this group's memory, or says why the call does not fit there.
// A call along routes takes fewer tokens in a chunk if its rows are wider than the group's.
func (l *Layout) Vary(into *Layout, v Variant) error {
	*into = *l
	into.Variant = v
	into.describeCall()

	ours, theirs := l.Dispatched, into.Dispatched
	if v.Along == CombineAlong {
		ours, theirs = l.Returned, into.Returned
	}
	switch {
	case into.Capacity > math.MaxInt32:
		return fmt.Errorf("%d slabs of %d rows are more than the %d that can be numbered", l.MaxLocal, into.SlabRows, math.MaxInt32)
	case v.CountOnly:
	case v.Along != Step:
		if into.MostRecords = min(l.MaxTokens, l.MaxTokens*ours.Stride/theirs.Stride); into.MostRecords == 0 {
			return fmt.Errorf("a row takes %d bytes but the group has room for %d: open it with a larger MaxTokens", theirs.Stride, l.MaxTokens*ours.Stride)
		}
	case into.SlabRows > l.SlabRows:
		return fmt.Errorf("SlabRows is %d but the group's slabs have %d", into.SlabRows, l.SlabRows)
	case theirs.Stride > ours.Stride || theirs.PayloadBytes > ours.PayloadBytes || into.scalesSize() > l.scalesBytes:
		return fmt.Errorf("the Format has rows of %d bytes and %d of scales, but the group has room for %d and %d: open it with the widest",
			theirs.PayloadBytes, theirs.ScaleBytes, ours.PayloadBytes, ours.ScaleBytes)
	}
	return nil
}
