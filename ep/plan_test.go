package ep_test

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/epmesh/epmesh/ep"
)

// planCase is a request with the means to check its table.
type planCase struct{ ep.PlanRequest }

// newPlanCase has the ranks from 0, on hosts of equal size.
func newPlanCase(experts, ranks, perHost int) planCase {
	c := planCase{ep.PlanRequest{Experts: experts}}
	for rank := range ranks {
		c.Ranks, c.Hosts = append(c.Ranks, rank), append(c.Hosts, fmt.Sprint("host", rank/perHost))
	}
	return c
}

var loadKinds = []string{"none", "uniform", "log-normal", "one hot"}

func makeLoad(kind string, experts int, random *rand.Rand) []uint64 {
	if kind == "none" {
		return nil
	}
	load := make([]uint64, experts)
	for expert := range load {
		load[expert] = 9000 + random.Uint64N(2000)
		if kind == "log-normal" {
			load[expert] = uint64(1e4 * math.Exp(random.NormFloat64()))
		}
	}
	if kind == "one hot" {
		load[random.IntN(experts)] += random.Uint64N(1e4 * uint64(experts))
	}
	return load
}

func drawRandom(t *rapid.T) *rand.Rand {
	return rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
}

func drawLoad(t *rapid.T, experts int) []uint64 {
	if rapid.IntRange(0, 4).Draw(t, "kind of counts") == 4 {
		return rapid.SliceOfN(rapid.Uint64(), experts, experts).Draw(t, "load")
	}
	return makeLoad(rapid.SampledFrom(loadKinds).Draw(t, "load"), experts, drawRandom(t))
}

const planRanks = 24

func drawRanks(t *rapid.T) []int {
	ranks := drawRandom(t).Perm(planRanks)
	return ranks[:rapid.IntRange(1, planRanks).Draw(t, "ranks")]
}

// drawPlanCase has any ranks below planRanks, on hosts that are equal, unequal or not named.
func drawPlanCase(t *rapid.T) planCase {
	c := newPlanCase(rapid.IntRange(1, 96).Draw(t, "experts"), planRanks, rapid.IntRange(1, 8).Draw(t, "ranks a host"))
	switch rapid.IntRange(0, 2).Draw(t, "layout") {
	case 1:
		c.Hosts = rapid.SliceOfN(rapid.SampledFrom([]string{"a", "b", "c", "d", "e"}), planRanks, planRanks).Draw(t, "hosts")
	case 2:
		c.Hosts = nil
	}
	c.Ranks, c.Load = drawRanks(t), drawLoad(t, c.Experts)
	c.MinReplicas, c.Spare = rapid.IntRange(0, 3).Draw(t, "replicas"), rapid.IntRange(0, 64).Draw(t, "spare")
	c.drawBound(t)
	return c
}

// drawBound sets no bound, or one that leaves little or no free room.
func (c *planCase) drawBound(t *rapid.T) {
	c.MaxLocalExperts = 0
	if slack := rapid.IntRange(-1, 3).Draw(t, "slack"); slack >= 0 {
		c.MaxLocalExperts = c.share(c.Experts*c.least()) + slack
	}
}

func (c planCase) least() int          { return min(max(c.MinReplicas, 1), len(c.Ranks)) }
func (c planCase) most() int           { return min(cmp.Or(c.MaxLocalExperts, c.Experts), c.Experts) }
func (c planCase) share(slots int) int { return (slots + len(c.Ranks) - 1) / len(c.Ranks) }

func (c planCase) host(rank int) string {
	if c.Hosts == nil {
		return ""
	}
	return c.Hosts[rank]
}

func (c planCase) onHosts(ranks []int) map[string]int {
	counts := map[string]int{}
	for _, rank := range ranks {
		counts[c.host(rank)]++
	}
	return counts
}

func (c planCase) survivors(expert int) []int {
	return slices.DeleteFunc(slices.Clone(c.Current[expert]), func(rank int) bool { return !slices.Contains(c.Ranks, rank) })
}

// plan checks what holds of every table.
func (c planCase) plan(t require.TestingT) ep.Table {
	given := fmt.Sprint(c.PlanRequest)
	table, err := ep.Replan(c.PlanRequest)
	require.NoError(t, err)
	require.Equal(t, given, fmt.Sprint(c.PlanRequest), "the request was changed")
	require.Len(t, table, c.Experts)
	for _, holders := range table {
		require.GreaterOrEqual(t, len(holders), c.least())
		require.IsIncreasing(t, holders)
	}
	for rank, held := range heldByRank(table) {
		require.Contains(t, c.Ranks, rank)
		require.LessOrEqual(t, held, c.most())
	}
	return table
}

