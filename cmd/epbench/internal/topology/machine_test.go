package topology

import (
	"fmt"
	"io/fs"
	"path"
	"strings"
	"testing/fstest"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock/dgxh100"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock/server"
)

// machine is a mock server with a sysfs. GPU i is on bus 0x10*(i+1)+3, in node i/4, and each
// node has 8 CPUs. It starts with 18 NVSwitch links on each GPU, and no NIC.
type machine struct {
	*server.Server
	sys fstest.MapFS
}

func newDGX() machine { return newMachine(dgxh100.New()) }

func newMachine(s *server.Server) machine {
	m := machine{s, fstest.MapFS{}}
	for i := range s.Devices {
		d := m.gpu(i)
		d.UUID = fmt.Sprintf("GPU-ab%d00000-0000-0000-0000-000000000000", i)
		d.GetPciInfoFunc = func() (nvml.PciInfo, nvml.Return) { return gpuPCI(i), nvml.SUCCESS }
		d.GetCpuAffinityFunc = func(int) ([]uint, nvml.Return) { return []uint{1}, nvml.ERROR_NOT_SUPPORTED }
		d.GetP2PStatusFunc = func(nvml.Device, nvml.GpuP2PCapsIndex) (nvml.GpuP2PStatus, nvml.Return) {
			return nvml.P2P_STATUS_OK, nvml.SUCCESS
		}
		m.wire(i, 18, nvml.NVLINK_DEVICE_TYPE_SWITCH, nvml.PciInfo{Bus: 0xf0})
		m.plug(behindSwitch(i, 3), i/4)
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

// behindSwitch is the directory of a device on a port of GPU i's PCIe switch.
func behindSwitch(i, port int) string {
	return fmt.Sprintf("devices/pci0000:%[1]x0/0000:%[1]x0:01.0/0000:%[1]x1:00.0/0000:%[1]x2:0%[2]d.0/0000:%[1]x%[2]d:00.0", i+1, port)
}

func (m machine) write(name, text string) { m.sys[name] = &fstest.MapFile{Data: []byte(text + "\n")} }

func (m machine) link(name, target string) {
	m.sys[name] = &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte(strings.Repeat("../", strings.Count(name, "/")) + target)}
}

func (m machine) plug(dir string, node int) {
	m.link("bus/pci/devices/"+path.Base(dir), dir)
	m.write(dir+"/numa_node", fmt.Sprint(node))
	m.write(dir+"/local_cpulist", fmt.Sprintf("%d-%d", 8*node, 8*node+7))
}

func (m machine) addRDMA(name, dir string, node int, state string) {
	m.plug(dir, node)
	m.link("class/infiniband/"+name, dir+"/infiniband/"+name)
	m.write(dir+"/infiniband/"+name+"/ports/1/state", state)
}

func (m machine) addEthernet(name, dir string, node int, state string) {
	m.plug(dir, node)
	m.link("class/net/"+name, dir+"/net/"+name)
	m.link(dir+"/net/"+name+"/device", dir)
	m.write(dir+"/net/"+name+"/operstate", state)
}

func (m machine) host() Host {
	return Host{NVML: m.Server, Sysfs: m.sys, CPUs: parseCPUs("0-15")}
}
