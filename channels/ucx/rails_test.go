package ucx

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/sysfs"
	"github.com/epmesh/epmesh/internal/sysfs/sysfstest"
)

func TestTheRailsAreTheNamedPortsOrElseTheNamedInterfaces(t *testing.T) {
	t.Setenv("UCX_NET_DEVICES", "eth0,ib0")
	offered := map[Way][]string{TCP: {"tcp/lo", "tcp/eth0", "tcp/ib0"}, RMA: {"rc_mlx5/roce:1", "dc_mlx5/bare:1", "ud_verbs/ipoib:1"}}
	offered[Auto] = append(offered[TCP], offered[RMA]...)
	for _, c := range []struct {
		way           Way
		devices, want string
	}{
		{Auto, "", ""},
		{Auto, "all,eth0,ib0", "all,eth0,ib0"},
		{Auto, "^eth0,ib0", "^eth0,ib0"},
		{Auto, "eth0,lo", "eth0,lo"},
		{Auto, "eth0,eth0,eth9", "eth0,eth0,eth9"},
		{Auto, "ib0,eth0", "ib0 | eth0"},
		{TCP, "lo,eth0,eth9,ib0", "eth0,lo | ib0,lo"},
		{Auto, "roce:1,eth0,ib0", "roce:1,eth0,ib0"},
		{TCP, "roce:1,eth0,ib0", "eth0 | ib0"},
		{TCP, "eth1.7,eth0", "eth1.7,eth0"},
		{TCP, "eth1.7,eth0,ib0", "eth0 | ib0"},
		{Auto, "ipoib:1,eth0,ib0", "eth0 | ib0"},
		{Auto, "roce,eth0,dead:1,bare:1", "roce:1,eth0 | bare:1,eth0"},
		{RMA, "roce:1,bare:1", "roce:1 | bare:1"},
		{RMA, "eth0,ib0", "eth0,ib0"},
		{SHM, "roce:1,bare:1,eth0,ib0", "roce:1,bare:1,eth0,ib0"},
	} {
		log, logged := newLog()
		transport := Transport{Way: c.way, Devices: c.devices}
		n, err := transport.chooseNetwork(mixedHost(), log)
		require.NoError(t, err)
		rails := transport.railDevices(n, func() []string { return offered[c.way] }, log)
		assert.Equal(t, c.want, strings.Join(rails, " | "), "%v on %s", c.way, c.devices)
		assert.Equal(t, strings.HasPrefix(c.devices, "eth1.7") || strings.HasPrefix(c.devices, "ipoib"), strings.Contains(logged.String(), "cannot use"), c.devices)
	}
}

func TestAnInterfaceThatIsNamedForControlConnectionsIsNoRail(t *testing.T) {
	for way, offered := range map[Way][]string{RMA: {"sysv/memory", "tcp/eth0", "tcp/ib0"}, Auto: {"rc_mlx5/roce:1"}} {
		log, logged := newLog()
		transport := Transport{Way: way, Devices: map[Way]string{RMA: "eth0,ib0", Auto: "roce:1,eth0"}[way]}
		n, err := transport.chooseNetwork(mixedHost(), log)
		require.NoError(t, err)
		assert.Equal(t, []string{transport.Devices}, transport.railDevices(n, func() []string { return offered }, log), way)
		assert.Empty(t, logged.String(), way)
	}
}

func TestDevicesOfUnlikeSpeedsAreLeftToUCX(t *testing.T) {
	tree := sysfstest.New()
	var interfaces []netDevice
	var offered []string
	for name, megabits := range map[string]string{"slow": "1000", "eth0": "100000", "eth1": "100000", "virtual": "-1"} {
		tree.Write("class/net/"+name+"/speed", megabits)
		interfaces, offered = append(interfaces, netDevice{name: name}), append(offered, "tcp/"+name)
	}
	for i, rate := range []string{"400 Gb/sec (4X NDR)", "400 Gb/sec (4X NDR)", "100 Gb/sec (4X EDR)"} {
		name := fmt.Sprint("p", i)
		tree.Write(tree.AddRDMA(name, sysfstest.BehindSwitch(i, 4), 0, sysfstest.Active)+"/rate", rate)
		offered = append(offered, "rc_mlx5/"+name+":1")
	}
	for devices, want := range map[string]string{
		"slow,eth0,eth1": "slow,eth0,eth1", "eth0,eth1": "eth0 | eth1", "eth0,virtual": "eth0 | virtual",
		"p0,p2,eth0": "p0,p2,eth0", "p0,p1,slow": "p0:1,slow | p1:1,slow",
	} {
		log, logged := newLog()
		transport := Transport{Devices: devices}
		n, err := transport.chooseNetwork(withRDMAPorts(interfaces, sysfs.Tree{FS: tree}), log)
		require.NoError(t, err)
		assert.Equal(t, want, strings.Join(transport.railDevices(n, func() []string { return offered }, log), " | "))
		assert.Equal(t, want == devices, strings.Contains(logged.String(), "differ in speed"), devices)
	}
}

// withRails returns a rank on a host of its own. Rails are divided by "|", and each lists devices as name or
// name=address. A name with a colon is an RDMA port.
func withRails(rank int, rails string) *workerAddress {
	a := &workerAddress{Rank: rank, Host: host{Boot: fmt.Sprint(rank)}}
	for devices := range strings.SplitSeq(rails, "|") {
		var r railAddress
		for device := range strings.FieldsSeq(devices) {
			name, address, hasOne := strings.Cut(device, "=")
			kind := &r.Interfaces
			if strings.Contains(name, ":") {
				kind = &r.Ports
			}
			if kind.Names = append(kind.Names, name); hasOne {
				kind.Subnets = append(kind.Subnets, netip.MustParsePrefix(address))
			}
		}
		a.Rails = append(a.Rails, r)
	}
	return a
}

