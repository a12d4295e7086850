package ep_test

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/reference"
)

// received is the tensors that a dispatch has filled.
type received struct {
	in, scales, counts, offsets, sources, inExperts, inWeights ep.Tensor

	transposed bool // the scales are shaped as they lie in memory
}

// outputs checks what has arrived, and returns the experts' answers.
func (f *flight) outputs(size int) []byte {
	l, outputs := f.l, bytes.Repeat([]byte{filler}, size)
	at := func(row int) []uint16 { return valuesOf[uint16](outputs)[row*l.Hidden:][:l.Hidden] }
	if l.Layout != ep.PerToken {
		f.checkRows(func(expert, row int, data, scales []byte) { l.expert(at(row), expert, data, scales) })
		return outputs
	}
	local := l.local(f.number)
	f.checkTokens(func(row int, experts []int32, weights []float32, data, scales []byte) {
		slots := make([]reference.Slot, l.TopK)
		for k, expert := range experts {
			if expert >= 0 {
				slots[k] = reference.Slot{Output: make([]uint16, l.Hidden), Weight: weights[k]}
				l.expert(slots[k].Output, local[expert], data, scales)
			}
		}
		reference.CombineExact(at(row), slots, nil, l.element)
	})
	return outputs
}

func (f *flight) checkRow(row int, from [2]int32, data, scales []byte) {
	wantData, wantScales := f.l.dispatched(int(from[0]), int(from[1]))
	same := bytes.Equal(wantData, data) && bytes.Equal(wantScales, scales)
	if !same && !slices.Contains(f.l.inputs[from[0]].nonFinite, int(from[1])) {
		require.Equal(f, slices.Concat(wantData, wantScales), slices.Concat(data, scales), "row %d and its scales, from %v", row, from)
	}
}

// checkTokens is checkRows for the per-token layout.
func (f *flight) checkTokens(visit func(row int, experts []int32, weights []float32, data, scales []byte)) {
	l, local := f.l, f.l.local(f.number)
	in, scales, width := f.read(f.in), f.read(f.scales), f.in.Dim(1)*f.in.DType().Size()
	counts, offsets, sources := valuesOf[int32](f.read(f.counts)), valuesOf[int32](f.read(f.offsets)), valuesOf[int32](f.read(f.sources))
	experts, weights := valuesOf[int32](f.read(f.inExperts)), valuesOf[float32](f.read(f.inWeights))
	require.Len(f, offsets, f.maxRanks+1)
	rows := int(offsets[f.maxRanks])
	for row := range rows {
		visit(row, experts[row*l.TopK:][:l.TopK], weights[row*l.TopK:][:l.TopK], in[row*width:][:width], f.scalesOf(scales, row))
	}
	if l.troubled {
		return
	}

	row, wantCounts := 0, make([]int32, len(counts))
	for i, expert := range local {
		wantCounts[i] = int32(len(l.arrivals(f.number, f.active)[expert]))
	}
	require.True(f, slices.Equal(wantCounts, counts), "Counts are %v, not %v", counts, wantCounts)
	for source := range f.maxRanks {
		require.EqualValues(f, row, offsets[source], "Offsets %v", offsets)
		if !slices.Contains(f.active, source) {
			continue
		}
		for _, token := range l.tokensOn(source, []int{f.number}, f.active) {
			wantExperts, wantWeights := slices.Repeat([]int32{-1}, l.TopK), make([]float32, l.TopK)
			for k, id := range l.slots(source, token) {
				if id >= 0 && l.owner(source, token, int(id), f.active) == f.number {
					wantExperts[k], wantWeights[k] = int32(slices.Index(local, int(id))), l.inputs[source].weights[token*l.TopK+k]
				}
			}
			from := [2]int32{int32(source), int32(token)}
			require.Equal(f, from[:], sources[2*row:][:2], "the source of row %d", row)
			require.Equal(f, wantExperts, experts[row*l.TopK:][:l.TopK], "the experts of row %d", row)
			require.Equal(f, wantWeights, weights[row*l.TopK:][:l.TopK], "the weights of row %d", row)
			f.checkRow(row, from, in[row*width:][:width], f.scalesOf(scales, row))
			row++
		}
	}
	require.Equal(f, row, rows)
	spare := slices.Concat(sources[2*rows:], experts[rows*l.TopK:])
	require.False(f, slices.ContainsFunc(spare, func(v int32) bool { return v != -1 }), "rows that hold nothing have %v", spare)
}

