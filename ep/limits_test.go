package ep_test

import (
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
)

var deepSeek = ep.Config{Experts: 256, TopK: 8, Hidden: 7168, MaxTokens: 128, Wire: ep.FP8}

func TestABadConfigIsRefusedWithItsValueAndBound(t *testing.T) {
	c := start(t, plainBackend(), small, 1)
	for want, spoil := range map[string]func(*ep.Config){
		"Hidden is 65537, outside 1..65536":      func(c *ep.Config) { c.Hidden = 65537 },
		"Hidden is 0":                            func(c *ep.Config) { c.Hidden = 0 },
		"TopK is 65, outside 1..64":              func(c *ep.Config) { c.TopK = 65 },
		"Experts is 32768, outside 1..32767":     func(c *ep.Config) { c.Experts = 32768 },
		"MaxTokens is 65537, outside 1..65536":   func(c *ep.Config) { c.MaxTokens = 65537 },
		"MaxTokens is -1":                        func(c *ep.Config) { c.MaxTokens = -1 },
		"InFlight is 3, outside 1..2":            func(c *ep.Config) { c.InFlight = 3 },
		"Wire is 9":                              func(c *ep.Config) { c.Wire = 9 },
		"Element is F32 but must be BF16 or F16": func(c *ep.Config) { c.Element = ep.F32 },
		"RowBytes is 0":                          func(c *ep.Config) { c.Wire = ep.Opaque },
		"for the opaque wire, but Wire is plain": func(c *ep.Config) { c.RowBytes = 4 },
		"the batched layout has none":            func(c *ep.Config) { c.Layout, c.Alignment = ep.Batched, 8 },
		"needs Wire fp8-pow2, not fp8":           func(c *ep.Config) { c.Wire, c.ScaleLayout = ep.FP8, ep.PackedUE8M0 },
		"Wire plain has no scales":               func(c *ep.Config) { c.ScaleLayout = ep.ColumnMajor },
		"MaxLocalExperts is 7 but 8 experts":     func(c *ep.Config) { c.MaxLocalExperts = 7 },
		"needs Combine local, not exact":         func(c *ep.Config) { c.Layout = ep.PerToken },
		"the per-token layout has none":          func(c *ep.Config) { c.Layout, c.Combine, c.Alignment = ep.PerToken, ep.Local, 8 },
		"CombineWire is fp8-pow2":                func(c *ep.Config) { c.CombineWire = ep.FP8Pow2 },
		"ScaleBytes is 6": func(c *ep.Config) {
			c.Wire, c.RowBytes, c.ScaleBytes, c.ScaleLayout = ep.Opaque, 8, 6, ep.ColumnMajor
		},
	} {
		config := small
		spoil(&config)
		_, err := ep.Open(c.ctx, c.ranks[0].mesh, config)
		require.ErrorIs(t, err, ep.ErrBadInput)
		require.ErrorContains(t, err, want)
		_, err = ep.SizeOf(config, 1)
		require.ErrorContains(t, err, want)
	}
	_, err := ep.SizeOf(small, 1025)
	require.ErrorContains(t, err, "1025 ranks are outside 1..1024")
	_, err = ep.Open(c.ctx, nil, small)
	require.ErrorIs(t, err, ep.ErrBadInput)
	_, err = ep.Open(c.ctx, c.ranks[0].mesh, small)
	require.ErrorContains(t, err, "already open on this mesh")
	c.rounds(1)
}

func TestTooMuchMemoryIsRefusedWithTheFigureNeeded(t *testing.T) {
	huge := ep.Config{Experts: 32767, TopK: 64, Hidden: 65536, MaxTokens: 65536, Name: "huge"}
	_, err := ep.SizeOf(huge, 1024)
	require.ErrorContains(t, err, "lower MaxTokens")

	c := newCluster(t, plainBackend(), small, 256)
	c.open(0)
	_, err = ep.Open(c.ctx, c.ranks[0].mesh, huge)
	require.ErrorIs(t, err, ep.ErrBadInput)
	require.Regexp(t, `needs [\d.]+ TiB \(\d+ bytes\) of host memory but .* is available`, err.Error())
}

func TestEachLimitCanBeReached(t *testing.T) {
	onBackends(t, []string{"cpu/copy", "device/inproc"}, func(t *testing.T, b backend) {
		for _, config := range []ep.Config{
			{Experts: 2, TopK: 1, Hidden: 65536, MaxTokens: 1, Wire: ep.FP8},
			{Experts: 128, TopK: 64, Hidden: 3, MaxTokens: 2},
			{Experts: 2, TopK: 1, Hidden: 1, MaxTokens: 65536},
		} {
			if config.MaxTokens > 2 && (short() || b.onGPU() && simulated) {
				continue
			}
			c := start(t, b, config, 2)
			l := c.layerOf(config.MaxTokens, 1).route(func(_, _, slot int) int { return config.Experts - 1 - slot })
			c.each(func(r *rank) { r.round(l) })
			c.close()
		}
		c := newCluster(t, b, small, 1024)
		c.open(0, 1023)
		c.rounds(1)
	})
}

