package ep_test

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/reference"
	"github.com/epmesh/epmesh/internal/wire"
)

// layer is what all ranks put into one step. Its methods say what must come out, by package reference.
type layer struct {
	ep.Config
	element dtype.Type
	table   ep.Table // that the ranks use
	inputs  []input  // by rank
	gains   []float32
	tag     uint64
	slab    int  // in place of the default
	keep    bool // the step keeps its routes

	// troubled says that ranks may fail, so that there is no telling which rows each receives.
	troubled bool
	// midway says that they may do so after a stream's first chunks, whose tokens are then whole.
	midway bool
}

// input is one rank's tokens, and the manner in which it makes its calls.
type input struct {
	tokens     int
	x          []byte
	scales     []byte // for Opaque
	ids        []int64
	weights    []float32
	addend     []uint16
	nonFinite  []int // tokens with a NaN or an Inf
	idType     ep.DType
	skew       int  // of each tensor from an aligned address, in elements
	spare      int  // rows beyond ValidTokens
	nilTensors bool // in place of empty ones
	setOut     bool
	bindOut    bool // in place of setOut
	late       bool // it binds its weights before the combine
	add        addition
	abandon    half // the call in place of which it abandons, if any
}

type addition int

const (
	addNothing addition = iota
	addTensor
	addInPlace
)

// layer returns new random tokens, MaxTokens on each rank, for a table that is spread over the members.
func (c *cluster) layer() *layer {
	return c.layerOf(slices.Repeat([]int{c.config.MaxTokens}, c.maxRanks)...)
}

// layerOf is layer with the given number of tokens on each rank. A sixth of the slots are empty, and as
// many repeat an expert.
func (c *cluster) layerOf(tokens ...int) *layer { return c.layerIn(c.config, tokens...) }

// layerIn is layerOf for a call whose formats or width are not the group's.
func (c *cluster) layerIn(config ep.Config, tokens ...int) *layer {
	c.seed++
	random := rand.New(rand.NewPCG(c.seed, 0))
	l := &layer{Config: config, element: dtype.Type(c.element()), table: ep.SpreadTable(c.config.Experts, c.members, 1), tag: c.seed}
	for range l.Experts {
		l.gains = append(l.gains, 0.5+random.Float32())
	}
	for _, n := range tokens {
		in := input{tokens: n, idType: ep.I64, addend: l.randomRows(random, n), x: bytesOf(l.randomRows(random, n))}
		if l.Wire == ep.Opaque {
			in.x, in.scales = randomBytes(random, n*l.RowBytes), randomBytes(random, n*l.ScaleBytes)
		}
		for slot := range n * l.TopK {
			id, weight := random.Int64N(int64(l.Experts)), 2*random.Float32()-1
			switch k, roll := slot%l.TopK, random.IntN(6); {
			case roll == 0:
				id = -1
			case roll == 1 && k > 0:
				id = in.ids[slot-1-random.IntN(k)]
			}
			if id < 0 {
				weight = float32(math.NaN())
			}
			in.ids, in.weights = append(in.ids, id), append(in.weights, weight)
		}
		l.inputs = append(l.inputs, in)
	}
	return l
}

// randomRows are of many magnitudes, from below the least FP8 scale to where F16 sums still fit.
func (l *layer) randomRows(random *rand.Rand, n int) []uint16 {
	rows, values := make([]uint16, n*l.Hidden), make([]float32, l.Hidden)
	for row := range slices.Chunk(rows, l.Hidden) {
		for i := range values {
			values[i] = 2*random.Float32() - 1
		}
		reference.Expert(row, values, float32(math.Ldexp(1, 6-random.IntN(24))), l.element)
	}
	return rows
}

func randomBytes(random *rand.Rand, n int) []byte {
	bytes := make([]byte, n)
	for i := range bytes {
		bytes[i] = byte(random.Uint32())
	}
	return bytes
}

// route fills every slot of every token from choose.
func (l *layer) route(choose func(rank, token, slot int) int) *layer {
	for rank, in := range l.inputs {
		for i := range in.ids {
			in.ids[i], in.weights[i] = int64(choose(rank, i/l.TopK, i%l.TopK)), 1/float32(3+i%7)
		}
	}
	return l
}

func (l *layer) format() *ep.Format {
	return &ep.Format{Wire: l.Wire, RowBytes: l.RowBytes, ScaleBytes: l.ScaleBytes, ScaleLayout: l.ScaleLayout}
}

