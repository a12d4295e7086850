package layer

import (
	"context"
	"fmt"
	"slices"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/reference"
)

// tokenRows is a step's tensors in the per-token layout, on the host.
type tokenRows struct {
	count        int
	rows, scales []byte
	sources, ids []int32
	weights      []float32
	rowsOf       [][]int // by local expert, in order
}

// readTokens reads the rows of the per-token layout, and sorts their numbers by expert.
func (l *Layer) readTokens(t *ep.Buffers) (got tokenRows, err error) {
	read := l.reader(&err)
	counts := harness.As[int32](read(t.Counts, 0, t.Counts.ByteSize(), &l.scratch.counts))
	offsets := harness.As[int32](read(t.Offsets, 0, t.Offsets.ByteSize(), &l.scratch.offsets))
	if err != nil {
		return got, err
	}
	if got.count = int(offsets[len(offsets)-1]); offsets[0] != 0 || !slices.IsSorted(offsets) || got.count > t.In.Dim(0) {
		return got, fmt.Errorf("rank %d: the sources' rows are said to start at %v, of %d", l.rank.Rank, offsets, t.In.Dim(0))
	}
	width, scaleWidth := l.RowBytes()
	got.rows, got.scales = read(t.In, 0, got.count*width, &l.scratch.rows), read(t.Scales, 0, got.count*scaleWidth, &l.scratch.scales)
	got.sources = harness.As[int32](read(t.Sources, 0, 8*got.count, &l.scratch.sources))
	got.ids = harness.As[int32](read(t.InExperts, 0, 4*got.count*l.TopK, &l.scratch.ids))
	got.weights = harness.As[float32](read(t.InWeights, 0, 4*got.count*l.TopK, &l.scratch.weights))
	if err != nil {
		return got, err
	}

	got.rowsOf = make([][]int, len(l.local()))
	for row := range got.count {
		ids := got.ids[row*l.TopK:][:l.TopK]
		for slot, id := range ids {
			if id < -1 || int(id) >= len(got.rowsOf) {
				return got, fmt.Errorf("rank %d, row %d: local expert %d is outside 0..%d", l.rank.Rank, row, id, len(got.rowsOf)-1)
			}
			if id >= 0 && !slices.Contains(ids[:slot], id) {
				got.rowsOf[id] = append(got.rowsOf[id], row)
			}
		}
	}
	for i, rows := range got.rowsOf {
		if len(rows) != int(counts[i]) {
			return got, fmt.Errorf("rank %d: local expert %d is said to have %d tokens, but %d rows name it", l.rank.Rank, i, counts[i], len(rows))
		}
	}
	return got, nil
}

// visitTokens gathers each local expert's rows from the tokens', as the other layouts would hold them, for see.
func (l *Layer) visitTokens(ctx context.Context, tokens *tokenRows, see func(*Received)) error {
	width, scaleWidth := l.RowBytes()
	var got Received
	for i, expert := range l.local() {
		got = Received{Expert: expert, Count: len(tokens.rowsOf[i]), Rows: got.Rows[:0], Scales: got.Scales[:0], Sources: got.Sources[:0]}
		for _, row := range tokens.rowsOf[i] {
			got.Rows = append(got.Rows, tokens.rows[row*width:][:width]...)
			got.Scales = append(got.Scales, harness.As[float32](tokens.scales[row*scaleWidth:][:scaleWidth])...)
			got.Sources = append(got.Sources, tokens.sources[2*row:][:2]...)
		}
		if see(&got); ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	return nil
}

// serveTokens runs the experts, and writes the weighted sum of each row's slots, which this layout leaves to the caller.
func (l *Layer) serveTokens(ctx context.Context, t *ep.Buffers, experts Experts) error {
	tokens, err := l.readTokens(t)
	if err != nil {
		return err
	}
	var outputsOf [][]uint16 // by local expert: those that have not been summed yet
	err = l.visitTokens(ctx, &tokens, func(got *Received) {
		outputs := make([]uint16, got.Count*l.Hidden)
		experts(got, outputs)
		outputsOf = append(outputsOf, outputs)
	})
	if err != nil {
		return err
	}
	slots := make([]reference.Slot, l.TopK)
	return l.writeOutputs(t.Out, 0, tokens.count, func(sums []uint16) {
		for row := range tokens.count {
			ids := tokens.ids[row*l.TopK:][:l.TopK]
			for slot, id := range ids {
				slots[slot] = reference.Slot{Weight: tokens.weights[row*l.TopK+slot]}
				if first := slices.Index(ids, id); first < slot {
					slots[slot].Output = slots[first].Output
				} else if id >= 0 {
					slots[slot].Output, outputsOf[id] = outputsOf[id][:l.Hidden], outputsOf[id][l.Hidden:]
				}
			}
			reference.CombineExact(sums[row*l.Hidden:][:l.Hidden], slots, nil, dtype.BF16)
		}
	})
}
