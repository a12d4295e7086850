package eptest

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/reference"
	"github.com/epmesh/epmesh/internal/wire"
)

// Reference returns the y that a healthy group gives a rank for its batch of host tensors: [tokens, Hidden]
// of the config's Element. The addend is that of CombineAdd, or the zero Tensor for Combine. Rows past the
// batch's ValidTokens are zeros. Where a value is NaN, its bits are unspecified.
//
// The batch may be longer than MaxTokens, as one that is streamed is, and its Format holds in place of the config's.
// With LateWeights, set its Weights to those that the step was given later.
func (l Layer) Reference(rank int, batch ep.Batch, addend ep.Tensor) (ep.Tensor, error) {
	l = l.withFormat(batch.Format)
	tokens, err := l.check(batch, addend)
	if err != nil {
		return ep.Tensor{}, fmt.Errorf("eptest: %w", err)
	}
	c := l.Config
	combine := reference.Combine{Element: dtype.Type(l.element()), Local: c.Combine == ep.Local, FP8: c.CombineWire == ep.FP8}
	y, weights := make([]uint16, batch.Tokens.Dim(0)*c.Hidden), ep.Data[float32](batch.Weights)
	for token := range tokens {
		row, slots := l.dispatched(batch, token), make([]reference.Slot, c.TopK)
		for k := range slots {
			id := idAt(batch.Experts, token*c.TopK+k)
			if id == -1 {
				continue
			}
			if id < 0 || id >= int64(c.Experts) {
				return ep.Tensor{}, fmt.Errorf("eptest: token %d, slot %d: expert %d is outside 0..%d (use -1 for none)", token, k, id, c.Experts-1)
			}
			slots[k] = reference.Slot{Output: l.answer(int(id), row), Weight: weights[token*c.TopK+k]}
			if c.Combine == ep.Local {
				holders := slices.Sorted(slices.Values(l.Table[id]))
				slots[k].Rank = holders[wire.PickReplica(token, rank, int(id), len(holders))]
				if c.PreferLocal && slices.Contains(holders, rank) {
					slots[k].Rank = rank
				}
			}
		}
		var last []uint16
		if addend.Dims() != 0 {
			last = ep.Data[uint16](addend)[token*c.Hidden:][:c.Hidden]
		}
		combine.Sum(y[token*c.Hidden:][:c.Hidden], slots, last)
	}
	return ep.Host(l.element(), y, batch.Tokens.Dim(0), c.Hidden), nil
}

func (l Layer) dispatched(batch ep.Batch, token int) Row {
	c, element := l.Config, dtype.Type(l.element())
	if c.Wire == ep.Opaque {
		return Row{
			Bytes:  ep.Data[byte](batch.Tokens)[token*c.RowBytes:][:c.RowBytes],
			Scales: ep.Data[byte](batch.Scales)[token*c.ScaleBytes:][:c.ScaleBytes],
		}
	}
	row, values := ep.Data[uint16](batch.Tokens)[token*c.Hidden:][:c.Hidden], make([]float32, c.Hidden)
	if c.Wire == ep.Plain {
		reference.Widen(values, row, element)
	} else {
		codes, scales := make([]byte, c.Hidden), make([]float32, reference.Blocks(c.Hidden))
		reference.Quantize(codes, scales, row, element, c.Wire == ep.FP8Pow2)
		reference.Dequantize(values, codes, scales)
	}
	return Row{Values: values}
}

func idAt(ids ep.Tensor, i int) int64 {
	switch ids.DType() {
	case ep.I16:
		return int64(ep.Data[int16](ids)[i])
	case ep.I32:
		return int64(ep.Data[int32](ids)[i])
	case ep.I64:
		return ep.Data[int64](ids)[i]
	}
	if id := ep.Data[uint32](ids)[i]; id != math.MaxUint32 {
		return int64(id)
	}
	return -1
}

// check returns how many of the batch's rows are tokens.
func (l Layer) check(b ep.Batch, addend ep.Tensor) (int, error) {
	c, rows := l.Config, b.Tokens.Dim(0)
	sized := c
	sized.MaxLocalExperts, sized.Quorum = 0, 0 // they depend on the number of ranks, which the result does not
	if _, err := ep.SizeOf(sized, 1); err != nil {
		return 0, err
	}
	switch {
	case l.Expert == nil:
		return 0, errors.New("the layer has no Expert")
	case c.Combine == ep.Local && (len(l.Table) != c.Experts || slices.ContainsFunc(l.Table, func(ranks []int) bool { return len(ranks) == 0 })):
		return 0, fmt.Errorf("the local combine needs a Table with a rank for each of the %d experts", c.Experts)
	case rows < 0 || rows > wire.MaxTokens:
		return 0, fmt.Errorf("batch has %d tokens but the limit is %d", rows, wire.MaxTokens)
	case rows == 0:
		return 0, nil
	case b.LateWeights && b.Weights.Dims() == 0:
		return 0, errors.New("the batch has LateWeights: for the reference, set its Weights to those given to BindWeights")
	}
	errs := []error{
		checkTensor("Experts", b.Experts, []int{rows, c.TopK}, ep.I16, ep.I32, ep.I64, ep.U32),
		checkTensor("Weights", b.Weights, []int{rows, c.TopK}, ep.F32),
	}
	if c.Wire != ep.Opaque {
		errs = append(errs, checkTensor("Tokens", b.Tokens, []int{rows, c.Hidden}, l.element()))
	} else {
		errs = append(errs, checkTensor("Tokens", b.Tokens, []int{rows, c.RowBytes}, ep.U8, ep.E4M3))
		if have := len(ep.Data[byte](b.Scales)); have != rows*c.ScaleBytes {
			errs = append(errs, fmt.Errorf("the batch's Scales has %d bytes but must have %d", have, rows*c.ScaleBytes))
		}
	}
	if addend.Dims() != 0 {
		errs = append(errs, checkTensor("addend", addend, []int{rows, c.Hidden}, l.element()))
	}
	if b.ValidTokens.Dims() == 0 {
		return rows, errors.Join(errs...)
	}
	if err := errors.Join(append(errs, checkTensor("ValidTokens", b.ValidTokens, []int{1}, ep.I32))...); err != nil {
		return 0, err
	}
	valid := int(ep.Data[int32](b.ValidTokens)[0])
	if valid < 0 || valid > rows {
		return 0, fmt.Errorf("ValidTokens is %d, outside 0..%d", valid, rows)
	}
	return valid, nil
}

func checkTensor(name string, t ep.Tensor, shape []int, types ...ep.DType) error {
	fits := slices.Contains(types, t.DType()) && t.Dims() == len(shape)
	for i, length := range shape {
		fits = fits && t.Dim(i) == length
	}
	if !fits {
		return fmt.Errorf("%s is %v but must be %v, of a type in %v", name, t, shape, types)
	}
	if have := len(ep.Data[byte](t)); have != t.ByteSize() {
		return fmt.Errorf("%s is %v, which takes %d bytes of host memory, but it has %d", name, t, t.ByteSize(), have)
	}
	return nil
}
