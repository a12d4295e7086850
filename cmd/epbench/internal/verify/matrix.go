package verify

import (
	"cmp"
	"math"
	"slices"

	"github.com/epmesh/epmesh/cmd/epbench/internal/workload"
	"github.com/epmesh/epmesh/ep"
)

// scenario is one case of the matrix: a group, and the steps that it takes.
type scenario struct {
	name   string
	config ep.Config
	ids    ep.DType // I64 by default

	edit  func(*batch)                  // changes a rank's generated batch
	spoil func(row []uint16, token int) // changes a generated BF16 row
	table func(step, experts int, ranks []int) (ep.Table, error)

	// With stream set, batches have so many tokens, and go by Route and the calls along routes.
	stream  int
	bounded bool // Route is given MostTokens, and the caller's tensors are as large as any batch could need
	reuse   *reuse

	kill stage // in whose middle a rank is killed
	mesh int   // and the number of the mesh that has that rank

	formats []ep.Format // one for each step, in place of the group's
	slab    bool        // each step has the smallest slab that it may
	late    bool        // the weights are given at combine

	addend  bool
	padded  bool // batches have all their rows, of which ValidTokens count
	copyOut bool // outputs go through SetOut
	overlap bool // two steps are in flight
	refuse  bool // even ranks try bad batches before each good one
	badID   bool // and their first slot has an id out of range
}

// reuse is how routes are used again after all the steps: for rows of another width and form, with gradients.
type reuse struct {
	hidden      int
	format      ep.Format
	combineWire ep.Wire
}

// tokens returns the most that a rank's batch has.
func (s *scenario) tokens() int { return cmp.Or(s.stream, s.config.MaxTokens) }

// steps is how many each case takes, so that what an earlier one leaves behind would show.
const steps = 2

// matrix returns the cases for a number of ranks. Small ones suit the simulator.
func matrix(ranks int, small bool) ([]scenario, error) {
	tokens := min(max(256/ranks, 6), 32)
	if small {
		tokens = 6
	}
	var all []scenario
	for _, name := range workload.ModelNames() {
		shape, err := workload.LoadModel(name, workload.Shape{})
		if err != nil {
			return nil, err
		}
		config := ep.Config{Experts: shape.Experts, TopK: shape.TopK, Hidden: shape.Hidden, MaxTokens: tokens, Wire: ep.FP8}
		if small {
			config.Hidden, config.MaxTokens = shape.Hidden/16, 2
		}
		all = append(all, scenario{name: "model/" + name, config: config})
	}
	for _, s := range slices.Concat(inputCases(ranks), formatCases(), engineCases(), routeCases(tokens)) {
		c := &s.config
		for field, usual := range map[*int]int{&c.Experts: 2*ranks + 3, &c.TopK: 4, &c.Hidden: 640, &c.MaxTokens: tokens} {
			if *field == 0 {
				*field = usual
			}
		}
		if s.table != nil {
			c.MaxLocalExperts = c.Experts
		}
		all = append(all, s)
	}
	return all, nil
}

func inputCases(ranks int) []scenario {
	fp8 := ep.Config{Wire: ep.FP8}
	return []scenario{
		{name: "ids/int16", ids: ep.I16, edit: emptySlots},
		{name: "ids/int32", ids: ep.I32, edit: emptySlots},
		{name: "ids/int64", ids: ep.I64, edit: emptySlots},
		{name: "ids/uint32", ids: ep.U32, edit: emptySlots},
		{name: "slots/repeated", edit: repeatedSlots},
		{name: "slots/hot-expert", config: fp8, edit: hotExpert},
		{name: "slots/same-experts", edit: func(b *batch) { b.route(func(_, slot int) int64 { return int64(slot) }) }},
		{name: "tokens/idle-ranks", config: fp8, edit: func(b *batch) { b.tokens *= (b.rank + b.step) % 2 }},
		{name: "tokens/none", edit: func(b *batch) { b.tokens = 0 }},
		{name: "tokens/uneven", edit: uneven},
		{name: "tokens/valid-count", config: fp8, edit: uneven, padded: true},
		{name: "tokens/big-then-small", config: ep.Config{Wire: ep.FP8, Alignment: 8}, edit: shrink},
		{name: "tokens/non-finite-bf16", spoil: nonFinite},
		{name: "tokens/non-finite-fp8", config: fp8, spoil: nonFinite},
		{name: "shape/odd-hidden-bf16", config: ep.Config{Hidden: 131, TopK: 3}},
		{name: "shape/odd-hidden-fp8", config: ep.Config{Hidden: 259, TopK: 5, Wire: ep.FP8}},
		{name: "shape/smallest", config: ep.Config{Hidden: 1, TopK: 1, Experts: 1, MaxTokens: 1}},
		{name: "shape/top-64", config: ep.Config{Hidden: 72, TopK: 64, Experts: 64 + ranks}},
		{name: "steps/two-in-flight", config: fp8, edit: uneven, overlap: true},
		{name: "steps/one-in-flight", config: ep.Config{InFlight: 1}},
		{name: "refused/batches", refuse: true},
		{name: "refused/id-out-of-range", badID: true, edit: func(b *batch) { b.ids[0] = -1 }},
	}
}

