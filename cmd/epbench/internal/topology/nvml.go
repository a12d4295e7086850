package topology

import (
	"fmt"
	"math/bits"
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/epmesh/epmesh/internal/sysfs"
)

// queryNVML fills in the GPUs and their links, or NoGPU. Calling a function that the library
// lacks kills the process, and after a failed Init it lacks them all.
func (t *Topology) queryNVML(lib nvml.Interface, sys sysfs.Tree) {
	if status := lib.Init(); status != nvml.SUCCESS {
		t.NoGPU = explain(status)
		return
	}
	defer func() { _ = lib.Shutdown() }() // the findings stand either way

	if version, status := lib.SystemGetDriverVersion(); status == nvml.SUCCESS {
		t.Driver = version
	}
	count, status := lib.DeviceGetCount()
	if status != nvml.SUCCESS {
		t.NoGPU = explain(status)
		return
	}
	var devices []nvml.Device
	for index := range count {
		device, status := lib.DeviceGetHandleByIndex(index)
		if status != nvml.SUCCESS {
			t.Notes = append(t.Notes, fmt.Sprintf("NVML cannot open GPU %d: %s", index, status.String()))
			continue
		}
		devices = append(devices, device)
		t.GPUs = append(t.GPUs, t.describe(lib, device, index))
	}
	switch {
	case count == 0:
		t.NoGPU = "the NVIDIA driver is loaded but finds no GPU"
	case len(devices) == 0:
		t.NoGPU = t.Notes[0]
	}
	t.findLinks(lib, devices, sys)
}

func explain(status nvml.Return) string {
	switch status {
	case nvml.ERROR_LIBRARY_NOT_FOUND:
		return "no NVIDIA driver is installed (libnvidia-ml.so.1 was not found)"
	case nvml.ERROR_DRIVER_NOT_LOADED:
		return "the NVIDIA kernel driver is not loaded"
	case nvml.ERROR_NO_PERMISSION:
		return "this user may not open /dev/nvidia*"
	case nvml.ERROR_LIB_RM_VERSION_MISMATCH:
		return "the NVIDIA library and kernel driver differ in version: reboot, or reload the driver"
	}
	return "NVML failed: " + status.String()
}

func has(lib nvml.Interface, function string) bool {
	return lib.Extensions().LookupSymbol(function) == nil
}

func (t *Topology) describe(lib nvml.Interface, device nvml.Device, index int) GPU {
	gpu := GPU{Index: index, CUDA: -1}
	if name, status := device.GetName(); status == nvml.SUCCESS {
		gpu.Name = name
	}
	if uuid, status := device.GetUUID(); status == nvml.SUCCESS {
		gpu.UUID = uuid
	}
	if memory, status := device.GetMemoryInfo(); status == nvml.SUCCESS {
		gpu.MemoryBytes = memory.Total
	}
	gpu.PCI = pciID(device.GetPciInfo())
	if len(t.CPUs) > 0 && has(lib, "nvmlDeviceGetCpuAffinity") {
		words, status := device.GetCpuAffinity(slices.Max(t.CPUs) + 1)
		for cpu := 0; status == nvml.SUCCESS && cpu < len(words)*bits.UintSize; cpu++ {
			if words[cpu/bits.UintSize]>>(cpu%bits.UintSize)&1 != 0 {
				gpu.CPUs = append(gpu.CPUs, cpu)
			}
		}
	}
	return gpu
}

// pciID spells an address as sysfs does. A GPU is always function 0.
func pciID(info nvml.PciInfo, status nvml.Return) string {
	if status != nvml.SUCCESS {
		return ""
	}
	return fmt.Sprintf("%04x:%02x:%02x.0", info.Domain, info.Bus, info.Device)
}

// nvlinks counts a GPU's active links by where they lead.
type nvlinks struct {
	toPCI    map[string]int
	toSwitch int
}

func countNVLinks(lib nvml.Interface, device nvml.Device, sys sysfs.Tree) nvlinks {
	found := nvlinks{toPCI: map[string]int{}}
	if !has(lib, "nvmlDeviceGetNvLinkState") || !has(lib, "nvmlDeviceGetNvLinkRemotePciInfo") {
		return found
	}
	tellsType := has(lib, "nvmlDeviceGetNvLinkRemoteDeviceType")
	for link := range nvml.NVLINK_MAX_LINKS {
		if state, status := device.GetNvLinkState(link); status != nvml.SUCCESS || state != nvml.FEATURE_ENABLED {
			continue
		}
		remote := pciID(device.GetNvLinkRemotePciInfo(link))
		isSwitch := sys.IsNVSwitch(remote)
		if tellsType && !isSwitch {
			kind, status := device.GetNvLinkRemoteDeviceType(link)
			isSwitch = status == nvml.SUCCESS && kind == nvml.NVLINK_DEVICE_TYPE_SWITCH
		}
		if isSwitch {
			found.toSwitch++
		} else if remote != "" {
			found.toPCI[remote]++
		}
	}
	return found
}

func (t *Topology) findLinks(lib nvml.Interface, devices []nvml.Device, sys sysfs.Tree) {
	ends := make([]nvlinks, len(devices))
	for i, device := range devices {
		ends[i] = countNVLinks(lib, device, sys)
	}
	tellsPeers := has(lib, "nvmlDeviceGetP2PStatus")
	for from := range devices {
		links := make([]Link, len(devices))
		for to := range devices {
			if from == to {
				links[to] = Link{Path: Self, Peer: true}
				continue
			}
			link := Link{Path: Unknown}
			if tellsPeers {
				if peer, status := devices[from].GetP2PStatus(devices[to], nvml.P2P_CAPS_INDEX_READ); status == nvml.SUCCESS {
					link = Link{Path: PCIe, Peer: peer == nvml.P2P_STATUS_OK}
				}
			}
			if direct := ends[from].toPCI[t.GPUs[to].PCI]; direct > 0 {
				link.Path, link.NVLinks = NVLink, direct
			} else if switched := min(ends[from].toSwitch, ends[to].toSwitch); switched > 0 {
				link.Path, link.NVLinks = NVSwitch, switched
			}
			links[to] = link
		}
		t.GPUs[from].Links = links
	}
}
