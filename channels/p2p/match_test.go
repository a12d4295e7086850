package p2p_test

import (
	"context"
	"encoding/binary"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/p2p"
)

func TestMessagesArriveInEveryKindOfMemory(t *testing.T) {
	eachWay(t, 2, func(t *testing.T, j *job) {
		const room = 5*mib + 3
		for to := range 2 {
			eachPairing(func(a, b bool) {
				source, target := newRegion(t, j.ranks[0], room, a), newRegion(t, j.ranks[to], room, b)
				defer source.Release()
				defer target.Release()
				fill(source.Bytes(), 1)
				for _, size := range []int{0, 1, 4097, mib, room - 1} {
					receive := j.ranks[to].Irecv(0, 5, target.Buffer().Slice(1, room-1))
					finish(t, j.ranks[0].Isend(to, 5, p2p.Host(source.Bytes()[:size])), receive)
					require.Equal(t, size, receive.Size())
					requireSame(t, source.Bytes()[:size], target.Bytes()[1:][:size])
					require.True(t, target.Bytes()[0] == 0 && isZero(target.Bytes()[1+size:]), "bytes beside the message changed")
				}
			})
		}
	})
}

// Whatever the interleaving, the nth send of a route meets its nth receive, and canceled ones do not count.
func TestMessagesMatchByRankTagAndOrder(t *testing.T) {
	type route struct{ from, to, tag int }
	type posted struct {
		*p2p.Request
		data []byte
	}
	eachWay(t, 3, func(t *testing.T, j *job) {
		rapid.Check(t, func(t *rapid.T) {
			sends, receives, serial := map[route][]posted{}, map[route][]posted{}, 0
			send := func(r route, size int) {
				serial++
				data := noise(size, serial)
				sends[r] = append(sends[r], posted{j.ranks[r.from].Isend(r.to, uint64(r.tag), p2p.Host(data)), data})
			}
			receive := func(r route, size int) {
				data := make([]byte, size)
				receives[r] = append(receives[r], posted{j.ranks[r.to].Irecv(r.from, uint64(r.tag), p2p.Host(data)), data})
			}
			sizes := rapid.SampledFrom([]int{0, 8, 9, 100, 100, 5000})
			for range rapid.IntRange(1, 40).Draw(t, "steps") {
				r := route{rapid.IntRange(0, 1).Draw(t, "from"), rapid.IntRange(1, 2).Draw(t, "to"), rapid.IntRange(0, 1).Draw(t, "tag")}
				switch action := rapid.IntRange(0, 6).Draw(t, "action"); {
				case action < 3:
					send(r, sizes.Draw(t, "size"))
				case action < 6:
					receive(r, sizes.Draw(t, "room"))
				case len(sends[r]) != len(receives[r]):
					longer, matched := sends, min(len(sends[r]), len(receives[r]))
					if len(sends[r]) == matched {
						longer = receives
					}
					i := rapid.IntRange(matched, len(longer[r])-1).Draw(t, "canceled")
					longer[r][i].Cancel()
					require.ErrorIs(t, wait(t, longer[r][i].Request), p2p.ErrCanceled)
					longer[r] = append(longer[r][:i], longer[r][i+1:]...)
				}
			}
			for r := range receives {
				for len(sends[r]) < len(receives[r]) {
					send(r, 8)
				}
			}
			for r := range sends {
				for len(receives[r]) < len(sends[r]) {
					receive(r, 5000)
				}
				for i, sent := range sends[r] {
					if got := receives[r][i]; len(sent.data) > len(got.data) {
						require.ErrorIs(t, wait(t, sent.Request), p2p.ErrTooLarge)
						require.ErrorIs(t, wait(t, got.Request), p2p.ErrTooLarge)
						require.True(t, isZero(got.data))
					} else {
						finish(t, sent.Request, got.Request)
						requireSame(t, sent.data, got.data[:got.Size()])
					}
				}
			}
		})
	})
}

func TestThousandsOfRequestsMayBeOutstanding(t *testing.T) {
	eachWay(t, 2, func(t *testing.T, j *job) {
		const count = 2000
		var requests []*p2p.Request
		want, got := make([]byte, 4*count), make([]byte, 4*count)
		for i := range count {
			binary.LittleEndian.PutUint32(want[4*i:], uint32(i))
			requests = append(requests, j.ranks[0].Isend(1, uint64(i%7), p2p.Host(want[4*i:][:4])))
		}
		for i := range count {
			requests = append(requests, j.ranks[1].Irecv(0, uint64(i%7), p2p.Host(got[4*i:][:4])))
		}
		finish(t, requests...)
		requireSame(t, want, got)
	})
}

