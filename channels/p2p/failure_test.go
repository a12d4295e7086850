package p2p_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/channels/p2p"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

// In these tests rank 1 of three is the victim. It takes part in transfers without end, as serve does.
const (
	victim        = 1
	transferBytes = 6 * mib

	tagDescriptor, tagToVictim, tagFromVictim = 1, 2, 3
)

var endlessRing = p2p.Ring{Ranks: []int{0, victim, 2}, BucketBytes: 256 << 10}

type endlessZeros struct{}

func (endlessZeros) ReadAt(p []byte, _ int64) (int, error) { clear(p); return len(p), nil }

// serve is the victim's side of each kind of transfer. It returns when it loses its peers.
func serve(ctx context.Context, e *p2p.Endpoint, kind string) error {
	region, err := e.Alloc(transferBytes)
	if err != nil {
		return err
	}
	fill(region.Bytes(), 1)
	packed, _ := region.Descriptor().MarshalBinary()
	if err := e.Isend(0, tagDescriptor, p2p.Host(packed)).Wait(ctx); err != nil {
		return err
	}
	if kind == "broadcast" {
		return e.ReceiveBroadcast(ctx, endlessRing, func(p2p.Piece) error { return nil })
	}
	next := func() *p2p.Request {
		if kind == "irecv" {
			return e.Isend(0, tagFromVictim, region.Buffer())
		}
		return e.Irecv(0, tagToVictim, region.Buffer())
	}
	var queue []*p2p.Request
	for range 1000 {
		queue = append(queue, next())
	}
	for ; err == nil; queue = append(queue[1:], next()) {
		err = queue[0].Wait(ctx)
	}
	return err
}

var transferKinds = []string{"isend", "irecv", "write", "read", "broadcast"}

// survive has ranks 0 and 2 transfer with the victim, calls strike while they do, and checks that they
// get the error wanted and can go on with each other.
func survive(t *testing.T, ranks []*p2p.Endpoint, kind string, strike func(), want error) {
	e, packed := ranks[0], make([]byte, p2p.DescriptorBytes)
	var theirs p2p.Descriptor
	finish(t, e.Irecv(victim, tagDescriptor, p2p.Host(packed)))
	require.NoError(t, theirs.UnmarshalBinary(packed))
	region := newRegion(t, e, transferBytes, true)

	if kind == "broadcast" {
		for _, err := range together(2, func(i int) error {
			if i == 0 {
				return e.Broadcast(t.Context(), endlessRing, []p2p.Tensor{{DType: "U8", Shape: []int{1 << 42}, Reader: endlessZeros{}}})
			}
			return ranks[2].ReceiveBroadcast(t.Context(), endlessRing, func(p p2p.Piece) error {
				if p.Offset == 0 {
					strike()
				}
				return nil
			})
		}) {
			require.ErrorIs(t, err, want)
			require.ErrorContains(t, err, "rank 1")
		}
	} else {
		post := map[string]func() *p2p.Request{
			"isend": func() *p2p.Request { return e.Isend(victim, tagToVictim, region.Buffer()) },
			"irecv": func() *p2p.Request { return e.Irecv(victim, tagFromVictim, region.Buffer()) },
			"write": func() *p2p.Request { return e.Write(whole(region.Buffer(), theirs)) },
			"read":  func() *p2p.Request { return e.Read(whole(region.Buffer(), theirs)) },
		}[kind]
		queue := []*p2p.Request{post(), post(), post(), post()}
		finish(t, queue[0])
		strike()
		var err error
		for deadline := time.Now().Add(testTimeout); err == nil && time.Now().Before(deadline); queue = append(queue[1:], post()) {
			err = wait(t, queue[0])
		}
		require.ErrorIs(t, err, want)
		require.ErrorContains(t, err, "rank 1")
		for _, r := range queue {
			require.ErrorIs(t, wait(t, r), want)
		}
	}

	clear(region.Bytes())
	requireBroadcast(t, ranks, p2p.Ring{Ranks: []int{0, 2}, BucketBytes: 4096}, 1)
	data, got := noise(transferBytes, 2), make([]byte, transferBytes)
	finish(t, ranks[2].Isend(0, 0, p2p.Host(data)), e.Irecv(2, 0, p2p.Host(got)))
	requireSame(t, data, got)
	require.True(t, isZero(region.Bytes()), "bytes arrived after the requests had failed")
}