func (c planCase) fresh(t require.TestingT) ep.Table {
	c.Current = nil
	return c.plan(t)
}

func heldByRank(table ep.Table) map[int]int {
	held := map[int]int{}
	for _, rank := range slices.Concat(table...) {
		held[rank]++
	}
	return held
}

func slotsIn(table ep.Table) int { return len(slices.Concat(table...)) }

// movedTo lists the rank of each move.
func movedTo(before, after ep.Table) (ranks []int) {
	for expert, holders := range after {
		for _, rank := range holders {
			if !slices.Contains(before[expert], rank) {
				ranks = append(ranks, rank)
			}
		}
	}
	return ranks
}

func (c planCase) busiest(table ep.Table) float64 {
	load, even := make([]float64, slices.Max(c.Ranks)+1), c.Load == nil || slices.Max(c.Load) == 0
	for expert, holders := range table {
		tokens := 1.0
		if !even {
			tokens = float64(c.Load[expert])
		}
		for _, rank := range holders {
			load[rank] += tokens / float64(len(holders))
		}
	}
	return slices.Max(load)
}

// requireFullAndApart checks that all slots are used, that no rank is over an even share, and that no
// table within that bound has its replicas on more hosts. The last is a minimum-cost flow, which is at
// its best when no cycle of moves between hosts gains anything.
func (c planCase) requireFullAndApart(t require.TestingT, table ep.Table) {
	slots := min(c.Experts*c.least()+c.Spare, len(c.Ranks)*c.most())
	require.Equal(t, slots, slotsIn(table))
	for _, held := range heldByRank(table) {
		require.LessOrEqual(t, held, c.share(slots))
	}

	size, used := c.onHosts(c.Ranks), c.onHosts(slices.Concat(table...))
	gains := map[[2]string]int{}
	offer := func(from, to string, gain int) {
		if known, ok := gains[[2]string{from, to}]; !ok || gain > known {
			gains[[2]string{from, to}] = gain
		}
	}
	for _, holders := range table {
		on := c.onHosts(holders)
		for from := range on {
			for to := range size {
				if on[to] < size[to] {
					offer(from, to, min(on[from]-1, 1)-min(on[to], 1))
				}
			}
		}
	}
	for from := range size {
		for to := range size {
			if used[from] < size[from]*c.share(slots) {
				offer(from, to, 0) // a free slot ends a chain, wherever it began
			}
		}
	}
	best := map[string]int{}
	for round, changed := 0, true; changed; round++ {
		require.LessOrEqual(t, round, len(size), "replicas could be on more hosts: %v on %v", table, c.Hosts)
		changed = false
		for arc, gain := range gains {
			if best[arc[0]]+gain > best[arc[1]] {
				best[arc[1]], changed = best[arc[0]]+gain, true
			}
		}
	}
}

func TestReplanPutsReplicasOnAsManyHostsAsItCan(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c := drawPlanCase(t)
		c.requireFullAndApart(t, c.plan(t))
	})
}

func TestReplanBalancesAsWellAsPlanTable(t *testing.T) {
	for _, shape := range [][3]int{{64, 8, 8}, {256, 32, 32}, {256, 72, 32}, {896, 256, 384}} {
		for _, kind := range loadKinds[1:] {
			c := newPlanCase(shape[0], shape[1], 4)
			c.Spare, c.Load = shape[2], makeLoad(kind, c.Experts, rand.New(rand.NewPCG(1, 0)))
			blind, err := ep.PlanTable(c.Load, c.Ranks, c.Spare)
			require.NoError(t, err)
			assert.Less(t, c.busiest(c.plan(t)), 1.02*c.busiest(blind), "%v, %s", shape, kind)
		}
	}
}

func TestReplanDependsOnNoOrderOfRanksOrNamesOfHosts(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c := drawPlanCase(t)
		if rapid.Bool().Draw(t, "from a table") {
			c.Current, c.Rebalance = ep.SpreadTable(c.Experts, drawRanks(t), 2), rapid.Bool().Draw(t, "rebalance")
		}
		table := c.plan(t)
		slices.Reverse(c.Ranks)
		for _, holders := range c.Current {
			slices.Reverse(holders)
		}
		for rank, host := range c.Hosts {
			c.Hosts[rank] = fmt.Sprint(255-host[len(host)-1], host)
		}
		require.Equal(t, table, c.plan(t))
	})
}