func TestTheSmallestPoolServesAllDirectionsAtOnce(t *testing.T) {
	eachWay(t, 3, func(t *testing.T, j *job) {
		var requests []*p2p.Request
		var got [][]byte
		want := noise(6*mib, 1)
		for from := range 3 {
			for to := range 3 {
				got = append(got, make([]byte, len(want)))
				requests = append(requests, j.ranks[from].Isend(to, 0, p2p.Host(want)), j.ranks[to].Irecv(from, 0, p2p.Host(got[len(got)-1])))
			}
		}
		finish(t, requests...)
		for _, data := range got {
			requireSame(t, want, data)
		}
	})
}

// The buffers are overwritten as soon as their requests are done, so the race detector sees a late touch.
func TestCancelingAMatchedMessageEndsItAlikeOnBothRanks(t *testing.T) {
	eachWay(t, 2, func(t *testing.T, j *job) {
		want, canceled := noise(12*mib, 1), 0
		eachPairing(func(a, b bool) {
			source, target := newRegion(t, j.ranks[0], len(want), a), newRegion(t, j.ranks[1], len(want), b)
			for side := range 2 {
				copy(source.Bytes(), want)
				both := []*p2p.Request{j.ranks[1].Irecv(0, 1, target.Buffer()), j.ranks[0].Isend(1, 1, source.Buffer())}
				ping := j.ranks[1].Irecv(0, 2, p2p.Buffer{}) // its answer shows that the first is matched
				large := j.ranks[0].Isend(1, 2, p2p.Host([]byte{1}))
				require.ErrorIs(t, wait(t, large), p2p.ErrTooLarge)
				both[side].Cancel()

				received := wait(t, both[0])
				if received == nil {
					requireSame(t, want, target.Bytes())
				}
				clear(target.Bytes())
				sent := wait(t, both[1])
				clear(source.Bytes())
				if received != nil || sent != nil {
					canceled++
					require.ErrorIs(t, received, p2p.ErrCanceled)
					require.ErrorIs(t, sent, p2p.ErrCanceled)
				}
				require.ErrorIs(t, wait(t, ping), p2p.ErrTooLarge)
				finish(t, j.ranks[0].Isend(1, 1, p2p.Buffer{}), j.ranks[1].Irecv(0, 1, p2p.Buffer{}))
				require.True(t, isZero(target.Bytes()), "bytes arrived after the request was done")
			}
		})
		t.Logf("%d of 8 were canceled in time", canceled)
	})
}

func TestAnUnmatchedMessageOutlastsTheTimeoutAndTheContext(t *testing.T) {
	j := connect(t, ways[1], 2)
	require.NoError(t, j.meshes[0].SetTimeout(10*time.Millisecond))
	early, err := p2p.Open(j.meshes[0], p2p.Config{})
	require.NoError(t, err)
	got := make([]byte, 2)
	withdrawn, receive := early.Irecv(1, 0, p2p.Buffer{}), early.Irecv(1, 0, p2p.Host(got))
	withdrawn.Cancel()
	require.ErrorIs(t, wait(t, withdrawn), p2p.ErrCanceled)

	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, receive.Wait(ctx), context.DeadlineExceeded)
	done, err := receive.Test()
	require.NoError(t, err)
	require.False(t, done)

	require.NoError(t, j.meshes[0].SetTimeout(testTimeout))
	late, err := p2p.Open(j.meshes[1], p2p.Config{})
	require.NoError(t, err)
	finish(t, late.Isend(0, 0, p2p.Host([]byte("hi"))), receive)
	assert.Equal(t, "hi", string(got))
}

func TestClosingFailsRequestsOnBothRanks(t *testing.T) {
	eachWay(t, 3, func(t *testing.T, j *job) {
		data := make([]byte, 64*mib)
		region := newRegion(t, j.ranks[1], len(data), true)
		ours, theirs := j.ranks[0].Irecv(1, 0, p2p.Buffer{}), j.ranks[1].Isend(0, 1, p2p.Buffer{})
		moving := j.ranks[0].Write(whole(p2p.Host(data), region.Descriptor()))
		require.NoError(t, j.ranks[1].Close())
		require.NoError(t, j.ranks[1].Close())

		assert.ErrorIs(t, wait(t, theirs), channels.ErrClosed)
		assert.ErrorIs(t, wait(t, ours), channels.ErrGone)
		if err := wait(t, moving); err != nil {
			assert.ErrorIs(t, err, channels.ErrGone)
		}
		assert.ErrorIs(t, wait(t, j.ranks[2].Irecv(1, 0, p2p.Buffer{})), channels.ErrGone)
		assert.ErrorIs(t, wait(t, j.ranks[1].Isend(0, 0, p2p.Buffer{})), channels.ErrClosed)
		_, err := j.ranks[1].Alloc(1)
		assert.ErrorIs(t, err, channels.ErrClosed)
		assert.Equal(t, []int{1, 2}, j.meshes[0].Peers())
		finish(t, j.ranks[0].Isend(2, 0, p2p.Buffer{}), j.ranks[2].Irecv(0, 0, p2p.Buffer{}))
	})
}
