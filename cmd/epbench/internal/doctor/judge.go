package doctor

import (
	"slices"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
)

// evidence is all that the checks may look at.
type evidence struct {
	Ranks  []Facts // in order: all of the job's, or if they did not connect, those of this process
	Pairs  []Pair  // that were measured, in order
	Broken string  // why the ranks did not connect or finish
}

type check func(*evidence) findings

// checks is in the order of the report. Their names are part of its JSON.
var checks = []struct {
	name  string
	judge check
}{
	{"connection", checkConnection},
	{"locked-memory", eachRank(checkLockedMemory)},
	{"system-v", eachRank(checkSystemV)},
	{"dev-shm", eachRank(checkDevShm)},
	{"descriptors", eachRank(checkDescriptors)},
	{"cores", eachRank(checkCores)},
	{"gpus", eachRank(checkGPUs)},
	{"rdma", eachRank(checkRDMA)},
	{"gpudirect", eachRank(checkGPUDirect)},
	{"module-loading", eachRank(checkModuleLoading)},
	{"ucx-settings", eachRank(checkUCXSettings)},
	{"ranks-alike", checkAlike},
	{"ways", checkWays},
	{"rows", checkRows},
	{"bandwidth", checkBandwidth},
}

func eachRank(judge func(*evidence, *Facts) findings) check {
	return func(e *evidence) (all findings) {
		for i := range e.Ranks {
			for _, f := range judge(e, &e.Ranks[i]) {
				all = append(all, f).about(e.Ranks[i].Rank)
			}
		}
		return all
	}
}

// judge makes every check. A finding that names no ranks is about all.
func (e *evidence) judge() []Finding {
	var all []Finding
	var ranks []int
	hosts := map[int]string{}
	for _, f := range e.Ranks {
		ranks, hosts[f.Rank] = append(ranks, f.Rank), f.Host
	}
	if len(ranks) == 0 {
		return nil
	}
	for _, c := range checks {
		for _, f := range c.judge(e) {
			if f.Check = c.name; f.Ranks == nil {
				f.Ranks = ranks
			}
			all = append(all, f)
		}
	}
	all = merge(all)
	for i := range all {
		for _, rank := range all[i].Ranks {
			all[i].Hosts = append(all[i].Hosts, hosts[rank])
		}
		all[i].Hosts = distinct(all[i].Hosts)
	}
	return all
}

// complete reports whether there are facts for every rank of the job.
func (e *evidence) complete() bool { return len(e.Ranks) == e.Ranks[0].Plan.Ranks }

// neighbours returns the ranks on f's machine, f's own included, for which keep is true.
func (e *evidence) neighbours(f *Facts, keep func(*Facts) bool) (found []*Facts) {
	for i := range e.Ranks {
		if other := &e.Ranks[i]; other.Machine == f.Machine && keep(other) {
			found = append(found, other)
		}
	}
	return found
}

// sharing counts the ranks that share something with f. Without their facts, it takes the launcher's word
// for how many are on the host.
func (e *evidence) sharing(f *Facts, shares func(*Facts) bool) int {
	if !e.complete() {
		return max(f.Plan.LocalRanks, 1)
	}
	return len(e.neighbours(f, shares))
}

func (e *evidence) simulated() bool {
	return slices.ContainsFunc(e.Ranks, func(f Facts) bool { return f.Plan.Device == harness.Simulator })
}

func checkConnection(e *evidence) findings {
	if e.Broken != "" {
		return failure("mend any other failure first; then start every rank within --timeout of the others, with the same flags, secret "+
			"and UCX, on --net-devices that reach each other; --verbose shows UCX's messages", "%s", e.Broken)
	}
	if len(e.Ranks) == 1 {
		return unchecked("there is only one rank")
	}
	return passed("all %d ranks connected", len(e.Ranks))
}

// notes returns what a reader of the pairs' figures must know.
func (e *evidence) notes() []string {
	notes := []string{}
	switch {
	case e.simulated():
		notes = append(notes, "the kernels ran on the simulator, so no pair was timed, and the findings say nothing of a GPU")
	case slices.ContainsFunc(e.Pairs, func(p Pair) bool { return p.Loopback }):
		notes = append(notes, "pairs that are marked loopback sent their rows within one host, which says little about a network")
	}
	return notes
}
