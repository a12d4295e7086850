package topology

import (
	"encoding/json"
	"errors"
	"fmt"
	"runtime"
	"testing"
	"testing/fstest"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock/dgxa100"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock/dgxb200"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock/dgxh100"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock/server"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/sysfs"
	"github.com/epmesh/epmesh/internal/sysfs/sysfstest"
)

const active = sysfstest.Active

func each[T any](gpus []GPU, field func(GPU) T) (values []T) {
	for _, gpu := range gpus {
		values = append(values, field(gpu))
	}
	return values
}

func indexOf(gpu GPU) int  { return gpu.Index }
func nicOf(gpu GPU) string { return gpu.NIC }

func TestDescribesDGXServers(t *testing.T) {
	for name, s := range map[string]*server.Server{"A100": dgxa100.New(), "H100": dgxh100.New(), "B200": dgxb200.New()} {
		m := newMachine(s)
		for i := range 8 {
			m.AddRDMA(fmt.Sprintf("mlx5_%d", 7-i), sysfstest.BehindSwitch(i, 4), i/4, active)
		}
		found := Discover(m.host())
		assert.Empty(t, found.NoGPU)
		assert.Equal(t, s.DriverVersion, found.Driver)
		assert.Len(t, s.ShutdownCalls(), 1)
		require.Len(t, found.GPUs, 8)
		gpu := found.GPUs[5]
		assert.Contains(t, gpu.Name, name)
		assert.Equal(t, GPU{
			Index: 5, CUDA: 5, Name: gpu.Name, UUID: m.gpu(5).UUID, PCI: "0000:63:00.0", MemoryBytes: m.gpu(5).MemoryInfo.Total,
			NUMA: 1, NIC: "mlx5_2:1", CPUs: sysfs.ParseCPUs("8-15"), Links: gpu.Links,
		}, gpu)
		assert.Equal(t, Link{Path: NVSwitch, NVLinks: 18, Peer: true}, gpu.Links[0])
		assert.Equal(t, Link{Path: Self, Peer: true}, gpu.Links[5])
	}
}

func TestSaysWhyThereIsNoGPU(t *testing.T) {
	for status, want := range map[nvml.Return]string{
		nvml.ERROR_LIBRARY_NOT_FOUND: "no NVIDIA driver", nvml.ERROR_DRIVER_NOT_LOADED: "not loaded",
		nvml.ERROR_LIB_RM_VERSION_MISMATCH: "differ in version", nvml.ERROR_UNKNOWN: "NVML failed",
	} {
		// This mock panics on any call but Init.
		lib := &mock.Interface{InitFunc: func() nvml.Return { return status }}
		found := Discover(Host{NVML: lib, Sysfs: fstest.MapFS{}})
		assert.Contains(t, found.String(), want)
		_, err := found.ForRank(0)
		assert.ErrorContains(t, err, want)
	}
	m := newDGX()
	m.DeviceGetHandleByIndexFunc = func(int) (nvml.Device, nvml.Return) { return nil, nvml.ERROR_GPU_IS_LOST }
	assert.Contains(t, Discover(m.host()).NoGPU, "cannot open GPU 0")
	m.Devices = nil
	assert.Contains(t, Discover(m.host()).NoGPU, "finds no GPU")
}

func TestHonoursVisibleDevices(t *testing.T) {
	m := newDGX()
	for value, want := range map[string][]int{
		"3,1": {3, 1}, " 3, 1,": {3, 1}, "0,2,-1,1": {0, 2}, "1,8,2": {1}, "1,,2": {1}, "1gpu,+2": {1, 2},
		m.gpu(6).UUID + ",GPU-AB2": {6, 2}, "GPU-ab1,GPU-ab,GPU-ab3": {1}, "GPU-ab1,GPU-ff,GPU-ab3": {1},
		"": nil, "-1": nil, "all": nil, "1,1": nil, "MIG-ab1": nil, "99999999999999999999": nil,
	} {
		host := m.host()
		host.VisibleDevices = &value
		found := Discover(host)
		assert.Equal(t, want, each(found.Visible(), indexOf), "%q", value)
		for rank := range 5 {
			gpu, err := found.ForRank(rank)
			if want == nil {
				assert.ErrorContains(t, err, "CUDA_VISIBLE_DEVICES")
			} else if assert.NoError(t, err) {
				assert.Equal(t, want[rank%len(want)], gpu.Index)
			}
		}
	}
	_, err := Discover(m.host()).ForRank(-1)
	assert.ErrorContains(t, err, "-1")
}

