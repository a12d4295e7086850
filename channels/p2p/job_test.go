package p2p_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/channels/p2p"
	"github.com/epmesh/epmesh/channels/rendezvous"
)

const (
	mib         = 1 << 20
	testTimeout = time.Minute
)

type way struct {
	name      string
	transport func() channels.Transport
}

// ways gains UCX's where there is cgo.
var ways = []way{
	{"inproc", func() channels.Transport { return &inproc.Network{} }},
	{"inproc-copy", func() channels.Transport { return &inproc.Network{Copy: true} }},
}

// job is ranks in this process.
type job struct {
	transport channels.Transport
	store     rendezvous.Store
	meshes    []*channels.Mesh
	ranks     []*p2p.Endpoint
}

// together runs a function for each rank at once.
func together(ranks int, run func(rank int) error) []error {
	errs := make([]error, ranks)
	var all sync.WaitGroup
	for rank := range ranks {
		all.Go(func() { errs[rank] = run(rank) })
	}
	all.Wait()
	return errs
}

func requireNone(t require.TestingT, errs []error) {
	for rank, err := range errs {
		require.NoError(t, err, "rank %d", rank)
	}
}

func connect(t *testing.T, w way, ranks int) *job {
	j := &job{transport: w.transport(), store: rendezvous.Memory(), meshes: make([]*channels.Mesh, ranks)}
	requireNone(t, together(ranks, func(rank int) (err error) {
		j.meshes[rank], err = channels.Connect(t.Context(), channels.Config{Rank: rank, Ranks: ranks, Store: j.store, Transport: j.transport})
		return err
	}))
	t.Cleanup(func() { together(ranks, func(rank int) error { return j.meshes[rank].Close() }) })
	return j
}

func start(t *testing.T, w way, ranks int, config p2p.Config) *job {
	j := connect(t, w, ranks)
	for _, mesh := range j.meshes {
		e, err := p2p.Open(mesh, config)
		require.NoError(t, err)
		j.ranks = append(j.ranks, e)
	}
	return j
}

func eachWay(t *testing.T, ranks int, test func(*testing.T, *job)) {
	for _, w := range ways {
		t.Run(w.name, func(t *testing.T) { test(t, start(t, w, ranks, p2p.Config{StagingBytes: 4 * mib})) })
	}
}

// wait fails the test if a request hangs.
func wait(t require.TestingT, r *p2p.Request) error {
	ctx, cancel := context.WithTimeout(context.Background(), testTimeout)
	defer cancel()
	err := r.Wait(ctx)
	require.NotErrorIs(t, err, context.DeadlineExceeded)
	return err
}

func finish(t require.TestingT, requests ...*p2p.Request) {
	for i, r := range requests {
		require.NoError(t, wait(t, r), "request %d", i)
	}
}

// fill repeats random bytes, which is quick under the race detector. The period is a prime, so that no
// misplaced chunk or block can look right.
func fill(data []byte, seed int) []byte {
	const period = 8191
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], uint64(seed))
	done, _ := rand.NewChaCha8(key).Read(data[:min(period, len(data))])
	for done < len(data) {
		done += copy(data[done:], data[:done])
	}
	return data
}

func noise(size, seed int) []byte { return fill(make([]byte, size), seed) }

func requireSame(t require.TestingT, want, got []byte) {
	require.True(t, bytes.Equal(want, got), "%d bytes differ from the %d wanted", len(got), len(want))
}

func isZero(data []byte) bool { return bytes.Count(data, []byte{0}) == len(data) }

// newRegion returns memory that is allocated by the mesh, or else a registered Go slice.
func newRegion(t require.TestingT, e *p2p.Endpoint, size int, allocated bool) (r *p2p.Region) {
	var err error
	if allocated {
		r, err = e.Alloc(size)
	} else {
		r, err = e.Register(p2p.Host(make([]byte, size)))
	}
	require.NoError(t, err)
	return r
}

// eachPairing runs a test with each kind of memory on each side.
func eachPairing(test func(oursAllocated, theirsAllocated bool)) {
	for i := range 4 {
		test(i&1 != 0, i&2 != 0)
	}
}

func whole(local p2p.Buffer, remote p2p.Descriptor) p2p.Transfer {
	return p2p.Transfer{Rank: remote.Rank(), Blocks: []p2p.Block{{Local: local, Remote: remote}}}
}