// Ranks of different architectures plan apart and must agree, so every machine must get this hash.
func TestReplanGivesTheSameTablesOnEveryMachine(t *testing.T) {
	c, hash, random := newPlanCase(256, 32, 8), fnv.New64a(), rand.New(rand.NewPCG(1, 0))
	all := c.Ranks
	c.Spare, c.MinReplicas = 32, 2
	for step, ranks := range []int{32, 29, 31, 31} {
		c.Ranks, c.Load, c.Rebalance = all[:ranks], makeLoad("one hot", c.Experts, random), step == 3
		c.Current = c.plan(t)
		fmt.Fprint(hash, c.Current)
	}
	assert.Equal(t, uint64(0xbfc9a3d76b3b9c40), hash.Sum64())
}

func TestReplanTakesNoLoadAsEven(t *testing.T) {
	c := newPlanCase(50, 7, 2)
	c.Spare = 9
	table := c.plan(t)
	for _, count := range []uint64{0, 1, math.MaxUint64/2 + 1} {
		c.Load = slices.Repeat([]uint64{count}, c.Experts)
		assert.Equal(t, table, c.plan(t))
	}
}

func TestRecoveryMovesTheLostExpertsToTheLeastLoadedRanks(t *testing.T) {
	c := newPlanCase(256, 64, 8)
	c.Current, c.Ranks = ep.SpreadTable(256, c.Ranks, 1), c.Ranks[1:]
	assert.Len(t, movedTo(c.Current, c.plan(t)), 4)

	c.Load = slices.Repeat([]uint64{100}, 256)
	for _, rank := range []int{9, 20, 41, 63} {
		c.Load[4*rank] = 50
	}
	assert.ElementsMatch(t, []int{9, 20, 41, 63}, movedTo(c.Current, c.plan(t)))

	clear(c.Load[4*20 : 4*21])
	c.MaxLocalExperts = 6
	assert.Equal(t, 6, heldByRank(c.plan(t))[20])
}

func TestRecoveryMovesOnlyTheLostReplicas(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c := drawPlanCase(t)
		c.Current = c.plan(t)
		held := heldByRank(c.Current)
		c.Ranks = slices.DeleteFunc(c.Ranks, func(rank int) bool { return held[rank] == 0 })
		c.Ranks = c.Ranks[:rapid.IntRange(1, len(c.Ranks)).Draw(t, "survivors")]
		if c.Experts*c.least() > len(c.Ranks)*c.most() {
			_, err := ep.Replan(c.PlanRequest)
			require.ErrorIs(t, err, ep.ErrBadInput)
			require.ErrorContains(t, err, "no room")
			c.MaxLocalExperts = c.share(c.Experts * c.least())
		}
		table, lost, hosts := c.plan(t), 0, len(c.onHosts(c.Ranks))
		for expert, holders := range table {
			kept := c.survivors(expert)
			missing := max(c.least()-len(kept), 0)
			lost += missing
			if c.MaxLocalExperts == 0 {
				require.Subset(t, holders, kept)
				require.Len(t, c.onHosts(holders), min(len(c.onHosts(kept))+missing, hosts))
			}
		}
		// With several replicas and a bound, the only room may be on a rank that has the expert.
		if moves := len(movedTo(c.Current, table)); c.least() == 1 || c.MaxLocalExperts == 0 {
			require.Equal(t, lost, moves)
		} else {
			require.LessOrEqual(t, moves, 2*lost)
		}
	})
}

func TestRecoveryMakesRoomOnFullRanks(t *testing.T) {
	c := newPlanCase(4, 3, 1)
	c.Current, c.Ranks, c.MaxLocalExperts = ep.Table{{0, 1}, {0}, {1}, {2}}, []int{0, 1}, 2
	table := c.plan(t)
	assert.Len(t, table[0], 1, "the spare replica gives way")
	assert.Len(t, movedTo(c.Current, table), 1)

	// Only rank 0 has room, and it holds expert 0 already.
	c = newPlanCase(3, 4, 1)
	c.Current, c.Ranks, c.MinReplicas, c.MaxLocalExperts = ep.Table{{0, 3}, {1, 2}, {1, 2}}, []int{0, 1, 2}, 2, 2
	assert.Len(t, movedTo(c.Current, c.plan(t)), 2)
}

