package layer

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/reference"
)

// Received is what one expert got in a step. Its slices are valid only during the call that is given it.
type Received struct {
	Expert, Count int
	Rows          []byte    // [Count, hidden]: E4M3 codes or BF16
	Scales        []float32 // [Count, blocks] with FP8
	Sources       []int32   // [Count, 2]: a rank, and a token's position there
	Padding       []int32   // the sources of the unused rows before the next expert's
}

// Experts is called for each of a rank's experts in order, and fills outputs, which is [Count, hidden].
type Experts func(got *Received, outputs []uint16)

// StandIn returns experts that multiply their rows by their gains.
func (o Options) StandIn(gains []float32) Experts {
	values := make([]float32, o.Hidden)
	width, _ := o.RowBytes()
	blocks := reference.Blocks(o.Hidden)
	return func(got *Received, outputs []uint16) {
		for i := range got.Count {
			if row := got.Rows[i*width:][:width]; o.DType == "bf16" {
				reference.Widen(values, harness.As[uint16](row), dtype.BF16)
			} else {
				reference.Dequantize(values, row, got.Scales[i*blocks:][:blocks])
			}
			reference.Expert(outputs[i*o.Hidden:][:o.Hidden], values, gains[got.Expert], dtype.BF16)
		}
	}
}

// tensorsOf returns a step's tensors, which on a GPU outlast it. Out is where the experts write.
func (l *Layer) tensorsOf(s ep.Step) ep.Buffers {
	return ep.Buffers{
		In: s.In(), Scales: s.Scales(), Out: l.outputsOf(s), Counts: s.Counts(), Offsets: s.Offsets(), Sources: s.Sources(),
		InExperts: s.InExperts(), InWeights: s.InWeights(),
	}
}

// tensors returns those of the latest dispatch.
func (l *Layer) tensors() ep.Buffers {
	if l.stream != nil {
		return l.stream.tensors
	}
	return l.tensorsOf(l.step)
}

// scratch holds the host's copies of device memory.
type scratch struct {
	rows, scales, counts, offsets, sources, ids, weights, y []byte
	outputs                                                 []uint16
}

// Play takes one whole step with routing i, through the graph if there is one, and returns its result, valid
// until the next step. If a peer fails, the result may come with an *ep.PartialError.
// On a GPU all members of the rank's job must play together.
func (l *Layer) Play(ctx context.Context, i int, experts Experts) ([]uint16, error) {
	l.playing = l.feeds[i].batch.Placement
	play := l.playEagerly
	if l.Graph {
		play = l.playGraph
	}
	failure := play(ctx, i, experts)
	if failure != nil && !errors.As(failure, new(*ep.PartialError)) {
		return nil, failure
	}
	y, err := l.device.Read(l.y.Slice(0, 2*l.feeds[i].tokens*l.Hidden), &l.scratch.y)
	if err != nil {
		return nil, err
	}
	return harness.As[uint16](y), failure
}

// poison fills the result with NaN, so that an earlier step's cannot pass for this one's.
func (l *Layer) poison() error { return l.device.Fill(l.y, 0xff) }

// lineUp keeps a GPU's kernels from spinning, and holding up ranks that share it, while a peer's host works.
func (l *Layer) lineUp(ctx context.Context) error {
	if l.device.GPU == nil {
		return nil
	}
	return l.rank.Meet(ctx)
}

func (l *Layer) playEagerly(ctx context.Context, i int, experts Experts) error {
	if err := errors.Join(l.poison(), l.lineUp(ctx)); err != nil {
		return err
	}
	err := l.takePart(ctx, i, l.Dispatch, DispatchSend, DispatchReceive)
	if err == nil {
		err = l.serve(ctx, l.tensors(), experts)
	}
	if err == nil {
		err = l.lineUp(ctx)
	}
	if err == nil {
		err = l.takePart(ctx, i, l.Combine, CombineSend, CombineReceive)
	}
	if err != nil {
		return err
	}
	return l.Settle()
}

