package mesh_test

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

func open(t *testing.T, network *inproc.Network, store rendezvous.Store, rank int, members ...int) *mesh.Mesh {
	driver, err := network.NewDriver(link.Options{Rank: rank})
	require.NoError(t, err)
	m, err := mesh.Open(t.Context(), mesh.Config{
		Rank: rank, MaxRanks: 2, Members: members, Store: store, Timeout: time.Minute, Logger: slog.New(slog.DiscardHandler),
	}, driver)
	require.NoError(t, err)
	t.Cleanup(m.Close)
	return m
}

// blindSpot is a store in which rank 1's record cannot be read while blind is set.
type blindSpot struct {
	rendezvous.Store
	blind atomic.Bool
}

func (s *blindSpot) Get(ctx context.Context, key string) ([]byte, error) {
	if s.blind.Load() && key == "rank-1" {
		return nil, errors.New("no answer")
	}
	return s.Store.Get(ctx, key)
}

func TestAProcessThatHasBeenReplacedDoesNotEvictItsReplacement(t *testing.T) {
	network, store := &inproc.Network{}, rendezvous.Memory()
	serving, view := open(t, network, store, 0, 0), &blindSpot{Store: store}
	stale := open(t, network, view, 1, 0, 1)

	// A stopped process does not answer for its record, so the next one takes that for a leftover.
	network.Cut(1, 1)
	open(t, network, store, 1, 0, 1)
	<-stale.Peer(0).Done()
	require.Eventually(t, func() bool { return len(serving.Peers()) == 1 }, time.Minute, time.Millisecond)
	replacement := serving.Peer(1)

	_, faults := stale.Await(t.Context(), []int{0})
	require.ErrorIs(t, faults.Err(), mesh.ErrMismatch)
	require.ErrorContains(t, faults.Err(), "rank 1 has been replaced")

	view.blind.Store(true) // so it is for the serving rank to tell
	stale.SetTimeout(100 * time.Millisecond)
	_, faults = stale.Await(t.Context(), []int{0})
	require.Error(t, faults.Err())
	require.NoError(t, replacement.Err())
}
