package combine

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/device/devicetest"
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

func TestCopiesGoAsOneSpanForEachExpertAndArePackedInTheInbox(t *testing.T) {
	l := wire.NewLayout(devicetest.DeepSeek(64, 4))
	area, stride := l.Area[1], l.Returned.Stride
	p := &exchange.Session{Rank: 5, Peer: exchange.Peer{TheirInbox: make([]byte, l.InboxBytes)}}
	*wire.At[wire.Reply](p.TheirInbox, area.Reply) = wire.Reply{Records: 3, Experts: 3}
	runs := wire.Slice[wire.Run](p.TheirInbox, area.Runs, 3)
	copy(runs, []wire.Run{{First: 10, Rows: 3}, {First: 20}, {First: 40, Rows: 2}})

	var spans exchange.Spans
	copies{l, 0}.Spans(&spans, p, 1, &exchange.Ahead{})
	returns := l.CopyView().Returns[1]
	require.Equal(t, []link.Span{
		{From: area.Out + 10*stride, To: returns, Bytes: 3 * stride}, {From: area.Out + 40*stride, To: returns + 3*stride, Bytes: 2 * stride},
	}, spans.Rows)
	require.Equal(t, []wire.Run{{First: 0, Rows: 3}, {First: 20}, {First: 3, Rows: 2}}, runs)
	require.Equal(t, []link.Span{{From: area.Runs, To: area.Runs, Bytes: 3 * wire.RunBytes}}, spans.Staged)
}

func TestTheReceiveHalfWaitsInAGridOnlyIfItMay(t *testing.T) {
	for _, ranks := range []int{2, 8, 1024} {
		for _, tokens := range []int{0, 1, 128, 4096} {
			l := wire.NewLayout(devicetest.DeepSeek(ranks, max(1, tokens)))
			call := &device.Call{Layout: l, Tokens: tokens}
			launches, n := planReceive(l, devicetest.H100(0), call)
			require.Equal(t, 1, n)
			require.True(t, launches[0].Waits && launches[0].Sums)
			require.LessOrEqual(t, launches[0].Blocks, 132-16)
			require.GreaterOrEqual(t, launches[0].Threads, ranks)

			launches, n = planReceive(l, devicetest.H100(20), call)
			require.Equal(t, 2, n)
			require.True(t, launches[0].Waits && launches[0].Blocks == 1 && !launches[0].Sums && launches[1].Sums && !launches[1].Waits)
			require.LessOrEqual(t, launches[1].Blocks, 20)
			require.GreaterOrEqual(t, min(launches[0].Threads, launches[1].Threads), ranks)
		}
	}
}

func TestALoneRankLaunchesNoSendUnlessRowsMustMove(t *testing.T) {
	l, g := wire.NewLayout(devicetest.DeepSeek(1, 128)), devicetest.H100(0)
	for _, c := range []struct{ inOut, stay, needed bool }{{true, false, false}, {false, true, false}, {false, false, true}} {
		_, needed := planSend(l, g, &device.Call{Layout: l, Tokens: 128, OutputsStay: c.stay}, c.inOut)
		require.Equal(t, c.needed, needed, "%+v", c)
	}
}