// checkRows compares the received tensors with the layer, and shows each row in use to visit.
func (f *flight) checkRows(visit func(expert, row int, data, scales []byte)) {
	l, local := f.l, f.l.local(f.number)
	in, scales := f.read(f.in), f.read(f.scales)
	counts, offsets, sources := valuesOf[int32](f.read(f.counts)), valuesOf[int32](f.read(f.offsets)), valuesOf[int32](f.read(f.sources))
	width := f.in.Dim(f.in.Dims()-1) * f.in.DType().Size()
	require.Len(f, offsets, len(counts)+1)
	require.Len(f, in, len(sources)/2*width)
	if f.gpu == nil {
		require.Len(f, counts, len(local))
	}

	arrivals, wantSources := l.arrivals(f.number, f.active), slices.Repeat([]int32{-1}, len(sources))
	wantCounts, wantOffsets := make([]int32, len(counts)), make([]int32, len(offsets))
	for i, expert := range local {
		wantCounts[i] = int32(len(arrivals[expert]))
	}
	if l.troubled {
		wantCounts = counts
	}
	for i, count := range wantCounts {
		alignment := int32(max(1, l.Alignment))
		room := (count + alignment - 1) / alignment * alignment
		if l.Layout == ep.Batched {
			room = int32(cmp.Or(l.slab, f.maxRanks*l.MaxTokens))
		}
		wantOffsets[i+1] = wantOffsets[i] + room
	}
	require.True(f, slices.Equal(wantCounts, counts), "Counts are %v, not %v", counts, wantCounts)
	require.Equal(f, wantOffsets, offsets, "Offsets")

	for i, expert := range local {
		for n := range int(counts[i]) {
			row := int(offsets[i]) + n
			data, own := in[row*width:][:width], f.scalesOf(scales, row)
			visit(expert, row, data, own)
			if l.troubled {
				continue
			}
			from := arrivals[expert][n]
			copy(wantSources[2*row:], from[:])
			f.checkRow(row, from, data, own)
		}
	}
	if !l.troubled && !slices.Equal(wantSources, sources) {
		require.Equal(f, wantSources, sources, "Sources")
	}
}

// scalesOf returns a row's scales in row-major form, finding them by the tensor's strides.
func (f *flight) scalesOf(all []byte, row int) (own []byte) {
	t := f.scales
	last, size := t.Dims()-1, t.DType().Size()
	rows, columns := last-1, last
	if f.transposed {
		rows, columns = columns, rows
	}
	first := row * t.Stride(rows)
	if t.Dims() == 3 {
		first = row/f.in.Dim(1)*t.Stride(0) + row%f.in.Dim(1)*t.Stride(rows)
	}
	for i := range t.Dim(columns) {
		own = append(own, all[(first+i*t.Stride(columns))*size:][:size]...)
	}
	if f.l.ScaleLayout != ep.RowMajor && t.Dims() > 0 && (t.Stride(rows) != 1 || t.Stride(columns)*size%16 != 0) {
		require.Failf(f, "not column-major", "the strides are %d and %d", t.Stride(rows), t.Stride(columns))
	}
	if f.l.ScaleLayout != ep.PackedUE8M0 {
		return own
	}
	var scales []uint32
	for block, exponent := range own {
		if block < reference.Blocks(f.l.Hidden) {
			scales = append(scales, uint32(exponent)<<23)
		} else if exponent != 0 {
			require.Failf(f, "a spare exponent is set", "row %d has %v", row, own)
		}
	}
	return bytesOf(scales)
}
