package dispatch

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

func TestASenderPushesEachRankOnlyItsOwnCountsAndRecords(t *testing.T) {
	l := wire.NewLayout(wire.Shape{Ranks: 2, Experts: 4, TopK: 3, Hidden: 8, MaxTokens: 4, MaxLocal: 2, Areas: 1, Alignment: 1})
	g := &exchange.Group{Layout: l, Peers: make([]exchange.Peer, 2)}
	for rank := range g.Peers {
		g.Peers[rank] = exchange.Peer{Active: true, TheirInbox: make([]byte, l.InboxBytes)}
	}
	table, err := wire.NewPlacement([][]int{{0}, {0}, {1}, {1}}, 4, 2, 0)
	require.NoError(t, err)
	ids := make([]byte, 4*12)
	copy(wire.Slice[int32](ids, 0, 12), []int32{3, 0, 3, 1, 0, -1, -1, -1, -1, 2, 3, 0})
	s := &exchange.Step{Call: device.Call{
		Layout: l, Tag: 7, Tokens: 4, Placement: device.Placement{Placement: table},
		IDType: dtype.I32, IDs: device.Memory{Host: ids}, Weights: device.Memory{Host: make([]byte, 4*12)},
	}}
	o, slots := &onCPU{copies: copies{l}, group: g, records: make([]recordCursor, 2)}, make([]wire.Slot, 12)
	require.NoError(t, o.route(s, slots))
	o.number(s, slots)

	to, none := wire.NewTarget, wire.NoTarget
	for rank, want := range []struct {
		counts  []uint32
		records [][4]wire.Target
	}{
		{[]uint32{3, 1}, [][4]wire.Target{{0, none, to(0, 0), none}, {1, to(1, 0), to(0, 1), none}, {3, none, none, to(0, 2)}}},
		{[]uint32{1, 2}, [][4]wire.Target{{0, to(1, 0), none, to(1, 0)}, {3, to(0, 0), to(1, 1), none}}},
	} {
		inbox := g.Peers[rank].TheirInbox
		header := wire.Header{Records: uint32(len(want.records)), Experts: 2, Tag: 7, Placement: table.Hash ^ l.Hash}
		header.HeaderTail = wire.HeaderTail{RowStride: 64, RecordWords: 4, Tokens: 4, Serial: s.RoutesSerial()}
		require.Equal(t, header, *wire.At[wire.Header](inbox, l.Area[0].Header))
		require.Equal(t, want.counts, wire.Slice[uint32](inbox, l.Area[0].SentCounts, 2))
		require.Equal(t, want.records, wire.Slice[[4]wire.Target](inbox, l.Area[0].Records, len(want.records)))
	}

	// A peer that is sent copies gets tokens 0 and 3, once each.
	var spans exchange.Spans
	o.Spans(&spans, &exchange.Session{Rank: 1, Peer: g.Peers[1]}, 0, &exchange.Ahead{})
	from, image, stride := l.Area[0].Outbox, l.CopyView().Outbox[0], l.Dispatched.Stride
	require.Equal(t, []link.Span{{From: from, To: image, Bytes: stride}, {From: from + 3*stride, To: image + 3*stride, Bytes: stride}}, spans.Rows)
}
