package ep_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
)

// Rank 0 writes its control messages late, and dies the moment that its call returns.
func TestPeersFinishACallThatARankExitsRightAfter(t *testing.T) {
	for name, call := range map[string]func(*rank){
		"AllGather": func(r *rank) {
			values, err := r.gather(1)
			require.NoError(r, err)
			require.Equal(r, gathered(1, 0, 1), values)
		},
		"Agree": func(r *rank) {
			agreement, err := r.group.Agree(r.ctx)
			require.NoError(r, err)
			require.Equal(r, []int{0, 1}, agreement.Ranks)
			require.Equal(r, []int{0, 1}, r.group.Active())
		},
		"Close": func(r *rank) {
			if r.number == 0 {
				require.NoError(r, r.group.Close())
			} else {
				require.ErrorContains(r, r.group.Barrier(r.ctx), "rank 0 has closed its group")
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			onBackends(t, []string{"cpu/inproc"}, func(t *testing.T, b backend) {
				c := newCluster(t, b, small, 2)
				var late atomic.Bool
				c.prepare = func(r *rank, config *channels.Config, _ *ep.Config) {
					config.Transport = tap{config.Transport, func(written []byte) []byte {
						if r.number == 0 && late.Load() {
							time.Sleep(10 * time.Millisecond)
						}
						return written
					}}
				}
				c.open(0, 1)
				late.Store(true)
				c.each(func(r *rank) {
					if call(r); r.number == 0 {
						c.network().Kill(0)
					}
				})
			})
		})
	}
}