// follow gives the layer's tokens the experts and weights of another's, which has as many.
func (l *layer) follow(other *layer) *layer {
	for rank := range l.inputs {
		l.inputs[rank].ids, l.inputs[rank].weights = other.inputs[rank].ids, slices.Clone(other.inputs[rank].weights)
	}
	l.table, l.slab = other.table, other.slab
	return l
}

// rowBytes is the size of a token as it is given.
func (l *layer) rowBytes() int {
	if l.Wire == ep.Opaque {
		return l.RowBytes
	}
	return 2 * l.Hidden
}

// dispatched returns a token as its experts receive it, with the scales in row-major form.
func (l *layer) dispatched(rank, token int) (row, scales []byte) {
	in := &l.inputs[rank]
	row = in.x[token*l.rowBytes():][:l.rowBytes()]
	if l.Wire == ep.Plain || l.Wire == ep.Opaque {
		return row, in.scales[token*l.ScaleBytes:][:l.ScaleBytes]
	}
	codes, factors := make([]byte, l.Hidden), make([]float32, reference.Blocks(l.Hidden))
	reference.Quantize(codes, factors, valuesOf[uint16](row), l.element, l.Wire == ep.FP8Pow2)
	return codes, bytesOf(factors)
}

// expert is the stand-in for an expert.
func (l *layer) expert(output []uint16, expert int, row, scales []byte) {
	values := make([]float32, l.Hidden)
	switch l.Wire {
	case ep.Plain:
		reference.Widen(values, valuesOf[uint16](row), l.element)
	case ep.Opaque:
		for i := range values {
			values[i] = float32(row[i%len(row)]) - 100
		}
	default:
		reference.Dequantize(values, row, valuesOf[float32](scales))
	}
	reference.Expert(output, values, l.gains[expert], l.element)
}

func (l *layer) slots(rank, token int) []int64 { return l.inputs[rank].ids[token*l.TopK:][:l.TopK] }

// owner is the rank to which a token goes for an expert, when its own rank has the given ones active.
func (l *layer) owner(rank, token, expert int, active []int) int {
	replicas := l.table[expert]
	if len(replicas) == 1 {
		return replicas[0]
	}
	if l.PreferLocal && slices.Contains(replicas, rank) {
		return rank
	}
	live := slices.DeleteFunc(slices.Clone(active), func(r int) bool { return !slices.Contains(replicas, r) })
	if len(live) == 0 {
		return slices.Min(replicas)
	}
	return live[wire.PickReplica(token, rank, expert, len(live))]
}

func (l *layer) local(rank int) (experts []int) {
	for expert, replicas := range l.table {
		if slices.Contains(replicas, rank) {
			experts = append(experts, expert)
		}
	}
	return experts
}

// arrivals lists for each of a rank's experts the sources and tokens that it gets, in order.
func (l *layer) arrivals(rank int, active []int) map[int][][2]int32 {
	arrivals := map[int][][2]int32{}
	for _, source := range active {
		for token := range l.inputs[source].tokens {
			ids := l.slots(source, token)
			for slot, id := range ids {
				if id >= 0 && slices.Index(ids, id) == slot && l.owner(source, token, int(id), active) == rank {
					arrivals[int(id)] = append(arrivals[int(id)], [2]int32{int32(source), int32(token)})
				}
			}
		}
	}
	return arrivals
}

func (l *layer) combined(rank, token int, active []int) []uint16 {
	in := &l.inputs[rank]
	row, scales := l.dispatched(rank, token)
	slots := make([]reference.Slot, l.TopK)
	for k, id := range l.slots(rank, token) {
		if id >= 0 {
			slots[k] = reference.Slot{
				Output: make([]uint16, l.Hidden), Weight: in.weights[token*l.TopK+k], Rank: l.owner(rank, token, int(id), active),
			}
			l.expert(slots[k].Output, int(id), row, scales)
		}
	}
	var addend []uint16
	if in.add != addNothing {
		addend = in.addend[token*l.Hidden:][:l.Hidden]
	}
	sum := make([]uint16, l.Hidden)
	reference.Combine{Element: l.element, Local: l.Combine == ep.Local, FP8: l.CombineWire == ep.FP8}.Sum(sum, slots, addend)
	return sum
}

// tokensOn returns a rank's tokens that have a slot on one of the owners.
func (l *layer) tokensOn(rank int, owners, active []int) (tokens []int) {
	for token := range l.inputs[rank].tokens {
		if slices.ContainsFunc(l.slots(rank, token), func(id int64) bool {
			return id >= 0 && slices.Contains(owners, l.owner(rank, token, int(id), active))
		}) {
			tokens = append(tokens, token)
		}
	}
	return tokens
}
