package ep_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/wire"
)

var connectBackends = []string{"cpu/inproc", "cpu/tcp"}

func TestRanksWithDifferentSettingsAreRefusedByName(t *testing.T) {
	type change func(*channels.Config, *ep.Config)
	onBackends(t, connectBackends, func(t *testing.T, b backend) {
		for _, differ := range []struct {
			name, usual, odd string
			change           change
		}{
			{"Hidden", "24", "32", func(_ *channels.Config, c *ep.Config) { c.Hidden = 32 }},
			{"Wire", "plain", "fp8", func(_ *channels.Config, c *ep.Config) { c.Wire = ep.FP8 }},
			{"Combine", "exact", "local", func(_ *channels.Config, c *ep.Config) { c.Combine = ep.Local }},
			{"InFlight", "2", "1", func(_ *channels.Config, c *ep.Config) { c.InFlight = 1 }},
			{"Quorum", "0", "2", func(_ *channels.Config, c *ep.Config) { c.Quorum = 2 }},
			{"MaxRanks", "2", "5", func(c *channels.Config, _ *ep.Config) { c.MaxRanks = 5 }},
		} {
			c := newCluster(t, b, small, 2)
			c.prepare = func(r *rank, mesh *channels.Config, group *ep.Config) {
				if r.number == 1 {
					differ.change(mesh, group)
				}
			}
			c.add(0, 1)
			c.on([]int{0, 1}, func(r *rank) {
				err, values := r.join([]int{0, 1}), []string{differ.usual, differ.odd}
				require.ErrorIs(r, err, channels.ErrMismatch)
				require.ErrorContains(r, err, fmt.Sprintf("rank %d has %s %s but rank %d has %s",
					1-r.number, differ.name, values[1-r.number], r.number, values[r.number]))
			})
			c.close()
		}
	})
}

// A newcomer that is refused must not disturb a job that is serving.
func TestANewcomerThatDoesNotFitIsTurnedAway(t *testing.T) {
	version := func(v int) []byte { return fmt.Appendf(nil, `"wire version","Value":"%d"`, v) }
	onBackends(t, connectBackends, func(t *testing.T, b backend) {
		c := newCluster(t, b, small, 3)
		var posing atomic.Bool
		c.prepare = func(_ *rank, config *channels.Config, _ *ep.Config) {
			config.Secret = "the job's"
			config.Transport = tap{config.Transport, func(written []byte) []byte {
				if posing.Load() {
					return bytes.ReplaceAll(written, version(wire.Version), version(0))
				}
				return written
			}}
		}
		c.open(0, 1)
		connect := func(number int, secret string) error {
			_, err := channels.Connect(c.ctx, channels.Config{
				Rank: number, Members: []int{0, number}, MaxRanks: 3, Store: c.store, Transport: c.transport, Secret: secret,
			})
			require.ErrorIs(t, err, channels.ErrMismatch)
			return err
		}
		require.ErrorContains(t, connect(2, "a guess"), "rank 0 has another Secret than rank 2")
		require.ErrorContains(t, connect(2, ""), "rank 0 has another Secret than rank 2")
		require.ErrorContains(t, connect(1, "the job's"), "two processes claim rank 1")
		require.ErrorContains(t, connect(1, "a guess"), "two processes claim rank 1")
		require.Equal(t, []int{1}, c.ranks[0].mesh.Peers())
		c.rounds(1)

		posing.Store(true)
		require.ErrorContains(t, connect(2, "the job's"), fmt.Sprintf("rank 0 has wire version 0 but rank 2 has %d", wire.Version))
		c.rounds(1)
	})
}

func TestANewcomerWithAnotherShapeIsNotActivated(t *testing.T) {
	c := newCluster(t, plainBackend(), small, 3)
	c.open(0, 1)
	c.prepare = func(_ *rank, _ *channels.Config, config *ep.Config) { config.TopK++ }
	c.add(2)
	c.on(sequence(3), func(r *rank) {
		if r.number == 2 {
			require.ErrorContains(r, r.join(sequence(3)), "rank 0 has TopK 3 but rank 2 has 4")
		} else {
			r.requireLoss(r.group.Activate(r.ctx, 2), channels.ErrMismatch, 2)
		}
	})
	c.rounds(1)
}

func TestAPeerThatNeverArrivesIsNamed(t *testing.T) {
	onBackends(t, connectBackends, func(t *testing.T, b backend) {
		c := newCluster(t, b, small, 2)
		c.prepare = func(_ *rank, config *channels.Config, _ *ep.Config) { config.Timeout = 200 * time.Millisecond }
		c.add(0, 1)
		err := c.ranks[0].join([]int{0, 1})
		require.ErrorIs(t, err, channels.ErrTimeout)
		require.ErrorContains(t, err, "rank 1 did not connect within 200ms")

		c.prepare = nil
		c.on([]int{0, 1}, func(r *rank) {
			_, err := r.connect([]int{0, 1})
			require.NoError(r, err)
		})
		c.setTimeout(50 * time.Millisecond)
		_, err = ep.Open(c.ctx, c.ranks[0].mesh, small)
		require.ErrorIs(t, err, channels.ErrTimeout)
		require.ErrorContains(t, err, "rank 1 did not answer")
	})
}

// storeRecord is what a rank leaves in the store.
type storeRecord struct {
	Addresses []string
	Token     string
}

func (c *cluster) record(number int) (record storeRecord) {
	published, err := c.store.Get(c.ctx, fmt.Sprint("rank-", number))
	require.NoError(c.t, err)
	require.NoError(c.t, json.Unmarshal(published, &record))
	return record
}

func TestLeftoversInTheStoreConfuseNobody(t *testing.T) {
	onBackends(t, connectBackends, func(t *testing.T, b backend) {
		// Another job now listens where the crashed one did.
		other, c := start(t, b, small, 1), newCluster(t, b, small, 3)
		c.transport = other.transport
		stale := other.record(0)
		stale.Token = "of a crashed job"
		for number, leftover := range [][]byte{mesh.Encode(stale), []byte("{garbage"), []byte(`{"Addresses":[]}`)} {
			_, err := c.store.Swap(c.ctx, fmt.Sprint("rank-", number), nil, leftover)
			require.NoError(t, err)
		}
		c.open(0, 1, 2)
		c.rounds(1)
		require.Empty(t, other.ranks[0].mesh.Peers())

		c.close()
		left, err := c.store.Get(t.Context(), "rank-0")
		require.NoError(t, err)
		require.Nil(t, left)
	})
}

func TestStrangersOnTheListenerDoNotCount(t *testing.T) {
	onBackends(t, connectBackends, func(t *testing.T, b backend) {
		c := newCluster(t, b, small, 3)
		c.open(0, 1)
		driver := (*mesh.Mesh)(c.ranks[1].mesh).Driver()
		address := driver.Reachable(c.record(0).Addresses)[0]
		for _, words := range [][]byte{
			nil, []byte("epmesh"), // these two stay, and say no more
			[]byte("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"),
			append([]byte("epmesh\r\n"), make([]byte, 200)...),
		} {
			conn, err := driver.Dial(c.ctx, address)
			require.NoError(t, err)
			defer conn.Close()
			go func() { _, _ = conn.Write(words) }() // the listener may hang up first
			if len(words) > 8 {
				answer, _ := io.ReadAll(conn)
				require.LessOrEqual(t, len(answer), 16, "a stranger learns nothing but a nonce")
			}
		}
		require.Equal(t, []int{1}, c.ranks[0].mesh.Peers())
		c.admit(2)
		c.rounds(1)
		c.close()
	})
}