func TestAdmissionMovesOnlyTheJoinersShare(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c := drawPlanCase(t)
		all := c.Ranks
		c.Ranks = all[:rapid.IntRange(c.least(), len(all)).Draw(t, "old ranks")]
		c.drawBound(t)
		c.Current = c.plan(t)
		c.Ranks = all
		table := c.plan(t)

		before, after := heldByRank(c.Current), heldByRank(table)
		for _, rank := range movedTo(c.Current, table) {
			require.Zero(t, before[rank], "a replica moved to an old rank")
			require.LessOrEqual(t, after[rank], c.share(slotsIn(table)))
		}
		for expert, holders := range table {
			require.Len(t, holders, len(c.Current[expert]))
			require.GreaterOrEqual(t, len(c.onHosts(holders)), len(c.onHosts(c.Current[expert])))
		}
		for _, rank := range all {
			if before[rank] == 0 && c.Hosts == nil {
				require.GreaterOrEqual(t, after[rank], slotsIn(table)/len(all))
			}
		}
	})
}

func TestAdmissionGivesTheJoinerAnEvenLoad(t *testing.T) {
	for _, kind := range loadKinds {
		c := newPlanCase(256, 32, 8)
		all := c.Ranks
		c.Ranks, c.Spare, c.Load = all[:31], 32, makeLoad(kind, c.Experts, rand.New(rand.NewPCG(1, 0)))
		c.Current = c.plan(t)
		c.Ranks = all
		table := c.plan(t)
		assert.Equal(t, slices.Repeat([]int{31}, 9), movedTo(c.Current, table), kind)
		assert.LessOrEqual(t, c.busiest(table), c.busiest(c.Current), kind)
	}
}

func TestAJoinerTakesThePlaceOfARankThatLeft(t *testing.T) {
	c := newPlanCase(256, 65, 8)
	c.Current, c.Ranks = ep.SpreadTable(256, c.Ranks[:64], 1), c.Ranks[1:]
	c.Load = makeLoad("log-normal", c.Experts, rand.New(rand.NewPCG(1, 0)))
	assert.Equal(t, []int{64, 64, 64, 64}, movedTo(c.Current, c.plan(t)))

	restarted := planCase{ep.PlanRequest{Experts: 4, Current: ep.Table{{0}, {0}, nil, nil}, Ranks: []int{0, 1}}}
	assert.Equal(t, ep.Table{{0}, {0}, {1}, {1}}, restarted.plan(t))
}

func TestReplanKeepsItsBoundsAsRanksAndLoadsChange(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c := drawPlanCase(t)
		c.Current = ep.SpreadTable(c.Experts, drawRanks(t), rapid.IntRange(1, 3).Draw(t, "first replicas"))
		for range 4 {
			if rapid.Bool().Draw(t, "other ranks") {
				c.Ranks = drawRanks(t)
				c.drawBound(t)
			}
			c.Load, c.Rebalance = drawLoad(t, c.Experts), rapid.Bool().Draw(t, "rebalance")
			c.Current = c.plan(t)
			if c.Rebalance {
				c.requireFullAndApart(t, c.Current)
				require.LessOrEqual(t, c.busiest(c.Current), 1.05*c.busiest(c.fresh(t)))
			}
			require.Equal(t, c.Current, c.plan(t), "experts moved though nothing changed")
		}
	})
}

// drift changes every count by 1%, up or down.
func drift(load []uint64, random *rand.Rand) {
	for expert := range load {
		load[expert] = load[expert] * (99 + 2*random.Uint64N(2)) / 100
	}
}

func TestRebalanceMovesLittleAfterASmallChange(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c := newPlanCase(256, rapid.SampledFrom([]int{8, 16, 32, 36, 48, 72, 144}).Draw(t, "ranks"), rapid.SampledFrom([]int{1, 4, 8, 144}).Draw(t, "ranks a host"))
		random := drawRandom(t)
		c.Spare, c.Rebalance = 32, true
		c.Load = makeLoad(rapid.SampledFrom(loadKinds[1:]).Draw(t, "load"), c.Experts, random)
		c.Current = c.plan(t)
		require.Equal(t, c.Current, c.plan(t))
		drift(c.Load, random)
		table := c.plan(t)
		require.Less(t, 20*len(movedTo(c.Current, table)), 288)
		require.LessOrEqual(t, c.busiest(table), 1.05*c.busiest(c.fresh(t)))
	})
}

