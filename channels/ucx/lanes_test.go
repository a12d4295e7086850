package ucx

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/sysfs"
)

func TestPutsGoOnlyWhereTheyAreSafeAndCanBeOrdered(t *testing.T) {
	const (
		bulk    = "#  lane[0]:  6:rc_mlx5/mlx5_0:1.0 md[4]  -> md[4]/ib/sysdev[255] rma_bw#0 am\n"
		plain   = "#  lane[0]:  6:rc_mlx5/mlx5_0:1.0 md[4]  -> md[4]/ib/sysdev[255] am\n"
		second  = "#  lane[1]: 18:rc_mlx5/mlx5_1:1.0 md[5]  -> md[5]/ib/sysdev[255]\n"
		shared  = "#  lane[0]:  1:sysv/memory.0 md[1]  -> md[1]/sysv/sysdev[255] am\n"
		ud      = "#  lane[1]:  7:ud_mlx5/mlx5_0:1.0 md[4]  -> md[4]/ib/sysdev[255] keepalive\n"
		tcp     = "#  lane[2]:  0:tcp/eth0.5.0 md[0]  -> md[0]/tcp/sysdev[255] wireup\n"
		tcpBulk = "#  lane[2]:  0:tcp/eth0.0 md[0]  -> md[0]/tcp/sysdev[255] rma_bw#1\n"
		oldPut  = "#   put[0]: 0..<short>..81..<bcopy>..(inf)\n"
	)
	native, messages := path{rma: true, nic: true, puts: true, native: true}, path{rma: true, nic: true}
	for _, c := range []struct {
		description       string
		old, sharedWillDo bool
		want              path
		how               string
	}{
		{bulk + ud + tcp, false, false, native, "native on rc_mlx5/mlx5_0:1"},
		{plain + oldPut, true, false, native, "native on rc_mlx5/mlx5_0:1"},
		{plain + oldPut, false, false, messages, "would be emulated"},
		{bulk, true, false, messages, "would be emulated"},
		{bulk + second, false, false, messages, "several lanes (rc_mlx5/mlx5_0:1, rc_mlx5/mlx5_1:1)"},
		{bulk + tcpBulk, false, false, messages, "over TCP"},
		{shared + oldPut, true, true, path{rma: true, puts: true, native: true}, "native on sysv/memory"},
		{shared, false, true, path{rma: true, puts: true}, "may be emulated on sysv/memory"},
		{shared + tcp, false, true, path{rma: true}, "over TCP"},
		{shared + oldPut, true, false, path{}, ""},
		{tcpBulk, false, true, path{}, ""},
	} {
		got, err := endpointFacts{description: c.description, bulkLanes: !c.old}.choosePath(c.sharedWillDo)
		require.NoError(t, err, c.description)
		assert.Contains(t, got.how, c.how, c.description)
		got.how = ""
		assert.Equal(t, c.want, got, c.description)
	}
}

func TestTextThatCannotBeReadIsAnErrorAndNotTCP(t *testing.T) {
	const changed = "# path 0 goes by rc_mlx5 on mlx5_0:1\n"
	for _, lanes := range [][]string{nil, {"rc_mlx5/mlx5_0:1"}} {
		_, err := endpointFacts{lanes: lanes, description: changed}.choosePath(false)
		require.ErrorContains(t, err, "cannot be read")
	}
	_, err := readNICs(changed)
	require.ErrorContains(t, err, "cannot be read")

	got, err := endpointFacts{lanes: []string{"tcp/eth0"}, description: changed}.choosePath(false)
	require.NoError(t, err, "UCX has said that it is TCP")
	assert.Zero(t, got)
}

func TestLanesAreQueriedWhereUCXCanTell(t *testing.T) {
	lanes := newRoute(t, Transport{Way: TCP}).link.channels[0].facts().lanes
	if versionAtLeast(1, 14) {
		assert.Equal(t, []string{"tcp/lo"}, lanes)
	} else {
		assert.Empty(t, lanes)
	}
}

func TestAKeyShowsWhichNICsHaveRegisteredItsMemory(t *testing.T) {
	nics, err := readNICs(`
#      resource 1  :  md 1  dev 1  flags -- tcp/eth0
#      resource 6  :  md 4  dev 5  flags -- rc_verbs/mlx5_0:1
#      resource 7  :  md 4  dev 5  flags -- dc_mlx5/mlx5_0:1
#      resource 10 :  md 11 dev 6  flags -- srd/efa_0:1`)
	require.NoError(t, err)
	require.Equal(t, []nic{{"mlx5_0:1", 4}, {"efa_0:1", 11}}, nics)
	assert.NoError(t, checkRegistered([]byte{1 << 4, 1 << 3, 0, 0, 0, 0, 0, 0, 9}, nics))
	assert.ErrorContains(t, checkRegistered([]byte{0xff, 0, 0, 0, 0, 0, 0, 0, 9}, nics), "efa_0:1 has not registered")
	assert.ErrorContains(t, checkRegistered(nil, nics), "mlx5_0:1 has not registered")

	// A real key: that of memory which UCX has allocated is good for no domain beyond those of its context.
	key := newRoute(t, Transport{Way: RMA}).target.(*region).shared.Keys[0]
	assert.Error(t, checkRegistered(key, []nic{{"absent", 20}}))
}

func TestTheFirstOfTheFastestPortsIsTheDefault(t *testing.T) {
	ports := []sysfs.NIC{{Name: "a:1", Gbps: 25}, {Name: "b:1", Gbps: 400}, {Name: "c:1", Gbps: 400}, {Name: "hidden:1", Gbps: 800}}
	assert.Equal(t, "b:1", fastest([]nic{{name: "a:1"}, {name: "b:1"}, {name: "c:1"}}, ports))
}

func TestAWorkerSleepsWithoutABoundOnlyOnTransportsThatWakeIt(t *testing.T) {
	assert.True(t, allWake([]string{"rc_mlx5/mlx5_0:1", "ud_mlx5/mlx5_0:1", "tcp/lo", "sysv/memory", "self/memory", "cuda_copy/cuda"}))
	assert.False(t, allWake([]string{"tcp/lo", "srd/efa_0:1"}))
	assert.False(t, allWake([]string{"unheard_of/x"}))
	assert.True(t, newDriver(t, Transport{}).(*driver).workers[0].sleepsUnbound)
}

func TestWaysThatPutKeepTheTransportForGPUMemory(t *testing.T) {
	t.Setenv("UCX_TLS", "")
	for _, way := range []Way{Auto, RMA} {
		excluded, ok := strings.CutPrefix(Transport{Way: way}.ucxConfig()["TLS"], "^")
		require.True(t, ok)
		assert.NotContains(t, strings.Split(excluded, ","), "cuda_copy")
		assert.NotContains(t, strings.Split(excluded, ","), "cuda")
	}
}
