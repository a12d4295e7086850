package ucx

import (
	"bytes"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/sysfs"
	"github.com/epmesh/epmesh/internal/sysfs/sysfstest"
)

func newLog() (*slog.Logger, *bytes.Buffer) {
	text := new(bytes.Buffer)
	return slog.New(slog.NewTextHandler(text, nil)), text
}

// mixedHost has a RoCE port on a VLAN, a port with IPoIB, one without and one that is down.
func mixedHost() []netDevice {
	tree := sysfstest.New()
	roce := tree.AddRDMA("roce", sysfstest.BehindSwitch(0, 4), 0, sysfstest.Active)
	tree.Write(roce+"/gid_attrs/ndevs/3", "eth1.7")
	tree.AddRDMA("ipoib", sysfstest.BehindSwitch(1, 4), 0, sysfstest.Active)
	tree.AddInterface("ib0", sysfstest.BehindSwitch(1, 4), 0, "up")
	tree.AddRDMA("bare", sysfstest.BehindSwitch(2, 4), 0, sysfstest.Active)
	tree.AddRDMA("dead", sysfstest.BehindSwitch(3, 4), 0, sysfstest.Down)
	interfaces := []netDevice{{name: "lo"}, {name: "eth9", unusable: "down"}}
	for i, name := range []string{"eth0", "eth1.7", "ib0"} {
		interfaces = append(interfaces, netDevice{name: name, addresses: []net.IP{net.IPv4(10, 0, 0, byte(i+1))}})
	}
	return withRDMAPorts(interfaces, sysfs.Tree{FS: tree})
}

func TestTheControlPortGoesWhereTheDevicesAre(t *testing.T) {
	t.Setenv("UCX_NET_DEVICES", "")
	const everywhere = "everywhere [10.0.0.1 10.0.0.2 10.0.0.3]"
	for devices, want := range map[string]string{
		"": everywhere, "all": everywhere, "bare:1": everywhere, "lo": "[]", "bare:1,lo": "[]",
		"eth0": "[10.0.0.1]", "eth0,eth9": "[10.0.0.1]", "bare:1,eth0": "[10.0.0.1]", "^eth0": "[10.0.0.2 10.0.0.3]",
		"roce:1": "[10.0.0.2]", "roce": "[10.0.0.2]", "roce:1,eth1.7": "[10.0.0.2]", "ipoib:1,bare:1": "[10.0.0.3]",
	} {
		log, logged := newLog()
		n, err := Transport{Devices: devices}.chooseNetwork(mixedHost(), log)
		require.NoError(t, err, devices)
		assert.Equal(t, want, map[bool]string{true: "everywhere "}[n.everywhere]+fmt.Sprint(n.addresses), devices)
		assert.Equal(t, devices == "bare:1", strings.Contains(logged.String(), "every interface"), devices)
	}
}

func TestDevicesThatCannotBeUsedAreRefusedWithThoseThatExist(t *testing.T) {
	log, _ := newLog()
	for _, devices := range []string{"eht0", "eth0,eht1", "^eht0", "roce:2", "eth9", "dead:1", ",", "eth0, lo"} {
		_, err := Transport{Devices: devices}.chooseNetwork(mixedHost(), log)
		assert.ErrorContains(t, err, fmt.Sprintf("Devices is %q", devices))
		assert.ErrorContains(t, err, "has lo, eth9 (down), eth0, eth1.7, ib0, bare:1, dead:1 (down), ipoib:1, roce:1")
	}
	t.Setenv("UCX_NET_DEVICES", "eht0")
	_, err := Transport{}.chooseNetwork(mixedHost(), log)
	assert.ErrorContains(t, err, `UCX_NET_DEVICES is "eht0"`)
	t.Setenv("UCX_NET_DEVICES", "eth0,eth5")
	_, err = Transport{}.chooseNetwork(mixedHost(), log)
	assert.NoError(t, err, "the variable may name devices that only other hosts have")
}

