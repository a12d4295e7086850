package balance

import (
	"cmp"
	"slices"
)

// assignment is a placement in the making. Loads are integers, so they are the same on every
// machine, and a change that is undone leaves no trace.
type assignment struct {
	*problem
	limit    int     // the most experts on a rank
	replicas []int   // by expert: how many it is to have
	weight   []int64 // by expert: the load of one replica
	holders  [][]int // by expert: its ranks, ascending
	held     [][]int // by rank: its experts, lightest first
	load     []int64 // by rank
	order    []int   // the ranks, lightest first
	work     int     // the steps that trading has taken

	// These describe the expert that was last given to mark.
	marked []int  // its ranks
	onRank []bool // by rank: whether it holds a replica
	onHost []int  // by host: how many replicas it holds
}

// newAssignment starts from the given holders of each expert, which may be nil.
func newAssignment(p *problem, limit int, replicas []int, holders [][]int) *assignment {
	experts, ranks := len(p.tokens), len(p.ranks)
	a := &assignment{
		problem: p, limit: limit, replicas: slices.Clone(replicas),
		weight: make([]int64, experts), holders: make([][]int, experts),
		held: make([][]int, ranks), load: make([]int64, ranks), order: upTo(ranks),
		onRank: make([]bool, ranks), onHost: make([]int, p.hosts),
	}
	for expert, count := range replicas {
		a.weight[expert] = p.tokens[expert] / int64(count)
	}
	for expert, ranks := range holders {
		a.holders[expert] = slices.Clone(ranks)
		for _, rank := range ranks {
			a.held[rank] = append(a.held[rank], expert)
			a.load[rank] += a.weight[expert]
		}
	}
	for _, experts := range a.held {
		slices.SortFunc(experts, a.lighterExpert)
	}
	slices.SortFunc(a.order, a.lighterRank)
	return a
}

func upTo(n int) []int {
	numbers := make([]int, n)
	for i := range numbers {
		numbers[i] = i
	}
	return numbers
}

func (a *assignment) lighterExpert(x, y int) int {
	return cmp.Or(cmp.Compare(a.weight[x], a.weight[y]), x-y)
}

func (a *assignment) lighterRank(x, y int) int {
	return cmp.Or(cmp.Compare(a.load[x], a.load[y]), len(a.held[x])-len(a.held[y]), x-y)
}

func (a *assignment) busiest() int { return a.order[len(a.order)-1] }

func (a *assignment) hasRoom(rank int) bool { return len(a.held[rank]) < a.limit }

// heldBefore reports whether the rank has the expert's weights already.
func (p *problem) heldBefore(expert, rank int) bool {
	_, held := slices.BinarySearch(p.before[expert], rank)
	return held
}

func insertSorted(list []int, item int, compare func(int, int) int) []int {
	i, _ := slices.BinarySearchFunc(list, item, compare)
	return slices.Insert(list, i, item)
}

func deleteSorted(list []int, item int, compare func(int, int) int) []int {
	i, _ := slices.BinarySearchFunc(list, item, compare)
	return slices.Delete(list, i, i+1)
}

func (a *assignment) add(expert, rank int) { a.change(expert, rank, insertSorted, a.weight[expert]) }

func (a *assignment) remove(expert, rank int) {
	a.change(expert, rank, deleteSorted, -a.weight[expert])
}

func (a *assignment) change(expert, rank int, edit func([]int, int, func(int, int) int) []int, load int64) {
	a.order = deleteSorted(a.order, rank, a.lighterRank)
	a.holders[expert] = edit(a.holders[expert], rank, cmp.Compare)
	a.held[rank] = edit(a.held[rank], expert, a.lighterExpert)
	a.load[rank] += load
	a.order = insertSorted(a.order, rank, a.lighterRank)
}

func (a *assignment) move(expert, from, to int) {
	a.remove(expert, from)
	a.add(expert, to)
}

// retire removes a replica for good, so that the expert's other replicas get its tokens.
func (a *assignment) retire(expert, rank int) {
	holders := slices.Clone(a.holders[expert])
	for _, holder := range holders {
		a.remove(expert, holder)
	}
	a.replicas[expert]--
	a.weight[expert] = a.tokens[expert] / int64(a.replicas[expert])
	for _, holder := range holders {
		if holder != rank {
			a.add(expert, holder)
		}
	}
}

// mark fills onRank and onHost for an expert, and returns the number of hosts that hold it.
func (a *assignment) mark(expert int) (hosts int) {
	for _, rank := range a.marked {
		a.onRank[rank], a.onHost[a.host[rank]] = false, 0
	}
	a.marked = append(a.marked[:0], a.holders[expert]...)
	for _, rank := range a.marked {
		if a.onHost[a.host[rank]] == 0 {
			hosts++
		}
		a.onRank[rank] = true
		a.onHost[a.host[rank]]++
	}
	return hosts
}

// sharesHost reports whether the marked expert has another replica on the host of one of its ranks.
func (a *assignment) sharesHost(rank int) bool { return a.onHost[a.host[rank]] > 1 }

// keepsHosts reports whether the marked expert can move between two ranks and be on no fewer hosts.
func (a *assignment) keepsHosts(from, to int) bool {
	return !a.onRank[to] && (a.onHost[a.host[to]] == 0 || a.host[from] == a.host[to] || a.sharesHost(from))
}

// canMove is keepsHosts for any expert.
func (a *assignment) canMove(expert, from, to int) bool {
	if len(a.holders[expert]) == 1 {
		return true
	}
	a.mark(expert)
	return a.keepsHosts(from, to)
}

// moves counts the replicas whose weights have to travel.
func (a *assignment) moves() (count int) {
	for expert, holders := range a.holders {
		for _, rank := range holders {
			if !a.heldBefore(expert, rank) {
				count++
			}
		}
	}
	return count
}

// placement gives the result in the caller's numbers, and ends the assignment's use.
func (a *assignment) placement() [][]int {
	for _, holders := range a.holders {
		for i, rank := range holders {
			holders[i] = a.ranks[rank]
		}
	}
	return a.holders
}
