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
	weights   ep.Tensor
	step      ep.Step
	routes    ep.Routes
	received
	over bool
	err  error // from the combine
}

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
	if b.SlabRows, b.LateWeights = l.slab, in.late; l.Wire != f.config.Wire {
		b.Format = l.format()
	}
	if l.keep {
		b.Keep = f.blank(ep.U8, 0, f.group.RoutesBytes(rows))
	}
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
	if put(&f.weights, ep.F32, bytesOf(in.weights), l.TopK); !in.late {
		b.Weights = f.weights
	}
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
	if f.input.late {
		require.NoError(f, f.step.BindWeights(f.weights))
	}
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
	s := f.step
	f.received = received{
		in: s.In(), scales: s.Scales(), counts: s.Counts(), offsets: s.Offsets(), sources: s.Sources(), inExperts: s.InExperts(), inWeights: s.InWeights(),
	}
	f.routes = s.Routes()
}

// runExperts checks what has arrived, and writes the outputs.
func (f *flight) runExperts() {
	f.look()
	out := f.step.Out()
	outputs := f.outputs(out.ByteSize())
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

// blank returns a tensor of filler.
func (r *rank) blank(dtype ep.DType, skew int, shape ...int) ep.Tensor {
	return r.tensor(dtype, bytes.Repeat([]byte{filler}, ep.OnDevice(dtype, 1, shape...).ByteSize()), skew, shape...)
}

// spoil overwrites a tensor that the group must be done with.
func (f *flight) spoil(t ep.Tensor) { f.write(t, bytes.Repeat([]byte{filler}, t.ByteSize())) }

// lostTokens holds that the tokens reported are exactly those with a slot on the ranks reported.
func (f *flight) lostTokens(err error) []int {
	if err == nil {
		return nil
	}
	partial := f.partial(err)
	lost := f.l.tokensOn(f.number, partial.Ranks, f.active)
	if f.l.midway {
		lost = append([]int(nil), lost[max(0, len(lost)-len(partial.Tokens)):]...)
	}
	require.Equal(f, lost, partial.Tokens, "%v", err)
	return lost
}

// checkResult holds that all tokens but the lost ones are right.
func (f *flight) checkResult(err error) {
	l, in, lost := f.l, f.input, f.lostTokens(err)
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
