package verify

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/cmd/epbench/internal/workload"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/reference"
	"github.com/epmesh/epmesh/internal/wire"
)

// batch is one rank's routing in one step. It has ids and weights for the most tokens, however few tokens count.
type batch struct {
	rank, step   int
	tokens, topK int
	ids          []int64
	weights      []float32
}

func (b *batch) route(id func(token, slot int) int64) {
	for i := range b.ids {
		b.ids[i] = id(i/b.topK, i%b.topK)
	}
}

// payload is a token as its experts receive it. FP8 scales are float32, whatever their layout.
type payload struct {
	row, scales []byte
	finite      bool
}

// expectation is one step as all ranks take it. It follows from the seed, so each rank works it out alone.
type expectation struct {
	*scenario // whose config has the step's own format
	seed      uint64
	step      int
	gains     []float32
	holders   ep.Table // in order
	batches   []batch  // by rank
	sent      map[[2]int32]payload

	goneFrom stage // the first that the victim does not finish
	lost     []int // the tokens that the latest call has reported
}

func (e *expectation) victim() int { return len(e.batches) - 1 }

func (e *expectation) isGone(at stage) bool { return e.goneFrom != 0 && at >= e.goneFrom }

// isVoid reports whether the rows from a rank must not be used.
func (e *expectation) isVoid(rank int) bool { return e.isGone(dispatching) && rank == e.victim() }

func expect(s *scenario, seed uint64, step int, ranks []int) (*expectation, error) {
	if s.formats != nil {
		s = s.withFormat(s.formats[step])
	}
	c := &s.config
	e := &expectation{scenario: s, seed: seed, step: step, gains: layer.Gains(c.Experts), sent: map[[2]int32]payload{}}
	routing, err := workload.LoadRouting("skewed")
	if err != nil {
		return nil, err
	}
	router, err := routing.Router(workload.Shape{Hidden: c.Hidden, Experts: c.Experts, TopK: c.TopK})
	if err != nil {
		return nil, err
	}
	for _, rank := range ranks {
		drawn := layer.Generated{Router: router, Seed: seed, Round: step, Tokens: s.tokens()}.Routing(rank)
		b := batch{rank: rank, step: step, tokens: s.tokens(), topK: c.TopK, ids: drawn.IDs, weights: drawn.Weights}
		if s.edit != nil {
			s.edit(&b)
		}
		e.batches = append(e.batches, b)
	}
	if s.table == nil {
		for _, owner := range reference.DefaultOwners(c.Experts, len(ranks)) {
			e.holders = append(e.holders, []int{owner})
		}
		return e, nil
	}
	e.holders, err = s.table(step, c.Experts, ranks)
	for _, holders := range e.holders {
		slices.Sort(holders)
	}
	return e, err
}

func (s *scenario) withFormat(f ep.Format) *scenario {
	other := *s
	c := &other.config
	c.Wire, c.RowBytes, c.ScaleBytes, c.ScaleLayout = f.Wire, f.RowBytes, f.ScaleBytes, f.ScaleLayout
	return &other
}

func (s *scenario) element() dtype.Type { return dtype.Type(cmp.Or(s.config.Element, ep.BF16)) }

// row returns a token's values. Tokens past the batch's serve as addends.
func (e *expectation) row(rank, token int) []uint16 {
	row := make([]uint16, e.config.Hidden)
	workload.Key{Seed: e.seed, Rank: rank, Round: e.step}.Row(row, token)
	if e.spoil != nil {
		e.spoil(row, token)
	}
	if e.element() == dtype.F16 {
		for i, bits := range row {
			row[i] = dtype.ToF16(dtype.FromBF16(bits)) | uint16(i+token)&7 // the bits that BF16 lacks
		}
	}
	return row
}

func (e *expectation) addendRow(rank, token int) []uint16 {
	if !e.addend {
		return nil
	}
	return e.row(rank, e.tokens()+token)
}

func (e *expectation) payload(rank, token int) payload {
	source, c := [2]int32{int32(rank), int32(token)}, &e.config
	if p, known := e.sent[source]; known {
		return p
	}
	row := e.row(rank, token)
	p := payload{row: harness.Bytes(row), finite: e.isFinite(row)}
	switch c.Wire {
	case ep.Opaque:
		p.row, p.scales = p.row[:c.RowBytes], p.row[c.RowBytes:][:c.ScaleBytes]
	case ep.FP8, ep.FP8Pow2:
		scales := make([]float32, reference.Blocks(c.Hidden))
		p.row, p.scales = make([]byte, c.Hidden), harness.Bytes(scales)
		reference.Quantize(p.row, scales, row, e.element(), c.Wire == ep.FP8Pow2)
	}
	e.sent[source] = p
	return p
}

