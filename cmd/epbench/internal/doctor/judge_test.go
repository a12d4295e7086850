package doctor

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels/ucx"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/limits"
)

const mib = 1 << 20

// healthy is a job on two hosts with three GPUs each, of which every check passes.
func healthy() *evidence {
	e := &evidence{}
	for rank := range 6 {
		host := fmt.Sprint("node", rank/3)
		e.Ranks = append(e.Ranks, Facts{
			Rank: rank, Host: host, Machine: host, Version: "v1",
			Plan: plan{
				Ranks: 6, LocalRanks: 3, Device: "cuda", Window: "auto", Transport: "auto", Workers: 1, Channels: 1, Threads: 1,
				Group: ep.Size{Window: 100 * mib, Inbox: 10 * mib},
			},
			Locked: &lockedMemory{Limit: unlimited}, Descriptors: &descriptors{Limit: 1024, Open: 8},
			Shared: sharedMemory{
				SystemV: limits.SystemV{Limit: limits.Need{Segments: 4096, Largest: unlimited, Bytes: unlimited}}, Ample: true,
				POSIX: limits.POSIX{Dir: "/dev/shm", Size: 64 * mib, Free: 64 * mib},
			},
			CPUs:      []int{0, 1, 2, 3, 4, 5},
			Ports:     []port{{"mlx5_0:1", true}},
			UCX:       ucx.Info{Version: "1.19.0", CUDA: true, Transports: []string{"rc_mlx5/mlx5_0:1", "sysv/memory", "posix/memory", "tcp/eth0"}},
			Variables: map[string]string{moduleLoading: "EAGER"},
			GPU: gpu{
				UUID: fmt.Sprint(host, "/", rank%3), Visible: []string{host + "/0", host + "/1", host + "/2"}, CUDA: 12080, Cards: 3, Driver: "570.1", PeerMemory: true,
			},
		})
		for peer := rank + 1; peer < 6; peer++ {
			p := Pair{Ranks: [2]int{rank, peer}, Ways: [2]string{"rma-direct", "rma-direct"}, Reasons: [2]string{"why", "why"}, GBps: 40, Verified: true}
			if p.SameHost = rank/3 == peer/3; p.SameHost {
				p.Ways, p.GBps = [2]string{"device", "device"}, 200
			}
			e.Pairs = append(e.Pairs, p)
		}
	}
	return e
}

type change func(*evidence)

func onRanks(edit func(*Facts), ranks ...int) change {
	return func(e *evidence) {
		for _, rank := range ranks {
			edit(&e.Ranks[rank])
		}
	}
}

var everyRank = []int{0, 1, 2, 3, 4, 5}

func onAll(edit func(*Facts)) change { return onRanks(edit, everyRank...) }
func onOne(edit func(*Facts)) change { return onRanks(edit, 4) }

func onPairs(edit func(*Pair), pairs ...[2]int) change {
	return func(e *evidence) {
		for i := range e.Pairs {
			for _, ranks := range pairs {
				if e.Pairs[i].Ranks == ranks {
					edit(&e.Pairs[i])
				}
			}
		}
	}
}

func way(name string, a, b int) change {
	return onPairs(func(p *Pair) { p.Ways[0], p.Reasons[0] = name, "the import failed" }, [2]int{a, b})
}

func speed(gbps float64, pairs ...[2]int) change {
	return onPairs(func(p *Pair) { p.GBps = gbps }, pairs...)
}

func set(name, value string) func(*Facts) { return func(f *Facts) { f.Variables[name] = value } }
func lockable(bytes int) func(*Facts)     { return func(f *Facts) { f.Locked.Limit = bytes } }
func onCPU(f *Facts)                      { f.Plan.Device, f.GPU.UUID = "cpu", "" }
func withoutRDMA(f *Facts)                { f.Ports, f.UCX.Transports = nil, f.UCX.Transports[1:] }
func withoutPeerMemory(f *Facts)          { f.GPU.PeerMemory = false }
func cpus(list ...int) func(*Facts)       { return func(f *Facts) { f.CPUs = list } }
func transport(name string) change        { return onAll(func(f *Facts) { f.Plan.Transport = name }) }

