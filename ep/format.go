package ep

import (
	"fmt"

	"github.com/epmesh/epmesh/internal/wire"
)

// Wire is the form in which tokens travel and reach the experts.
type Wire uint8

const (
	// Plain copies each row as it is.
	Plain = Wire(wire.Plain)
	// FP8 sends E4M3 codes, with one float32 scale for each 128 channels.
	FP8 = Wire(wire.FP8)
	// FP8Pow2 is FP8 with the scales rounded up to powers of two.
	FP8Pow2 = Wire(wire.FP8Pow2)
	// Opaque copies rows that the caller has quantised, and their scales, as bytes.
	Opaque = Wire(wire.Opaque)
)

// ScaleLayout is how the scales of received rows are arranged.
type ScaleLayout uint8

const (
	// RowMajor keeps each row's scales together.
	RowMajor = ScaleLayout(wire.ScaleRows)
	// ColumnMajor swaps the last two dimensions in memory, and pads each column to 16 bytes.
	ColumnMajor = ScaleLayout(wire.ScaleColumns)
	// PackedUE8M0 is ColumnMajor with only the exponents, four to an int32, the first in the low byte.
	// It needs FP8Pow2.
	PackedUE8M0 = ScaleLayout(wire.ScaleUE8M0)
)

func (w Wire) String() string { return nameOf(uint8(w), "plain", "fp8", "fp8-pow2", "opaque") }
func (s ScaleLayout) String() string {
	return nameOf(uint8(s), "row-major", "column-major", "packed-ue8m0")
}

// Format replaces the [Config]'s fields of the same names for one call. All but ScaleLayout must be the same
// on every rank.
type Format struct {
	Wire                 Wire
	RowBytes, ScaleBytes int
	ScaleLayout          ScaleLayout
}

// check names what has the fields as their owner.
func (f Format) check(owner string) error {
	rowBytes, scaleBytes := [2]int{}, [2]int{}
	if f.Wire == Opaque {
		rowBytes, scaleBytes = [2]int{1, 4 * wire.MaxHidden}, [2]int{0, wire.MaxHidden}
	} else if f.RowBytes != 0 || f.ScaleBytes != 0 {
		return fmt.Errorf("RowBytes and ScaleBytes are for the opaque wire, but Wire is %v", f.Wire)
	}
	err := checkBounds(
		bounded{"Wire", int(f.Wire), 0, int(Opaque)},
		bounded{"RowBytes", f.RowBytes, rowBytes[0], rowBytes[1]},
		bounded{"ScaleBytes", f.ScaleBytes, scaleBytes[0], scaleBytes[1]},
		bounded{"ScaleLayout", int(f.ScaleLayout), 0, int(PackedUE8M0)},
	)
	switch {
	case err != nil:
		return err
	case f.ScaleLayout == PackedUE8M0 && f.Wire != FP8Pow2:
		return fmt.Errorf("the %s's ScaleLayout is %v, which needs Wire %v, not %v", owner, f.ScaleLayout, FP8Pow2, f.Wire)
	case f.ScaleLayout == ColumnMajor && f.Wire == Plain:
		return fmt.Errorf("the %s's ScaleLayout is %v but Wire %v has no scales", owner, f.ScaleLayout, f.Wire)
	case f.ScaleLayout == ColumnMajor && f.ScaleBytes%4 != 0:
		return fmt.Errorf("ScaleBytes is %d but %v scales move in fours", f.ScaleBytes, f.ScaleLayout)
	}
	return nil
}

// apply checks a format, which may be nil, and makes it the variant's.
func (f *Format) apply(v *wire.Variant) error {
	if f == nil {
		return nil
	}
	v.Format, v.OpaqueBytes, v.OpaqueScaleBytes, v.Scales = wire.Format(f.Wire), f.RowBytes, f.ScaleBytes, wire.ScaleOrder(f.ScaleLayout)
	return f.check("Format")
}

// rowType is the type of received rows.
func (g *Group) rowType(l *wire.Layout) DType {
	return [...]DType{Plain: g.config.Element, FP8: E4M3, FP8Pow2: E4M3, Opaque: U8}[l.Format]
}

// scaleType is the type of received scales, and how many a row has.
func scaleType(l *wire.Layout) (DType, int) {
	switch {
	case l.Format == wire.Opaque && l.Scales == wire.ScaleRows:
		return U8, l.Dispatched.ScaleBytes
	case l.Format == wire.Opaque || l.Scales == wire.ScaleUE8M0:
		return I32, l.ScaleWords
	}
	return F32, l.ScaleWords
}
