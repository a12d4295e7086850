package balance

import "slices"

// missing lists the experts that lack replicas, heaviest first.
func (a *assignment) missing() []int {
	experts := slices.DeleteFunc(upTo(len(a.tokens)), func(e int) bool { return len(a.holders[e]) >= a.replicas[e] })
	slices.SortFunc(experts, func(x, y int) int { return a.lighterExpert(y, x) })
	return experts
}

// lightest returns the least loaded rank that lacks the expert and is accepted, or nothing.
// One on a host without the expert goes before the others.
func (a *assignment) lightest(expert int, accept func(rank int) bool) int {
	everywhere, found := a.mark(expert) == a.hosts, nothing
	for _, rank := range a.order {
		best := everywhere || a.onHost[a.host[rank]] == 0
		if a.onRank[rank] || !best && found != nothing || !accept(rank) {
			continue
		}
		if best {
			return rank
		}
		found = rank
	}
	return found
}

// fill places the missing replicas, for which there must be enough room in all. A rank with room
// then holds fewer experts than a full one, so it can take one of them, and the search cannot fail.
func (a *assignment) fill() {
	for _, expert := range a.missing() {
		for len(a.holders[expert]) < a.replicas[expert] {
			rank := a.lightest(expert, a.hasRoom)
			if rank == nothing {
				rank = a.newSearch(a.hasRoom).makeRoom(expert)
			}
			a.add(expert, rank)
		}
	}
}

// search looks breadth first for a chain of moves that frees a slot for an expert: an augmenting
// path, in the terms of matching. Ranks that a failed search has reached are not tried again.
type search struct {
	*assignment
	accept    func(rank int) bool // whether a chain may end on a rank
	apart     bool                // the expert must gain a host, and no other may lose one
	pinned    bool                // replicas stay on the ranks that have their weights
	unreached []int
	reached   []link
}

// link says that an expert could go to a rank, from the rank of an earlier link.
type link struct{ expert, rank, previous int }

func (a *assignment) newSearch(accept func(rank int) bool) *search {
	return &search{assignment: a, accept: accept, unreached: slices.Clone(a.order)}
}

func (s *search) reset() { s.unreached = append(s.unreached[:0], s.order...) }

// makeRoom makes the moves of a shortest chain, and returns the rank for the expert, or nothing.
// The rank at the far end of the chain may then be over the limit, if accept allowed that.
func (s *search) makeRoom(expert int) int {
	s.reached = s.reached[:0]
	s.mark(expert)
	found := s.reach(expert, nothing, func(to int) bool { return !s.apart || s.onHost[s.host[to]] == 0 })
	for i := 0; !found && i < len(s.reached) && len(s.unreached) > 0; i++ {
		found = s.extend(i)
	}
	if !found {
		return nothing
	}
	last := s.reached[len(s.reached)-1]
	for ; last.previous != nothing; last = s.reached[last.previous] {
		s.move(last.expert, s.reached[last.previous].rank, last.rank)
	}
	s.reset()
	return last.rank
}

// extend tries the experts on the rank of a link. Those that would be better off on another host go first.
func (s *search) extend(previous int) bool {
	from := s.reached[previous].rank
	for _, crowded := range []bool{true, false} {
		for _, expert := range s.held[from] {
			if s.pinned && s.heldBefore(expert, from) {
				continue
			}
			s.mark(expert)
			if s.sharesHost(from) == crowded && s.reach(expert, previous, func(to int) bool { return !s.apart || s.keepsHosts(from, to) }) {
				return true
			}
		}
	}
	return false
}

// reach adds a link for each rank that may take the marked expert, and stops at one that ends the chain.
func (s *search) reach(expert, previous int, allowed func(to int) bool) bool {
	left := s.unreached[:0]
	for _, rank := range s.unreached {
		if s.onRank[rank] || !allowed(rank) {
			left = append(left, rank)
			continue
		}
		s.reached = append(s.reached, link{expert, rank, previous})
		if s.accept(rank) {
			return true
		}
	}
	s.unreached = left
	return false
}

// separate moves replicas that share a host to hosts that lack their expert, as far as there is
// room, and reports whether any moved. If pinned, it moves only those that have moved already.
func (a *assignment) separate(pinned bool) (changed bool) {
	s := a.newSearch(a.hasRoom)
	s.apart, s.pinned = true, pinned
	for again := true; again; {
		again = false
		for rank := range a.held {
			if s.separateRank(rank) {
				again, changed = true, true
			}
		}
	}
	return changed
}

func (s *search) separateRank(rank int) (changed bool) {
	for _, expert := range slices.Clone(s.held[rank]) {
		if s.mark(expert) == s.hosts || !s.onRank[rank] || !s.sharesHost(rank) || s.pinned && s.heldBefore(expert, rank) {
			continue
		}
		// The rank now has room, so a search that failed there could succeed.
		s.remove(expert, rank)
		if !slices.Contains(s.unreached, rank) {
			s.reset()
		}
		to := s.makeRoom(expert)
		if to == nothing {
			s.add(expert, rank)
			continue
		}
		s.add(expert, to)
		changed = true
	}
	return changed
}
