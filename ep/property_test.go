package ep_test

import (
	"flag"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/reference"
)

// cases sets how many cases rapid draws on a backend, by what one costs there.
func cases(t *testing.T, b backend) {
	n := 8
	switch {
	case b.onGPU() && simulated:
		n = 4
	case b.onGPU():
		n = 20
	case strings.HasPrefix(b.name, "cpu/inproc") || strings.HasPrefix(b.name, "cpu/copy"):
		n = 60
	}
	if short() {
		n = (n + 3) / 4
	}
	if testing.Short() { // rapid then takes a fifth, rounded down
		n *= 5
	}
	require.NoError(t, flag.Set("rapid.checks", strconv.Itoa(n**scale)))
}

// dice draws evenly from a seed. Rapid's own draws favour small values and start alike on every backend,
// which would waste the few cases that a slow backend gets.
type dice struct{ *rand.Rand }

func newDice(t *rapid.T, b backend) dice {
	var salt [32]byte
	copy(salt[:], b.name)
	return dice{rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), rand.NewChaCha8(salt).Uint64()))}
}

func pick[T any](d dice, choices ...T) T { return choices[d.IntN(len(choices))] }

func (d dice) upTo(most int) int { return 1 + d.IntN(most) }

func (d dice) oneIn(n int) bool { return d.IntN(n) == 0 }

func (d dice) config(b backend) (c ep.Config, ranks int) {
	ranks, tokens, hidden := d.upTo(6), 40, 1100
	if b.onGPU() {
		ranks = d.upTo(4)
	}
	if b.onGPU() && simulated {
		tokens, hidden = 12, 600
	}
	c = ep.Config{
		Experts: pick(d, d.upTo(3), d.upTo(16), d.upTo(80)), TopK: pick(d, d.upTo(3), d.upTo(8), d.upTo(8), d.upTo(64), 64),
		Hidden: pick(d, d.upTo(20), d.upTo(hidden), 8*d.upTo(hidden/8), 128*d.upTo(hidden/128)), MaxTokens: d.upTo(tokens),
		Element: pick(d, ep.BF16, ep.F16),
		Combine: pick(d, ep.Exact, ep.Local), Layout: pick(d, ep.Contiguous, ep.Batched, ep.PerToken), InFlight: pick(d, 1, 2, 2),
		CombineWire: pick(d, ep.Plain, ep.Plain, ep.FP8),
	}
	if c.Layout == ep.PerToken {
		c.Combine = ep.Local
	}
	if c.TopK > 8 || c.Experts > 16 {
		c.MaxTokens = min(c.MaxTokens, 8)
	}
	if c.Layout == ep.Contiguous {
		c.Alignment = pick(d, 0, 1, 3, 8)
	}
	d.format(&c, hidden)
	if d.oneIn(2) { // room for any table
		c.MaxLocalExperts = c.Experts
	}
	return c, ranks
}

func (d dice) format(c *ep.Config, hidden int) {
	c.Wire, c.RowBytes, c.ScaleBytes, c.ScaleLayout = pick(d, ep.Plain, ep.FP8, ep.FP8Pow2, ep.Opaque), 0, 0, ep.RowMajor
	switch c.Wire {
	case ep.FP8:
		c.ScaleLayout = pick(d, ep.RowMajor, ep.ColumnMajor)
	case ep.FP8Pow2:
		c.ScaleLayout = pick(d, ep.RowMajor, ep.ColumnMajor, ep.PackedUE8M0)
	case ep.Opaque:
		c.RowBytes, c.ScaleBytes = pick(d, d.upTo(hidden), 16*d.upTo(20)), pick(d, 0, d.upTo(70), 4*d.upTo(70))
		if c.ScaleBytes%4 == 0 {
			c.ScaleLayout = pick(d, ep.RowMajor, ep.ColumnMajor)
		}
	}
}

// table may leave ranks without experts.
func (d dice) table(experts, ranks int) ep.Table {
	table, used := make(ep.Table, experts), d.Perm(ranks)[:pick(d, ranks, ranks, d.upTo(ranks))]
	for expert := range table {
		for _, i := range d.Perm(len(used))[:pick(d, 1, 1, d.upTo(len(used)))] {
			table[expert] = append(table[expert], used[i])
		}
	}
	return table
}