func TestBothRanksPairTheirRailsBySubnetOrElseInOrder(t *testing.T) {
	const two = "a=10.0.0.1/24 | b=10.0.1.1/24"
	for name, c := range map[string]struct {
		ours, theirs string
		want         []railPair
	}{
		"alike":                {two, "a=10.0.0.2/24 | b=10.0.1.2/24", []railPair{{0, 0}, {1, 1}}},
		"in another order":     {two, "a=10.0.1.2/24 | b=10.0.0.2/24", []railPair{{0, 1}, {1, 0}}},
		"one in common":        {two, "a=10.0.2.2/24 | b=10.0.3.2/24 | c=10.0.1.2/24", []railPair{{1, 2}}},
		"a peer with one":      {two, "a=10.0.1.2/24", []railPair{{1, 0}}},
		"a peer with both":     {two, "a=10.0.0.2/24 b=10.0.1.2/24", []railPair{{0, 0}, {1, 0}}},
		"routed":               {two, "a=10.1.0.2/24 | b=10.1.1.2/24 | c=10.1.2.2/24", []railPair{{0, 0}, {1, 1}, {0, 2}}},
		"one subnet":           {"a=10.0.0.1/24 | b=10.0.0.2/24", "a=10.0.0.3/24 | b=10.0.0.4/24", []railPair{{0, 0}, {1, 1}}},
		"IPv6":                 {"a=fd00::1/64 | b=fd01::1/64", "a=fd01::2/64 | b=fd00::2/64", []railPair{{0, 1}, {1, 0}}},
		"a container's bridge": {"a=172.17.0.1/16 | b=10.0.0.1/24", "a=172.17.0.1/16 | b=10.0.0.2/24", []railPair{{1, 1}}},
		"ports without IP":     {"p:1 a=10.0.0.1/24 | q:1 a=10.0.0.1/24", "p:1 | q:1", []railPair{{0, 0}, {1, 1}}},
		"RoCE": {
			"p:1=10.1.0.1/24 a=10.0.0.1/24 | q:1=10.2.0.1/24 a=10.0.0.1/24",
			"p:1=10.2.0.2/24 a=10.0.0.2/24 | q:1=10.1.0.2/24 a=10.0.0.2/24", []railPair{{0, 1}, {1, 0}},
		},
		"a peer without RDMA": {"p:1 a=10.0.1.2/24 | q:1 a=10.0.1.2/24", two, []railPair{{0, 1}, {1, 1}}},
	} {
		ours, theirs := withRails(0, c.ours), withRails(1, c.theirs)
		assert.Equal(t, c.want, pairRails(ours, theirs), name)
		var mirrored []railPair
		for _, p := range pairRails(theirs, ours) {
			mirrored = append(mirrored, railPair{p.theirs, p.ours})
		}
		assert.Equal(t, c.want, mirrored, "%s, at the other end", name)
	}
}

func TestLoopbackIsNamedInAPairOnlyIfARailHasNoOtherInterface(t *testing.T) {
	on := func(transports ...string) railAddress {
		return railAddress{railFacts: describeRail(network{devices: mixedHost()}, transports)}
	}
	ours, theirs := &workerAddress{Rails: []railAddress{on("tcp/lo", "tcp/eth0"), on("tcp/lo", "tcp/ib0")}}, &workerAddress{Rails: []railAddress{on("tcp/lo")}}
	assert.Equal(t, "the channels go from eth0 to its lo, and from ib0 to its lo", describePairs(pairRails(ours, theirs), ours, theirs))
}

func TestAddressesOnOurSubnetsAreCalledFirst(t *testing.T) {
	ours := netDevice{subnets: []netip.Prefix{netip.MustParsePrefix("10.0.1.1/24"), netip.MustParsePrefix("fd00::1/64")}}
	d := &driver{local: &local{network: network{devices: []netDevice{ours}, everywhere: true}}}
	assert.Equal(t, []string{"10.0.1.2:7", "[fd00::2]:7", "10.0.0.2:7", "10.0.1.1:7"},
		d.Reachable([]string{"10.0.0.2:7", "10.0.1.1:7", "10.0.1.2:7", "[fd00::2]:7"}))
}

func TestPeersStartOnDifferentRails(t *testing.T) {
	const ranks, rails = 9, "p:1 | q:1"
	for rank := range ranks {
		var first [2]int
		for peer := range ranks {
			if peer != rank {
				first[pairRails(withRails(rank, rails), withRails(peer, rails))[0].ours]++
			}
		}
		assert.InDelta(t, first[0], first[1], 2, "rank %d", rank)
	}
}

func TestAnAddressWithoutAWorkerOnEachRailIsRefused(t *testing.T) {
	d := newDriver(t, Transport{Way: TCP})
	for _, address := range []string{`{`, `{}`, `{"Rails":[{}]}`, `{"Rails":[{"Workers":["AA=="]},{"Workers":[]}]}`} {
		_, err := d.Connect(t.Context(), 1, []byte(address), func(error) {})
		assert.ErrorContains(t, err, "its address cannot be read", address)
	}
}
