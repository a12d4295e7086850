// Package topology finds a host's GPUs, how they reach each other, and the NIC and CPUs nearest
// to each. It is the only package that calls NVML.
//
// Discovery never fails. What NVML or sysfs withholds, as both do in virtual machines and
// containers, is left unknown, and a host without GPUs gets one line that says why.
package topology

import (
	"io/fs"
	"os"
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"golang.org/x/sys/unix"

	"github.com/epmesh/epmesh/internal/sysfs"
)

// Host is what discovery looks at.
type Host struct {
	NVML           nvml.Interface
	Sysfs          fs.FS   // rooted at /sys, with its symbolic links
	VisibleDevices *string // CUDA_VISIBLE_DEVICES, or nil if it is not set
	CPUs           []int   // the process's affinity mask, in ascending order
}

// Local describes this process's host.
func Local() Host {
	host := Host{NVML: nvml.New(), Sysfs: sysfs.Local().FS}
	if value, set := os.LookupEnv("CUDA_VISIBLE_DEVICES"); set {
		host.VisibleDevices = &value
	}
	var mask unix.CPUSet
	if unix.SchedGetaffinity(os.Getpid(), &mask) == nil {
		for cpu := 0; len(host.CPUs) < mask.Count(); cpu++ {
			if mask.IsSet(cpu) {
				host.CPUs = append(host.CPUs, cpu)
			}
		}
	}
	return host
}

// Topology is what discovery found. It marshals as JSON, and String gives it as text.
type Topology struct {
	Driver string   `json:"driver,omitempty"`
	NoGPU  string   `json:"no_gpu,omitempty"` // why CUDA can use none of GPUs; empty if it can
	GPUs   []GPU    `json:"gpus"`             // also those hidden from CUDA
	NICs   []NIC    `json:"nics"`
	CPUs   []int    `json:"cpus"`            // the process's affinity mask
	Notes  []string `json:"notes,omitempty"` // one line for each GPU that NVML could not open
}

// GPU is one card. Unknown text is empty, and an unknown index or node is -1.
type GPU struct {
	Index       int    `json:"index"`      // NVML's, as nvidia-smi shows it
	CUDA        int    `json:"cuda_index"` // CUDA's ordinal in this process, or -1 if hidden
	Name        string `json:"name"`
	UUID        string `json:"uuid"`
	PCI         string `json:"pci"`
	MemoryBytes uint64 `json:"memory_bytes"` // 0 if unknown
	NUMA        int    `json:"numa_node"`
	NIC         string `json:"nic"`   // the nearest, as UCX's NET_DEVICES names it
	CPUs        []int  `json:"cpus"`  // the nearest in the affinity mask, or else the whole mask
	Links       []Link `json:"links"` // to each of Topology.GPUs
}

// Path is the way between two GPUs.
type Path string

// The paths.
const (
	Self     Path = "self"
	NVLink   Path = "nvlink"
	NVSwitch Path = "nvswitch"
	PCIe     Path = "pcie" // no NVLink that NVML tells of
	Unknown  Path = "unknown"
)

// Link says how one GPU reaches another.
type Link struct {
	Path    Path `json:"path"`
	NVLinks int  `json:"nvlinks,omitempty"`
	Peer    bool `json:"peer"` // NVML says that it can read the other's memory
}

// NIC is a network port that is up.
type NIC struct {
	Name string `json:"name"` // as UCX's NET_DEVICES names it: mlx5_0:1 or eth0
	RDMA bool   `json:"rdma"`
	PCI  string `json:"pci"`
	NUMA int    `json:"numa_node"`
}

// Discover looks at host, and leaves NVML as it found it.
func Discover(host Host) *Topology {
	sys := sysfs.Tree{FS: host.Sysfs}
	t := &Topology{GPUs: []GPU{}, NICs: []NIC{}, CPUs: host.CPUs}
	nics := sys.NICs()
	for _, nic := range nics {
		t.NICs = append(t.NICs, NIC{Name: nic.Name, RDMA: nic.RDMA, PCI: nic.PCI(), NUMA: nic.NUMA})
	}
	t.queryNVML(host.NVML, sys)
	if len(t.GPUs) > 0 {
		t.applyVisibleDevices(host.VisibleDevices)
	}
	// Like the transport, count the GPUs that a container hides from NVML.
	all := sys.GPUs()
	for _, gpu := range t.GPUs {
		if !slices.Contains(all, gpu.PCI) {
			all = append(all, gpu.PCI)
		}
	}
	nearest := sys.Nearest(all, nics)
	for i := range t.GPUs {
		gpu := &t.GPUs[i]
		where := sys.PlaceOf(gpu.PCI)
		gpu.NUMA, gpu.NIC = where.NUMA, nearest[slices.Index(all, gpu.PCI)]
		if len(where.CPUs) > 0 {
			gpu.CPUs = where.CPUs
		}
		gpu.CPUs = withinMask(gpu.CPUs, host.CPUs)
	}
	return t
}

// withinMask returns those of mask that are near, or all of mask if none is.
func withinMask(near, mask []int) []int {
	both := slices.DeleteFunc(slices.Clone(mask), func(cpu int) bool { return !slices.Contains(near, cpu) })
	if len(both) == 0 {
		return slices.Clone(mask)
	}
	return both
}
