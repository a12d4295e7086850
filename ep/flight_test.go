package ep_test

import (
	"bytes"
	"encoding/binary"
	"math"
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/reference"
)

// half is one of the four calls of a step.
type half int

const (
	sendDispatch half = iota + 1
	receiveDispatch
	sendCombine
	receiveCombine
)

var wholeStep = []half{sendDispatch, receiveDispatch, sendCombine, receiveCombine}

// filler is in the bytes that must be neither used nor changed. As an id it is out of range.
const filler = 0x7f

// flight is one rank's step through a layer. Each half checks all that it can see.
type flight struct {
	*rank
	l      *layer
	input  *input
	active []int // when it was sent

	batch     ep.Batch
	y, addend ep.Tensor
	bound     ep.Tensor // the outputs, with bindOut
	step      ep.Step
	received
	over bool
	err  error // from the combine
}

type received struct{ in, scales, counts, offsets, sources ep.Tensor }

// newFlight puts the rank's part of a layer on its device.
func (r *rank) newFlight(l *layer) *flight {
	f := &flight{rank: r}
	f.load(l)
	return f
}

// load reuses the flight's tensors if it has any, so the layer must then have the same shapes.
func (f *flight) load(l *layer) {
	f.l, f.input, f.active = l, &l.inputs[f.number], f.group.Active()
	in, b := f.input, &f.batch
	b.Tag, b.Stream = l.tag, f.stream
	rows := in.tokens + in.spare
	if rows == 0 && in.nilTensors {
		return
	}
	put := func(t *ep.Tensor, dtype ep.DType, data []byte, width int) {
		data = slices.Concat(data, bytes.Repeat([]byte{filler}, rows*width*dtype.Size()-len(data)))
		if t.Dims() == 0 {
			*t = f.tensor(dtype, data, in.skew, rows, width)
		} else {
			f.write(*t, data)
		}
	}
	if l.Wire == ep.Opaque {
		put(&b.Tokens, ep.U8, in.x, l.RowBytes)
		put(&b.Scales, ep.U8, in.scales, l.ScaleBytes)
	} else {
		put(&b.Tokens, f.element(), in.x, l.Hidden)
	}
	var ids []byte
	for _, id := range in.ids {
		ids = append(ids, binary.LittleEndian.AppendUint64(nil, uint64(id))[:in.idType.Size()]...)
	}
	put(&b.Experts, in.idType, ids, l.TopK)
	put(&b.Weights, ep.F32, bytesOf(in.weights), l.TopK)
	if count := bytesOf([]int32{int32(in.tokens)}); b.ValidTokens.Dims() > 0 {
		f.write(b.ValidTokens, count)
	} else if in.spare > 0 {
		b.ValidTokens = f.tensor(ep.I32, count, in.skew, 1)
	}

	if in.add != addNothing {
		put(&f.addend, f.element(), bytesOf(in.addend), l.Hidden)
	}
	if in.add == addInPlace {
		f.y = f.addend
	} else {
		put(&f.y, f.element(), nil, l.Hidden)
	}
}

// round takes a whole step, in which nothing may go wrong.
func (r *rank) round(l *layer) { require.NoError(r, r.attempt(l)) }

// attempt takes a whole step without splitting its halves, and returns what it went without.
func (r *rank) attempt(l *layer) (err error) {
	f := r.newFlight(l)
	f.step, err = r.group.Dispatch(r.ctx, f.batch)
	require.NoError(r, err)
	f.runExperts()
	return f.do(receiveCombine)
}

// do makes calls, and returns the combine's error once there has been one.
func (f *flight) do(halves ...half) error {
	for _, h := range halves {
		var err error
		switch {
		case f.over:
		case h == f.input.abandon:
			f.over, f.err = true, f.outcome(f.step.Abandon(f.ctx))
		case h == sendDispatch:
			f.active = f.group.Active()
			f.step, err = f.group.SendDispatch(f.batch)
		case h == receiveDispatch:
			if err = f.step.Receive(f.ctx); err == nil {
				f.runExperts()
			}
		case h == sendCombine:
			err = f.step.SendCombine()
			f.spoil(f.bound)
		default:
			f.over, f.err = true, f.outcome(f.combine())
			f.checkResult(f.err)
		}
		require.NoError(f, err)
	}
	return f.err
}

