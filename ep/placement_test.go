package ep_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
)

func TestAPlacementGivesACopyOfItsTable(t *testing.T) {
	c := start(t, plainBackend(), roomy, 3)
	placement := c.ranks[1].group.Placement()
	require.Equal(t, ep.SpreadTable(roomy.Experts, c.members, 1), placement.Table())

	c.place(ep.Table{{2, 0}, {1}, {1}, {0}, {2, 1, 0}, {2}, {2}, {0}})
	placement.Table()[1][0] = 2
	require.Equal(t, ep.Table{{0, 2}, {1}, {1}, {0}, {0, 1, 2}, {2}, {2}, {0}}, placement.Table())
	require.Nil(t, new(ep.Placement).Table())
}

func TestLoadStartsAgainWithEachTable(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "device/inproc"}, func(t *testing.T, b backend) {
		c := start(t, b, small, 1)
		l := c.layerOf(4).route(func(_, _, slot int) int { return []int{1, 6, 6}[slot] })
		c.each(func(r *rank) {
			placement := r.group.Placement()
			r.round(l)
			r.round(l)
			require.NoError(r, placement.Set(l.table, r.stream))
			r.round(l)
			load, err := placement.Load()
			require.NoError(r, err)
			require.Equal(r, []uint64{0, 4, 0, 0, 0, 0, 4, 0}, load)
			rows, err := placement.ExpertRows()
			require.NoError(r, err)
			require.Equal(r, []uint64{0, 12, 0, 0, 0, 0, 12, 0}, rows)
		})
	})
}

// Expert 0 is on ranks 0 and 1. Rank 2 has no replica of its own, and spreads its tokens over both.
func TestPreferLocalKeepsTokensOnARankWithAReplica(t *testing.T) {
	onBackends(t, append([]string{"cpu/inproc", "cpu/copy"}, mainGPUs...), func(t *testing.T, b backend) {
		for _, combine := range []ep.CombineMode{ep.Exact, ep.Local} {
			config := roomy
			config.PreferLocal, config.Combine = true, combine
			c := start(t, b, config, 3)
			table := ep.SpreadTable(config.Experts, c.members, 2)
			c.place(table)
			lopsided, random := c.layerOf(6, 1, 0).route(func(_, _, _ int) int { return 0 }), c.layer()
			lopsided.table, random.table = table, table
			c.each(func(r *rank) {
				r.round(lopsided)
				load, err := r.group.Placement().Load()
				require.NoError(r, err)
				require.Equal(r, []uint64{6, 1, 0}[r.number], load[0])
				r.round(random)
			})
		}
	})
}

func TestRanksNeedNotAgreeOnPreferLocal(t *testing.T) {
	c := newCluster(t, plainBackend(), roomy, 2)
	c.prepare = func(r *rank, _ *channels.Config, config *ep.Config) { config.PreferLocal = r.number == 0 }
	c.open(0, 1)
	c.rounds(1)
}

func TestSizeOfIsWhatAnElasticGroupRegisters(t *testing.T) {
	const capacity = 16
	config := ep.Config{Experts: 64, TopK: 8, Hidden: 256, MaxTokens: 8, Layout: ep.Batched}
	full, err := ep.SizeOf(config, capacity)
	require.NoError(t, err)
	config.Members = []int{0, 1}
	size, err := ep.SizeOf(config, capacity)
	require.NoError(t, err)
	require.Greater(t, size.Window, 4*full.Window)

	onBackends(t, []string{"cpu/inproc", "cpu/copy"}, func(t *testing.T, b backend) {
		c, want := newCluster(t, b, config, capacity), size.Window
		if c.open(0, 1); !b.inPlace() {
			want += size.Inbox
		}
		stats, err := c.ranks[0].group.Stats()
		require.NoError(t, err)
		require.Equal(t, want, stats.RegisteredBytes)
	})
}
