package doctor

import (
	"errors"
	"slices"
	"strings"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/internal/limits"
)

const raiseLockedMemory = "ulimit -l unlimited; for Docker --ulimit memlock=-1, for systemd and slurmd LimitMEMLOCK=infinity, and for Kubernetes the capability IPC_LOCK"

// senders counts the peers that cannot be expected to map a rank's window. It has an inbox for each.
func (e *evidence) senders(f *Facts) int {
	if !f.Plan.mayMap() {
		return f.Plan.Ranks - 1
	}
	return max(0, f.Plan.Ranks-e.sharing(f, func(*Facts) bool { return true }))
}

// registered returns the host memory that a rank's group registers.
func (e *evidence) registered(f *Facts) int {
	return f.Plan.Group.Window + e.senders(f)*f.Plan.Group.Inbox
}

func checkLockedMemory(e *evidence, f *Facts) findings {
	rdma, need := f.Plan.mayPut() && (f.hasRDMALane() || f.hasActivePort()), e.registered(f)
	if rdma {
		t := f.transport()
		t.RDMAPorts = max(1, min(t.RDMAPorts, t.Rails))
		need = t.Locked(need)
	}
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
		return passed("the limit of %s has room for the %s that a rank locks", hostmem.Size(f.Locked.Limit), hostmem.Size(need))
	case rdma:
		return failure(raiseLockedMemory, "the limit is %s, but an RDMA NIC locks UCX's buffers and all that a group registers, up to %s",
			hostmem.Size(f.Locked.Limit), hostmem.Size(need))
	}
	return warning(raiseLockedMemory, "the limit is %s and a group may pin %s for its GPU, which fails if the driver counts it",
		hostmem.Size(f.Locked.Limit), hostmem.Size(need))
}

// transport counts the network devices that UCX lists and the flag allows.
func (f *Facts) transport() limits.Transport {
	t := limits.Transport{Way: f.Plan.Transport, Workers: f.Plan.Workers, Channels: f.Plan.Channels}
	for _, device := range f.networkDevices() {
		named := f.Plan.NetDevices
		switch {
		case isList(named) && !slices.ContainsFunc(strings.Split(named, ","), func(name string) bool { return isNamed(device, name) }):
		case slices.ContainsFunc(f.Ports, func(p port) bool { return p.Name == device }):
			t.RDMAPorts++
		default:
			t.Interfaces++
		}
	}
	if f.Plan.Device == harness.CUDA && f.Plan.NetDevices == "" && f.Variables["UCX_NET_DEVICES"] == "" {
		t.RDMAPorts = min(t.RDMAPorts, 1) // the nearest
	}
	if isList(f.Plan.NetDevices) { // the channels spread over those that are named
		if t.Rails = t.RDMAPorts; t.Rails == 0 || t.Way == "tcp" {
			t.Rails = min(t.Interfaces, len(slices.DeleteFunc(strings.Split(f.Plan.NetDevices, ","), func(name string) bool { return name == "lo" })))
		}
	}
	return t
}

// sharedNeeds returns the shared memory that so many ranks like f take in order to start, and with a group each.
func (e *evidence) sharedNeeds(f *Facts, ranks int) (toStart, withGroups limits.Need) {
	toStart = f.transport().Queues(ranks)
	return toStart, limits.Need{
		Segments: toStart.Segments + ranks*(2+e.senders(f)), // the window, the small inboxes in one, and the large ones
		Largest:  max(toStart.Largest, f.Plan.Group.Window), Bytes: toStart.Bytes + ranks*e.registered(f),
	}
}

func (e *evidence) systemVNeeds(f *Facts) (toStart, withGroups limits.Need) {
	return e.sharedNeeds(f, e.sharing(f, func(other *Facts) bool { return other.Shared.IPCNamespace == f.Shared.IPCNamespace }))
}

// lacking returns a finding for an error of package limits, or none for nil.
func lacking(severity Severity, effect string, err error) findings {
	var lack limits.Shortage
	if !errors.As(err, &lack) {
		return nil
	}
	return findings{}.add(severity, lack.Remedy, "%s: %s", effect, lack.Figures)
}

const cannotStart = "the host's ranks cannot all start"

func checkSystemV(e *evidence, f *Facts) findings {
	switch {
	case f.UCXError != "":
		return unchecked("UCX did not start")
	case f.Plan.Transport == "tcp" || !f.hasLane("sysv/"):
		return passed("the transport does not use it")
	case f.Shared.SystemV.Unread:
		return unchecked("the limits in /proc/sys/kernel cannot be read")
	}
	toStart, withGroups := e.systemVNeeds(f)
	if err := f.Shared.SystemV.Check(toStart); err != nil {
		return lacking(Failure, cannotStart, err)
	}
	return lacking(Warning, "windows go to /dev/shm, which is slow to open, or cannot be shared", f.Shared.SystemV.Check(withGroups)).
		orPassed("the limits have room for the %s that the host's ranks take", hostmem.Size(withGroups.Bytes))
}

func checkDevShm(e *evidence, f *Facts) findings {
	switch {
	case f.UCXError != "":
		return unchecked("UCX did not start")
	case f.Plan.Transport == "tcp" || !f.hasLane("posix/") || f.hasLane("sysv/") && f.Shared.Ample:
		return passed("the transport does not use it")
	}
	need, withGroups := e.sharedNeeds(f, e.sharing(f, func(other *Facts) bool { return other.Shared.FileSystem == f.Shared.FileSystem }))
	if err := f.Shared.POSIX.Check(need); err != nil {
		return lacking(Failure, cannotStart, err)
	}
	if _, inSystemV := e.systemVNeeds(f); !f.hasLane("sysv/") || f.Shared.SystemV.Check(inSystemV) != nil {
		need = withGroups
	}
	severity := Warning // the ranks then send copies
	if f.Plan.Transport == "shm" {
		severity = Failure
	}
	return lacking(severity, "windows may not be shared", f.Shared.POSIX.Check(need)).
		orPassed("%s has room for the %s that the host's ranks take", f.Shared.POSIX.Dir, hostmem.Size(need.Bytes))
}

func checkDescriptors(_ *evidence, f *Facts) findings {
	if f.Descriptors == nil {
		return unchecked("the limit, or /proc/self/fd, cannot be read")
	}
	peers := bench.Count(f.Plan.Ranks-1, "peer")
	if need := f.Descriptors.Open + f.transport().Descriptors(f.Plan.Ranks-1); need > f.Descriptors.Limit {
		return failure("raise it with ulimit -n, docker run --ulimit nofile or LimitNOFILE, or lower --workers or --channels",
			"connecting to %s may take %d but the limit is %d", peers, need, f.Descriptors.Limit)
	}
	return passed("the limit of %d has room for %s", f.Descriptors.Limit, peers)
}
