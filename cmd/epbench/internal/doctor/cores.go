package doctor

import (
	"fmt"
	"slices"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
)

// busyThreads counts the threads that spin or work during a step. Whoever waits drives the first worker: the
// caller on the CPU, and on a GPU the proxy, beside which the caller enqueues. On shm the other workers are idle.
func (p plan) busyThreads() int {
	workers := p.Workers
	if p.Transport == "shm" {
		workers = 1
	}
	if p.onGPU() {
		return 1 + workers
	}
	return max(p.Threads, workers)
}

func busyThreads(ranks []*Facts) (threads int) {
	for _, f := range ranks {
		threads += f.Plan.busyThreads()
	}
	return threads
}

func checkCores(e *evidence, f *Facts) (found findings) {
	if len(f.CPUs) == 0 {
		return unchecked("the affinity mask cannot be read")
	}
	const remedy = "give each rank %s (srun --cpus-per-task, mpirun --map-by slot:PE=N, taskset), or start fewer ranks or workers"
	each := bench.Count(f.Plan.busyThreads(), "core")
	// A rank that may also run elsewhere takes nothing from these cores that it must have.
	confined := e.neighbours(f, func(other *Facts) bool {
		return len(other.CPUs) > 0 && !slices.ContainsFunc(other.CPUs, func(cpu int) bool {
			_, shared := slices.BinarySearch(f.CPUs, cpu)
			return !shared
		})
	})
	if threads := busyThreads(confined); threads > len(f.CPUs) {
		found = found.add(Warning, fmt.Sprintf(remedy, each), "%d busy threads of %s are confined to %s, so steps wait for a turn on one",
			threads, bench.Count(len(confined), "rank"), bench.Count(len(f.CPUs), "core"))
	}
	for _, q := range f.Quotas {
		under := e.neighbours(f, func(other *Facts) bool { return slices.Contains(other.Quotas, q) })
		if threads := busyThreads(under); float64(threads) > q.Cores {
			found = found.add(Warning, "raise the CPU limit of the container or job to "+each+" for each rank, or remove it",
				"a control group allows %.4g cores' time to %s of %s, so it stops them for part of each period",
				q.Cores, bench.Count(threads, "busy thread"), bench.Count(len(under), "rank"))
		}
	}
	if len(found) == 0 && !e.complete() {
		return unchecked("this rank has its %s, but others on the host may share them", each)
	}
	return found.orPassed("each rank has the %s that it keeps busy", each)
}
