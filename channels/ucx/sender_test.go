package ucx

import (
	"bytes"
	"cmp"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

const (
	testBytes = 4 << 20
	timeout   = time.Minute
)

// route is a sender on one driver to an inbox on another.
type route struct {
	link, back     *peerLink
	source, target link.Region
	inbox          link.Inbox
	sender         link.Sender
}

// testPorts lists the RDMA ports that the way RMA is tested on, in place of shared memory. scripts/test-rdma sets it.
var testPorts = strings.FieldsFunc(os.Getenv("EPMESH_TEST_RDMA_PORTS"), func(r rune) bool { return r == ',' })

func newDriver(t *testing.T, transport Transport) link.Driver {
	if transport.Way == RMA && len(testPorts) > 0 {
		transport.Devices = cmp.Or(transport.Devices, testPorts[0])
	}
	transport.Devices = cmp.Or(transport.Devices, "lo")
	d, err := transport.NewDriver(link.Options{Logger: slog.New(slog.NewTextHandler(t.Output(), nil))})
	require.NoError(t, err)
	t.Cleanup(func() { d.Close(); logger.Store(nil) })
	return d
}

func newRoute(t *testing.T, transport Transport) *route {
	from, to := newDriver(t, transport), newDriver(t, transport)
	out, err := from.Connect(t.Context(), 1, to.WorkerAddress(), func(error) {})
	require.NoError(t, err)
	back, err := to.Connect(t.Context(), 0, from.WorkerAddress(), func(error) {})
	require.NoError(t, err)
	require.NoError(t, out.WireUp(t.Context()))
	require.NoError(t, back.WireUp(t.Context()))

	r := &route{link: out.(*peerLink), back: back.(*peerLink)}
	r.source, err = from.Alloc(testBytes)
	require.NoError(t, err)
	r.target, err = to.Alloc(testBytes)
	require.NoError(t, err)
	r.inbox, err = back.OpenInbox(r.target)
	require.NoError(t, err)
	r.sender, err = out.OpenSender(r.inbox.Descriptor())
	require.NoError(t, err)
	t.Cleanup(func() {
		out.Close()
		back.Close()
		r.sender.Close()
		r.inbox.Close()
		r.source.Close()
		r.target.Close()
	})
	return r
}

func (r *route) signal(word int) uint64 {
	return wire.At[atomic.Uint64](r.target.Bytes(), 8*word).Load()
}

func (r *route) fill(seed byte) []link.Span {
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(r.source.Bytes())
	return []link.Span{{From: 64, To: 64, Bytes: testBytes - 64}}
}

func (r *route) arrived() bool { return bytes.Equal(r.source.Bytes()[64:], r.target.Bytes()[64:]) }

func eachSendingWay(t *testing.T, test func(*testing.T, *route)) {
	for _, way := range []Way{TCP, RMA} {
		t.Run(way.String(), func(t *testing.T) { test(t, newRoute(t, Transport{Way: way, Workers: 2, Channels: 3})) })
	}
}

func TestEveryChannelCarriesBytes(t *testing.T) {
	eachSendingWay(t, func(t *testing.T, r *route) {
		r.sender.Send(r.source, r.fill(1), 1, 7)
		require.Eventually(t, func() bool { return r.signal(1) == 7 && r.sender.Idle() }, timeout, time.Millisecond)
		assert.True(t, r.arrived())

		total, sent := uint64(0), r.link.ChannelBytes()
		require.Len(t, sent, 6)
		for i, n := range sent {
			assert.Positive(t, n, "channel %d", i)
			total += n
		}
		assert.EqualValues(t, testBytes-64, total)
	})
}

func TestSignalWaitsForADelayedChannel(t *testing.T) {
	eachSendingWay(t, func(t *testing.T, r *route) {
		for i, delayed := range r.link.channels {
			value, before := uint64(i+1), r.link.ChannelBytes()
			delayed.held.Store(true)
			r.sender.Send(r.source, r.fill(byte(i)), 2, value)
			require.Eventually(t, func() bool {
				for j, ch := range r.link.channels {
					ch.worker.queueMu.Lock()
					busy := ch.listed
					ch.worker.queueMu.Unlock()
					if j != i && (busy || ch.sent.Load() == before[j]) {
						return false
					}
				}
				return true
			}, timeout, time.Millisecond, "the other channels finish")
			time.Sleep(20 * time.Millisecond) // for a signal that should not come
			require.NotEqual(t, value, r.signal(2))
			require.False(t, r.arrived())

			delayed.held.Store(false)
			require.Eventually(t, func() bool { return r.signal(2) == value }, timeout, 50*time.Microsecond)
			require.True(t, r.arrived())
			require.Eventually(t, r.sender.Idle, timeout, time.Millisecond)
		}
	})
}

func TestScatteredSpansLandWhereTheySayAndNowhereElse(t *testing.T) {
	eachSendingWay(t, func(t *testing.T, r *route) {
		r.fill(2)
		random, want := rand.New(rand.NewPCG(1, 2)), make([]byte, testBytes)
		var spans []link.Span
		for to := 64; to < testBytes-messageBytes-9; {
			s := link.Span{To: to, Bytes: 1 + random.IntN([]int{3, 300, 20000}[random.IntN(3)])}
			if len(spans)%100 == 99 {
				s.Bytes = messageBytes + 5
			}
			s.From = random.IntN(testBytes - s.Bytes)
			copy(want[to:], r.source.Bytes()[s.From:][:s.Bytes])
			spans, to = append(spans, s), to+s.Bytes+random.IntN(4)
		}
		r.sender.Send(r.source, spans[:len(spans)/2], 3, 0)
		r.sender.Send(r.source, nil, 4, 9) // another word's transfer comes between
		r.sender.Send(r.source, spans[len(spans)/2:], 3, 8)
		require.Eventually(t, func() bool { return r.signal(3) == 8 && r.signal(4) == 9 }, timeout, time.Millisecond)
		assert.True(t, bytes.Equal(want[64:], r.target.Bytes()[64:]))
	})
}

func TestReceiverDropsWritesOutsideItsInboxOrWithAStaleToken(t *testing.T) {
	r := newRoute(t, Transport{Way: TCP})
	r.fill(3)
	o := r.sender.(*sender)
	o.inbox.Size *= 2 // a sender that believes in a larger inbox
	o.Send(r.source, []link.Span{{To: 64, Bytes: 8}, {To: testBytes - 4, Bytes: 8}}, 1, 1)
	o.Send(r.source, []link.Span{{To: 8, Bytes: 8}}, 2, 1)
	o.inbox.Token += 2
	o.Send(r.source, []link.Span{{To: 64, Bytes: 8}}, 3, 1)
	o.inbox.Token -= 2
	o.Send(r.source, nil, 4, 1)

	require.Eventually(t, func() bool { return r.signal(4) == 1 }, timeout, time.Millisecond)
	want := make([]byte, testBytes)
	want[8*4] = 1
	assert.True(t, bytes.Equal(want, r.target.Bytes()))
}

func TestClosingDiscardsWhatIsQueuedAndNeverSignals(t *testing.T) {
	eachSendingWay(t, func(t *testing.T, r *route) {
		r.link.channels[1].held.Store(true)
		r.sender.Send(r.source, r.fill(4), 1, 5)
		r.link.Close()
		assert.True(t, r.sender.Idle())
		time.Sleep(50 * time.Millisecond) // for a signal that should not come
		assert.Zero(t, r.signal(1))
	})
}

func TestANamedWayThatCannotBeHadIsAnError(t *testing.T) {
	t.Setenv("UCX_TLS", "tcp")
	for _, way := range []Way{SHM, RMA} {
		_, err := Transport{Way: way, Devices: "lo"}.NewDriver(link.Options{Logger: slog.New(slog.DiscardHandler)})
		assert.ErrorContains(t, err, fmt.Sprintf("transport %v cannot be had", way))
	}
}

func TestDescribeFindsLoopback(t *testing.T) {
	t.Setenv("UCX_NET_DEVICES", "lo")
	info, err := Describe()
	require.NoError(t, err)
	assert.Regexp(t, `^1\.\d+`, info.Version)
	assert.Contains(t, info.Transports, "tcp/lo")
}
