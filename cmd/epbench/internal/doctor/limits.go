package doctor

import (
	"fmt"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/internal/hostmem"
)

const raiseLockedMemory = "ulimit -l unlimited; for Docker --ulimit memlock=-1, for systemd and slurmd LimitMEMLOCK=infinity, and for Kubernetes the capability IPC_LOCK"

// registered returns the host memory that a rank's group registers: its window, and an inbox for each peer that sends to it.
func (e *evidence) registered(f *Facts) int {
	senders := f.Plan.Ranks - 1
	if f.Plan.mayMap() {
		senders = max(0, f.Plan.Ranks-e.sharing(f, func(*Facts) bool { return true }))
	}
	return f.Plan.Group.Window + senders*f.Plan.Group.Inbox
}

func checkLockedMemory(e *evidence, f *Facts) findings {
	rdma, need := f.Plan.mayPut() && (f.hasRDMALane() || f.hasActivePort()), e.registered(f)
	switch {
	case !rdma && f.Plan.Device != harness.CUDA:
		return passed("nothing is locked, since neither an RDMA NIC nor a GPU is used")
	case f.Locked == nil:
		return unchecked("the limit cannot be read")
	case f.Locked.Limit == unlimited:
		return passed("there is no limit")
	case f.Locked.Exempt:
		return passed("CAP_IPC_LOCK lifts the limit")
	case f.Locked.Limit >= need:
		return passed("the limit of %s has room for the %s that a group registers", hostmem.Size(f.Locked.Limit), hostmem.Size(need))
	case rdma:
		return failure(raiseLockedMemory, "the limit is %s, but an RDMA NIC locks all that a group registers, up to %s",
			hostmem.Size(f.Locked.Limit), hostmem.Size(need))
	}
	return warning(raiseLockedMemory, "the limit is %s and a group may pin %s for its GPU, which fails if the driver counts it",
		hostmem.Size(f.Locked.Limit), hostmem.Size(need))
}

// segmentsOfRank is about how many System V segments a rank has for each worker and for one group.
const segmentsOfRank = 8

func checkSystemV(e *evidence, f *Facts) (found findings) {
	switch {
	case f.Plan.Transport == "tcp":
		return passed("transport tcp shares no memory")
	case f.SystemV == nil:
		return unchecked("the limits in /proc/sys/kernel cannot be read")
	}
	const fallback = ", so windows go to /dev/shm, which is slow to open, or cannot be shared"
	ranks := e.sharing(f, func(other *Facts) bool { return other.SystemV != nil && other.SystemV.Namespace == f.SystemV.Namespace })
	window, bytes, segments := f.Plan.Group.Window, ranks*e.registered(f), ranks*segmentsOfRank*f.Plan.Workers
	if f.SystemV.SegmentBytes < window {
		found = found.add(Warning, fmt.Sprintf("sysctl kernel.shmmax=%d, or more", window),
			"a segment may have %s, but a window has %s"+fallback, hostmem.Size(f.SystemV.SegmentBytes), hostmem.Size(window))
	}
	if f.SystemV.FreeBytes < bytes {
		found = found.add(Warning, "raise the sysctl kernel.shmall, which counts pages, or remove unused segments with ipcrm",
			"kernel.shmall leaves less than the %s of %s"+fallback, hostmem.Size(bytes), bench.Count(ranks, "rank"))
	}
	if f.SystemV.FreeSegments < segments {
		found = found.add(Warning, "raise the sysctl kernel.shmmni, or remove unused segments with ipcrm",
			"kernel.shmmni leaves fewer than the %d segments of %s"+fallback, segments, bench.Count(ranks, "rank"))
	}
	return found.orPassed("the limits have room for the %s of %s", hostmem.Size(bytes), bench.Count(ranks, "rank"))
}
