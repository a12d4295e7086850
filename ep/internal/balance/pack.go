package balance

import (
	"cmp"
	"slices"
)

const (
	// closeEnough is a difference in load, relative to the busiest rank's, not worth a trade.
	closeEnough = 1e-4
	// searchSteps bounds the search by work rather than time, which keeps it deterministic.
	searchSteps = 20_000_000
	// nothing stands for no expert in a trade.
	nothing = -1
)

// packing assigns replicas to ranks, which it numbers from 0 without gaps.
type packing struct {
	weight []float64 // by expert: the load of one replica
	held   [][]int   // by rank: its experts, ascending
	load   []float64 // by rank
	order  []int     // the ranks, lightest first as of the last sortRanks
}

// deal hands out replicas, heaviest first, in rounds of one for each rank, lightest first.
// An expert has no more replicas than there are ranks, so a rank without it always remains.
func deal(shares []share, ranks int) *packing {
	p := &packing{weight: make([]float64, len(shares)), held: make([][]int, ranks), load: make([]float64, ranks)}
	last := make([]int, ranks) // the expert that each rank was dealt last
	for rank := range ranks {
		p.order = append(p.order, rank)
		last[rank] = nothing
	}
	slices.SortFunc(shares, heavierFirst)
	var waiting []int
	for _, s := range shares {
		p.weight[s.expert] = s.load()
		for range s.replicas {
			if len(waiting) == 0 {
				p.sortRanks()
				waiting = slices.Clone(p.order)
			}
			i := slices.IndexFunc(waiting, func(rank int) bool { return last[rank] != s.expert })
			rank := waiting[i]
			copy(waiting[1:], waiting[:i])
			waiting = waiting[1:]
			last[rank] = s.expert
			p.held[rank] = append(p.held[rank], s.expert)
			p.load[rank] += s.load()
		}
	}
	for _, experts := range p.held {
		slices.Sort(experts)
	}
	return p
}

func (p *packing) sortRanks() {
	slices.SortFunc(p.order, func(a, b int) int { return cmp.Or(cmp.Compare(p.load[a], p.load[b]), a-b) })
}

// improve lets the busiest rank trade with the lightest that can relieve it, until none can.
func (p *packing) improve() {
	const stepsToSortARank = 16
	for steps, traded := 0, true; traded; {
		p.sortRanks()
		steps += stepsToSortARank * len(p.order)
		busiest := p.order[len(p.order)-1]
		traded = false
		for _, other := range p.order[:len(p.order)-1] {
			if steps > searchSteps {
				return
			}
			steps += len(p.held[busiest]) * (len(p.held[other]) + 1)
			if traded = p.trade(busiest, other); traded {
				break
			}
		}
	}
}

// trade makes the exchange of one replica that best evens out two ranks, if any does.
// The heavy rank may give one for nothing if it holds more of them.
func (p *packing) trade(heavy, light int) bool {
	gap, bestRelief := p.load[heavy]-p.load[light], closeEnough*p.load[heavy]
	if gap <= bestRelief {
		return false
	}
	takeable := p.heldOnlyBy(light, heavy)
	if len(p.held[heavy]) > len(p.held[light]) {
		takeable = append(takeable, nothing)
	}
	bestGive, bestTake := nothing, nothing
	for _, give := range p.heldOnlyBy(heavy, light) {
		for _, take := range takeable {
			moved := p.weight[give]
			if take != nothing {
				moved -= p.weight[take]
			}
			if moved > bestRelief && gap-moved > bestRelief {
				bestRelief, bestGive, bestTake = min(moved, gap-moved), give, take
			}
		}
	}
	if bestGive == nothing {
		return false
	}
	p.move(bestGive, heavy, light)
	if bestTake != nothing {
		p.move(bestTake, light, heavy)
	}
	return true
}

func (p *packing) heldOnlyBy(rank, other int) []int {
	return slices.DeleteFunc(slices.Clone(p.held[rank]), func(expert int) bool {
		_, both := slices.BinarySearch(p.held[other], expert)
		return both
	})
}

func (p *packing) move(expert, from, to int) {
	i, _ := slices.BinarySearch(p.held[from], expert)
	p.held[from] = slices.Delete(p.held[from], i, i+1)
	p.load[from] -= p.weight[expert]
	i, _ = slices.BinarySearch(p.held[to], expert)
	p.held[to] = slices.Insert(p.held[to], i, expert)
	p.load[to] += p.weight[expert]
}
