package doctor

import (
	"cmp"
	"slices"
	"strings"
)

// Pair is what was measured between two ranks. Each array has the lower rank's entry first.
type Pair struct {
	Ranks   [2]int    `json:"ranks"`
	Ways    [2]string `json:"ways"` // by which each one's rows reach the other
	Reasons [2]string `json:"reasons"`
	// GBps is the rows that go each way in a step over its time. It is left out on the simulator.
	GBps     float64 `json:"gb_per_s,omitempty"`
	SameHost bool    `json:"same_host"`
	// Loopback says that the rows were sent, but within one host, so that GBps is not a network's.
	Loopback bool `json:"loopback"`
	// Verified says that the rows of both came back as they went.
	Verified bool `json:"verified"`
}

// Way names the pair's way, or both if they differ.
func (p Pair) Way() string { return both(p.Ways, " and ") }

// Reason gives the reason for the pair's way, or both if they differ.
func (p Pair) Reason() string { return both(p.Reasons, "; ") }

func both(texts [2]string, between string) string {
	slices.Sort(texts[:])
	return strings.Join(slices.Compact(texts[:]), between)
}

// half is one rank's side of a pair.
type half struct {
	Rank, Peer  int
	Way, Reason string
	GBps        float64
	Verified    bool
}

// joinHalves returns the pairs in order, given both halves of each and the facts of all ranks.
func joinHalves(halves []half, ranks []Facts) (pairs []Pair) {
	byRanks := map[[2]int]half{}
	for _, h := range halves {
		byRanks[[2]int{h.Rank, h.Peer}] = h
	}
	for _, a := range halves {
		if a.Rank > a.Peer {
			continue
		}
		b, sameHost := byRanks[[2]int{a.Peer, a.Rank}], ranks[a.Rank].Machine == ranks[a.Peer].Machine
		pairs = append(pairs, Pair{
			Ranks: [2]int{a.Rank, a.Peer}, Ways: [2]string{a.Way, b.Way}, Reasons: [2]string{a.Reason, b.Reason},
			GBps: min(a.GBps, b.GBps), SameHost: sameHost, Loopback: sameHost && (isSent(a.Way) || isSent(b.Way)), Verified: a.Verified && b.Verified,
		})
	}
	slices.SortFunc(pairs, byRanksInOrder)
	return pairs
}

func byRanksInOrder(a, b Pair) int {
	return cmp.Or(cmp.Compare(a.Ranks[0], b.Ranks[0]), cmp.Compare(a.Ranks[1], b.Ranks[1]))
}

// isSent reports whether rows take the channels on a way, rather than being read in place.
func isSent(way string) bool { return strings.HasPrefix(way, "tcp") || strings.HasPrefix(way, "rma") }

// keepFaster updates pairs, which are in order, with second measurements of some.
func keepFaster(pairs, again []Pair) {
	for _, second := range again {
		if i, found := slices.BinarySearchFunc(pairs, second, byRanksInOrder); found {
			pairs[i].GBps, pairs[i].Verified = max(pairs[i].GBps, second.GBps), pairs[i].Verified && second.Verified
		}
	}
}

// round is pairs that have no rank in common, and so can be measured at once.
type round [][2]int

// partner returns the rank's partner in the round, or -1.
func (r round) partner(rank int) int {
	for _, pair := range r {
		if i := slices.Index(pair[:], rank); i >= 0 {
			return pair[1-i]
		}
	}
	return -1
}

// allRounds returns every pair of the ranks once, in the fewest rounds. It is the circle method: an odd number of
// ranks pair up by their sum, and the one that is left over meets the last rank, if there is one more.
func allRounds(ranks int) (rounds []round) {
	if ranks < 2 {
		return nil
	}
	circle := (ranks - 1) | 1
	for sum := range circle {
		var r round
		for a := range circle {
			b := (sum - a + circle) % circle
			if b == a {
				b = circle
			}
			if a < b && b < ranks {
				r = append(r, [2]int{a, b})
			}
		}
		rounds = append(rounds, r)
	}
	return rounds
}

// roundsOf puts each pair in the first round that has neither of its ranks.
func roundsOf(pairs []Pair) (rounds []round) {
	busy := map[[2]int]bool{} // by round and rank
	for _, p := range pairs {
		i := 0
		for busy[[2]int{i, p.Ranks[0]}] || busy[[2]int{i, p.Ranks[1]}] {
			i++
		}
		if i == len(rounds) {
			rounds = append(rounds, nil)
		}
		rounds[i], busy[[2]int{i, p.Ranks[0]}], busy[[2]int{i, p.Ranks[1]}] = append(rounds[i], p.Ranks), true, true
	}
	return rounds
}