func surviveInProcess(t *testing.T, w way, kind string, strike func(*job), want error) {
	j := start(t, w, 3, p2p.Config{StagingBytes: 4 * mib})
	served := make(chan error)
	go func() { served <- serve(t.Context(), j.ranks[victim], kind) }()
	survive(t, j.ranks, kind, func() { strike(j) }, want)
	require.NoError(t, j.ranks[victim].Close())
	assert.Error(t, <-served)
}

func TestADeathEndsEachKindOfTransfer(t *testing.T) {
	for _, w := range ways[:2] {
		for _, kind := range transferKinds {
			t.Run(w.name+"/"+kind, func(t *testing.T) {
				surviveInProcess(t, w, kind, func(j *job) { j.transport.(*inproc.Network).Kill(victim) }, channels.ErrGone)
			})
		}
	}
}

func TestSilenceEndsATransferInProgress(t *testing.T) {
	for _, kind := range []string{"isend", "write", "read", "broadcast"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			surviveInProcess(t, ways[1], kind, func(j *job) {
				j.transport.(*inproc.Network).Cut(0, victim)
				j.transport.(*inproc.Network).Cut(2, victim)
				assert.NoError(t, j.meshes[0].SetTimeout(time.Second))
			}, channels.ErrTimeout)
		})
	}
}

func TestARankThatStartsAgainHasNoneOfItsRegions(t *testing.T) {
	j := start(t, ways[1], 2, p2p.Config{})
	data := p2p.Host(noise(8, 1))
	old := newRegion(t, j.ranks[1], 8, true).Descriptor()
	finish(t, j.ranks[0].Write(whole(data, old)))
	require.NoError(t, j.meshes[1].Close())

	mesh, err := channels.Connect(t.Context(), channels.Config{Rank: 1, Ranks: 2, Store: j.store, Transport: j.transport})
	require.NoError(t, err)
	defer mesh.Close()
	e, err := p2p.Open(mesh, p2p.Config{})
	require.NoError(t, err)
	fresh := newRegion(t, e, 8, true)
	require.Eventually(t, func() bool { return len(j.meshes[0].Peers()) == 1 }, testTimeout, time.Millisecond)
	assert.ErrorIs(t, wait(t, j.ranks[0].Write(whole(data, old))), p2p.ErrReleased)
	assert.True(t, isZero(fresh.Bytes()))
	finish(t, j.ranks[0].Write(whole(data, fresh.Descriptor())))
}

// dying is a transport on which a peer's memory has gone, and its control connection has yet to end.
type dying struct{ channels.Transport }

type dyingDriver struct{ link.Driver }

type dyingLink struct{ link.Link }

func (t dying) NewDriver(options link.Options) (link.Driver, error) {
	driver, err := t.Transport.NewDriver(options)
	return dyingDriver{driver}, err
}

func (d dyingDriver) Connect(ctx context.Context, rank int, address []byte, broken func(error)) (link.Link, error) {
	l, err := d.Driver.Connect(ctx, rank, address, broken)
	return dyingLink{l}, err
}

func (dyingLink) OpenSender([]byte) (link.Sender, error) { return nil, errors.New("no such memory") }

func TestAPeerWhoseMemoryGoesBeforeItsConnectionIsGone(t *testing.T) {
	j := start(t, way{transport: func() channels.Transport { return dying{&inproc.Network{Copy: true}} }}, 2, p2p.Config{})
	data := p2p.Host(noise(8, 1))
	assert.ErrorIs(t, wait(t, j.ranks[0].Write(whole(data, newRegion(t, j.ranks[1], 8, true).Descriptor()))), channels.ErrGone)
	j.ranks[1].Irecv(0, 0, p2p.Host(make([]byte, 8)))
	assert.ErrorIs(t, wait(t, j.ranks[0].Isend(1, 0, data)), channels.ErrGone)
}
