package channels_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/internal/mesh"
)

// How ranks meet, fail and part is tested with the groups that live on a mesh, in package ep.

func TestABadConfigIsRefusedWithItsValueAndBound(t *testing.T) {
	_, err := channels.Connect(t.Context(), channels.Config{Ranks: 1})
	require.ErrorContains(t, err, "a Store and a Transport are needed")
	for want, config := range map[string]channels.Config{
		"Ranks is 0, outside 1..1024":           {},
		"Ranks is 1025, outside 1..1024":        {Ranks: 1025},
		"MaxRanks is 1025, outside 1..1024":     {Members: []int{0, 1024}},
		"MaxRanks is -1":                        {Ranks: 1, MaxRanks: -1},
		"rank 3 is to start but MaxRanks is 3":  {Ranks: 4, MaxRanks: 3},
		"both Ranks and Members":                {Ranks: 1, Members: []int{0}},
		"Members [0 0] is negative or repeated": {Members: []int{0, 0}},
		"Members [0 -1] is negative":            {Members: []int{0, -1}},
		"Rank is 2, which is not among the 2":   {Rank: 2, Ranks: 2},
		"Timeout is -1s":                        {Ranks: 1, Timeout: -time.Second},
	} {
		config.Store, config.Transport = rendezvous.Memory(), &inproc.Network{}
		_, err := channels.Connect(t.Context(), config)
		require.ErrorContains(t, err, want)
	}
}

func TestConnectEndsWithItsContextAndLeavesNoRecord(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	store := rendezvous.Memory()
	_, err := channels.Connect(ctx, channels.Config{Ranks: 2, Store: store, Transport: &inproc.Network{}})
	require.ErrorIs(t, err, context.DeadlineExceeded)
	record, err := store.Get(t.Context(), "rank-0")
	require.NoError(t, err)
	require.Nil(t, record)
}

// slowToReturn runs a function after a record has been published, before its rank goes on.
type slowToReturn struct {
	rendezvous.Store
	meanwhile func()
}

func (s slowToReturn) Swap(ctx context.Context, key string, old, value []byte) (bool, error) {
	swapped, err := s.Store.Swap(ctx, key, old, value)
	if value != nil {
		s.meanwhile()
	}
	return swapped, err
}

func TestAPeerThatIsRefusedBeforeWeWaitForItIsReported(t *testing.T) {
	store, network := rendezvous.Memory(), &inproc.Network{}
	_, err := channels.Connect(t.Context(), channels.Config{
		Ranks: 2, Transport: network, Timeout: 5 * time.Second,
		Store: slowToReturn{store, func() {
			_, err := channels.Connect(t.Context(), channels.Config{Rank: 1, Ranks: 2, MaxRanks: 5, Store: store, Transport: network})
			require.ErrorIs(t, err, channels.ErrMismatch)
			time.Sleep(50 * time.Millisecond)
		}},
	})
	require.ErrorIs(t, err, channels.ErrMismatch)
}

func TestARankThatIsClosingIsNotAmongThePeers(t *testing.T) {
	store, network := rendezvous.Memory(), &inproc.Network{}
	connect := func(rank int, members ...int) *channels.Mesh {
		m, err := channels.Connect(t.Context(), channels.Config{Rank: rank, Members: members, MaxRanks: 2, Store: store, Transport: network})
		require.NoError(t, err)
		t.Cleanup(func() { m.Close() })
		return m
	}
	staying, closing := connect(0, 0), connect(1, 0, 1)
	peersAre := func(want ...int) func() bool { return func() bool { return slices.Equal(want, staying.Peers()) } }
	require.Eventually(t, peersAre(1), 10*time.Second, time.Millisecond)

	slow := make(chan struct{})
	defer close(slow)
	_, err := (*mesh.Mesh)(closing).Use("something that is slow to close", func() { <-slow })
	require.NoError(t, err)
	go closing.Close()
	require.Eventually(t, peersAre(), 10*time.Second, time.Millisecond)
}
