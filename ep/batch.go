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
}

// accept checks a batch, and makes it the area's call.
func (g *Group) accept(b *Batch, a *area) (err error) {
	c, engine := &g.config, g.inner.Engine
	placement := b.Placement
	if placement == nil {
		placement = g.placement
	}
	rows := b.Tokens.Dim(0)
	switch {
	case placement.group != g:
		return errors.New("the batch's Placement belongs to another group")
	case rows < 0 || b.Tokens.dims != 2 && !b.Tokens.isZero():
		return fmt.Errorf("the batch's Tokens is %v but must be [tokens, %d]", b.Tokens, cmp.Or(c.RowBytes, c.Hidden))
	case rows > c.MaxTokens:
		return fmt.Errorf("batch has %d tokens but MaxTokens is %d: split it, or open the group with more", rows, c.MaxTokens)
	case !dtype.Type(b.Experts.dtype).IsID() && (rows > 0 || !b.Experts.isZero()):
		return fmt.Errorf("the batch's Experts is %v but must be I16, I32, I64 or U32 [%d %d]", b.Experts, rows, c.TopK)
	}

	call := device.Call{
		Area: a.Area, Serial: a.Serial + 1, Outputs: g.outMemory(a), Stream: uintptr(b.Stream), Tag: b.Tag, Placement: placement.inner,
		Tokens: rows, IDType: dtype.Type(b.Experts.dtype),
	}
	if call.X, call.Scales, err = g.acceptRows(b, rows); err != nil {
		return err
	}
	if call.IDs, err = b.Experts.check(engine, "Experts", b.Experts.dtype, rows, c.TopK); err != nil {
		return err
	}
	if call.Weights, err = b.Weights.check(engine, "Weights", F32, rows, c.TopK); err != nil {
		return err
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
	a.Call, a.rows, a.placement = call, rows, placement
	return nil
}

func (g *Group) acceptRows(b *Batch, rows int) (x, scales device.Memory, err error) {
	c, engine := &g.config, g.inner.Engine
	if c.Wire != Opaque {
		if !b.Scales.isZero() {
			return x, scales, fmt.Errorf("the batch's Scales is for the opaque wire, but Wire is %v", c.Wire)
		}
		x, err = b.Tokens.check(engine, "Tokens", c.Element, rows, c.Hidden)
		return x, scales, err
	}
	rowType, scaleType := U8, U8
	if b.Tokens.dtype == E4M3 {
		rowType = E4M3
	}
	if size := b.Scales.dtype.Size(); size > 0 && c.ScaleBytes%size == 0 {
		scaleType = b.Scales.dtype
	}
	if x, err = b.Tokens.check(engine, "Tokens", rowType, rows, c.RowBytes); err == nil {
		scales, err = b.Scales.check(engine, "Scales", scaleType, rows, c.ScaleBytes/scaleType.Size())
	}
	return x, scales, err
}