func TestMatchesCUDADevicesByUUID(t *testing.T) {
	found := Discover(newDGX().host())
	found.MatchCUDA([][16]byte{{0xab, 0x70}, {0xff}, {0xab, 0x20}})
	assert.Equal(t, []int{7, -1, 2}, each(found.Visible(), indexOf))
	for _, gpu := range found.GPUs {
		assert.Len(t, gpu.Links, 9)
	}
	found.MatchCUDA(nil)
	assert.NotEmpty(t, found.NoGPU)
}

func TestKnowsASwitchWhenTheDriverCannotTell(t *testing.T) {
	m := newDGX()
	m.LookupSymbolFunc = func(name string) error {
		return map[string]error{"nvmlDeviceGetNvLinkRemoteDeviceType": errors.ErrUnsupported}[name]
	}
	assert.Equal(t, PCIe, Discover(m.host()).GPUs[0].Links[1].Path)
	m.Write("bus/pci/devices/0000:f0:00.0/vendor", "0x10de")
	m.Write("bus/pci/devices/0000:f0:00.0/class", "0x068000")
	assert.Equal(t, NVSwitch, Discover(m.host()).GPUs[0].Links[1].Path)
}

func TestPicksTheNearestWorkingNIC(t *testing.T) {
	m := newDGX()
	m.AddInterface("down0", sysfstest.BehindSwitch(7, 5), 1, "down")
	m.AddInterface("bonded0", sysfstest.BehindSwitch(7, 6), 1, "up")
	m.Link(sysfstest.BehindSwitch(7, 6)+"/net/bonded0/master", "devices/virtual/net/bond0")
	m.Link("class/net/lo", "devices/virtual/net/lo")
	m.Write("devices/virtual/net/lo/operstate", "unknown")
	assert.Empty(t, Discover(m.host()).NICs)

	m.AddInterface("eth0", sysfstest.BehindSwitch(0, 5), 0, "up")
	assert.Equal(t, "eth0", Discover(m.host()).GPUs[7].NIC)
	m.AddRDMA("far", "devices/pci0000:a0/0000:a0:01.0", 1, active)
	assert.Equal(t, "far:1", Discover(m.host()).GPUs[0].NIC, "RDMA beats a nearer Ethernet port")

	m.AddRDMA("dead", sysfstest.BehindSwitch(0, 6), 0, "1: DOWN")
	m.AddRDMA("bridge", "devices/pci0000:10/0000:10:02.0", 0, active)
	m.AddRDMA("switch", sysfstest.BehindSwitch(0, 4), 0, active)
	m.AddRDMA("far2", "devices/pci0000:b0/0000:b0:01.0", 1, active)
	assert.Equal(t, []string{"switch:1", "bridge:1", "bridge:1", "switch:1", "far:1", "far2:1", "far:1", "far2:1"},
		each(Discover(m.host()).GPUs, nicOf))
}

func TestKeepsCPUsWithinTheMask(t *testing.T) {
	m := newDGX()
	host := m.host()
	host.CPUs = []int{6, 7, 9}
	assert.Equal(t, []int{6, 7}, Discover(host).GPUs[0].CPUs)
	host.CPUs = []int{9, 65}
	assert.Equal(t, []int{9, 65}, Discover(host).GPUs[0].CPUs, "none is near")
	host.Sysfs = fstest.MapFS{}
	m.gpu(0).GetCpuAffinityFunc = func(int) ([]uint, nvml.Return) { return []uint{0, 2}, nvml.SUCCESS }
	assert.Equal(t, []int{65}, Discover(host).GPUs[0].CPUs, "NVML stands in for sysfs")
}

