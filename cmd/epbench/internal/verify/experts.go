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

// received is the tensors of one dispatch, whether a step's or the caller's own.
type received struct {
	ep.Buffers
	transposed bool      // Scales has its last two dimensions swapped, as the caller gives column-major ones
	gradients  ep.Tensor // if set, the experts fill it, in the shape of InWeights
}

// segment is consecutive rows of In: one expert's, or in the per-token layout, all.
type segment struct {
	name        string
	expert      int     // -1 for all
	slab        int     // 0 unless batched
	first, next int     // its first row, and the first after its padding
	sources     []int32 // that its rows must have
}

// inspection is a dispatch's tensors while they are checked. After a failed read it holds the error and reads nothing.
type inspection struct {
	*trial
	*received
	e   *expectation
	err error

	sources, ids []int32
	scales       []byte
	weights      []float32
}

func (n *inspection) read(b harness.Buffer) (data []byte) {
	if n.err == nil {
		data, n.err = n.Device.Read(b, new([]byte))
	}
	return data
}

func (n *inspection) ints(t ep.Tensor) []int32 { return harness.As[int32](n.read(harness.BufferOf(t))) }

func (n *inspection) notef(format string, args ...any) { n.note(n.e, fmt.Errorf(format, args...)) }

// runExperts checks what a dispatch has delivered, and answers it with stand-in experts on the host.
// A difference is noted, and is no error.
func (t *trial) runExperts(e *expectation, got *received) error {
	n := &inspection{trial: t, received: got, e: e}
	counts, offsets := n.ints(got.Counts), n.ints(got.Offsets)
	n.sources, n.ids, n.scales = n.ints(got.Sources), n.ints(got.InExperts), n.read(harness.BufferOf(got.Scales))
	if n.weights = harness.As[float32](n.read(harness.BufferOf(got.InWeights))); n.err != nil {
		return n.err
	}
	for _, s := range n.segments(counts, offsets) {
		if n.checkPlace(s) {
			if err := n.answer(s); err != nil {
				return err
			}
		}
	}
	return nil
}

// segments checks the counts and offsets, and returns the segments that have as many rows as they should.
func (n *inspection) segments(counts, offsets []int32) (all []segment) {
	e, wanted := n.e, n.e.sources(n.Rank.Rank)
	for i, expert := range n.local[e.step] {
		s := segment{name: fmt.Sprint("expert ", expert), expert: expert, sources: wanted[expert]}
		delete(wanted, expert)
		switch {
		case int(counts[i]) != len(s.sources)/2:
			n.notef("expert %d received %d rows, but %d tokens name it", expert, counts[i], len(s.sources)/2)
		case e.config.Layout == ep.Batched:
			s.slab, s.first, s.next = i, i*n.In.Dim(1), (i+1)*n.In.Dim(1)
			all = append(all, s)
		case e.config.Layout == ep.Contiguous:
			s.first, s.next = int(offsets[i]), int(offsets[i+1])
			all = append(all, s)
		}
	}
	if len(wanted) > 0 {
		n.notef("%d experts that belong here are missing from the placement", len(wanted))
	}
	if e.config.Layout != ep.PerToken {
		return all
	}
	sources, want := e.arrivals(n.Rank.Rank), make([]int32, len(n.Members)+1)
	for source := range slices.Chunk(sources, 2) {
		for later := int(source[0]) + 1; later < len(want); later++ {
			want[later]++
		}
	}
	if !slices.Equal(offsets, want) {
		n.notef("the sources' rows are said to start at %v, but should at %v", offsets, want)
	}
	return []segment{{name: "the rank", expert: -1, next: n.In.Dim(0), sources: sources}}
}

// checkPlace checks a segment's sources and padding, and reports whether it lies within the tensors.
func (n *inspection) checkPlace(s segment) bool {
	end, isSet := s.first+len(s.sources)/2, func(v int32) bool { return v != -1 }
	if s.first < 0 || end > s.next || 2*s.next > len(n.sources) || s.first%max(n.e.config.Alignment, 1) != 0 {
		n.notef("%s: %d rows are said to lie in rows %d to %d of %d", s.name, end-s.first, s.first, s.next, len(n.sources)/2)
		return false
	}
	if usable := n.usable(s); !slices.Equal(n.sources[2*s.first:][:len(usable)], usable) {
		n.notef("%s: the sources of its rows are wrong or out of order", s.name)
	}
	if slices.ContainsFunc(n.sources[2*end:2*s.next], isSet) || s.expert < 0 && slices.ContainsFunc(n.ids[end*n.e.config.TopK:], isSet) {
		n.notef("%s: a row of padding is not marked so", s.name)
	}
	return true
}