func (d dice) layer(c *cluster, full bool) *layer {
	most, tokens := c.config.MaxTokens, make([]int, c.maxRanks)
	for rank := range tokens {
		if tokens[rank] = pick(d, 0, 1, d.upTo(most), d.upTo(most), most); full {
			tokens[rank] = most
		}
	}
	config := c.config
	if config.Wire == ep.Plain && config.Hidden >= 64 && d.oneIn(2) {
		config.Wire, config.ScaleLayout = ep.FP8Pow2, pick(d, ep.RowMajor, ep.ColumnMajor, ep.PackedUE8M0)
	}
	l := d.manners(c.layerIn(config, tokens...), most)
	if l.keep = d.oneIn(3); config.Layout == ep.Batched && d.oneIn(2) {
		l.slab = l.rows()
	}
	return l
}

// rows is a slab that is enough for any routing of the layer's tokens.
func (l *layer) rows() (rows int) {
	for _, in := range l.inputs {
		rows += in.tokens + in.spare
	}
	return max(1, rows)
}

// manners chooses how each rank makes its calls.
func (d dice) manners(l *layer, most int) *layer {
	for rank := range l.inputs {
		in := &l.inputs[rank]
		in.idType, in.add = pick(d, ep.I16, ep.I32, ep.I64, ep.U32), pick(d, addNothing, addNothing, addTensor, addInPlace)
		in.skew, in.spare = pick(d, 0, 0, 1, 3), pick(d, 0, 0, d.IntN(most-in.tokens+1))
		in.setOut, in.bindOut, in.nilTensors = d.oneIn(3), d.oneIn(3), d.oneIn(2)
		in.late = l.Combine == ep.Exact && d.oneIn(3)
	}
	return l
}

// A move is one half of one of two steps.
type move struct {
	step int
	half half
}

// interleavings returns every order of the halves of two steps in which step 0 starts first.
func interleavings() (orders [][]move) {
	for choice := range 1 << 7 {
		order, done := []move{{0, sendDispatch}}, [2]half{sendDispatch, 0}
		for bit := range 7 {
			step := choice >> bit & 1
			done[step]++
			order = append(order, move{step, done[step]})
		}
		if done[0] == receiveCombine {
			orders = append(orders, order)
		}
	}
	return orders
}

func TestRandomStepsAgreeWithTheReferenceToTheBit(t *testing.T) {
	orders := interleavings()
	onBackends(t, []string{""}, func(t *testing.T, b backend) {
		cases(t, b)
		rapid.Check(t, func(t *rapid.T) {
			d := newDice(t, b)
			config, ranks := d.config(b)
			t.Logf("%d ranks, %+v", ranks, config)
			c := startStreaming(t, b, config, ranks)
			c.seed = d.Uint64()
			second := make([]*ep.Placement, ranks)
			c.each(func(r *rank) {
				var err error
				second[r.number], err = r.group.NewPlacement(ep.SpreadTable(config.Experts, c.members, 1))
				require.NoError(r, err)
			})

			// The first two steps are full, so that anything stale would show in the later ones.
			for turn := range rapid.IntRange(2, 3).Draw(t, "pairs of steps") {
				layers, order := [2]*layer{d.layer(c, turn == 0), d.layer(c, turn == 0)}, pick(d, orders...)
				if config.MaxLocalExperts != 0 {
					layers[0].table, layers[1].table = d.table(config.Experts, ranks), d.table(config.Experts, ranks)
				}
				if config.InFlight == 1 {
					order = slices.SortedStableFunc(slices.Values(order), func(a, b move) int { return a.step - b.step })
				}
				c.each(func(r *rank) {
					flights := [2]*flight{r.newFlight(layers[0]), r.newFlight(layers[1])}
					flights[1].batch.Placement = second[r.number]
					require.NoError(r, r.group.Placement().Set(layers[0].table, r.stream))
					require.NoError(r, second[r.number].Set(layers[1].table, r.stream))
					for _, m := range order {
						require.NoError(r, flights[m.step].do(m.half), "in %v", order)
					}
					for _, f := range flights {
						if f.l.keep {
							require.NoError(r, f.deliver())
							require.NoError(r, f.giveBack())
						}
					}
				})
			}
		})
	})
}