// values returns what a stand-in expert multiplies by its gain.
func (e *expectation) values(p payload) []float32 {
	values := make([]float32, e.config.Hidden)
	switch e.config.Wire {
	case ep.Plain:
		reference.Widen(values, harness.As[uint16](p.row), e.element())
	case ep.Opaque:
		for i := range values {
			values[i] = float32(p.row[i%len(p.row)])
		}
	default:
		reference.Dequantize(values, p.row, harness.As[float32](p.scales))
	}
	return values
}

func (e *expectation) holder(rank, token, expert int) int {
	return e.holders[expert][wire.PickReplica(token, rank, expert, len(e.holders[expert]))]
}

// sources returns, by expert, the source rank and token of each row that a rank must receive.
func (e *expectation) sources(rank int) map[int][]int32 {
	sources := map[int][]int32{}
	for _, b := range e.batches {
		for i, id := range b.ids[:b.tokens*b.topK] {
			token := i / b.topK
			if id >= 0 && e.holder(b.rank, token, int(id)) == rank && !slices.Contains(b.ids[token*b.topK:i], id) {
				sources[int(id)] = append(sources[int(id)], int32(b.rank), int32(token))
			}
		}
	}
	return sources
}

// arrivals returns the source rank and token of each token that a rank must receive.
func (e *expectation) arrivals(rank int) (sources []int32) {
	for _, b := range e.batches {
		for token := range b.tokens {
			if slices.ContainsFunc(e.served(rank, b.rank, token), func(id int64) bool { return id >= 0 }) {
				sources = append(sources, int32(b.rank), int32(token))
			}
		}
	}
	return sources
}

// served returns a token's ids, with -1 for those that a rank does not serve.
func (e *expectation) served(rank, source, token int) []int64 {
	ids := slices.Clone(e.batches[source].ids[token*e.config.TopK:][:e.config.TopK])
	for k, id := range ids {
		if id >= 0 && e.holder(source, token, int(id)) != rank {
			ids[k] = -1
		}
	}
	return ids
}

// slabRows returns the SlabRows of a rank's calls.
func (e *expectation) slabRows(rank int) int {
	if !e.slab {
		return 0
	}
	return max(len(e.arrivals(rank))/2, 1)
}

// checkResult returns the first difference between a rank's result and the reference's.
func (e *expectation) checkResult(rank int, y []uint16) error {
	b, hidden := &e.batches[rank], e.config.Hidden
	combine := reference.Combine{Element: e.element(), Local: e.config.Combine == ep.Local, FP8: e.config.CombineWire == ep.FP8}
	want, outputs := make([]uint16, hidden), make([]uint16, b.topK*hidden)
	for token := range b.tokens {
		if slices.Contains(e.lost, token) {
			continue
		}
		p, slots := e.payload(rank, token), make([]reference.Slot, b.topK)
		values := e.values(p)
		for k, id := range b.ids[token*b.topK:][:b.topK] {
			if id >= 0 {
				slots[k] = reference.Slot{Output: outputs[k*hidden:][:hidden], Weight: b.weights[token*b.topK+k], Rank: e.holder(rank, token, int(id))}
				reference.Expert(slots[k].Output, values, e.gains[id], e.element())
			}
		}
		combine.Sum(want, slots, e.addendRow(rank, token))
		got := y[token*hidden:][:hidden]
		if !p.finite && e.isFinite(got) {
			return fmt.Errorf("token %d holds NaN or Inf, but its result is finite", token)
		}
		for i := 0; i < hidden && p.finite; i++ {
			if got[i] != want[i] {
				return fmt.Errorf("token %d: value %d of the result is %#04x but should be %#04x", token, i, got[i], want[i])
			}
		}
	}
	if i := slices.IndexFunc(y[b.tokens*hidden:], func(v uint16) bool { return v != math.MaxUint16 }); i >= 0 {
		return fmt.Errorf("row %d of the result was written, but the batch has %d tokens", b.tokens+i/hidden, b.tokens)
	}
	return nil
}

func (s *scenario) isFinite(row []uint16) bool {
	exponent := uint16(0x7f80)
	if s.element() == dtype.F16 {
		exponent = 0x7c00
	}
	return !slices.ContainsFunc(row, func(v uint16) bool { return v&exponent == exponent })
}