func TestEachGPUGetsItsNearestPortAndEveryInterface(t *testing.T) {
	t.Setenv("UCX_NET_DEVICES", "")
	tree := sysfstest.New()
	var gpus []string
	for i := range 4 { // two GPUs and two ports on each switch
		gpus = append(gpus, tree.AddGPU(sysfstest.BehindSwitch(i/2, 3+i%2), i/2))
		tree.AddRDMA(fmt.Sprint("mlx5_", i), sysfstest.BehindSwitch(i/2, 5+i%2), i/2, sysfstest.Active)
	}
	offered := []string{"rc_mlx5/mlx5_0:1", "rc_mlx5/mlx5_1:1", "dc_mlx5/mlx5_2:1", "rc_verbs/mlx5_3:1", "sysv/memory", "tcp/eth0", "tcp/lo"}
	log, logged := newLog()
	choose := func(transport Transport) string {
		return transport.nearestDevices(sysfs.Tree{FS: tree}, func() []string { return offered }, log)
	}
	ports := func() (numbers string) {
		for _, gpu := range gpus {
			numbers += strings.TrimSuffix(strings.TrimPrefix(choose(Transport{GPU: gpu}), "mlx5_"), ":1,eth0,lo")
		}
		return numbers
	}
	assert.Equal(t, "0123", ports())
	assert.Contains(t, logged.String(), "nic=mlx5_3:1 gpu="+gpus[3])

	assert.Equal(t, "mlx5_1:1,eth0,lo", choose(Transport{GPU: gpus[1], Way: RMA}))
	assert.Equal(t, "eth0", choose(Transport{GPU: gpus[1], Devices: "eth0"}))
	for _, transport := range []Transport{{}, {GPU: "0000:ff:00.0"}, {GPU: gpus[1], Way: TCP}, {GPU: gpus[1], Way: SHM}} {
		assert.Empty(t, choose(transport), "%+v", transport)
	}
	t.Setenv("UCX_NET_DEVICES", "eth0")
	assert.Empty(t, choose(Transport{GPU: gpus[1]}))
	t.Setenv("UCX_NET_DEVICES", "")

	tree.Write(tree.AddRDMA("mlx5_1", sysfstest.BehindSwitch(0, 6), 0, sysfstest.Active)+"/rate", "400 Gb/sec (4X NDR)")
	assert.Equal(t, "1123", ports(), "the faster of two that are as near")
	tree.AddRDMA("mlx5_1", sysfstest.BehindSwitch(0, 6), 0, sysfstest.Down)
	assert.Equal(t, "0023", ports(), "a port that is down")
	offered = offered[1:]
	assert.Equal(t, "2323", ports(), "a port that the container was not given")
	offered = offered[3:]
	assert.Empty(t, ports())
	assert.Contains(t, logged.String(), "UCX can open none")
}

func TestAGPUsAddressIsChecked(t *testing.T) {
	log, _ := newLog()
	_, err := Transport{Devices: "lo", GPU: "cuda:0"}.NewDriver(link.Options{Logger: log})
	require.ErrorContains(t, err, `"cuda:0" is not a PCI address`)
	for spelling, want := range map[string]string{
		"0000:3B:00.0": "0000:3b:00.0", "00000009:01:00.0": "0009:01:00.0", "3b:00.0": "0000:3b:00.0", "10000:01:00.0": "10000:01:00.0",
	} {
		got, err := sysfs.ParsePCI(spelling)
		assert.NoError(t, err)
		assert.Equal(t, want, got)
	}
}

func TestPOSIXSharedMemoryIsKeptOnlyWhereSystemVIsLeftOut(t *testing.T) {
	for tls, want := range map[string]string{
		"all": "^posix", "^cma": "^cma,posix", "sysv,posix,tcp": "tcp,sysv", "rc,sm,self": "rc,self,sysv",
		"posix,tcp": "posix,tcp", "^sysv": "^sysv", "^sm": "^sm", "tcp": "tcp",
	} {
		assert.Equal(t, want, preferSystemV(tls))
	}
}
