package doctor

import (
	"cmp"
	"os"
	"path"
	"runtime/debug"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/epmesh/epmesh/channels/ucx"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/topology"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/limits"
	"github.com/epmesh/epmesh/internal/sysfs"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

// Facts is what one rank knows of itself and its host. A nil pointer is something that could not be read.
type Facts struct {
	Rank    int
	Host    string // its name, which containers on one machine need not share
	Machine string // the same for all processes under one kernel
	Version string // epbench's
	Plan    plan

	Locked      *lockedMemory
	Descriptors *descriptors
	Shared      sharedMemory
	CPUs        []int // the affinity mask, before epbench binds the rank
	Quotas      []quota

	Ports     []port
	UCX       ucx.Info
	UCXError  string
	Variables map[string]string // those of UCX and CUDA
	GPU       gpu
}

// plan is how the rank is to run.
type plan struct {
	Ranks, LocalRanks          int
	Device, Window, Transport  string
	NetDevices                 string
	Workers, Channels, Threads int
	Group                      ep.Size
	Ways                       []string
}

// onGPU is true on the simulator too.
func (p plan) onGPU() bool { return p.Device != harness.CPU }

// mayMap and mayPut report whether the transport allows shared memory, and RDMA.
func (p plan) mayMap() bool { return p.Transport == "auto" || p.Transport == "shm" }
func (p plan) mayPut() bool { return p.Transport == "auto" || p.Transport == "rma" }

type descriptors struct{ Limit, Open int }

// sharedMemory has the room of each kind, and what tells which ranks of a machine share it.
type sharedMemory struct {
	SystemV      limits.SystemV
	Ample        bool // whether its limits are such that the transport leaves POSIX out
	IPCNamespace string
	POSIX        limits.POSIX
	FileSystem   uint64
}

// port is one port of an RDMA NIC.
type port struct {
	Name   string // as UCX names it
	Active bool
}

type gpu struct {
	UUID    string   // of the rank's own, once it has connected
	Visible []string // the UUIDs of all that CUDA shows it
	CUDA    int      // the driver's version, as 1000*major + 10*minor
	Error   string   // why CUDA shows none
	Cards   int      // that NVML lists
	Driver  string   // NVML's version of the driver

	PeerMemory bool  // whether a peermem module is loaded
	DMABuf     *bool // whether the kernel and the driver can export a dma-buf
}

// gather is the one place that looks at the host.
func gather(setup harness.Setup, spec Spec) Facts {
	sys := kernelFiles{os.DirFS("/")}
	f := Facts{
		Rank: setup.Identity.Rank, CPUs: topology.Local().CPUs, Variables: variables(os.Environ()),
		Shared: gatherShared(sys), Quotas: sys.quotas(), GPU: gatherGPU(sys),
		Plan: plan{
			Ranks: setup.Ranks, LocalRanks: setup.LocalRanks(), Device: setup.Device, Window: setup.Window, Transport: setup.Transport,
			NetDevices: setup.NetDevices, Workers: setup.Workers, Channels: setup.Channels, Threads: setup.Threads, Group: spec.Group, Ways: spec.Ways,
		},
	}
	f.Host, _ = os.Hostname()
	f.Machine = cmp.Or(sys.text("proc/sys/kernel/random/boot_id"), f.Host)
	if build, ok := debug.ReadBuildInfo(); ok {
		f.Version = build.Main.Version
	}
	if limit, ok := softLimit(unix.RLIMIT_MEMLOCK); ok {
		f.Locked = &lockedMemory{Limit: limit, Exempt: limits.ReadLocked().Limit > limit}
	}
	open, err := os.ReadDir("/proc/self/fd")
	if limit, ok := softLimit(unix.RLIMIT_NOFILE); ok && err == nil {
		f.Descriptors = &descriptors{Limit: limit, Open: len(open)}
	}
	for _, nic := range sysfs.Local().RDMAPorts() {
		f.Ports = append(f.Ports, port{nic.Name, nic.Up})
	}
	if f.UCX, err = ucx.Describe(); err != nil {
		f.UCXError = err.Error()
	}
	return f
}

func softLimit(resource int) (int, bool) {
	var limit unix.Rlimit
	err := unix.Getrlimit(resource, &limit)
	return int(min(limit.Cur, unlimited)), err == nil
}

func variables(environment []string) map[string]string {
	found := map[string]string{}
	for _, entry := range environment {
		name, value, _ := strings.Cut(entry, "=")
		if value != "" && (strings.HasPrefix(name, "UCX_") || name == moduleLoading) {
			found[name] = value
		}
	}
	return found
}

func gatherShared(sys kernelFiles) sharedMemory {
	s := sharedMemory{SystemV: limits.ReadSystemV(), POSIX: limits.ReadPOSIX()}
	s.Ample, s.FileSystem = s.SystemV.Ample(), sys.identify(path.Clean("./" + s.POSIX.Dir))[0]
	s.IPCNamespace, _ = os.Readlink("/proc/self/ns/ipc")
	return s
}

func gatherGPU(sys kernelFiles) gpu {
	host := harness.Topology()
	g := gpu{Cards: len(host.GPUs), Driver: host.Driver, PeerMemory: sys.hasPeerMemory(), DMABuf: sys.hasDMABuf()}
	driver, err := launcher.Load(device.Key{})
	if err != nil {
		g.Error = err.Error()
		return g
	}
	g.CUDA = driver.Version()
	for ordinal := range driver.Count() {
		if d, err := driver.Device(ordinal); err == nil {
			g.Visible = append(g.Visible, d.UUID)
		}
	}
	return g
}

// hasLane reports whether UCX has a transport whose name begins with one of the prefixes.
func (f *Facts) hasLane(prefixes ...string) bool {
	return slices.ContainsFunc(f.UCX.Transports, func(name string) bool {
		return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
	})
}

func (f *Facts) hasRDMALane() bool { return f.hasLane("rc_", "dc_", "srd/") }

func (f *Facts) hasActivePort() bool {
	return slices.ContainsFunc(f.Ports, func(p port) bool { return p.Active })
}

func hostNames(ranks []Facts) []string {
	names := make([]string, len(ranks))
	for i := range ranks {
		names[i] = ranks[i].Host
	}
	return distinct(names)
}