// usable returns the sources of a segment's rows, without those of a victim that has gone, which come last.
func (n *inspection) usable(s segment) []int32 {
	for len(s.sources) > 0 && n.e.isVoid(int(s.sources[len(s.sources)-2])) {
		s.sources = s.sources[:len(s.sources)-2]
	}
	return s.sources
}

// answer checks a segment's rows, and writes their outputs and gradients.
func (n *inspection) answer(s segment) error {
	s.sources = n.usable(s)
	e, count, hidden, width := n.e, len(s.sources)/2, n.e.config.Hidden, n.In.Dim(n.In.Dims()-1)*n.In.DType().Size()
	rows, outputs := n.read(harness.BufferOf(n.In).Slice(s.first*width, count*width)), make([]uint16, count*hidden)
	if n.err != nil || count == 0 {
		return n.err
	}
	var gradients []float32
	for i := range count {
		got := payload{row: rows[i*width:][:width], scales: n.rowScales(s.slab, s.first+i-s.slab*n.In.Dim(1))}
		rank, token := int(s.sources[2*i]), int(s.sources[2*i+1])
		switch sent := e.payload(rank, token); {
		case !sent.finite:
		case !bytes.Equal(got.row, sent.row):
			n.notef("%s: token %d of rank %d arrived with wrong values", s.name, token, rank)
		case !bytes.Equal(got.scales, sent.scales):
			n.notef("%s: token %d of rank %d arrived with wrong scales", s.name, token, rank)
		}
		output := outputs[i*hidden:][:hidden]
		if s.expert < 0 {
			gradients = append(gradients, n.answerToken(output, e.values(got), i, rank, token)...)
			continue
		}
		n.checkWeight(s.first+i, rank, token, s.expert)
		reference.Expert(output, e.values(got), n.gains[s.expert], e.element())
		gradients = append(gradients, gradient(rank, token, s.expert))
	}
	if n.gradients.Dims() > 0 {
		if err := n.Device.Write(harness.BufferOf(n.gradients).Slice(4*s.first, 4*len(gradients)), harness.Bytes(gradients)); err != nil {
			return err
		}
	}
	return n.Device.Write(harness.BufferOf(n.Out).Slice(2*s.first*hidden, 2*count*hidden), harness.Bytes(outputs))
}

// answerToken checks the ids and weights of a row in the per-token layout, and sets output to the weighted sum of its
// slots. It returns their gradients.
func (n *inspection) answerToken(output []uint16, values []float32, row, rank, token int) []float32 {
	e, topK := n.e, n.e.config.TopK
	slots, gradients := make([]reference.Slot, topK), make([]float32, topK)
	for k, expert := range e.served(n.Rank.Rank, rank, token) {
		if expert >= 0 {
			slots[k] = reference.Slot{Output: make([]uint16, len(output)), Weight: e.batches[rank].weights[token*topK+k]}
			reference.Expert(slots[k].Output, values, n.gains[expert], e.element())
		}
		gradients[k] = gradient(rank, token, int(expert))
		id, weight := n.ids[row*topK+k], n.weights[row*topK+k]
		if want := slices.Index(n.local[e.step], int(expert)); int(id) != want || weight != slots[k].Weight {
			n.notef("token %d of rank %d, slot %d: arrived with local expert %d and weight %v, but should have %d and %v",
				token, rank, k, id, weight, want, slots[k].Weight)
		}
	}
	reference.CombineExact(output, slots, nil, e.element())
	return gradients
}

// checkWeight checks an expert's row's weight, if the dispatch delivered those: the sum over the slots that it serves.
func (n *inspection) checkWeight(row, rank, token, expert int) {
	if n.weights == nil {
		return
	}
	var want float32
	for k, id := range n.e.served(n.Rank.Rank, rank, token) {
		if int(id) == expert {
			want += n.e.batches[rank].weights[token*n.e.config.TopK+k]
		}
	}
	if n.weights[row] != want {
		n.notef("expert %d: token %d of rank %d arrived with the weight %v, but should have %v", expert, token, rank, n.weights[row], want)
	}
}

// rowScales gathers the scales of a row of a slab, and unpacks exponents.
func (n *inspection) rowScales(slab, row int) (scales []byte) {
	t := n.Scales
	size, rowDim, scaleDim := t.DType().Size(), t.Dims()-2, t.Dims()-1
	if n.transposed {
		rowDim, scaleDim = scaleDim, rowDim
	}
	for i := range t.Dim(scaleDim) {
		scales = append(scales, n.scales[(slab*t.Stride(0)+row*t.Stride(rowDim)+i*t.Stride(scaleDim))*size:][:size]...)
	}
	if n.e.config.ScaleLayout != ep.PackedUE8M0 {
		return scales
	}
	var unpacked []byte
	for _, exponent := range scales[:reference.Blocks(n.e.config.Hidden)] {
		unpacked = binary.LittleEndian.AppendUint32(unpacked, uint32(exponent)<<23)
	}
	return unpacked
}