func TestTwoStepsWorkInEveryInterleaving(t *testing.T) {
	orders := interleavings()
	require.Len(t, orders, 35)
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		for _, order := range orders {
			layers := [2]*layer{c.layerOf(2, 1), c.layerOf(1, 3)}
			c.each(func(r *rank) {
				flights := [2]*flight{r.newFlight(layers[0]), r.newFlight(layers[1])}
				for _, m := range order {
					require.NoError(r, flights[m.step].do(m.half), "in %v", order)
				}
			})
		}
	})
}

// The suite builds its expectations from the reference's parts. This ties them to its whole layer.
func TestAStepGivesWhatTheReferenceLayerGives(t *testing.T) {
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		c := start(t, b, ep.Config{Experts: 7, TopK: 4, Hidden: 200, MaxTokens: 5, Wire: ep.FP8, Combine: ep.Local}, 3)
		l := c.layerOf(5, 0, 3)
		c.each(func(r *rank) {
			f := r.newFlight(l)
			require.NoError(r, f.do(wholeStep...))
			want, err := reference.Layer{
				Hidden: l.Hidden, TopK: l.TopK, Element: l.element, Wire: reference.FP8, Owners: reference.DefaultOwners(7, 3),
				X: valuesOf[uint16](f.input.x), IDs: f.input.ids, Weights: f.input.weights, Gains: l.gains,
			}.Combined()
			require.NoError(r, err)
			require.True(r, slices.Equal(want, valuesOf[uint16](r.read(f.y))))
		})
	})
}

func TestSixtyFourRanksTakeStepsInOneProcess(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "cpu/copy"}, func(t *testing.T, b backend) {
		if raced || short() && b.name == "cpu/copy" {
			t.Skip("2,016 connections take a while")
		}
		start(t, b, ep.Config{Experts: 100, TopK: 6, Hidden: 40, MaxTokens: 4, Wire: ep.FP8}, 64).rounds(3)
	})
}

func TestARankHoldsThousandsOfExperts(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "device/inproc"}, func(t *testing.T, b backend) {
		start(t, b, ep.Config{Experts: 8300, TopK: 8, Hidden: 8, MaxTokens: 20, Alignment: 2}, 2).rounds(1)
	})
}

// Rows go out in chunks while later ones are still being packed or summed, and a large In bypasses the cache.
func TestLargeStepsAreRight(t *testing.T) {
	if short() {
		t.Skip("the reference takes a while")
	}
	onBackends(t, mainBackends, func(t *testing.T, b backend) {
		if b.onGPU() && simulated {
			t.Skip("too slow on the simulator")
		}
		for _, config := range []ep.Config{{Wire: ep.FP8}, {Combine: ep.Local}} {
			config.Experts, config.TopK, config.Hidden, config.MaxTokens = 16, 4, 7168, 48
			if b.name == "cpu/inproc" && config.Wire == ep.Plain || b.onGPU() {
				config.MaxTokens = 512
			}
			c := start(t, b, config, 2)
			c.rounds(1)
			c.close()
		}
	})
}

// A GPU numbers a batch in chunks of 16 to 256 tokens, and takes thousands of replicas in several passes.
func TestLongBatchesAreNumberedInOrder(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "grid/inproc", "budget/"}, func(t *testing.T, b backend) {
		for _, config := range []ep.Config{
			{Experts: 5, TopK: 2, MaxTokens: 600, Combine: ep.Local},
			{Experts: 900, TopK: 64, MaxTokens: 70, MaxLocalExperts: 900},
		} {
			config.Hidden = 2
			c := start(t, b, config, 2)
			table := ep.SpreadTable(config.Experts, c.members, 1+config.MaxLocalExperts/config.Experts)
			c.place(table)
			long, shorter := c.layerOf(config.MaxTokens, 33), c.layerOf(0, config.MaxTokens/2)
			long.table, shorter.table, shorter.inputs[1].spare = table, table, config.MaxTokens/2
			c.each(func(r *rank) {
				r.round(long)
				r.round(shorter)
			})
			c.close()
		}
	})
}
