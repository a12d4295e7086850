package balance

import (
	"cmp"
	"slices"
)

// Replan makes a fresh placement, or changes the current one as little as it can. See ep.Replan.
func Replan(r Request) ([][]int, error) {
	p, err := newProblem(r)
	switch {
	case err != nil:
		return nil, err
	case len(r.Current) == 0:
		return p.fresh().placement(), nil
	case r.Rebalance:
		return p.rebalance().placement(), nil
	}
	return p.follow().placement(), nil
}

// fresh plans without regard to the current placement.
func (p *problem) fresh() *assignment {
	replicas := p.withSpares(slices.Repeat([]int{p.least}, len(p.tokens)))
	a := newAssignment(p, ceilDiv(p.slots, len(p.ranks)), replicas, nil)
	a.fill()
	a.separate(false)
	a.level(0)
	for a.separate(false) {
		a.level(0)
	}
	return a
}

// withSpares adds to the experts' numbers of replicas until all slots are used.
func (p *problem) withSpares(replicas []int) []int {
	shares := make([]share, len(replicas))
	for expert, count := range replicas {
		shares[expert] = share{expert: expert, replicas: count, count: p.tokens[expert]}
	}
	for _, s := range addSpares(shares, len(p.ranks), p.slots-sum(replicas)) {
		replicas[s.expert] = s.replicas
	}
	return replicas
}

// rebalance brings the busiest rank within 1.05 of a fresh plan's. Each spare replica that passes
// to another expert costs a move but may save several, so it tries passing 0, 1, 2, 4 and so on of
// those that the fresh plan gives to other experts, and keeps the result with the fewest moves.
// If no try gets there, the result is the fresh plan.
func (p *problem) rebalance() *assignment {
	fresh := p.fresh()
	busiest := fresh.load[fresh.busiest()]
	// The goal is a little under 1.05, because the loads of replicas are rounded.
	goal := busiest + busiest/10_000*499

	surviving := p.survivingReplicas()
	gains, losses := p.differences(surviving, fresh.replicas)
	optional := min(len(gains), len(losses))
	var best *assignment
	var fewest int
	for passed := 0; best == nil || passed < fewest; passed = min(max(2*passed, 1), optional) {
		replicas := slices.Clone(surviving)
		for _, expert := range gains[:len(gains)-optional+passed] {
			replicas[expert]++
		}
		for _, expert := range losses[:len(losses)-optional+passed] {
			replicas[expert]--
		}
		if a := p.adjust(replicas, fresh.limit, goal); a != nil && (best == nil || a.moves() < fewest) {
			best, fewest = a, a.moves()
		}
		if passed == optional {
			break
		}
	}
	if best == nil {
		return fresh
	}
	return best
}

// differences lists an expert once for each replica that it gains or loses between two counts.
// The gains of the busiest replicas are first, and the losses that leave the least busy ones.
func (p *problem) differences(from, to []int) (gains, losses []int) {
	var up, down []share
	for expert, tokens := range p.tokens {
		for n := from[expert]; n < to[expert]; n++ {
			up = append(up, share{expert: expert, replicas: n, count: tokens})
		}
		for n := to[expert]; n < from[expert]; n++ {
			down = append(down, share{expert: expert, replicas: n, count: tokens})
		}
	}
	slices.SortFunc(up, heavierFirst)
	slices.SortFunc(down, func(x, y share) int { return heavierFirst(y, x) })
	for _, s := range up {
		gains = append(gains, s.expert)
	}
	for _, s := range down {
		losses = append(losses, s.expert)
	}
	return gains, losses
}

// adjust changes the current placement to one with these numbers of replicas and no rank's load
// above the goal. It returns nil if it finds none.
func (p *problem) adjust(replicas []int, limit int, goal int64) *assignment {
	for expert, count := range replicas {
		if p.tokens[expert]/int64(count) > goal {
			return nil
		}
	}
	a := newAssignment(p, limit, replicas, p.before)
	for expert, count := range replicas {
		for len(a.holders[expert]) > count {
			a.remove(expert, a.worstHolder(expert))
		}
	}
	a.shed()
	a.fill()
	a.separate(false)
	for a.level(goal) {
		if !a.separate(false) {
			return a
		}
	}
	return nil
}

// worstHolder returns the rank that an expert can best do without: one that is over the limit,
// or else one that shares a host, and among those the busiest.
func (a *assignment) worstHolder(expert int) int {
	a.mark(expert)
	return slices.MaxFunc(a.holders[expert], func(x, y int) int {
		return cmp.Or(max(len(a.held[x]), a.limit)-max(len(a.held[y]), a.limit),
			a.onHost[a.host[x]]-a.onHost[a.host[y]], a.lighterRank(x, y))
	})
}
