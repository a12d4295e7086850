package verify

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/ep"
)

func TestAKillMustBeReportedWithItsOwnRankAndTokens(t *testing.T) {
	s := &killCases(2)[0]
	e, err := expect(s, 1, 1, []int{0, 1, 2})
	require.NoError(t, err)
	complaint := func(report error) string {
		survivor := newTrial(&harness.Rank{}, s, 1)
		survivor.noteLoss(e, report)
		return survivor.wrong
	}
	assert.Contains(t, complaint(nil), "did not report it")
	assert.Contains(t, complaint(&ep.PartialError{Ranks: []int{1, 2}}), "did not report it alone")
	assert.Contains(t, complaint(&ep.PartialError{Ranks: []int{2}, Tokens: []int{0, 1}}), "token 1 is reported lost")
	assert.Empty(t, complaint(&ep.PartialError{Ranks: []int{2}, Tokens: []int{0, 2}}))

	// Only the tokens that were reported may be wrong.
	e.lost = []int{0, 1}
	assert.ErrorContains(t, e.checkResult(0, make([]uint16, s.stream*s.config.Hidden)), "token 2:")
}
