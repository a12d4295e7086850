package balance

import (
	"cmp"
	"slices"
)

// Move is a replica that a rank is to hold and does not yet.
type Move struct {
	Expert, To int
	// From lists the live ranks that hold the expert, best first. It is empty if the expert is lost.
	From []int
}

// Moves lists what changes between two placements of the same experts, by expert and then by rank,
// and the experts that no live rank holds. Hosts is indexed by rank, and may be nil.
//
// The best source is on the receiver's host, and then the one that is the best source of the fewest
// other moves. Experts with few holders choose first, since they have the least choice.
func Moves(before, after [][]int, live []int, hosts []string) (moves []Move, lost []int) {
	live = slices.Sorted(slices.Values(live))
	for expert, holders := range before {
		sources := slices.DeleteFunc(slices.Sorted(slices.Values(holders)), func(rank int) bool {
			_, alive := slices.BinarySearch(live, rank)
			return !alive
		})
		if len(sources) == 0 {
			lost, sources = append(lost, expert), nil
		}
		for _, rank := range slices.Sorted(slices.Values(after[expert])) {
			if !slices.Contains(holders, rank) {
				moves = append(moves, Move{Expert: expert, To: rank, From: slices.Clone(sources)})
			}
		}
	}

	order, sends := upTo(len(moves)), map[int]int{}
	slices.SortStableFunc(order, func(x, y int) int { return len(moves[x].From) - len(moves[y].From) })
	for _, i := range order {
		move := moves[i]
		distance := func(rank int) int {
			if hostOf(hosts, rank) == hostOf(hosts, move.To) {
				return 0
			}
			return 1
		}
		slices.SortFunc(move.From, func(x, y int) int { return cmp.Or(distance(x)-distance(y), sends[x]-sends[y], x-y) })
		if len(move.From) > 0 {
			sends[move.From[0]]++
		}
	}
	return moves, lost
}