func TestGetsByWhenMostQueriesFail(t *testing.T) {
	m := newDGX()
	m.Devices = m.Devices[:2]
	m.LookupSymbolFunc = func(string) error { return errors.ErrUnsupported }
	for i := range m.Devices {
		d := m.gpu(i)
		d.GetNvLinkStateFunc, d.GetP2PStatusFunc, d.GetCpuAffinityFunc = nil, nil, nil
		d.GetPciInfoFunc = func() (nvml.PciInfo, nvml.Return) { return gpuPCI(0), nvml.ERROR_NOT_SUPPORTED }
		d.GetMemoryInfoFunc = func() (nvml.Memory, nvml.Return) { return nvml.Memory{Total: 1}, nvml.ERROR_NO_PERMISSION }
		d.GetNameFunc = func() (string, nvml.Return) { return "junk", nvml.ERROR_UNKNOWN }
	}
	gpu, err := Discover(Host{NVML: m.Server, Sysfs: fstest.MapFS{}, CPUs: []int{3}}).ForRank(0)
	require.NoError(t, err)
	assert.Equal(t, GPU{UUID: m.gpu(0).UUID, NUMA: -1, CPUs: []int{3}, Links: []Link{{Path: Self, Peer: true}, {Path: Unknown}}}, gpu)
}

func TestRendersBridgedCardsAsTextAndJSON(t *testing.T) {
	m := newDGX()
	m.Devices, m.DriverVersion = m.Devices[:3], "570.1"
	m.wire(0, 4, nvml.NVLINK_DEVICE_TYPE_GPU, gpuPCI(1))
	m.wire(1, 4, nvml.NVLINK_DEVICE_TYPE_GPU, gpuPCI(0))
	m.wire(2, 0, nvml.NVLINK_DEVICE_TYPE_GPU, gpuPCI(0))
	m.gpu(2).GetP2PStatusFunc = func(nvml.Device, nvml.GpuP2PCapsIndex) (nvml.GpuP2PStatus, nvml.Return) {
		return nvml.P2P_STATUS_NOT_SUPPORTED, nvml.SUCCESS
	}
	m.AddRDMA("mlx5_0", sysfstest.BehindSwitch(0, 4), 0, active)
	host := m.host()
	host.CPUs, host.VisibleDevices = []int{0, 1, 2, 5}, new("1,0")
	found := Discover(host)

	text := found.String()
	assert.Contains(t, text, "GPUs: 2 visible, driver 570.1\n")
	assert.Regexp(t, `GPU2 +hidden .*H100.* 80 GiB +0000:33:00.0 +GPU-ab2`, text)
	assert.Contains(t, text, `
        GPU0   GPU1   GPU2  NUMA  NIC       CPUs
  GPU0  -      NV4    PCIe  0     mlx5_0:1  0-2,5
  GPU1  NV4    -      PCIe  0     mlx5_0:1  0-2,5
  GPU2  PCIe*  PCIe*  -     0     mlx5_0:1  0-2,5
`)
	data, err := json.Marshal(found)
	require.NoError(t, err)
	assert.Contains(t, string(data), `"links":[{"path":"self","peer":true},{"path":"nvlink","nvlinks":4,"peer":true},`)
	assert.Contains(t, string(data), `"nics":[{"name":"mlx5_0:1","rdma":true,"pci":"0000:14:00.0","numa_node":0}]`)
}

func TestThisHostHasAGPUOrAReason(t *testing.T) {
	found := Discover(Local())
	t.Log("\n", found)
	assert.Equal(t, found.NoGPU == "", len(found.Visible()) > 0)
	assert.Len(t, found.CPUs, runtime.NumCPU())
}
