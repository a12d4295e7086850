package verify

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/reference"
)

// runExperts checks what a step has received, and answers it with stand-in experts on the host.
// A difference is noted, and is no error.
func (t *trial) runExperts(e *expectation, step ep.Step) (err error) {
	read := func(b harness.Buffer) (data []byte) {
		if err == nil {
			data, err = t.Device.Read(b, new([]byte))
		}
		return data
	}
	ints := func(tensor ep.Tensor) []int32 { return harness.As[int32](read(harness.BufferOf(tensor))) }
	in, scales, out := step.In(), step.Scales(), harness.BufferOf(step.Out())
	counts, offsets, sources, allScales := ints(step.Counts()), ints(step.Offsets()), ints(step.Sources()), read(harness.BufferOf(scales))
	if err != nil {
		return err
	}
	if e.copyOut {
		out = t.outputs
	}

	wanted, hidden, width := e.sources(t.Rank.Rank), e.config.Hidden, in.Dim(in.Dims()-1)*in.DType().Size()
	for i, expert := range t.group.Placement().Local() {
		want, count, first, next := wanted[expert], int(counts[i]), int(offsets[i]), int(offsets[i+1])
		scalesAt := first * scales.Stride(0)
		if e.config.Layout == ep.Batched {
			first, next, scalesAt = i*in.Dim(1), (i+1)*in.Dim(1), i*scales.Stride(0)
		}
		delete(wanted, expert)
		if count != len(want)/2 {
			t.note(e, fmt.Errorf("expert %d received %d rows, but %d tokens name it", expert, count, len(want)/2))
			continue
		}
		if first < 0 || first+count > next || 2*next > len(sources) || first%max(e.config.Alignment, 1) != 0 {
			t.note(e, fmt.Errorf("expert %d: %d rows are said to lie in rows %d to %d of %d", expert, count, first, next, len(sources)/2))
			continue
		}
		if !slices.Equal(sources[2*first:2*(first+count)], want) {
			t.note(e, fmt.Errorf("expert %d: the sources of its rows are wrong or out of order", expert))
		}
		if slices.ContainsFunc(sources[2*(first+count):2*next], func(v int32) bool { return v != -1 }) {
			t.note(e, fmt.Errorf("expert %d: a row of padding is not marked so", expert))
		}

		rows, outputs := read(harness.BufferOf(in).Slice(first*width, count*width)), make([]uint16, count*hidden)
		if err != nil {
			return err
		}
		for n := range count {
			got := payload{row: rows[n*width:][:width], scales: e.rowScales(scales, allScales, scalesAt+n*scales.Stride(scales.Dims()-2))}
			rank, token := int(want[2*n]), int(want[2*n+1])
			switch sent := e.payload(rank, token); {
			case !sent.finite:
			case !bytes.Equal(got.row, sent.row):
				t.note(e, fmt.Errorf("expert %d: token %d of rank %d arrived with wrong values", expert, token, rank))
			case !bytes.Equal(got.scales, sent.scales):
				t.note(e, fmt.Errorf("expert %d: token %d of rank %d arrived with wrong scales", expert, token, rank))
			}
			reference.Expert(outputs[n*hidden:][:hidden], e.values(got), t.gains[expert], e.element())
		}
		if err := t.Device.Write(out.Slice(2*first*hidden, 2*count*hidden), harness.Bytes(outputs)); err != nil {
			return err
		}
	}
	if len(wanted) > 0 {
		t.note(e, fmt.Errorf("%d experts that belong here are missing from the placement", len(wanted)))
	}
	if e.copyOut {
		return step.SetOut(out.Tensor(step.Out().DType(), step.Out().Dim(0), hidden))
	}
	return nil
}

// rowScales gathers the scales of the row whose first is element start of the tensor, and unpacks exponents.
func (s *scenario) rowScales(t ep.Tensor, memory []byte, start int) (scales []byte) {
	size, last := t.DType().Size(), t.Dims()-1
	for i := range t.Dim(last) {
		scales = append(scales, memory[(start+i*t.Stride(last))*size:][:size]...)
	}
	if s.config.ScaleLayout != ep.PackedUE8M0 {
		return scales
	}
	var unpacked []byte
	for _, exponent := range scales[:reference.Blocks(s.config.Hidden)] {
		unpacked = binary.LittleEndian.AppendUint32(unpacked, uint32(exponent)<<23)
	}
	return unpacked
}
