package elastic

import (
	"fmt"
	"slices"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/ep"
)

// batchesInTurn is how many batches a rank rotates through, so that rows left from recent steps show as wrong.
const batchesInTurn = 5

// wrongResult is a difference from the reference.
type wrongResult string

func (w wrongResult) Error() string { return string(w) }

// batch is one rank's inputs for some rounds. It keeps its reference result, since checking would otherwise
// take far longer than a step, and most failures would come while nothing moves.
type batch struct {
	routing layer.Routing
	x       []uint16
	want    []uint16
	owners  []int // the rank of each slot for which want holds, with the local combine
}

func (b *batch) Routing(int) layer.Routing { return b.routing }

func (b *batch) Row(row []uint16, _, token int) error {
	copy(row, b.x[token*len(row):])
	return nil
}

// judge checks one rank's results.
type judge struct {
	layer.Options
	rank    int
	gains   []float32
	batches [batchesInTurn]batch
}

func newJudge(w bench.Workload, rank int) (*judge, error) {
	inputs, err := w.Inputs()
	if err != nil {
		return nil, err
	}
	j := &judge{Options: w.Options, rank: rank, gains: layer.Gains(w.Experts)}
	for i := range j.batches {
		b := &j.batches[i]
		inputs.Round = i
		b.routing = inputs.Routing(rank)
		tokens := len(b.routing.IDs) / j.TopK
		b.x = make([]uint16, tokens*j.Hidden)
		for token := range tokens {
			if err := inputs.Row(b.x[token*j.Hidden:][:j.Hidden], rank, token); err != nil {
				return nil, err
			}
		}
	}
	return j, nil
}

func (j *judge) batch(round int) *batch { return &j.batches[round%batchesInTurn] }

// prepare works out the results under a placement ahead of its steps.
func (j *judge) prepare(table ep.Table, active []int) error {
	for i := range j.batches {
		if err := j.expect(&j.batches[i], j.route(&j.batches[i], table, active)); err != nil {
			return err
		}
	}
	return nil
}

// route returns the rank that each of a batch's slots goes to under a table.
func (j *judge) route(b *batch, table ep.Table, active []int) []int {
	return j.Owners(layer.Routing{IDs: b.routing.IDs, Table: table}, j.rank, active)
}

// expect brings b.want up to date. With the exact combine it never changes: it is a healthy group's result.
func (j *judge) expect(b *batch, owners []int) error {
	local := j.Combine == "local"
	if b.want != nil && (!local || slices.Equal(owners, b.owners)) {
		return nil
	}
	one := j.Reference(j.gains)
	if local {
		one.Owners = make([]int, j.Experts)
	}
	b.want, b.owners = make([]uint16, 0, len(b.x)), owners
	for token := range len(owners) / j.TopK {
		one.X = b.x[token*j.Hidden:][:j.Hidden]
		one.IDs, one.Weights = b.routing.IDs[token*j.TopK:][:j.TopK], b.routing.Weights[token*j.TopK:][:j.TopK]
		for slot, id := range one.IDs {
			if local && id >= 0 {
				one.Owners[id] = owners[token*j.TopK+slot]
			}
		}
		row, err := one.Combined()
		if err != nil {
			return err
		}
		b.want = append(b.want, row...)
	}
	return nil
}

// check returns a wrongResult unless the tokens that a step reported as lost are exactly those with a slot
// on a rank that it reported as failed, and all others have the reference's bits.
func (j *judge) check(b *batch, owners []int, y []uint16, reported *ep.PartialError) (lostSlots int, err error) {
	if err := j.expect(b, owners); err != nil {
		return 0, err
	}
	if len(y) != len(b.want) {
		return 0, wrongResult(fmt.Sprintf("the result has %d values, but should have %d", len(y), len(b.want)))
	}
	var lost []int
	for slot, owner := range owners {
		if slices.Contains(reported.Ranks, owner) {
			lostSlots, lost = lostSlots+1, append(lost, slot/j.TopK)
		}
	}
	if lost = slices.Compact(lost); !slices.Equal(lost, reported.Tokens) {
		return 0, wrongResult(fmt.Sprintf("tokens %v are reported as lost, but those with a slot on ranks %v are %v",
			reported.Tokens, reported.Ranks, lost))
	}
	for token := range len(y) / j.Hidden {
		if _, isLost := slices.BinarySearch(lost, token); isLost {
			continue
		}
		for i, want := range b.want[token*j.Hidden:][:j.Hidden] {
			if got := y[token*j.Hidden+i]; got != want {
				return 0, wrongResult(fmt.Sprintf("token %d: value %d of the result is %#04x, but should be %#04x", token, i, got, want))
			}
		}
	}
	return lostSlots, nil
}

// among returns those of the ranks that are in others.
func among(ranks, others []int) []int {
	return slices.DeleteFunc(slices.Clone(ranks), func(rank int) bool { return !slices.Contains(others, rank) })
}

// without returns those of the ranks that are not in others.
func without(ranks, others []int) []int {
	return slices.DeleteFunc(slices.Clone(ranks), func(rank int) bool { return slices.Contains(others, rank) })
}