func formatCases() []scenario {
	return []scenario{
		{name: "wire/fp8-pow2", config: ep.Config{Wire: ep.FP8Pow2}},
		{name: "wire/f16", config: ep.Config{Element: ep.F16}},
		{name: "wire/f16-fp8", config: ep.Config{Element: ep.F16, Wire: ep.FP8}},
		{name: "wire/opaque", config: ep.Config{Wire: ep.Opaque, RowBytes: 333, ScaleBytes: 7}},
		{name: "wire/opaque-no-scales", config: ep.Config{Wire: ep.Opaque, RowBytes: 640}},
		{name: "layout/aligned", config: ep.Config{Alignment: 16}},
		{name: "layout/batched-bf16", config: ep.Config{Layout: ep.Batched}, edit: shrink},
		{name: "layout/batched-fp8", config: ep.Config{Layout: ep.Batched, Wire: ep.FP8}, edit: emptySlots},
		{name: "scales/column-major", config: ep.Config{Wire: ep.FP8, ScaleLayout: ep.ColumnMajor}},
		{name: "scales/column-major-batched", config: ep.Config{Wire: ep.FP8, ScaleLayout: ep.ColumnMajor, Layout: ep.Batched, MaxTokens: 5}},
		{name: "scales/ue8m0", config: ep.Config{Wire: ep.FP8Pow2, ScaleLayout: ep.PackedUE8M0}},
		{name: "scales/ue8m0-batched", config: ep.Config{Wire: ep.FP8Pow2, ScaleLayout: ep.PackedUE8M0, Layout: ep.Batched}},
		{name: "scales/opaque-column-major", config: ep.Config{Wire: ep.Opaque, RowBytes: 320, ScaleBytes: 40, ScaleLayout: ep.ColumnMajor}},
		{name: "combine/local", config: ep.Config{Combine: ep.Local, Wire: ep.FP8}, edit: emptySlots},
		{name: "combine/local-repeated", config: ep.Config{Combine: ep.Local}, edit: repeatedSlots, overlap: true},
		{name: "combine/addend", edit: emptySlots, addend: true},
		{name: "combine/addend-local-f16", config: ep.Config{Combine: ep.Local, Element: ep.F16}, addend: true},
		{name: "combine/own-outputs", copyOut: true},
		{name: "replicas/exact", config: ep.Config{Wire: ep.FP8}, table: changingTable},
		{name: "replicas/local-batched", config: ep.Config{Combine: ep.Local, Layout: ep.Batched, Experts: 7}, table: changingTable},
	}
}

// engineCases have the layouts, forms and calls that serving engines ask for.
func engineCases() []scenario {
	perToken := func(c ep.Config) ep.Config {
		c.Layout, c.Combine = ep.PerToken, ep.Local
		return c
	}
	packed, opaque := ep.Format{Wire: ep.FP8Pow2, ScaleLayout: ep.PackedUE8M0}, ep.Format{Wire: ep.Opaque, RowBytes: 333, ScaleBytes: 7}
	return []scenario{
		{name: "per-token/bf16", config: perToken(ep.Config{}), edit: emptySlots, addend: true},
		{name: "per-token/fp8-repeated", config: perToken(ep.Config{Wire: ep.FP8}), edit: repeatedSlots, copyOut: true},
		{name: "per-token/replicas", config: perToken(ep.Config{Wire: ep.FP8, ScaleLayout: ep.ColumnMajor}), edit: shrink, table: changingTable},
		{name: "fp8-combine/exact", config: ep.Config{Wire: ep.FP8, CombineWire: ep.FP8}, edit: emptySlots, addend: true},
		{name: "fp8-combine/local-odd-f16", config: ep.Config{Hidden: 259, Element: ep.F16, Combine: ep.Local, CombineWire: ep.FP8}, addend: true},
		{name: "fp8-combine/per-token", config: perToken(ep.Config{CombineWire: ep.FP8}), edit: uneven, overlap: true},
		{name: "fp8-combine/own-outputs", config: ep.Config{CombineWire: ep.FP8}, edit: repeatedSlots, copyOut: true},
		{name: "fp8-combine/non-finite", config: ep.Config{CombineWire: ep.FP8}, spoil: nonFinite},
		{name: "call/late-weights", config: ep.Config{Wire: ep.FP8}, edit: emptySlots, late: true, overlap: true},
		{name: "call/format", formats: []ep.Format{{Wire: ep.FP8}, {}}, overlap: true},
		{name: "call/format-and-slab", config: ep.Config{Layout: ep.Batched}, formats: []ep.Format{packed, opaque}, edit: uneven, slab: true},
	}
}

