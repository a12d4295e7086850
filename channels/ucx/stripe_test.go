package ucx

import (
	"bytes"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/mesh/link"
)

// carry sends one transfer as rows that do not adjoin, so many in each call, and returns each channel's bytes of it.
func (r *route) carry(t *testing.T, rows, rowBytes, rowsInACall int) []int {
	t.Helper()
	before, value := r.link.ChannelBytes(), r.signal(1)+1
	clear(r.target.Bytes()[64:])
	var spans []link.Span
	for row := range rows {
		spans = append(spans, link.Span{From: row * (rowBytes + 1), To: 64 + row*rowBytes, Bytes: rowBytes})
	}
	for call := range slices.Chunk(spans, rowsInACall) {
		r.sender.Send(r.source, call, 1, 0)
	}
	r.sender.Send(r.source, nil, 1, value)
	require.Eventually(t, func() bool { return r.signal(1) == value }, timeout, 50*time.Microsecond)
	for _, s := range spans {
		require.True(t, bytes.Equal(r.source.Bytes()[s.From:][:s.Bytes], r.target.Bytes()[s.To:][:s.Bytes]), "%+v", s)
	}
	require.Eventually(t, r.sender.Idle, timeout, 50*time.Microsecond)
	var carried []int
	for i, n := range r.link.ChannelBytes() {
		carried = append(carried, int(n-before[i]))
	}
	return carried
}

func TestATransferTakesAChannelForEachStripeOfItsBytes(t *testing.T) {
	eachSendingWay(t, func(t *testing.T, r *route) {
		r.fill(1)
		const s = minStripe
		assert.Equal(t, []int{1, 0, 0, 0, 0, 0}, r.carry(t, 1, 1, 1))
		assert.Equal(t, []int{4000, 0, 0, 0, 0, 0}, r.carry(t, 100, 40, 100), "several messages, for their many spans")
		assert.Equal(t, []int{2*s - 1, 0, 0, 0, 0, 0}, r.carry(t, 1, 2*s-1, 1))
		assert.Equal(t, []int{s, s, 0, 0, 0, 0}, r.carry(t, 1, 2*s, 1))
		assert.Equal(t, []int{s + 9, s + 9, s + 9, 0, 0, 0}, r.carry(t, 1, 3*s+27, 1))
		assert.Equal(t, slices.Repeat([]int{5 * s}, 6), r.carry(t, 5, 6*s, 5))
	})
}

func TestChannelsGetEvenSharesHoweverATransferIsGiven(t *testing.T) {
	eachSendingWay(t, func(t *testing.T, r *route) {
		r.fill(2)
		for _, c := range [][3]int{{16, 14336, 16}, {16, 14336, 1}, {41, 7392, 35}, {500, 7392, 35}, {500, 7392, 1}, {3000, 100, 700}, {3, 1 << 20, 2}} {
			carried, share := r.carry(t, c[0], c[1], c[2]), c[0]*c[1]/len(r.link.channels)
			assert.LessOrEqual(t, slices.Max(carried), share+max(minStripe, share/8), "rows, their bytes and rows in a call %v: %v", c, carried)
		}
	})
}

func TestTheSignalOfASmallTransferWaitsForEachOfItsChannels(t *testing.T) {
	eachSendingWay(t, func(t *testing.T, r *route) {
		for i, delayed := range r.link.channels {
			value, size := uint64(i+1), (i+1)*minStripe
			r.fill(byte(i))
			for _, ch := range []*channel{r.link.channels[0], delayed} {
				value += 100
				ch.held.Store(true)
				r.sender.Send(r.source, []link.Span{{From: 64, To: 64, Bytes: size}}, 2, value)
				time.Sleep(5 * time.Millisecond) // for a signal that should not come
				require.NotEqual(t, value, r.signal(2), "channel %d of %d is held", ch.index, i+1)
				ch.held.Store(false)
				require.Eventually(t, func() bool { return r.signal(2) == value }, timeout, 50*time.Microsecond)
				require.True(t, bytes.Equal(r.source.Bytes()[64:][:size], r.target.Bytes()[64:][:size]))
				require.Eventually(t, r.sender.Idle, timeout, 50*time.Microsecond)
			}
		}
	})
}

func TestMessagesAreAsLargeAsTheSharesAllow(t *testing.T) {
	for channels, want := range map[int]int{1: 9, 4: 12} {
		t.Run(fmt.Sprint(channels), func(t *testing.T) {
			s, messages := stripes{dealt: make([]int, channels)}, 0
			for left := 9 * messageBytes; left > 0; messages++ {
				s.expect(left)
				n := min(left, s.room())
				s.deal(n)
				left -= n
			}
			assert.Equal(t, want, messages)
		})
	}
}
