package ep

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/wire"
	"github.com/epmesh/epmesh/kernels"
)

// Stream is a CUDA stream: a CUstream or cudaStream_t. The zero Stream is the default stream.
type Stream = kernels.Stream

// Batch is one rank's tokens for one step. The zero Batch has none; a rank without tokens must still
// give the step's Placement and Tag.
// Its tensors may be reused once the dispatch has been sent; on a GPU, in the stream's order.
type Batch struct {
	// Tokens is [tokens, Hidden] of the group's Element, or with Opaque, U8 or E4M3 [tokens, RowBytes].
	Tokens Tensor
	// Experts is [tokens, TopK] of I16, I32, I64 or U32. An id of -1, or all bits set, leaves its slot
	// empty. A token that names an expert twice is delivered to it once, and both slots count in the sum.
	Experts Tensor
	// Weights is F32 [tokens, TopK]. The weight of an empty slot is never read.
	Weights Tensor
	// Scales is for Opaque only: [tokens, n] of any type that makes n elements ScaleBytes long.
	Scales Tensor

	// ValidTokens, if set, is an I32 [1] that says how many of the rows are tokens. A GPU reads it when the
	// step runs, so one graph serves any smaller batch. The result's other rows are left as they are.
	ValidTokens Tensor
	// Placement is by default the group's.
	Placement *Placement
	// Tag must be the same on all ranks, or they get channels.ErrMismatch. The layer's number is a good one.
	Tag uint64
	// Stream is where a GPU enqueues the step's kernels.
	Stream Stream

	// Format, if set, is this step's. Its rows must be no wider than the group's: a Plain group takes FP8,
	// but not the reverse.
	Format *Format
	// SlabRows, if set, is a smaller slab for this step, in the batched layout. It must be at least the tokens that
	// this rank receives, or the ranks whose tokens do not fit get channels.ErrMismatch.
	SlabRows int
	// LateWeights says that there are no Weights yet, and [Step.BindWeights] will give them. It needs the Exact combine.
	LateWeights bool
	// Keep, if set, is the memory in which the step keeps its [Step.Routes], as a [Routing]'s Memory is.
	// All ranks must give it, or none.
	Keep Tensor
}

var errEarlyWeights = errors.New("the local combine sends its weights with the dispatch: give them in the batch")

// accept checks a batch, and makes it the area's call.
func (g *Group) accept(b *Batch, a *area) (err error) {
	c, rows := &g.config, b.Tokens.Dim(0)
	variant := g.inner.Layout.Variant
	variant.SlabRows, variant.Keep = b.SlabRows, !b.Keep.isZero()
	switch err := b.Format.apply(&variant); {
	case err != nil:
		return err
	case c.StreamOnly:
		return errors.New("the group is StreamOnly, and has no room for a step: use Route and DispatchAlong")
	case rows < 0 || b.Tokens.dims != 2 && !b.Tokens.isZero():
		return fmt.Errorf("the batch's Tokens is %v but must be [tokens, %d]", b.Tokens, cmp.Or(variant.OpaqueBytes, c.Hidden))
	case rows > c.MaxTokens:
		return fmt.Errorf("batch has %d tokens but MaxTokens is %d: split it, or open the group with more", rows, c.MaxTokens)
	case b.LateWeights && c.Combine != Exact:
		return errEarlyWeights
	case b.LateWeights && !b.Weights.isZero():
		return errors.New("the batch has both Weights and LateWeights")
	}
	if err := g.checkSlab(b.SlabRows, rows); err != nil {
		return err
	}
	if err := g.vary(a, variant); err != nil {
		return err
	}
	if a.X, a.Scales, err = g.acceptRows(a.Layout, &b.Tokens, &b.Scales, rows); err != nil {
		return err
	}
	if err := g.acceptSlots(b, a, rows); err != nil {
		return err
	}

	at := g.at(a)
	a.In, a.InScales, a.Origins = g.private(at.In), g.private(at.Scales), g.private(at.Sources)
	if a.Outputs, a.RowCapacity = g.outMemory(a), a.Layout.Capacity; c.Layout == PerToken {
		a.InExperts, a.InWeights = g.private(at.InExperts), g.private(at.InWeights)
	}
	if variant.Keep {
		return g.acceptRoutesMemory("Keep", &b.Keep, a, c.MaxTokens)
	}
	return nil
}

// acceptSlots takes from a batch all that says where its tokens go.
func (g *Group) acceptSlots(b *Batch, a *area, rows int) (err error) {
	c, engine, placement := &g.config, g.inner.Engine, cmp.Or(b.Placement, g.placement)
	switch {
	case placement.group != g:
		return errors.New("the batch's Placement belongs to another group")
	case !dtype.Type(b.Experts.dtype).IsID() && (rows > 0 || !b.Experts.isZero()):
		return fmt.Errorf("the batch's Experts is %v but must be I16, I32, I64 or U32 [%d %d]", b.Experts, rows, c.TopK)
	}

	call := &a.Call
	call.Stream, call.Tag, call.Placement = uintptr(b.Stream), b.Tag, placement.inner
	call.Tokens, call.IDType = rows, dtype.Type(b.Experts.dtype)
	if call.IDs, err = b.Experts.check(engine, "Experts", b.Experts.dtype, rows, c.TopK); err != nil {
		return err
	}
	if !b.LateWeights {
		if call.Weights, err = b.Weights.check(engine, "Weights", F32, rows, c.TopK); err != nil {
			return err
		}
	}
	if !b.ValidTokens.isZero() {
		valid, err := b.ValidTokens.check(engine, "ValidTokens", I32, 1)
		if err != nil {
			return err
		}
		if call.ValidTokens = valid.Address; valid.Host != nil {
			count := *wire.At[int32](valid.Host, 0)
			if call.Tokens = int(count); call.Tokens < 0 || call.Tokens > rows {
				return device.BadCount(count, rows)
			}
		}
	}
	a.Serial, a.rows, a.placement, a.lateWeights = a.Serial+1, rows, placement, b.LateWeights
	return nil
}

func (g *Group) acceptRows(l *wire.Layout, tokens, given *Tensor, rows int) (x, scales device.Memory, err error) {
	engine := g.inner.Engine
	if l.Format != wire.Opaque {
		if !given.isZero() {
			return x, scales, fmt.Errorf("the batch's Scales is for the opaque wire, but Wire is %v", Wire(l.Format))
		}
		x, err = tokens.check(engine, "Tokens", g.config.Element, rows, l.Hidden)
		return x, scales, err
	}
	rowType, scaleType := U8, U8
	if tokens.dtype == E4M3 {
		rowType = E4M3
	}
	if size := given.dtype.Size(); size > 0 && l.OpaqueScaleBytes%size == 0 {
		scaleType = given.dtype
	}
	if x, err = tokens.check(engine, "Tokens", rowType, rows, l.OpaqueBytes); err == nil {
		scales, err = given.check(engine, "Scales", scaleType, rows, l.OpaqueScaleBytes/scaleType.Size())
	}
	return x, scales, err
}