func demand(ways ...string) change     { return onAll(func(f *Facts) { f.Plan.Ways = ways }) }
func withoutSystemV(f *Facts)          { f.UCX.Transports = []string{"posix/memory", "tcp/eth0"} }
func devShm(free int) func(*Facts)     { return func(f *Facts) { f.Shared.POSIX.Free = free } }
func openFiles(limit int) func(*Facts) { return func(f *Facts) { f.Descriptors.Limit = limit } }

func systemV(segments, largest, bytes int) func(*Facts) {
	return func(f *Facts) {
		f.Shared.SystemV.Limit, f.Shared.Ample = limits.Need{Segments: segments, Largest: largest, Bytes: bytes}, false
	}
}

func secondPort(f *Facts) {
	f.Ports, f.UCX.Transports = append(f.Ports, port{"mlx5_1:1", true}), append(f.UCX.Transports, "rc_mlx5/mlx5_1:1")
}

// descriptorsNeeded is what a healthy rank takes, with those that it has open.
var descriptorsNeeded = 8 + limits.Transport{Way: "auto", Workers: 1, Channels: 1, Interfaces: 1, RDMAPorts: 1}.Descriptors(5)

func inQuota(group uint64, cores float64) func(*Facts) {
	return func(f *Facts) { f.Quotas = append(f.Quotas, quota{[2]uint64{1, group}, cores}) }
}

// unconnectedRank leaves what rank 4 knows if it cannot connect.
func unconnectedRank(e *evidence) {
	e.Ranks, e.Pairs, e.Broken = e.Ranks[4:5], nil, "rank 0 did not come"
	e.Ranks[0].GPU.UUID = ""
}

func TestAHealthyJobPassesEveryCheckOnce(t *testing.T) {
	found := healthy().judge()
	require.Len(t, found, len(checks))
	for i, f := range found {
		assert.Equal(t, Finding{Check: checks[i].name, Severity: OK, Text: f.Text, Ranks: everyRank, Hosts: []string{"node0", "node1"}}, f)
	}
	assert.Empty(t, healthy().notes())
}

// verdict is the gravest finding of a check after some changes. Its ranks matter only if it is not OK.
type verdict struct {
	changes  []change
	severity Severity
	words    string
	ranks    []int
}

func after(changes ...change) verdict { return verdict{changes: changes} }

func (v verdict) is(severity Severity, words string, ranks ...int) verdict {
	return verdict{v.changes, severity, words, ranks}
}

