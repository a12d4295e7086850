package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
)

// unmeasured says how many pairs were left out, if any were.
func (e *evidence) unmeasured() findings {
	ranks := e.Ranks[0].Plan.Ranks
	switch all := ranks * (ranks - 1) / 2; {
	case all == 0:
		return unchecked("there is only one rank")
	case len(e.Pairs) == all:
		return nil
	case len(e.Pairs) == 0:
		return unchecked("no pair was measured")
	default:
		return findings{}.add(Unchecked, "raise --duration", "time was up after %d of the %d pairs", len(e.Pairs), all)
	}
}

func checkWays(e *evidence) findings {
	var found findings
	for _, p := range e.Pairs {
		for side, rank := range p.Ranks {
			from, to := &e.Ranks[rank], &e.Ranks[p.Ranks[1-side]]
			way, reason := p.Ways[side], p.Reasons[side]
			switch where, remedy := betterWay(way, from, to); {
			case len(from.Plan.Ways) > 0 && !slices.Contains(from.Plan.Ways, way):
				found = found.add(Failure, cmp.Or(remedy, "add it to --ways, or change --transport or --window"),
					"rows take %s, which is not in --ways: %s", way, reason).about(rank)
			case strings.HasPrefix(way, "rma") && strings.Contains(reason, "active messages"):
				found = found.add(Warning, "do as the reason says; docs/rdma.md has the causes",
					"rows take %s without native puts, so the receiver's CPU copies them: %s", way, reason).about(rank)
			case remedy != "":
				found = found.add(Warning, remedy, "rows take %s %s: %s", way, where, reason).about(rank)
			}
		}
	}
	return append(found, e.unmeasured()...).orPassed("no pair takes a slower way than its hosts and the flags allow")
}

// betterWay returns how to get a faster way from one rank to another, or nothing if there is none or a flag forbids it.
func betterWay(way string, from, to *Facts) (where, remedy string) {
	sameHost, staged := from.Machine == to.Machine, strings.HasSuffix(way, "-staged")
	switch {
	case sameHost && isSent(way) && from.Plan.Transport == "auto":
		return "within a host", "give a host's ranks the same IPC and network namespaces, as one container does, and keep sysv in UCX_TLS"
	case sameHost && !isSent(way) && way != "device" && from.Plan.onGPU() && to.Plan.onGPU() && from.Plan.Window != "host":
		return "between the GPUs of a host", "let the ranks see each other's GPUs, and check with nvidia-smi topo -p2p r that those can reach each other"
	case !sameHost && strings.HasPrefix(way, "tcp") && from.Plan.Transport == "auto" && from.hasActivePort() && to.hasActivePort():
		return "between hosts that have RDMA", "name an RDMA port in --net-devices, and check with ib_write_bw that the hosts reach each other on it"
	case !sameHost && strings.HasPrefix(way, "rma") && staged:
		return "between hosts", "set up GPUDirect RDMA: see the findings of the check gpudirect"
	}
	return "", ""
}

func checkRows(e *evidence) findings {
	var wrong []Pair
	for _, p := range e.Pairs {
		if !p.Verified {
			wrong = append(wrong, p)
		}
	}
	switch {
	case len(wrong) > 0:
		return failure("do not serve on these ranks: run epbench verify there with each --transport, and check the memory and the NICs for errors",
			"rows came back changed in %s", namePairs(wrong, func(p Pair) string { return p.Way() })).about(ranksOf(wrong)...)
	case len(e.Pairs) == 0:
		return e.unmeasured()
	}
	return passed("rows came back to the bit in %s", bench.Count(len(e.Pairs), "pair"))
}

func ranksOf(pairs []Pair) (ranks []int) {
	for _, p := range pairs {
		ranks = append(ranks, p.Ranks[:]...)
	}
	return ranks
}

func namePairs(pairs []Pair, detail func(Pair) string) string {
	names := make([]string, len(pairs))
	for i, p := range pairs {
		names[i] = fmt.Sprintf("%d and %d (%s)", p.Ranks[0], p.Ranks[1], detail(p))
	}
	return bench.Count(len(pairs), "pair") + ": ranks " + Some(names)
}

// Like sorts pairs into kinds that should be equally fast, each with its slowest pair first.
func Like(pairs []Pair) (kinds [][]Pair) {
	for _, p := range pairs {
		i := slices.IndexFunc(kinds, func(kind []Pair) bool { return kind[0].SameHost == p.SameHost && kind[0].Way() == p.Way() })
		if i < 0 {
			i, kinds = len(kinds), append(kinds, nil)
		}
		kinds[i] = append(kinds[i], p)
	}
	for _, kind := range kinds {
		slices.SortStableFunc(kind, func(a, b Pair) int { return cmp.Compare(a.GBps, b.GBps) })
	}
	return kinds
}

// comparableKinds returns the kinds that have several pairs, of those whose ranks did not wait for a core or a GPU.
func (e *evidence) comparableKinds() [][]Pair {
	crowded := make([]bool, len(e.Ranks))
	for rank := range e.Ranks {
		f := &e.Ranks[rank]
		crowded[rank] = len(e.onSameGPU(f)) > 0 || checkCores(e, f)[0].Severity == Warning
	}
	fair := slices.DeleteFunc(slices.Clone(e.Pairs), func(p Pair) bool { return p.GBps == 0 || crowded[p.Ranks[0]] || crowded[p.Ranks[1]] })
	return slices.DeleteFunc(Like(fair), func(kind []Pair) bool { return len(kind) < 2 })
}

// slowIn returns the pairs of a kind that have less than half of its usual bandwidth. That is the upper quartile,
// since one bad rank of three or four is in half of the pairs or more.
func slowIn(kind []Pair) (slow []Pair, usual float64) {
	usual = kind[len(kind)*3/4].GBps
	return kind[:slices.IndexFunc(kind, func(p Pair) bool { return p.GBps >= usual/2 })], usual
}

func (e *evidence) slowPairs() (all []Pair) {
	for _, kind := range e.comparableKinds() {
		slow, _ := slowIn(kind)
		all = append(all, slow...)
	}
	return all
}

func checkBandwidth(e *evidence) (found findings) {
	switch {
	case len(e.Pairs) == 0:
		return e.unmeasured()
	case e.simulated():
		return unchecked("the simulator's times say nothing of a GPU")
	}
	compared := 0
	for _, kind := range e.comparableKinds() {
		compared += len(kind)
		if slow, usual := slowIn(kind); len(slow) > 0 {
			found = found.add(Warning, "check the link's rate and error counters, the PCIe width and the NUMA node of the ranks that recur here, and what else runs beside them",
				"%s usually gives %.3g GB/s, but less than half of that in %s", kind[0].Way(), usual,
				namePairs(slow, func(p Pair) string { return fmt.Sprintf("%.3g", p.GBps) })).about(ranksOf(slow)...)
		}
	}
	if compared > 0 {
		found = found.orPassed("none of %d pairs has less than half the bandwidth of its like", compared)
	}
	if left := len(e.Pairs) - compared; left > 0 {
		found = found.add(Unchecked, "", "%s could not be judged, for want of a like pair or because ranks share a core or a GPU", bench.Count(left, "pair"))
	}
	return found
}