func (f *flight) combine() error {
	if f.input.add == addNothing {
		return f.step.Combine(f.ctx, f.y)
	}
	return f.step.CombineAdd(f.ctx, f.y, f.addend)
}

// outcome is a step's error, which a GPU keeps for Status.
func (r *rank) outcome(err error) error {
	if r.gpu == nil {
		return err
	}
	require.NoError(r, err)
	r.synchronize()
	return r.group.Status()
}

func (f *flight) look() {
	f.received = received{f.step.In(), f.step.Scales(), f.step.Counts(), f.step.Offsets(), f.step.Sources()}
}

// runExperts checks what has arrived, and writes the outputs.
func (f *flight) runExperts() {
	f.look()
	out := f.step.Out()
	outputs := bytes.Repeat([]byte{filler}, out.ByteSize())
	f.checkRows(func(expert, row int, data, scales []byte) {
		f.l.expert(valuesOf[uint16](outputs)[row*f.l.Hidden:][:f.l.Hidden], expert, data, scales)
	})
	if !f.input.setOut && !f.input.bindOut {
		f.write(out, outputs)
		return
	}
	shape := []int{out.Dim(0), out.Dim(1), out.Dim(2)}[:out.Dims()]
	own := f.tensor(out.DType(), outputs, f.input.skew, shape...)
	if f.input.bindOut {
		f.bound = own
		require.NoError(f, f.step.BindOut(own))
		return
	}
	require.NoError(f, f.step.SetOut(own))
	f.spoil(own)
}

// spoil overwrites a tensor that the group must be done with.
func (f *flight) spoil(t ep.Tensor) { f.write(t, bytes.Repeat([]byte{filler}, t.ByteSize())) }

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
			room = int32(f.maxRanks * l.MaxTokens)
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
			wantData, wantScales := l.dispatched(int(from[0]), int(from[1]))
			same := bytes.Equal(wantData, data) && bytes.Equal(wantScales, own)
			if !same && !slices.Contains(l.inputs[from[0]].nonFinite, int(from[1])) {
				require.Equal(f, slices.Concat(wantData, wantScales), slices.Concat(data, own), "row %d and its scales, from %v", row, from)
			}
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
	first := row * t.Stride(0)
	if t.Dims() == 3 {
		first = row/t.Dim(1)*t.Stride(0) + row%t.Dim(1)*t.Stride(1)
	}
	for i := range t.Dim(last) {
		own = append(own, all[(first+i*t.Stride(last))*size:][:size]...)
	}
	if f.l.ScaleLayout != ep.RowMajor && t.Dims() > 0 && (t.Stride(last-1) != 1 || t.Stride(last)*size%16 != 0) {
		require.Failf(f, "not column-major", "the strides are %d and %d", t.Stride(last-1), t.Stride(last))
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

// checkResult holds that the tokens reported are exactly those with a slot on the ranks reported,
// and that all others are right.
func (f *flight) checkResult(err error) {
	l, in := f.l, f.input
	var lost []int
	if err != nil {
		partial := f.partial(err)
		lost = l.tokensOn(f.number, partial.Ranks, f.active)
		require.Equal(f, lost, partial.Tokens, "%v", err)
	}
	y, values := valuesOf[uint16](f.read(f.y)), make([]float32, l.Hidden)
	for token := range in.tokens + in.spare {
		got := y[token*l.Hidden:][:l.Hidden]
		switch {
		case token >= in.tokens:
			require.Equal(f, bytes.Repeat([]byte{filler}, 2*l.Hidden), bytesOf(got), "row %d is beyond ValidTokens", token)
		case slices.Contains(in.nonFinite, token):
			reference.Widen(values, got, l.element)
			require.True(f, slices.ContainsFunc(values, func(v float32) bool { return !(math.Abs(float64(v)) <= math.MaxFloat32) }),
				"token %d has become finite", token)
		case !slices.Contains(lost, token):
			require.Equal(f, bytesOf(l.combined(f.number, token, f.active)), bytesOf(got), "token %d", token)
		}
	}
}

func (r *rank) partial(err error) (partial *ep.PartialError) {
	require.ErrorAs(r, err, &partial)
	return partial
}

// requireLoss holds that a call went without exactly the given ranks, for the given reason.
func (r *rank) requireLoss(err, reason error, ranks ...int) {
	require.Equal(r, ranks, r.partial(err).Ranks, "%v", err)
	require.ErrorIs(r, err, reason)
}
