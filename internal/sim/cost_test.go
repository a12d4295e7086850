//go:build cudasim

package sim

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCostCountsLaunchesAndOnlyTheMemoryOfPeers(t *testing.T) {
	r := open(t, 0)
	created := must(r.CreateShared(256))(t)
	defer created.Close()
	imported := must(r.ImportShared(created.FD, 256))(t)
	defer imported.Close()
	host := must(r.HostAlloc(512))(t)
	ownHost, peerHost := must(r.DevicePointer(host))(t), must(r.DevicePointer(host[256:]))(t)

	for _, memory := range [][2]uintptr{{created.Address, imported.Address}, {ownHost, peerHost}} {
		own, peer := memory[0], memory[1]
		work := func() error {
			return errors.Join(
				r.Memset(peer, 1, 100, r.stream),
				r.Copy(own, peer, 40, r.stream),
				r.run("add", 5, arguments{a: own + 128, b: peer}),
				r.run("add", 3, arguments{a: peer + 64, b: own}),
				r.run("await", 2, arguments{a: peer}),
				r.run("await", 7, arguments{a: own}))
		}
		require.NoError(t, work(), "what runs before counting begins is left out")
		assert.Equal(t, Cost{Launches: 6, PeerReadBytes: 40 + 5*4 + 2*4, PeerWrittenBytes: 100 + 3*4, PeerPolls: 2},
			must(Count([][]byte{host[256:]}, work))(t))
	}
}

func TestOneCostIsCountedAtATime(t *testing.T) {
	_, err := Count(nil, func() error { return second(Count(nil, func() error { return nil })) })
	assert.ErrorContains(t, err, "already")
	assert.Zero(t, must(Count(nil, func() error { return nil }))(t))
}
