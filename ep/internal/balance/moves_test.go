package balance

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestMovesPreferTheReceiversHostAndNameTheLost(t *testing.T) {
	before, after := [][]int{{0, 2}, {1, 4}, {4}, {0}}, [][]int{{0, 2, 3}, {1, 2}, {3}, {0}}
	moves, lost := Moves(before, after, upTo(4), []string{"a", "a", "b", "b"})
	assert.Equal(t, []Move{{0, 3, []int{2, 0}}, {1, 2, []int{1}}, {2, 3, nil}}, moves)
	assert.Equal(t, []int{2}, lost)
}

func TestMovesAreSpreadOverTheHolders(t *testing.T) {
	// Rank 0 alone has the last two experts, so it is spared the first two.
	moves, _ := Moves([][]int{{0, 1}, {0, 1}, {0}, {0}}, [][]int{{2}, {2}, {2}, {2}}, upTo(3), nil)
	require.Len(t, moves, 4)
	for i, from := range []int{1, 1, 0, 0} {
		assert.Equal(t, from, moves[i].From[0])
	}

	moves, _ = Moves([][]int{upTo(3)}, [][]int{upTo(12)}, upTo(12), nil)
	sends := map[int]int{}
	for _, move := range moves {
		sends[move.From[0]]++
	}
	assert.Equal(t, map[int]int{0: 3, 1: 3, 2: 3}, sends)
}

func TestMovesAreTheNewReplicasWithTheirLiveHolders(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		ranks := rapid.SliceOfDistinct(rapid.IntRange(0, 7), rapid.ID)
		tables := rapid.SliceOfN(ranks, 6, 6)
		before, after, live := tables.Draw(t, "before"), tables.Draw(t, "after"), ranks.Draw(t, "live")
		hosts := rapid.SliceOfN(rapid.SampledFrom([]string{"a", "b", "c"}), 8, 8).Draw(t, "hosts")
		moves, lost := Moves(before, after, live, hosts)
		for expert, holders := range before {
			sources := slices.DeleteFunc(slices.Clone(holders), func(rank int) bool { return !slices.Contains(live, rank) })
			require.Equal(t, len(sources) == 0, slices.Contains(lost, expert))
			for rank := range hosts {
				if !slices.Contains(after[expert], rank) || slices.Contains(holders, rank) {
					continue
				}
				require.NotEmpty(t, moves)
				require.Equal(t, [2]int{expert, rank}, [2]int{moves[0].Expert, moves[0].To})
				require.ElementsMatch(t, sources, moves[0].From)
				if slices.ContainsFunc(sources, func(from int) bool { return hosts[from] == hosts[rank] }) {
					require.Equal(t, hosts[rank], hosts[moves[0].From[0]])
				}
				moves = moves[1:]
			}
		}
		require.Empty(t, moves)
	})
}