func TestRebalanceMovesLittleAtEachStepOfALongDrift(t *testing.T) {
	for _, kind := range loadKinds[1:] {
		c, random, moved := newPlanCase(256, 32, 8), rand.New(rand.NewPCG(1, 0)), 0
		c.Spare, c.Rebalance, c.Load = 32, true, makeLoad(kind, c.Experts, random)
		c.Current = c.plan(t)
		for range 150 {
			drift(c.Load, random)
			table := c.plan(t)
			moves := len(movedTo(c.Current, table))
			require.Less(t, 20*moves, 288, kind)
			c.Current, moved = table, moved+moves
		}
		assert.Positive(t, moved, "%s: the load never drifted far enough", kind)
	}
}

func TestReplanRefusesBadInput(t *testing.T) {
	two := []int{0, 1}
	for message, request := range map[string]ep.PlanRequest{
		"no experts":                          {Ranks: two},
		"-1 experts":                          {Experts: -1, Ranks: two},
		"32768 experts":                       {Experts: 32768, Ranks: two},
		"lists 1 experts but Experts is 2":    {Experts: 2, Current: ep.Table{{0}}, Ranks: two},
		"2 counts in Load but 1 experts":      {Current: ep.Table{{0}}, Load: []uint64{1, 2}, Ranks: two},
		"no Ranks":                            {Experts: 1},
		"rank -1 is outside 0..1023":          {Experts: 1, Ranks: []int{-1}},
		"rank 1024 is outside 0..1023":        {Experts: 1, Ranks: []int{1024}},
		"rank 3 is listed twice":              {Experts: 1, Ranks: []int{3, 0, 3}},
		"rank 1 has no host":                  {Experts: 1, Ranks: two, Hosts: []string{"a"}},
		"rank 0 has no host":                  {Experts: 1, Ranks: two, Hosts: []string{"", "a"}},
		"expert 1 on rank -2":                 {Current: ep.Table{{0}, {-2}}, Ranks: two},
		"expert 0 on rank 5 twice":            {Current: ep.Table{{5, 0, 5}}, Ranks: two},
		"MinReplicas is -1":                   {Experts: 1, Ranks: two, MinReplicas: -1},
		"Spare replicas is -1":                {Experts: 1, Ranks: two, Spare: -1},
		"MaxLocalExperts is -1":               {Experts: 1, Ranks: two, MaxLocalExperts: -1},
		"MaxLocalExperts is 2 but must be 3":  {Experts: 5, Ranks: two, MaxLocalExperts: 2},
		"no room for 10 replicas of 5 expert": {Experts: 5, Ranks: two, MaxLocalExperts: 4, MinReplicas: 2},
	} {
		_, err := ep.Replan(request)
		assert.ErrorIs(t, err, ep.ErrBadInput, message)
		assert.ErrorContains(t, err, message)
	}
}

func TestReplanCapsWhatCannotBeUsed(t *testing.T) {
	for _, request := range []ep.PlanRequest{{Spare: math.MaxInt}, {MinReplicas: math.MaxInt, Spare: math.MaxInt, MaxLocalExperts: math.MaxInt}} {
		request.Experts, request.Ranks = 2, []int{4, 1}
		assert.Equal(t, ep.Table{{1, 4}, {1, 4}}, planCase{request}.plan(t))
	}
}

func BenchmarkReplan(b *testing.B) {
	for _, shape := range []struct{ experts, ranks, perHost, replicas, spare int }{
		{256, 32, 8, 1, 32}, {896, 1024, 8, 1, 1152}, {32767, 8, 4, 1, 1024}, {32767, 1024, 8, 1, 1025}, {32767, 1024, 8, 2, 0}, {32767, 1024, 768, 2, 0},
	} {
		c, random := newPlanCase(shape.experts, shape.ranks, shape.perHost), rand.New(rand.NewPCG(1, 0))
		c.MinReplicas, c.Spare, c.Load = shape.replicas, shape.spare, makeLoad("log-normal", c.Experts, random)
		run := func(name string, c planCase) ep.Table {
			b.Run(fmt.Sprintf("%+v/%s", shape, name), func(b *testing.B) {
				for b.Loop() {
					_, err := ep.Replan(c.PlanRequest)
					require.NoError(b, err)
				}
			})
			return c.plan(b)
		}
		c.Current = run("fresh", c)
		fewer := c
		fewer.Ranks = c.Ranks[shape.ranks/8:]
		c.Current = run("recover", fewer)
		c.Current = run("admit", c)
		c.Load, c.Rebalance = makeLoad("log-normal", c.Experts, random), true
		run("rebalance", c)
	}
}
