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
func (s Step) In() Tensor { return s.view(received, combineSent, frame.in) }

// Scales returns the scales of In's rows: F32 with FP8, or I32 if packed. With Opaque they are U8, or
// I32 if column-major. With Plain there are none. [Tensor.Stride] tells the layout.
func (s Step) Scales() Tensor { return s.view(received, combineSent, frame.scales) }

// Out returns where the experts write their outputs, row for row like In, in the group's Element.
// Peers read it in place, so it is valid only until the outputs are sent.
func (s Step) Out() Tensor { return s.view(received, received, frame.out) }

// Counts returns I32 [local experts]: the tokens that each has received. On a GPU it has MaxLocalExperts
// entries whatever the placement, and so do Offsets and the batched tensors; the spare counts are 0.
func (s Step) Counts() Tensor { return s.view(received, combineSent, frame.counts) }

// Offsets returns I32 [local experts + 1]: the row at which each expert starts, then the end of the last.
// In the layout PerToken it is [MaxRanks + 1], with the row at which each source starts.
func (s Step) Offsets() Tensor { return s.view(received, combineSent, frame.offsets) }

// Sources returns I32 with a width of 2: each row's source rank, and its token's position there.
// Both are -1 for a row that holds nothing.
func (s Step) Sources() Tensor { return s.view(received, combineSent, frame.sources) }

// InExperts returns I32 [rows, TopK] in the layout PerToken: the local expert of each of a row's slots that is
// on this rank, and -1 for the others and for a row that holds nothing.
func (s Step) InExperts() Tensor { return s.view(received, combineSent, frame.inExperts) }

// InWeights returns F32 [rows, TopK] in the layout PerToken: the weights of those slots, and 0 for the others.
func (s Step) InWeights() Tensor { return s.view(received, combineSent, frame.inWeights) }

// Buffers is a step's tensors, each as large as any step could need.
type Buffers struct{ In, Scales, Counts, Offsets, Sources, InExperts, InWeights, Out Tensor }

// Buffers returns where the step's tensors will be, as soon as it has been sent, for an engine that takes them
// before it calls Receive. They must be neither read nor written until then.
func (s Step) Buffers() (b Buffers) {
	s.view(dispatchSent, combineSent, func(f frame) Tensor {
		f.experts, f.rows, f.a.shown = f.a.Layout.MaxLocal, f.a.Layout.Capacity, true
		b = Buffers{f.in(), f.scales(), f.counts(), f.offsets(), f.sources(), f.inExperts(), f.inWeights(), f.out()}
		return Tensor{}
	})
	return b
}

func (s Step) view(first, last stage, of func(frame) Tensor) Tensor {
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
	return of(g.frame(a))
}

func (g *Group) at(a *area) *wire.Area { return &g.inner.Layout.Area[a.Area] }

func (g *Group) private(offset int) device.Memory { return g.inner.Engine.Private().From(offset) }

func (g *Group) outMemory(a *area) device.Memory { return g.inner.Engine.Window().From(g.at(a).Out) }

// frame is an area, and how much of it the caller is shown.
type frame struct {
	g             *Group
	a             *area
	experts, rows int
}

func (g *Group) frame(a *area) frame {
	experts, rows := g.dispatch.Extent(a.Step)
	return frame{g, a, experts, rows}
}

// perRow returns a tensor with an entry for each row of In, whose memory is not yet trimmed.
func (f frame) perRow(dtype DType, memory device.Memory, width int) Tensor {
	if l := f.a.Layout; l.Batched {
		return newTensor(dtype, memory, f.experts, l.SlabRows, width)
	}
	return newTensor(dtype, memory, f.rows, width)
}

func trim(t Tensor) Tensor {
	if t.memory.Address == 0 {
		bytes := t.ByteSize()
		t.memory.Host = t.memory.Host[:bytes:bytes]
	}
	return t
}

func (f frame) in() Tensor {
	dtype := f.g.rowType(f.a.Layout)
	return trim(f.perRow(dtype, f.a.In, f.a.Layout.Dispatched.PayloadBytes/dtype.Size()))
}

func (f frame) scales() Tensor {
	l := f.a.Layout
	if l.Dispatched.ScaleBytes == 0 {
		return Tensor{}
	}
	dtype, width := scaleType(l)
	t := f.perRow(dtype, f.a.InScales, width)
	if l.Scales != wire.ScaleRows {
		t.strides = [maxDims]int{1, l.ScaleColumnStride / 4}
		if l.Batched {
			t.strides = [maxDims]int{l.ScaleSlabStride / 4, 1, l.ScaleColumnStride / 4}
		}
	}
	return trim(t)
}

func (f frame) out() Tensor {
	return trim(f.perRow(f.g.config.Element, f.g.outMemory(f.a), f.g.config.Hidden))
}

func (f frame) counts() Tensor {
	return trim(newTensor(I32, f.g.private(f.g.at(f.a).Counts), f.experts))
}

func (f frame) offsets() Tensor {
	return trim(newTensor(I32, f.g.private(f.g.at(f.a).Offsets), f.a.Layout.OffsetCount(f.experts)))
}

func (f frame) sources() Tensor   { return trim(f.perRow(I32, f.a.Origins, 2)) }
func (f frame) inExperts() Tensor { return f.perSlot(I32, f.a.InExperts) }
func (f frame) inWeights() Tensor { return f.perSlot(F32, f.a.InWeights) }

func (f frame) perSlot(dtype DType, memory device.Memory) Tensor {
	if !f.a.Layout.PerToken {
		return Tensor{}
	}
	return trim(f.perRow(dtype, memory, f.a.Layout.TopK))
}
