package bench

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
)

// idsByRank is inputs of which only the ids matter.
type idsByRank [][]int64

func (ids idsByRank) Routing(rank int) layer.Routing { return layer.Routing{IDs: ids[rank]} }
func (idsByRank) Row([]uint16, int, int) error       { return nil }

func TestPeerRowBytesCountATokenOnceAndAnOutputForEachSlot(t *testing.T) {
	ids := idsByRank{ // each rank has two experts
		{0, 2, 3, 4, 4, -1},
		{0, 1, 1, 2, 4, -1},
		{5, 1, 3},
	}
	o := layer.Options{Hidden: 130, Experts: 6, TopK: 3, DType: "fp8", Combine: "exact"}
	assert.Equal(t, 2*(130+8)+4*260, peerRowBytes(o, ids, 3))
	o.DType, o.Combine = "bf16", "local"
	assert.Equal(t, 2*260+2*260, peerRowBytes(o, ids, 3))
	o.CombineDType = "fp8"
	assert.Equal(t, 2*260+2*(130+8), peerRowBytes(o, ids, 3))
}

func TestLogicalBytesFollowTheLayoutAndTheCombinesDType(t *testing.T) {
	routing := layer.Routing{IDs: []int64{0, 2, 3, 4, 4, -1}} // five slots, four experts, three ranks
	o := layer.Options{Hidden: 130, Experts: 6, TopK: 3, DType: "bf16"}
	assert.Equal(t, 4*260+5*260, logicalBytes(o, routing, 0, 3))
	o.CombineDType = "fp8"
	assert.Equal(t, 4*260+5*(130+8), logicalBytes(o, routing, 0, 3))
	o.Layout = "per-token"
	assert.Equal(t, 3*260+3*(130+8), logicalBytes(o, routing, 0, 3))
}
