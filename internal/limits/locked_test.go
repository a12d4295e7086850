package limits

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"
)

func TestTheLockedLimitAppliesUnlessTheCapabilityCounts(t *testing.T) {
	const (
		plain, capable = "Name:\tx\nVmPin:\t    2048 kB\nCapEff:\t00000000a80425fb\n", "Name:\tx\nCapEff:\t0000000000004000\n"
		first, mapped  = "         0          0 4294967295\n", "         0       1000          1\n"
	)
	assert.Equal(t, Locked{Used: 2 << 20, Limit: 8 << 20}, parseLocked(8<<20, plain, first))
	assert.Equal(t, math.MaxInt, parseLocked(8<<20, capable, first).Limit)
	assert.Equal(t, 8<<20, parseLocked(8<<20, capable, mapped).Limit)
	assert.Equal(t, math.MaxInt, parseLocked(unix.RLIM_INFINITY, plain, first).Limit)

	assert.NoError(t, Locked{Limit: 8 << 20}.Check(8<<20))
	assert.ErrorContains(t, Locked{Limit: 8 << 20}.Check(9<<20), "needs 9.0 MiB of locked memory but the limit is 8.0 MiB")
}
