package membership

import (
	"cmp"
	"maps"
	"slices"
)

// settleConflicts returns the voters that must go for the rest to have sessions with each other. Two are in
// conflict only if both say that they have lost the other, so one that has just died takes nobody along.
//
// A newcomer goes first, and then the rank that most have given up on. Two ranks that gave up on each other
// have a cut link between them, whereas one that did not return the favour was late, so among equals that
// one goes, and after it the higher.
func settleConflicts(voters set, voteOf func(rank int) *ballot) (losers []int) {
	type standing struct{ newcomer, blamed, cut, conflicts int }
	standings := map[int]*standing{}
	// count adds a conflict with other to the standing of a rank, or takes it away.
	count := func(rank, other, sign int) {
		ours, theirs := voteOf(rank), voteOf(other)
		s := standings[rank]
		if s == nil {
			s = &standing{}
			standings[rank] = s
		}
		if ours.newcomer {
			s.newcomer = 1
		}
		wasDropped, hasDropped := ours.droppedBy.has(other), theirs.droppedBy.has(rank)
		if wasDropped || !hasDropped {
			s.blamed += sign
		}
		if wasDropped == hasDropped {
			s.cut += sign
		}
		if s.conflicts += sign; s.conflicts == 0 {
			delete(standings, rank)
		}
	}
	for rank := range voters.all() {
		for other := range voters.without(voteOf(rank).ranks) {
			if !voteOf(other).ranks.has(rank) {
				count(rank, other, 1)
			}
		}
	}
	for len(standings) > 0 {
		loser := slices.MaxFunc(slices.Collect(maps.Keys(standings)), func(a, b int) int {
			x, y := standings[a], standings[b]
			return cmp.Or(x.newcomer-y.newcomer, x.blamed-y.blamed, y.cut-x.cut, a-b)
		})
		delete(standings, loser)
		losers = append(losers, loser)
		for other := range voters.without(voteOf(loser).ranks) {
			if standings[other] != nil && !voteOf(other).ranks.has(loser) {
				count(other, loser, -1)
			}
		}
	}
	return losers
}

// survivors returns who goes on after a unanimous round. That is the voters, unless every one of them has been
// dropped by ranks that take no part, and those are at least as many. Fewer may well have exited.
func survivors(voters set, voteOf func(rank int) *ballot) set {
	rivals := make(set, len(voters))
	for rank := range voters.all() {
		dropped := false
		for rival := range voteOf(rank).droppedBy.without(voters) {
			rivals.add(rival)
			dropped = true
		}
		if !dropped {
			return voters
		}
	}
	if rivals.count() < voters.count() {
		return voters
	}
	return rivals
}
