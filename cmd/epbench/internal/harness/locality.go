package harness

import (
	"encoding/hex"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/epmesh/epmesh/cmd/epbench/internal/topology"
	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

// locality is the part of the host that a rank uses.
type locality struct {
	ordinal int
	cpus    []int // nil for any
}

// Topology returns this host's GPUs and NICs, with the ordinals that the CUDA driver gives if there is one.
var Topology = sync.OnceValue(func() *topology.Topology {
	found := topology.Discover(topology.Local())
	driver, err := launcher.Load(device.Key{})
	if err != nil {
		return found
	}
	uuids := make([][16]byte, driver.Count())
	for ordinal := range uuids {
		device, err := driver.Device(ordinal)
		if err != nil {
			return found
		}
		_, digits, _ := strings.Cut(device.UUID, "-")
		raw, _ := hex.DecodeString(strings.ReplaceAll(digits, "-", "")) // one that matches nothing is still listed
		copy(uuids[ordinal][:], raw)
	}
	found.MatchCUDA(uuids)
	return found
})

func locate(s *Setup, localRank int) (locality, error) {
	switch s.Device {
	case CPU:
		if s.Store != "" { // binding is the launcher's business
			return locality{}, nil
		}
		return locality{cpus: share(topology.Local().CPUs, localRank, s.Ranks, s.Threads)}, nil
	case Simulator:
		count, err := CountGPUs(Simulator)
		if err != nil {
			return locality{}, err
		}
		return locality{ordinal: localRank % count}, nil
	}
	gpu, err := Topology().ForRank(localRank)
	if err != nil {
		return locality{}, err
	}
	return locality{ordinal: gpu.CUDA, cpus: gpu.CPUs}, nil
}

// share returns a rank's own part of cpus, or nil if there are too few to give each of its threads one.
func share(cpus []int, rank, ranks, threads int) []int {
	if ranks*max(threads, 1) > len(cpus) || rank >= ranks {
		return nil
	}
	return cpus[rank*len(cpus)/ranks : (rank+1)*len(cpus)/ranks]
}

// bind confines every thread of the process to cpus, as far as the kernel allows: binding is only a matter of speed.
func bind(cpus []int, kernelThreads int) {
	if len(cpus) == 0 {
		return
	}
	// Left to itself the runtime might have no thread beside those that spin, and the rank would not answer its peers.
	runtime.GOMAXPROCS(max(2, len(cpus), kernelThreads+1))
	var set unix.CPUSet
	for _, cpu := range cpus {
		set.Set(cpu)
	}
	for range 2 { // the second pass finds threads that began during the first
		threads, _ := os.ReadDir("/proc/self/task")
		for _, thread := range threads {
			if id, err := strconv.Atoi(thread.Name()); err == nil {
				_ = unix.SchedSetaffinity(id, &set)
			}
		}
	}
}
