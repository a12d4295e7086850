package balance

import (
	"cmp"
	"slices"
)

// follow adapts the current placement to the ranks that have left and joined, and changes nothing else.
func (p *problem) follow() *assignment {
	a := newAssignment(p, p.most, p.survivingReplicas(), p.before)
	joiners := a.emptyRanks()
	for rank := range a.held {
		a.dropSpares(rank)
	}
	a.shed()
	a.restore(joiners)
	a.separate(true)
	// One joiner's move may free a host for another that could take nothing.
	for waiting := len(joiners) + 1; len(joiners) < waiting; {
		a.admit(joiners)
		waiting, joiners = len(joiners), a.emptyRanks()
	}
	return a
}

func (a *assignment) emptyRanks() []int {
	return slices.DeleteFunc(upTo(len(a.ranks)), func(rank int) bool { return len(a.held[rank]) > 0 })
}

// survivingReplicas counts each expert's replicas that stay, or those that it must have if that is more.
func (p *problem) survivingReplicas() []int {
	replicas := make([]int, len(p.before))
	for expert, holders := range p.before {
		replicas[expert] = max(len(holders), p.least)
	}
	return replicas
}

// evenShare is the replicas of one rank if all hold the same number, rounded up.
func (a *assignment) evenShare() int { return ceilDiv(sum(a.replicas), len(a.ranks)) }

func sum(numbers []int) (total int) {
	for _, n := range numbers {
		total += n
	}
	return total
}

// spareOn returns the rank's replica that is least needed, or nothing if all are needed.
// One that shares its host goes first, and then the lightest.
func (a *assignment) spareOn(rank int) int {
	found := nothing
	for _, expert := range a.held[rank] {
		if a.replicas[expert] == a.least {
			continue
		}
		a.mark(expert)
		if a.sharesHost(rank) {
			return expert
		}
		if found == nothing {
			found = expert
		}
	}
	return found
}

// dropSpares retires a rank's spare replicas while it is over the limit.
func (a *assignment) dropSpares(rank int) {
	for len(a.held[rank]) > a.limit {
		expert := a.spareOn(rank)
		if expert == nothing {
			return
		}
		a.retire(expert, rank)
	}
}

// shed takes the lightest replicas off ranks that are over the limit, to be placed again.
func (a *assignment) shed() {
	for rank := range a.held {
		for len(a.held[rank]) > a.limit {
			a.remove(a.held[rank][0], rank)
		}
	}
}

// restore places the missing replicas: within the share of a joiner, since that saves a move, or else
// in a free slot, or else in place of a spare replica. Other experts move only if none of these will do.
func (a *assignment) restore(joiners []int) {
	share, joins := a.evenShare(), make([]bool, len(a.ranks))
	for _, rank := range joiners {
		joins[rank] = true
	}
	wantsMore := func(rank int) bool { return joins[rank] && len(a.held[rank]) < min(share, a.limit) }
	noSpare := make([]bool, len(a.ranks))
	canTake := func(rank int) bool {
		if a.hasRoom(rank) {
			return true
		}
		noSpare[rank] = noSpare[rank] || !slices.ContainsFunc(a.held[rank], func(e int) bool { return a.replicas[e] > a.least })
		return !noSpare[rank]
	}
	for _, expert := range a.missing() {
		for len(a.holders[expert]) < a.replicas[expert] {
			rank := a.firstChoice(expert, wantsMore, a.hasRoom, canTake)
			if rank != nothing {
				a.add(expert, rank)
				a.dropSpares(rank)
				continue
			}
			s := a.newSearch(canTake)
			s.pinned = true
			if rank = s.makeRoom(expert); rank == nothing {
				s = a.newSearch(canTake)
				rank = s.makeRoom(expert)
			}
			a.add(expert, rank)
			a.dropSpares(s.reached[len(s.reached)-1].rank)
		}
	}
}

// firstChoice returns the lightest rank of the first kind that offers the expert a new host.
// If none does, it is the lightest of the first kind that has any rank, or else nothing.
func (a *assignment) firstChoice(expert int, kinds ...func(rank int) bool) int {
	everywhere, found := a.mark(expert) == a.hosts, nothing
	for _, accept := range kinds {
		rank := a.lightest(expert, accept)
		if rank != nothing && (everywhere || a.onHost[a.host[rank]] == 0) {
			return rank
		}
		if found == nothing {
			found = rank
		}
	}
	return found
}

// admit lets the joiners take turns at taking a replica from fuller ranks, up to an even share.
func (a *assignment) admit(joiners []int) {
	var total int64
	for _, load := range a.load {
		total += load
	}
	slots, ranks := sum(a.replicas), len(a.ranks)
	donors := make([][]int, len(joiners))
	for i := range donors {
		donors[i] = upTo(ranks)
	}
	for count := range a.evenShare() {
		for i, joiner := range joiners {
			if len(a.held[joiner]) == count {
				wanted := (total/int64(ranks) - a.load[joiner]) / int64(max(slots/ranks-count, 1))
				donors[i] = a.take(joiner, donors[i], wanted)
			}
		}
	}
}

// take moves a replica of about the wanted weight to the joiner from the fullest donor that has one
// to give, and among those the busiest. It returns the donors that are worth asking again.
func (a *assignment) take(joiner int, donors []int, wanted int64) []int {
	for len(donors) > 0 {
		donor := slices.MaxFunc(donors, func(x, y int) int {
			return cmp.Or(len(a.held[x])-len(a.held[y]), cmp.Compare(a.load[x], a.load[y]))
		})
		if len(a.held[donor]) <= len(a.held[joiner])+1 {
			break
		}
		if expert := a.nearest(donor, joiner, wanted); expert != nothing {
			a.move(expert, donor, joiner)
			return donors
		}
		donors = deleteSorted(donors, donor, cmp.Compare)
	}
	return nil
}

// nearest returns the expert closest to a weight that can move between two ranks, or nothing.
func (a *assignment) nearest(from, to int, weight int64) int {
	held := a.held[from]
	above, _ := slices.BinarySearchFunc(held, weight, func(e int, w int64) int { return cmp.Compare(a.weight[e], w) })
	for below := above - 1; below >= 0 || above < len(held); {
		var expert int
		if above == len(held) || below >= 0 && weight-a.weight[held[below]] < a.weight[held[above]]-weight {
			expert, below = held[below], below-1
		} else {
			expert, above = held[above], above+1
		}
		if a.canMove(expert, from, to) {
			return expert
		}
	}
	return nothing
}