var verdicts = map[string]map[string]verdict{
	"connection": {
		"broken": after(unconnectedRank).is(Failure, "rank 0 did not come", 4),
	},
	"locked-memory": {
		"a byte short of the pools, window and three inboxes": after(onOne(lockable(258*mib-1))).is(Failure, "up to 258 MiB", 4),
		"just enough":                after(onAll(lockable(258*mib))).is(OK, "258 MiB"),
		"rma has an inbox for all":   after(transport("rma"), onOne(lockable(258*mib))).is(Failure, "278 MiB", 4),
		"without a connection":       after(onOne(lockable(8*mib)), unconnectedRank).is(Failure, "258 MiB", 4),
		"with the capability":        after(onAll(func(f *Facts) { f.Locked = &lockedMemory{8 * mib, true} })).is(OK, "CAP_IPC_LOCK"),
		"a GPU without RDMA":         after(onOne(withoutRDMA), onOne(lockable(8*mib))).is(Warning, "pin", 4),
		"a CPU without RDMA":         after(onAll(withoutRDMA), onAll(onCPU), onAll(lockable(0))).is(OK, "nothing is locked"),
		"a CPU that keeps to tcp":    after(transport("tcp"), onAll(onCPU), onAll(lockable(0))).is(OK, "nothing is locked"),
		"a limit that is not known ": after(onOne(func(f *Facts) { f.Locked = nil })).is(Unchecked, "cannot be read", 4),
	},
	"system-v": {
		"no room for a window":          after(onOne(systemV(4096, 100*mib-1, unlimited))).is(Warning, "segment of 100 MiB", 4),
		"no room for the host's groups": after(onOne(systemV(4096, unlimited, 400*mib))).is(Warning, "shmall", 4),
		"a namespace of its own":        after(onOne(systemV(4096, unlimited, 400*mib)), onOne(func(f *Facts) { f.Shared.IPCNamespace = "own" })).is(OK, ""),
		"no room for the queues":        after(onOne(func(f *Facts) { f.Shared.SystemV.Used.Segments = 4090 })).is(Failure, "shmmni", 4),
		"tcp needs none":                after(transport("tcp"), onAll(systemV(0, 0, 0))).is(OK, "does not use"),
		"UCX_TLS leaves it out":         after(onAll(withoutSystemV), onAll(systemV(0, 0, 0))).is(OK, "does not use"),
		"limits that are not known":     after(onOne(func(f *Facts) { f.Shared.SystemV.Unread = true })).is(Unchecked, "cannot be read", 4),
	},
	"dev-shm": {
		"System V has all":            after(onAll(devShm(0))).is(OK, "does not use"),
		"room for the queues":         after(onAll(systemV(1000, unlimited, unlimited))).is(OK, "/dev/shm has room"),
		"no room for the queues":      after(onOne(systemV(1000, unlimited, unlimited)), onOne(devShm(16*mib))).is(Failure, "16 MiB free", 4),
		"a file system of its own":    after(onOne(systemV(1000, unlimited, unlimited)), onOne(devShm(16*mib)), onOne(func(f *Facts) { f.Shared.FileSystem = 9 })).is(OK, ""),
		"windows that System V lacks": after(onOne(systemV(4096, 32*mib, unlimited))).is(Warning, "windows", 4),
		"UCX_TLS has no other":        after(onOne(withoutSystemV)).is(Warning, "windows", 4),
		"shm cannot do without":       after(onOne(withoutSystemV), transport("shm")).is(Failure, "windows", 4),
		"UCX does not start":          after(onOne(func(f *Facts) { f.UCXError = "no" })).is(Unchecked, "did not start", 4),
	},
	"descriptors": {
		"one short":                 after(onOne(openFiles(descriptorsNeeded-1))).is(Failure, fmt.Sprint("5 peers may take ", descriptorsNeeded), 4),
		"just enough":               after(onAll(openFiles(descriptorsNeeded))).is(OK, ""),
		"a GPU takes one port":      after(onAll(openFiles(descriptorsNeeded)), onAll(secondPort)).is(OK, ""),
		"a CPU takes every port":    after(onAll(openFiles(descriptorsNeeded)), onAll(secondPort), onOne(onCPU)).is(Failure, "", 4),
		"fewer devices need fewer":  after(onAll(openFiles(descriptorsNeeded-1)), onAll(func(f *Facts) { f.Plan.NetDevices = "eth0" })).is(OK, ""),
		"a limit that is not known": after(onOne(func(f *Facts) { f.Descriptors = nil })).is(Unchecked, "cannot be read", 4),
	},
	"cores": {
		"no core for the proxy":      after(onOne(cpus(9))).is(Warning, "2 busy threads of 1 rank are confined to 1 core", 4),
		"one core is enough for CPU": after(onOne(cpus(9)), onOne(onCPU)).is(OK, ""),
		"a mask that is shared":      after(onRanks(cpus(0, 1, 2, 3, 4), 3, 4, 5)).is(Warning, "6 busy threads of 3 ranks", 3, 4, 5),
		"the same mask on two hosts": after(onRanks(cpus(0, 1), 0, 3)).is(OK, ""),
		"more workers":               after(onAll(func(f *Facts) { f.Plan.Workers = 2 })).is(Warning, "9 busy threads", everyRank...),
		"workers are idle on shm":    after(transport("shm"), onAll(func(f *Facts) { f.Plan.Workers = 2 })).is(OK, ""),
		"threads of the CPU kernels": after(onAll(onCPU), onAll(func(f *Facts) { f.Plan.Threads = 3 })).is(Warning, "9 busy threads", everyRank...),
		"a quota that is shared":     after(onRanks(inQuota(7, 3.5), 3, 4)).is(Warning, "3.5 cores' time to 4 busy threads of 2 ranks", 3, 4),
		"a quota for each":           after(onRanks(inQuota(7, 2), 3), onRanks(inQuota(8, 2), 4)).is(OK, ""),
		"without a connection":       after(unconnectedRank).is(Unchecked, "others on the host", 4),
		"a mask that is not known":   after(onOne(cpus())).is(Unchecked, "cannot be read", 4),
	},
	"gpus": {
		"hidden":               after(onOne(func(f *Facts) { f.GPU.Visible = f.GPU.Visible[1:2] })).is(Warning, "hidden", 4),
		"shared":               after(onOne(func(f *Facts) { f.GPU.UUID = "node1/0" })).is(Warning, "share a GPU", 3, 4),
		"asked for in vain":    after(onOne(func(f *Facts) { f.GPU.Error = "no driver" })).is(Failure, "no driver", 4),
		"fell back to the CPU": after(onOne(onCPU), onOne(func(f *Facts) { f.GPU.Error = "no driver" })).is(Warning, "run on the CPU: no driver", 4),
		"none":                 after(onOne(onCPU), onOne(func(f *Facts) { f.GPU = gpu{Error: "no driver"} })).is(Unchecked, "no driver", 4),
		"not asked for":        after(onOne(onCPU)).is(Unchecked, "the device is cpu", 4),
		"without a connection": after(unconnectedRank).is(Unchecked, "did not connect", 4),
	},
	"rdma": {
		"a port is down":     after(onOne(func(f *Facts) { f.Ports = append(f.Ports, port{"mlx5_1:1", false}) })).is(Warning, "not active: mlx5_1:1", 4),
		"UCX cannot use it":  after(onOne(func(f *Facts) { f.UCX.Transports = f.UCX.Transports[1:] })).is(Warning, "take TCP", 4),
		"UCX does not start": after(onOne(func(f *Facts) { f.UCXError = "no" })).is(Unchecked, "did not start", 4),
		"no NIC":             after(onOne(withoutRDMA)).is(Unchecked, "no RDMA NIC", 4),
	},
	"gpudirect": {
		"UCX without CUDA":     after(onOne(func(f *Facts) { f.UCX.CUDA = false })).is(Warning, "no CUDA support", 4),
		"an old UCX":           after(onOne(func(f *Facts) { f.UCX.Version = "1.18.1" })).is(Warning, "1.18.1 is too old", 4),
		"dma-buf will do":      after(onAll(withoutPeerMemory), onAll(func(f *Facts) { f.GPU.DMABuf = new(true) })).is(OK, "dma-buf"),
		"neither":              after(onOne(withoutPeerMemory), onOne(func(f *Facts) { f.GPU.DMABuf = new(false) })).is(Warning, "neither", 4),
		"dma-buf is not known": after(onOne(withoutPeerMemory)).is(Unchecked, "dma-buf", 4),
		"no NIC":               after(onOne(withoutRDMA)).is(Unchecked, "no active RDMA port", 4),
		"the simulator":        after(onOne(func(f *Facts) { f.Plan.Device = "cuda-sim" })).is(Unchecked, "cuda-sim", 4),
	},
	"module-loading": {
		"lazy":                    after(onOne(set(moduleLoading, "LAZY")), onOne(func(f *Facts) { f.GPU.CUDA = 12000 })).is(Warning, "lazily", 4),
		"a new driver's default":  after(onOne(set(moduleLoading, ""))).is(Warning, "lazily", 4),
		"an old driver's default": after(onAll(set(moduleLoading, "")), onAll(func(f *Facts) { f.GPU.CUDA = 12010 })).is(OK, "eagerly"),
		"the CPU":                 after(onOne(onCPU)).is(Unchecked, "cpu", 4),
	},
	"ucx-settings": {
		"UCX does not start":     after(onOne(func(f *Facts) { f.UCXError = "no such device" })).is(Failure, "no such device", 4),
		"no shared memory":       after(onOne(set("UCX_TLS", "tcp")), onOne(func(f *Facts) { f.UCX.Transports = []string{"tcp/eth0"} })).is(Warning, "UCX_TLS=tcp", 4),
		"tcp needs none":         after(transport("tcp"), onAll(func(f *Facts) { f.UCX.Transports = []string{"tcp/eth0"} })).is(OK, ""),
		"an unknown device":      after(onOne(set("UCX_NET_DEVICES", "eth0,mlx5_0,mlx5_1:1"))).is(Warning, `"mlx5_1:1"`, 4),
		"a mistyped flag":        after(onOne(func(f *Facts) { f.Plan.NetDevices = "eht0" })).is(Warning, `"eht0"`, 4),
		"devices that are there": after(onAll(set("UCX_NET_DEVICES", "eth0,mlx5_0:1"))).is(OK, ""),
		"harmful at any value":   after(onOne(set("UCX_ALLOC_PRIO", "heap"))).is(Warning, "UCX_ALLOC_PRIO is heap", 4),
		"a harmful value":        after(onOne(set("UCX_LOG_LEVEL", "TRACE"))).is(Warning, "UCX_LOG_LEVEL is TRACE", 4),
		"a harmless value":       after(onAll(set("UCX_LOG_LEVEL", "info"))).is(OK, ""),
	},
	"ranks-alike": {
		"a variable":             after(onRanks(set("UCX_IB_GID_INDEX", "3"), 0, 1)).is(Warning, "UCX_IB_GID_INDEX differs: absent on ranks 2-5, 3 on ranks 0-1", 0, 1),
		"each has its own NIC":   after(onOne(set("UCX_NET_DEVICES", "mlx5_0:1"))).is(OK, ""),
		"the driver":             after(onOne(func(f *Facts) { f.GPU.Driver = "535.2" })).is(Warning, "570.1 on ranks 0-3,5, 535.2 on rank 4", 4),
		"the program":            after(onOne(func(f *Facts) { f.Version = "v2" })).is(Warning, "epbench's version", 4),
		"one fell back to a CPU": after(onOne(onCPU)).is(Warning, "cpu on rank 4", 4),
		"without a connection":   after(unconnectedRank).is(Unchecked, "no other rank", 4),
	},
	"ways": {
		"sent within a host":       after(way("tcp-staged", 3, 4)).is(Warning, "tcp-staged within a host: the import failed", 3),
		"not among those demanded": after(way("rma-staged", 0, 4), demand("device", "rma-direct")).is(Failure, "rma-staged, which is not in --ways", 0),
		"among those demanded":     after(demand("device", "rma-direct")).is(OK, ""),
		"sent because of a flag":   after(way("tcp-staged", 3, 4), transport("tcp")).is(OK, ""),
		"staged between GPUs":      after(way("shm-staged", 3, 4)).is(Warning, "between the GPUs of a host", 3),
		"staged for a CPU":         after(way("shm-staged", 3, 4), onOne(onCPU)).is(OK, ""),
		"a host window was named":  after(way("shm", 3, 4), onAll(func(f *Facts) { f.Plan.Window = "host" })).is(OK, ""),
		"tcp beside RDMA":          after(way("tcp-staged", 0, 4)).is(Warning, "between hosts that have RDMA", 0),
		"tcp is all that there is": after(way("tcp-staged", 0, 4), onOne(withoutRDMA)).is(OK, ""),
		"staged for the NIC":       after(way("rma-staged", 0, 4)).is(Warning, "rma-staged between hosts", 0),
		"no native puts": after(onPairs(func(p *Pair) { p.Ways[0], p.Reasons[0] = "rma", "it is sent active messages, since" }, [2]int{0, 4})).
			is(Warning, "without native puts", 0),
		"time was up":          after(func(e *evidence) { e.Pairs = e.Pairs[:6] }).is(Unchecked, "6 of the 15 pairs", everyRank...),
		"without a connection": after(unconnectedRank).is(Unchecked, "no pair", 4),
	},
	"rows": {
		"changed":              after(onPairs(func(p *Pair) { p.Verified = false }, [2]int{1, 5})).is(Failure, "ranks 1 and 5 (rma-direct)", 1, 5),
		"without a connection": after(unconnectedRank).is(Unchecked, "no pair", 4),
	},
	"bandwidth": {
		"under half":             after(speed(19, [2]int{1, 5})).is(Warning, "usually gives 40 GB/s, but less than half of that in 1 pair: ranks 1 and 5 (19)", 1, 5),
		"half":                   after(speed(20, [2]int{1, 5})).is(OK, "15 pairs"),
		"most pairs of a kind":   after(speed(50, [2]int{0, 1}, [2]int{0, 2}, [2]int{3, 4}, [2]int{3, 5})).is(Warning, "4 pairs", everyRank...),
		"a pair of its own kind": after(way("tcp", 1, 5), speed(1, [2]int{1, 5})).is(Unchecked, "1 pair could not", everyRank...),
		"short of cores":         after(onOne(cpus(9)), speed(1, [2]int{1, 4})).is(Unchecked, "5 pairs could not", everyRank...),
		"on a shared GPU":        after(onOne(func(f *Facts) { f.GPU.UUID = "node1/0" }), speed(1, [2]int{3, 4})).is(Unchecked, "9 pairs could not", everyRank...),
		"the simulator":          after(onOne(func(f *Facts) { f.Plan.Device = "cuda-sim" })).is(Unchecked, "simulator", everyRank...),
	},
}

