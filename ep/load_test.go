package ep_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/ep"
)

func TestEachPlacementCountsItsOwnRows(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "device/inproc"}, func(t *testing.T, b backend) {
		c := start(t, b, small, 1)
		l := c.layerOf(4).route(func(_, _, slot int) int { return []int{1, 6, 6}[slot] })
		c.each(func(r *rank) {
			unused, err := r.group.NewPlacement(ep.SpreadTable(small.Experts, []int{0}, 1))
			require.NoError(r, err)
			r.round(l)
			for placement, want := range map[*ep.Placement][]uint64{
				r.group.Placement(): {0, 4, 0, 0, 0, 0, 4, 0},
				unused:              make([]uint64, small.Experts),
			} {
				rows, err := placement.ExpertRows()
				require.NoError(r, err)
				require.Equal(r, want, rows)
			}
		})
	})
}
