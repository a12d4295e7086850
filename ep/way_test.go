package ep_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
)

// startLogging is start, and returns each rank's log too. Read those only when the cluster is closed.
func startLogging(t *testing.T, b backend, config ep.Config, ranks int) (*cluster, []bytes.Buffer) {
	c, logs := newCluster(t, b, config, ranks), make([]bytes.Buffer, ranks)
	c.prepare = func(r *rank, meshConfig *channels.Config, _ *ep.Config) {
		meshConfig.Logger = slog.New(slog.NewTextHandler(&logs[r.number], nil))
	}
	c.open(sequence(ranks)...)
	return c, logs
}

// requireWay checks the way from one rank to another, and some parts of its reason.
func (c *cluster) requireWay(from, to int, way string, reasons ...string) ep.PeerStats {
	c.t.Helper()
	stats, err := c.ranks[from].group.Stats()
	require.NoError(c.t, err)
	for _, peer := range stats.Peers {
		if peer.Rank == to {
			require.Equal(c.t, way, peer.Way, peer.Reason)
			for _, reason := range reasons {
				require.Contains(c.t, peer.Reason, reason)
			}
			return peer
		}
	}
	require.FailNow(c.t, "no such peer")
	return ep.PeerStats{}
}

func TestEveryPeerHasTheReasonForItsWayInStatsAndInTheLog(t *testing.T) {
	wants := map[string][2]string{
		"cpu/inproc":    {"inproc", "it is in this process"},
		"cpu/tcp":       {"tcp", "transport tcp was asked for"},
		"device/inproc": {"device", "it has imported this rank's window with a"},
		"device/tcp":    {"tcp-staged", "transport tcp was asked for; the transport cannot send from GPU memory"},
		"host/inproc":   {"inproc", "this rank was asked to keep its window in host memory"},
		"mixed/inproc":  {"inproc-staged", "it runs on a CPU"},
	}
	onBackends(t, slices.Collect(maps.Keys(wants)), func(t *testing.T, b backend) {
		c, logs := startLogging(t, b, small, 2)
		peer := c.requireWay(0, 1, wants[b.name][0], wants[b.name][1])
		c.close()
		require.Contains(t, logs[0].String(), fmt.Sprintf(`level=INFO msg="chose a way" peer=1 way=%s why=%q`, peer.Way, peer.Reason))
	})
}

func TestAPeerThatCannotHaveADemandedWayIsRefusedOnBothRanks(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "cpu/tcp", "mixed/inproc"}, func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		stats, err := c.ranks[0].group.Stats()
		require.NoError(t, err)
		have := stats.Peers[0]
		open := func(r *rank, name string, ways ...string) error {
			config := small
			if config.Name, config.Device = name, r.gpu; r.number == 0 {
				config.Ways = ways
			}
			_, err := ep.Open(r.ctx, r.mesh, config)
			return err
		}
		c.each(func(r *rank) {
			err := open(r, "refused", "device", "rma-direct")
			require.ErrorIs(r, err, channels.ErrMismatch)
			require.ErrorContains(r, err, fmt.Sprintf("rank 0 accepts only the way device or rma-direct, but its way to rank 1 would be %s: %s", have.Way, have.Reason))
		})
		c.each(func(r *rank) { require.NoError(r, open(r, "accepted", "device", have.Way)) })
		c.rounds(1)
	})
}

func TestAWayThatDoesNotExistIsBadInput(t *testing.T) {
	config := small
	config.Ways = []string{"device", "nvlink"}
	_, err := ep.SizeOf(config, 2)
	require.ErrorContains(t, err, `in Ways, "nvlink" is no way: choose from shm, tcp, rma, inproc, device, rma-direct`)
}