func TestEachCheckFiresOnlyWhenItShould(t *testing.T) {
	for _, c := range checks {
		assert.NotEmpty(t, verdicts[c.name], c.name)
		for name, want := range verdicts[c.name] {
			t.Run(c.name+"/"+name, func(t *testing.T) {
				e := healthy()
				for _, apply := range want.changes {
					apply(e)
				}
				for _, got := range e.judge() {
					if got.Check != c.name {
						continue
					}
					assert.Equal(t, want.severity, got.Severity, got.Text)
					assert.Contains(t, got.Text, want.words)
					if want.severity != OK {
						assert.Equal(t, want.ranks, got.Ranks)
					}
					if want.severity == Failure || want.severity == Warning {
						assert.NotEmpty(t, got.Remedy)
					}
					return
				}
				t.Error("the check said nothing")
			})
		}
	}
}

func TestEqualFindingsAreMergedAndTheGravestComeFirst(t *testing.T) {
	e := healthy()
	onRanks(lockable(8*mib), 5, 0, 3)(e)
	onRanks(lockable(mib), 4)(e)
	onRanks(set(moduleLoading, "LAZY"), everyRank...)(e)
	found := e.judge()
	assert.Equal(t, []int{0, 3, 5}, found[0].Ranks)
	assert.Equal(t, []string{"node0", "node1"}, found[0].Hosts)
	assert.Equal(t, []string{"node1"}, found[1].Hosts)
	assert.Equal(t, []Severity{Failure, Failure, Warning, OK}, []Severity{found[0].Severity, found[1].Severity, found[2].Severity, found[3].Severity})
	assert.EqualError(t, (&Report{Findings: found}).Err(), "1 check failed: locked-memory")
	assert.NoError(t, (&Report{Findings: found[2:]}).Err())
}
