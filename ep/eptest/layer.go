package eptest

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/reference"
)

// Row is a token as an expert receives it.
type Row struct {
	// Values are its Hidden values: with FP8, each code times its scale. With Opaque there are none.
	Values []float32
	// Bytes and Scales are what the caller sent, with Opaque only.
	Bytes, Scales []byte
}

// Layer is a mixture-of-experts layer whose experts are a Go function.
type Layer struct {
	Config ep.Config
	// Expert sets output, which has Hidden zeros, to an expert's answer to a row. The answer is then rounded
	// to the config's Element. Ranks call it concurrently, and it must neither change nor keep the row.
	Expert func(output []float32, expert int, row Row)
	// Table is the placement, which only the reference for the Local combine needs. It lists live ranks
	// alone. A group starts with ep.SpreadTable(experts, ranks, 1).
	Table ep.Table
}

// RunExperts fills a received step's Out from its In, in any wire form and layout, on a CPU. In the layout PerToken
// it also sums each row's slots by their weights. The placement is the one that the step was dispatched with.
func (l Layer) RunExperts(step ep.Step, placement *ep.Placement) error {
	if out := step.Out(); out.Dims() == 0 || out.Address() != 0 {
		return errors.New("eptest: RunExperts needs a step on a CPU, after its Receive and before its outputs are sent")
	}
	return l.run(placement, arrival{Buffers: ep.Buffers{
		In: step.In(), Scales: step.Scales(), Counts: step.Counts(), Offsets: step.Offsets(),
		InExperts: step.InExperts(), InWeights: step.InWeights(), Out: step.Out(),
	}})
}

// RunExpertsAlong is RunExperts for the host tensors that DispatchAlong has filled. It writes to outputs, which is
// for CombineAlong. The placement is the one that the routes were made with. In the layout PerToken, the delivery
// must have InExperts and InWeights. For rows of another width, use a Layer whose config has that Hidden.
func (l Layer) RunExpertsAlong(routes ep.Routes, delivery ep.Delivery, outputs ep.Tensor, placement *ep.Placement) error {
	if routes.Counts().Address() != 0 {
		return errors.New("eptest: RunExpertsAlong needs routes on a CPU")
	}
	if routes.Rows() == 0 {
		return nil
	}
	return l.run(placement, arrival{transposed: l.withFormat(delivery.Format).Config.ScaleLayout != ep.RowMajor, Buffers: ep.Buffers{
		In: delivery.In, Scales: delivery.InScales, Counts: routes.Counts(), Offsets: routes.Offsets(),
		InExperts: delivery.InExperts, InWeights: delivery.InWeights, Out: outputs,
	}})
}

// withFormat returns the layer as it is for a call with a format, which may be nil.
func (l Layer) withFormat(f *ep.Format) Layer {
	if c := &l.Config; f != nil {
		c.Wire, c.RowBytes, c.ScaleBytes, c.ScaleLayout = f.Wire, f.RowBytes, f.ScaleBytes, f.ScaleLayout
	}
	return l
}

func (l Layer) run(placement *ep.Placement, got arrival) error {
	if l.Expert == nil || placement == nil {
		return errors.New("eptest: running the experts needs the layer's Expert and a placement")
	}
	local, counts, offsets := placement.Local(), ep.Data[int32](got.Counts), ep.Data[int32](got.Offsets)
	if len(local) != len(counts) {
		return fmt.Errorf("eptest: the rows are for %d local experts but the placement has %d", len(counts), len(local))
	}
	if err := l.checkArrival(got); err != nil {
		return fmt.Errorf("eptest: %w", err)
	}
	if l.Config.Layout == ep.PerToken {
		return l.runPerToken(local, got, int(offsets[len(offsets)-1]))
	}
	for i, expert := range local {
		for n := range int(counts[i]) {
			at := place{row: int(offsets[i]) + n}
			if got.In.Dims() == 3 {
				at = place{slab: i, row: n}
			}
			copy(ep.Data[uint16](got.Out)[at.start(got.Out):], l.answer(expert, got.row(at)))
		}
	}
	return nil
}

func (l Layer) runPerToken(local []int, got arrival, rows int) error {
	c, ids, weights := l.Config, ep.Data[int32](got.InExperts), ep.Data[float32](got.InWeights)
	for n := range rows {
		row, slots := got.row(place{row: n}), make([]reference.Slot, c.TopK)
		for k, id := range ids[n*c.TopK:][:c.TopK] {
			if int(id) >= len(local) {
				return fmt.Errorf("eptest: row %d, slot %d: local expert %d is outside 0..%d", n, k, id, len(local)-1)
			}
			if id >= 0 {
				slots[k] = reference.Slot{Output: l.answer(local[id], row), Weight: weights[n*c.TopK+k]}
			}
		}
		reference.CombineExact(ep.Data[uint16](got.Out)[n*c.Hidden:][:c.Hidden], slots, nil, dtype.Type(l.element()))
	}
	return nil
}

// checkArrival checks the tensors that the library has not: Out, and those that a delivery may leave out.
func (l Layer) checkArrival(got arrival) error {
	if got.In.Dims() < 2 {
		return fmt.Errorf("the delivery's In is %v, but the routes have rows", got.In)
	}
	shape := []int{got.In.Dim(0), got.In.Dim(1)}[:got.In.Dims()-1]
	err := checkTensor("the outputs' tensor", got.Out, append(shape, l.Config.Hidden), l.element())
	if l.Config.Layout != ep.PerToken {
		return err
	}
	slots := []int{got.In.Dim(0), l.Config.TopK}
	return errors.Join(err, checkTensor("InExperts", got.InExperts, slots, ep.I32), checkTensor("InWeights", got.InWeights, slots, ep.F32))
}

func (l Layer) element() ep.DType { return cmp.Or(l.Config.Element, ep.BF16) }

func (l Layer) answer(expert int, row Row) []uint16 {
	output := make([]float32, l.Config.Hidden)
	l.Expert(output, expert, row)
	return ep.Data[uint16](Encode(l.element(), output))
}
