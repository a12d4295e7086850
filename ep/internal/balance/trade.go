package balance

// exchange gives a replica of the busiest rank to another rank, and takes one or nothing back.
type exchange struct {
	give, take, with int
	relief           int64 // how far the busier of the two then is below the busiest now
}

// level lets the busiest rank trade until its load is at most the goal, and reports whether it
// got there. It gives up when no trade helps, or when it has done too much work.
func (a *assignment) level(goal int64) bool {
	const negligible = 10_000 // one part in so many of the busiest rank's load
	var gives, takes []int
	for a.load[a.busiest()] > goal {
		busiest := a.busiest()
		best := exchange{with: nothing, relief: a.load[busiest] / negligible}
		for _, other := range a.order {
			// No trade relieves by more than half the gap, and half of that is good enough.
			gap := a.load[busiest] - a.load[other]
			if best.relief >= gap/2 || best.with != nothing && best.relief >= gap/4 || a.work > searchSteps {
				break
			}
			gives, takes = a.movable(gives[:0], busiest, other), takes[:0]
			if a.hasRoom(other) {
				takes = append(takes, nothing)
			}
			takes = a.movable(takes, other, busiest)
			if trade := a.bestExchange(gives, takes, gap); trade.relief > best.relief {
				best, best.with = trade, other
			}
		}
		if best.with == nothing {
			return false
		}
		a.move(best.give, busiest, best.with)
		if best.take != nothing {
			a.move(best.take, best.with, busiest)
		}
	}
	return true
}

// movable appends the experts that can move between two ranks, lightest first.
func (a *assignment) movable(experts []int, from, to int) []int {
	for _, expert := range a.held[from] {
		a.work += len(a.holders[expert])
		if a.canMove(expert, from, to) {
			experts = append(experts, expert)
		}
	}
	return experts
}

// bestExchange finds the pair whose weights differ by closest to half the gap. Both lists are lightest first.
func (a *assignment) bestExchange(gives, takes []int, gap int64) (best exchange) {
	for len(gives) > 0 && len(takes) > 0 {
		moved := a.weight[gives[0]]
		if takes[0] != nothing {
			moved -= a.weight[takes[0]]
		}
		if relief := min(moved, gap-moved); relief > best.relief {
			best = exchange{give: gives[0], take: takes[0], relief: relief}
		}
		if moved < gap/2 {
			gives = gives[1:]
		} else {
			takes = takes[1:]
		}
	}
	return best
}
