package topology

import (
	"fmt"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock/dgxh100"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock/server"

	"github.com/epmesh/epmesh/internal/sysfs"
	"github.com/epmesh/epmesh/internal/sysfs/sysfstest"
)

// machine is a mock server with a sysfs. GPU i is on bus 0x10*(i+1)+3, in node i/4, and each
// node has 8 CPUs. It starts with 18 NVSwitch links on each GPU, and no NIC.
type machine struct {
	*server.Server
	sysfstest.Tree
}

func newDGX() machine { return newMachine(dgxh100.New()) }

func newMachine(s *server.Server) machine {
	m := machine{s, sysfstest.New()}
	for i := range s.Devices {
		d := m.gpu(i)
		d.UUID = fmt.Sprintf("GPU-ab%d00000-0000-0000-0000-000000000000", i)
		d.GetPciInfoFunc = func() (nvml.PciInfo, nvml.Return) { return gpuPCI(i), nvml.SUCCESS }
		d.GetCpuAffinityFunc = func(int) ([]uint, nvml.Return) { return []uint{1}, nvml.ERROR_NOT_SUPPORTED }
		d.GetP2PStatusFunc = func(nvml.Device, nvml.GpuP2PCapsIndex) (nvml.GpuP2PStatus, nvml.Return) {
			return nvml.P2P_STATUS_OK, nvml.SUCCESS
		}
		m.wire(i, 18, nvml.NVLINK_DEVICE_TYPE_SWITCH, nvml.PciInfo{Bus: 0xf0})
		m.AddGPU(sysfstest.BehindSwitch(i, 3), i/4)
	}
	return m
}

func (m machine) gpu(i int) *server.Device { return m.Devices[i].(*server.Device) }

func gpuPCI(i int) nvml.PciInfo { return nvml.PciInfo{Bus: uint32(0x10*(i+1) + 3)} }

// wire gives GPU i that many active links to remote, and one that is down.
func (m machine) wire(i, links int, kind nvml.IntNvLinkDeviceType, remote nvml.PciInfo) {
	d := m.gpu(i)
	d.GetNvLinkStateFunc = func(link int) (nvml.EnableState, nvml.Return) {
		switch {
		case link < links:
			return nvml.FEATURE_ENABLED, nvml.SUCCESS
		case link == links:
			return nvml.FEATURE_DISABLED, nvml.SUCCESS
		}
		return nvml.FEATURE_ENABLED, nvml.ERROR_INVALID_ARGUMENT
	}
	d.GetNvLinkRemotePciInfoFunc = func(int) (nvml.PciInfo, nvml.Return) { return remote, nvml.SUCCESS }
	d.GetNvLinkRemoteDeviceTypeFunc = func(int) (nvml.IntNvLinkDeviceType, nvml.Return) { return kind, nvml.SUCCESS }
}

func (m machine) host() Host {
	return Host{NVML: m.Server, Sysfs: m.MapFS, CPUs: sysfs.ParseCPUs("0-15")}
}