// routeCases stream batches of so many tokens and more in small chunks, and use routes again.
func routeCases(tokens int) []scenario {
	long := 2*tokens + 1
	chunked := func(c ep.Config) ep.Config {
		c.MaxTokens, c.StreamOnly = tokens/2, true
		return c
	}
	perToken := ep.Config{Wire: ep.FP8, Layout: ep.PerToken, Combine: ep.Local}
	narrow, wide := &reuse{hidden: 131, format: ep.Format{Wire: ep.FP8}, combineWire: ep.FP8}, &reuse{hidden: 900}
	return []scenario{
		{name: "stream/aligned", config: chunked(ep.Config{Wire: ep.FP8, Alignment: 8}), stream: long, edit: emptySlots, addend: true},
		{name: "stream/very-uneven", config: chunked(ep.Config{}), stream: long, edit: veryUneven},
		{name: "stream/hot-expert", config: chunked(ep.Config{Wire: ep.FP8, CombineWire: ep.FP8}), stream: long, edit: hotExpert},
		{name: "stream/bounded", config: chunked(ep.Config{Combine: ep.Local}), stream: long, edit: veryUneven, bounded: true, padded: true},
		{name: "stream/batched", config: chunked(ep.Config{Wire: ep.FP8, ScaleLayout: ep.ColumnMajor, Layout: ep.Batched}), stream: long, edit: uneven, slab: true},
		{name: "stream/per-token", config: chunked(perToken), stream: long, edit: veryUneven, table: changingTable},
		{name: "stream/through-any-group", config: ep.Config{Wire: ep.Opaque, RowBytes: 333, ScaleBytes: 7, InFlight: 1}, stream: long},
		{name: "kept/narrower-fp8", edit: emptySlots, reuse: narrow, table: changingTable},
		{name: "kept/wider-bf16", config: ep.Config{Wire: ep.FP8, Combine: ep.Local}, edit: repeatedSlots, reuse: wide},
		{name: "kept/per-token", config: perToken, edit: repeatedSlots, reuse: wide},
		{name: "kept/streamed", config: chunked(ep.Config{Layout: ep.Batched}), stream: tokens + 1, edit: repeatedSlots, slab: true, reuse: narrow},
	}
}

// emptySlots empties a third of the slots and all of token 1's, and gives them weights that must not be read.
func emptySlots(b *batch) {
	for i := range b.ids {
		if (i+b.step)%3 == 0 || i/b.topK == 1 {
			b.ids[i], b.weights[i] = -1, float32(math.NaN())
		}
	}
}

func repeatedSlots(b *batch) {
	b.route(func(token, slot int) int64 { return b.ids[token*b.topK+slot%(1+token%3)] })
}

func uneven(b *batch) { b.tokens -= (3*b.rank + 2*b.step) % b.tokens }

// veryUneven gives ranks a full batch, one token or none, in turn.
func veryUneven(b *batch) { b.tokens = []int{b.tokens, 1, 0}[(b.rank+2*b.step)%3] }

func hotExpert(b *batch) { b.route(func(_, _ int) int64 { return 1 }) }

func shrink(b *batch) {
	if b.step > 0 {
		b.tokens = 1
	}
}

func nonFinite(row []uint16, token int) {
	if token%2 == 1 {
		row[token*131%len(row)] = []uint16{0x7fc0, 0x7f80, 0xff80}[token/2%3] // NaN, +Inf, -Inf
	}
}

// changingTable gives every expert two replicas, and then gives the spare slots to the busiest.
func changingTable(step, experts int, ranks []int) (ep.Table, error) {
	if step == 0 {
		return ep.SpreadTable(experts, ranks, 2), nil
	}
	counts := make([]uint64, experts)
	for expert := range counts {
		counts[expert] = uint64(1000 / (1 + expert))
	}
	return ep.PlanTable(counts, ranks, len(ranks)-1)
}
