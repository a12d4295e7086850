package soak_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/cmd/epbench/internal/elastic"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/internal/etcdtest"
)

func TestHostsRecoverFromCutLinksAndOutliveTheStore(t *testing.T) {
	hub, hosts := newNetwork(t, 3)
	store := etcdtest.Start(t, etcdtest.Options{Address: hubAddress + ":2379", Prefix: hub.enter()})
	t.Setenv(harness.SecretVariable, "between these hosts")

	all, firstTwoHosts, lastHost := []int{0, 1, 2, 3, 4, 5}, []int{0, 1, 2, 3}, []int{4, 5}
	config := configFor("auto", len(all))
	config.Setup.Store, config.Setup.Job, config.Setup.NetDevices = "etcd://"+store.Address, "cut", "eth0"
	config.Workload.Tokens, config.Setup.Verbose = 16, testing.Verbose()
	cluster := newCluster(t, config)

	start := func(rank int) {
		require.NoError(t, hosts[rank/2].do(func() error { return cluster.Start(rank, all) }))
	}
	serveWhole := func(when string) {
		tally, err := cluster.Serve(unlessHung(t), elastic.Stint{Steps: 5}, nil)
		require.NoError(t, err, when)
		require.Zero(t, tally.LostSlots, when)
		require.Len(t, tally.Accounts, len(all), when)
		for rank, account := range tally.Accounts {
			want := map[int]string{}
			for _, peer := range all {
				want[peer] = "tcp"
			}
			want[rank^1] = "shm"
			delete(want, rank)
			require.Equal(t, want, account.Ways, "rank %d, %s", rank, when)
		}
	}
	rejoin := func(when string) {
		regroup(t, cluster, all, false, when)
		serveWhole(when)
	}
	// cut drops packets without a word to either end, in the middle of a step.
	cut := func(commands string) elastic.Tally {
		stint := elastic.Stint{Steps: 3, Doomed: lastHost, After: 1, At: layer.DispatchSent, Timeout: 2 * time.Second}
		tally, err := cluster.Serve(unlessHung(t), stint, func(e elastic.Event) {
			if e.Kind == elastic.Cue && e.Rank == lastHost[0] {
				require.NoError(t, hub.ip("%s", commands))
			}
		})
		require.NoError(t, err)
		agreed := tally.Accounts[0].Agreements
		require.Equal(t, firstTwoHosts, agreed[len(agreed)-1])
		require.Positive(t, tally.LostSlots, "the last host's experts have no replicas")
		return tally
	}

	for _, rank := range all {
		start(rank)
	}
	rejoin("at the start")

	// Two isolated ports cannot reach each other, but both still reach the first host.
	tally := cut("link set port1 type bridge_slave isolated on\nlink set port2 type bridge_slave isolated on")
	for _, rank := range lastHost {
		assert.True(t, tally.Accounts[rank].Dropped, "rank %d is on the higher side of the cut: %+v", rank, tally.Accounts[rank])
	}
	require.NoError(t, hub.ip("link set port1 type bridge_slave isolated off\nlink set port2 type bridge_slave isolated off"))
	rejoin("after the link between two hosts is back")

	store.Stop()
	serveWhole("while etcd is away")

	// A host that hears nobody cannot tell that from the death of all others, and is left a group of its own.
	tally = cut("link set port2 nomaster")
	for _, rank := range lastHost {
		agreed := tally.Accounts[rank].Agreements
		assert.Equal(t, lastHost, agreed[len(agreed)-1], "rank %d", rank)
	}
	cluster.Kill(5)
	require.NoError(t, hub.ip("link set port2 master hub"))
	store.Restart()
	start(5)
	rejoin("after the last host is back, with one old rank and one new")

	regroup(t, cluster, nil, false)
}
