package elastic

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/ep"
)

func TestTheJudgeExcusesOnlyTheTokensOfAFailedRank(t *testing.T) {
	const hidden = 16
	j, err := newJudge(bench.Workload{Routing: "uniform", Options: layer.Options{
		Tokens: 3, Hidden: hidden, Experts: 3, TopK: 2, DType: "fp8", Combine: "exact",
	}}, 0)
	require.NoError(t, err)
	b, ranks := j.batch(0), []int{0, 1, 2}
	b.routing.IDs = []int64{0, 1, 2, 2, 1, -1}
	owners := j.route(b, ep.SpreadTable(3, ranks, 1), ranks)
	require.Equal(t, []int{0, 1, 2, 2, 1, -1}, owners)
	require.NoError(t, j.expect(b, owners))

	spoilt := func(token int) []uint16 {
		y := slices.Clone(b.want)
		y[token*hidden+hidden-1] ^= 1
		return y
	}
	lostSlots, err := j.check(b, owners, spoilt(1), &ep.PartialError{Ranks: []int{2}, Tokens: []int{1}})
	require.NoError(t, err)
	assert.Equal(t, 2, lostSlots)

	for name, c := range map[string]struct {
		y        []uint16
		reported ep.PartialError
	}{
		"one wrong bit":                 {spoilt(2), ep.PartialError{}},
		"a wrong bit beside a lost one": {spoilt(0), ep.PartialError{Ranks: []int{2}, Tokens: []int{1}}},
		"a lost token left out":         {b.want, ep.PartialError{Ranks: []int{1}, Tokens: []int{0}}},
		"a whole token called lost":     {b.want, ep.PartialError{Ranks: []int{2}, Tokens: []int{1, 2}}},
		"a short result":                {b.want[hidden:], ep.PartialError{}},
	} {
		_, err := j.check(b, owners, c.y, &c.reported)
		assert.ErrorAs(t, err, new(wrongResult), name)
	}
}
