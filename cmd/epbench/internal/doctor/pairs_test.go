package doctor

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// pairsIn requires the pairs of each round to be disjoint, and returns them all in order.
func pairsIn(t *testing.T, rounds []round) (all [][2]int) {
	for _, r := range rounds {
		for _, pair := range r {
			require.Equal(t, pair, [2]int{r.partner(pair[1]), r.partner(pair[0])}, r)
			all = append(all, pair)
		}
	}
	slices.SortFunc(all, func(a, b [2]int) int { return slices.Compare(a[:], b[:]) })
	return all
}

func TestEveryPairMeetsOnceInTheFewestRounds(t *testing.T) {
	for ranks, rounds := range map[int]int{1: 0, 2: 1, 3: 3, 4: 3, 7: 7, 64: 63, 65: 65} {
		var want [][2]int
		for a := range ranks {
			for b := a + 1; b < ranks; b++ {
				want = append(want, [2]int{a, b})
			}
		}
		assert.Len(t, allRounds(ranks), rounds)
		assert.Equal(t, want, pairsIn(t, allRounds(ranks)))
	}
	assert.Equal(t, -1, round{{0, 2}}.partner(1))
}

func TestSlowPairsAreClearedOnlyByASecondTryThatIsFast(t *testing.T) {
	e, slow := healthy(), [][2]int{{0, 3}, {0, 4}, {1, 5}}
	speed(5, slow...)(e)
	rounds := roundsOf(e.slowPairs())
	assert.Len(t, rounds, 2)
	assert.Equal(t, slow, pairsIn(t, rounds))

	keepFaster(e.Pairs, []Pair{{Ranks: slow[0], GBps: 39, Verified: true}, {Ranks: slow[1], GBps: 2, Verified: true}, {Ranks: slow[2], GBps: 39}})
	require.Len(t, e.slowPairs(), 1)
	assert.Equal(t, 5.0, e.slowPairs()[0].GBps)
	assert.Equal(t, []string{"rows"}, failedChecks(e.judge()))
}

func TestAPairIsAsGoodAsItsWorseHalf(t *testing.T) {
	pairs := joinHalves([]half{
		{0, 3, "tcp", "far", 2, true}, {0, 1, "shm", "near", 9, true}, {1, 0, "tcp", "hidden", 8, false}, {3, 0, "tcp", "far", 3, true},
	}, healthy().Ranks)
	assert.Equal(t, []Pair{
		{Ranks: [2]int{0, 1}, Ways: [2]string{"shm", "tcp"}, Reasons: [2]string{"near", "hidden"}, GBps: 8, SameHost: true, Loopback: true},
		{Ranks: [2]int{0, 3}, Ways: [2]string{"tcp", "tcp"}, Reasons: [2]string{"far", "far"}, GBps: 2, Verified: true},
	}, pairs)
	assert.Equal(t, []string{"shm and tcp", "tcp"}, []string{pairs[0].Way(), pairs[1].Way()})
}

func TestACallThatNeverEndsIsLeftBehind(t *testing.T) {
	_, err := within(time.Millisecond, "the call", func() (int, error) {
		<-t.Context().Done()
		return 0, nil
	})
	assert.EqualError(t, err, "the call did not end within 1ms")
}
