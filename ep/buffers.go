package ep

import (
	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/wire"
)

// In returns the rows that this rank's experts have received: of the group's Element, E4M3 with FP8,
// or U8 with Opaque. The contiguous layout has as many rows as the step uses on a CPU, and on a GPU as
// many as any step could. Rows that Counts does not cover hold nothing of meaning.
//
// This and the step's other tensors are valid from Receive until the step ends, and are the zero Tensor
// at other times. On a GPU, a step's tensors are at the same addresses whenever the same steps are in flight.
func (s Step) In() Tensor { return s.view(received, combineSent, (*Group).in) }

// Scales returns the scales of In's rows: F32 with FP8, or I32 if packed. With Opaque they are U8, or
// I32 if column-major. With Plain there are none. [Tensor.Stride] tells the layout.
func (s Step) Scales() Tensor { return s.view(received, combineSent, (*Group).scales) }

// Out returns where the experts write their outputs, row for row like In, in the group's Element.
// Peers read it in place, so it is valid only until the outputs are sent.
func (s Step) Out() Tensor { return s.view(received, received, (*Group).out) }

// Counts returns I32 [local experts]: the rows that each has received. On a GPU it has MaxLocalExperts
// entries whatever the placement, and so do Offsets and the batched tensors; the spare counts are 0.
func (s Step) Counts() Tensor { return s.view(received, combineSent, (*Group).counts) }

// Offsets returns I32 [local experts + 1]: the row at which each expert starts, then the end of the last.
func (s Step) Offsets() Tensor { return s.view(received, combineSent, (*Group).offsets) }

// Sources returns I32 with a width of 2: each row's source rank, and its token's position there.
// Both are -1 for a row that holds nothing.
func (s Step) Sources() Tensor { return s.view(received, combineSent, (*Group).sources) }

func (s Step) view(first, last stage, of func(*Group, *area) Tensor) Tensor {
	g := s.group
	if g == nil {
		return Tensor{}
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	a := &g.areas[s.area]
	if !a.holds(s.serial) || a.stage < first || a.stage > last {
		return Tensor{}
	}
	return of(g, a)
}

func (g *Group) at(a *area) *wire.Area { return &g.inner.Layout.Area[a.Area] }

func (g *Group) private(offset int) device.Memory { return g.inner.Engine.Private().From(offset) }

func (g *Group) outMemory(a *area) device.Memory { return g.inner.Engine.Window().From(g.at(a).Out) }

func (g *Group) localExperts(a *area) int {
	experts, _ := g.dispatch.Extent(a.Step)
	return experts
}

// rows returns a tensor with an entry for each row of In, whose memory is not yet trimmed.
func (g *Group) rows(a *area, dtype DType, memory device.Memory, width int) Tensor {
	l := g.inner.Layout
	experts, rows := g.dispatch.Extent(a.Step)
	if l.Batched {
		return newTensor(dtype, memory, experts, l.SlabRows, width)
	}
	return newTensor(dtype, memory, rows, width)
}

func trim(t Tensor) Tensor {
	if t.memory.Address == 0 {
		bytes := t.ByteSize()
		t.memory.Host = t.memory.Host[:bytes:bytes]
	}
	return t
}

func (g *Group) in(a *area) Tensor {
	dtype := [...]DType{Plain: g.config.Element, FP8: E4M3, FP8Pow2: E4M3, Opaque: U8}[g.config.Wire]
	return trim(g.rows(a, dtype, g.private(g.at(a).In), g.inner.Layout.Dispatched.PayloadBytes/dtype.Size()))
}

func (g *Group) scales(a *area) Tensor {
	l, memory := g.inner.Layout, g.private(g.at(a).Scales)
	dtype := F32
	switch {
	case l.Dispatched.ScaleBytes == 0:
		return Tensor{}
	case l.Format == wire.Opaque && l.Scales == wire.ScaleRows:
		return trim(g.rows(a, U8, memory, l.Dispatched.ScaleBytes))
	case l.Format == wire.Opaque || l.Scales == wire.ScaleUE8M0:
		dtype = I32
	}
	t := g.rows(a, dtype, memory, l.ScaleWords)
	if l.Scales != wire.ScaleRows {
		t.strides = [maxDims]int{1, l.ScaleColumnStride / 4}
		if l.Batched {
			t.strides = [maxDims]int{l.ScaleSlabStride / 4, 1, l.ScaleColumnStride / 4}
		}
	}
	return trim(t)
}

func (g *Group) out(a *area) Tensor {
	return trim(g.rows(a, g.config.Element, g.outMemory(a), g.config.Hidden))
}

func (g *Group) counts(a *area) Tensor {
	return trim(newTensor(I32, g.private(g.at(a).Counts), g.localExperts(a)))
}

func (g *Group) offsets(a *area) Tensor {
	return trim(newTensor(I32, g.private(g.at(a).Offsets), g.localExperts(a)+1))
}

func (g *Group) sources(a *area) Tensor { return trim(g.rows(a, I32, g.private(g.at(a).Sources), 2)) }