func TestTheDeepSeekShapeRegistersAtMost512MiB(t *testing.T) {
	size, err := ep.SizeOf(deepSeek, 8)
	require.NoError(t, err)
	require.LessOrEqual(t, size.Window+7*size.Inbox, 512<<20)
}

func TestAGPUHasAHostWindowOnlyIfAPeerReadsIt(t *testing.T) {
	config := ep.Config{Experts: 4, TopK: 2, Hidden: 1024, MaxTokens: 64}
	size, err := ep.SizeOf(config, 2)
	require.NoError(t, err)
	for name, needed := range map[string]bool{"device/inproc": false, "device/copy": true, "mixed/inproc": true, "host/inproc": true} {
		onBackends(t, []string{name}, func(t *testing.T, b backend) {
			c := newCluster(t, b, config, 2)
			var largest atomic.Int64
			c.prepare = func(r *rank, config *channels.Config, _ *ep.Config) {
				if r.number == 0 {
					config.Transport = meter{config.Transport, &largest}
				}
			}
			c.open(0, 1)
			l := c.layerOf(2, 3)
			c.each(func(r *rank) { r.round(l) })
			require.Equal(t, needed, int(largest.Load()) > size.Window*9/10, "the largest region has %d bytes", largest.Load())
		})
	}
}

func TestStatsCountWhatHappened(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		l := c.layerOf(4, 1).route(func(_, _, slot int) int { return []int{1, 6, 6}[slot] })
		size, err := ep.SizeOf(small, 2)
		require.NoError(t, err)
		c.each(func(r *rank) {
			r.round(l)
			r.round(l)
			require.NoError(r, r.group.Barrier(r.ctx))
			stats, err := r.group.Stats()
			require.NoError(r, err)
			require.EqualValues(r, 2, stats.Steps)
			require.Equal(r, [][]uint64{{0, 10, 0, 0, 0, 0, 0, 0}, {0, 0, 0, 0, 0, 0, 10, 0}}[r.number], stats.ExpertRows)
			require.Len(r, stats.Peers, 1)

			peer, sent := stats.Peers[0], uint64(0)
			for _, bytes := range peer.ChannelBytes {
				sent += bytes
			}
			require.True(r, peer.Rank == 1-r.number && peer.Active && peer.Failures == 0, "%+v", peer)
			if b.inPlace() {
				require.Equal(r, size.Window, stats.RegisteredBytes)
				require.Zero(r, sent)
			} else {
				require.Equal(r, size.Window+size.Inbox, stats.RegisteredBytes)
				require.GreaterOrEqual(r, sent, uint64(2*5*2*small.Hidden))
			}
		})
	})
}

func TestABadTableIsRefusedAndChangesNothing(t *testing.T) {
	c := start(t, plainBackend(), ep.Config{Experts: 3, TopK: 2, Hidden: 4, MaxTokens: 4, MaxLocalExperts: 2}, 2)
	placement := c.ranks[0].group.Placement()
	for want, table := range map[string]ep.Table{
		"lists 2 experts but Experts is 3":                {{0}, {1}},
		"gives expert 1 no rank":                          {{0}, {}, {1}},
		"puts expert 2 on rank 2, outside 0..1":           {{0}, {1}, {2}},
		"puts expert 0 on rank 1 twice":                   {{1, 1}, {0}, {0}},
		"gives rank 1 3 experts but MaxLocalExperts is 2": {{1}, {1}, {0, 1}},
	} {
		err := placement.Set(table, 0)
		require.ErrorIs(t, err, ep.ErrBadInput)
		require.ErrorContains(t, err, want)
	}
	require.ErrorIs(t, new(ep.Placement).Set(nil, 0), ep.ErrBadInput)
	require.Equal(t, []int{0, 1}, placement.Local())
	c.rounds(1)
}

func TestSpreadOverAllGivesARankThatStartsAloneOnlyItsOwnExperts(t *testing.T) {
	c := start(t, plainBackend(), small, 2)
	config := ep.Config{Experts: 4, TopK: 2, Hidden: 4, MaxTokens: 4, Name: "alone", Members: []int{1}, MaxLocalExperts: 2}
	_, err := ep.Open(c.ctx, c.ranks[1].mesh, config)
	require.ErrorContains(t, err, "4 experts on 1 ranks need 4")

	config.SpreadOverAll = true
	group, err := ep.Open(c.ctx, c.ranks[1].mesh, config)
	require.NoError(t, err)
	defer group.Close()
	require.Equal(t, ep.Table{{0}, {0}, {1}, {1}}, group.Placement().Table())
	require.Equal(t, []int{1}, group.Active())
}