// playGraph replays the round twice, since the experts run on the host and so cannot be part of the graph:
// once for their rows, and once more, with their outputs in place, for the result.
func (l *Layer) playGraph(ctx context.Context, i int, experts Experts) error {
	if err := l.Select(i); err != nil {
		return err
	}
	var digests [2]maphash.Hash
	digests[1].SetSeed(digests[0].Seed())
	for pass := range digests {
		err := errors.Join(l.poison(), l.lineUp(ctx))
		if err == nil {
			err = l.Lead(ctx, func(Phased) error { return l.replay() })
		}
		if err == nil {
			err = l.Settle()
		}
		if err == nil {
			err = l.lineUp(ctx) // peers read Out until their own round ends
		}
		if err != nil {
			return err
		}
		digest := func(got *Received) {
			for _, part := range [][]byte{harness.Bytes([]int64{int64(got.Count)}), got.Rows, harness.Bytes(got.Scales), harness.Bytes(got.Sources)} {
				digests[pass].Write(part)
			}
		}
		if pass == 0 {
			err = l.serve(ctx, l.captured, func(got *Received, outputs []uint16) { digest(got); experts(got, outputs) })
		} else {
			err = l.inspect(ctx, &l.captured, digest)
		}
		if err != nil {
			return err
		}
	}
	if digests[0].Sum64() != digests[1].Sum64() {
		return fmt.Errorf("rank %d received different rows in two replays of one graph with the same inputs", l.rank.Rank)
	}
	return nil
}

// serve runs the experts on a step's rows, and writes their outputs.
func (l *Layer) serve(ctx context.Context, t ep.Buffers, experts Experts) error {
	if l.PerToken() {
		return l.serveTokens(ctx, &t, experts)
	}
	return l.visit(ctx, &t, func(got *Received, first int) error {
		return l.writeOutputs(t.Out, first, got.Count, func(outputs []uint16) { experts(got, outputs) })
	})
}

// inspect shows each local expert's rows to see.
func (l *Layer) inspect(ctx context.Context, t *ep.Buffers, see func(*Received)) error {
	if !l.PerToken() {
		return l.visit(ctx, t, func(got *Received, _ int) error { see(got); return nil })
	}
	tokens, err := l.readTokens(t)
	if err != nil {
		return err
	}
	return l.visitTokens(ctx, &tokens, see)
}

// writeOutputs has fill set count rows of out, from row first on.
func (l *Layer) writeOutputs(out ep.Tensor, first, count int, fill func([]uint16)) error {
	to := harness.BufferOf(out).Slice(2*first*l.Hidden, 2*count*l.Hidden)
	if to.Address == 0 {
		fill(harness.As[uint16](to.Host))
		return nil
	}
	if len(l.scratch.outputs) < to.Size/2 {
		l.scratch.outputs = make([]uint16, to.Size/2)
	}
	outputs := l.scratch.outputs[:to.Size/2]
	fill(outputs)
	return l.device.Write(to, harness.Bytes(outputs))
}

// reader returns a function that reads part of a tensor. It puts its error in *err, and does nothing once there is one.
func (l *Layer) reader(err *error) func(tensor ep.Tensor, offset, size int, scratch *[]byte) []byte {
	return func(tensor ep.Tensor, offset, size int, scratch *[]byte) (data []byte) {
		if *err == nil {
			data, *err = l.device.Read(harness.BufferOf(tensor).Slice(offset, size), scratch)
		}
		return data
	}
}

// visit reads each local expert's rows in a layout that keeps them together, and gives them and their position to see.
func (l *Layer) visit(ctx context.Context, t *ep.Buffers, see func(got *Received, first int) error) (err error) {
	read := l.reader(&err)
	counts := harness.As[int32](read(t.Counts, 0, t.Counts.ByteSize(), &l.scratch.counts))
	offsets := harness.As[int32](read(t.Offsets, 0, t.Offsets.ByteSize(), &l.scratch.offsets))
	sources := harness.As[int32](read(t.Sources, 0, t.Sources.ByteSize(), &l.scratch.sources))
	if err != nil {
		return err
	}
	width, scaleWidth := l.RowBytes()
	for i, expert := range l.local() {
		count, first, next := int(counts[i]), int(offsets[i]), int(offsets[i+1])
		if l.Layout == batched {
			first, next = i*t.In.Dim(1), (i+1)*t.In.Dim(1)
		}
		if count < 0 || first < 0 || first+count > next || 2*next > len(sources) {
			return fmt.Errorf("rank %d, expert %d: %d rows are said to lie in rows %d to %d of %d",
				l.rank.Rank, expert, count, first, next, len(sources)/2)
		}
		got := Received{
			Expert: expert, Count: count,
			Rows:    read(t.In, first*width, count*width, &l.scratch.rows),
			Scales:  harness.As[float32](read(t.Scales, first*scaleWidth, count*scaleWidth, &l.scratch.scales)),
			Sources: sources[2*first : 2*(first+count)], Padding: sources[2*(first+count) : 2*next],
		}
		if err == nil {
			err = see(&got, first)
		}
		if err != nil {
			return err
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	return nil
}
