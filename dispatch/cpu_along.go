package dispatch

import (
	"context"

	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/wire"
)

var errSpoiledRoutes = mesh.Explain(mesh.ErrBadInput, "the memory of the routes has been overwritten")

func keptHead(s *exchange.Step) *wire.RoutesHead { return wire.At[wire.RoutesHead](s.Routes.Host, 0) }

func keptSources(s *exchange.Step) []wire.RoutesSource {
	return wire.Slice[wire.RoutesSource](s.Routes.Host, s.Layout.Routes.Sources, s.Layout.Ranks)
}

func keptRuns(s *exchange.Step, source int) []wire.Run {
	experts := min(int(keptHead(s).Experts), s.Layout.MaxLocal)
	return wire.Slice[wire.Run](s.Routes.Host, s.Layout.Routes.Runs+wire.RunBytes*source*experts, experts)
}

func (o *onCPU) SendChunk(s *exchange.Step) error {
	g, l, head := o.group, s.Layout, keptHead(s)
	s.Tokens = max(0, min(s.Tokens, int(head.Tokens)-s.FirstToken()))
	g.BeginChunk(s, o.chunks)
	for rank := range o.records {
		cursor := &o.records[rank]
		if *cursor = (recordCursor{lastToken: -1, before: cursor.before + cursor.count}); s.Chunk == 0 {
			cursor.before = 0
		}
	}
	dispatching := l.Variant.Along == wire.DispatchAlong
	if dispatching && s.Chunk == 0 { // every row is missing until it arrives
		for _, marks := range [...][]byte{s.Origins.Host, s.InExperts.Host} {
			for i := range wire.Slice[int32](marks, 0, len(marks)/4) {
				*wire.At[int32](marks, 4*i) = -1
			}
		}
	}
	slots := wire.Slice[wire.Slot](o.private, l.Area[s.Area].Slots, s.Tokens*l.TopK)
	for token := range s.Tokens {
		own := slots[token*l.TopK:][:l.TopK]
		copy(own, wire.Slice[wire.Slot](s.Routes.Host, l.RoutesBytes(s.FirstToken()+token), l.TopK))
		if err := o.pushKept(s, token, own); err != nil {
			return err
		}
	}

	tail := wire.HeaderTail{RecordWords: uint32(l.RecordWords), Tokens: head.Tokens, Serial: head.Serial}
	if dispatching {
		tail.RowStride = uint32(l.Dispatched.Stride)
	}
	for rank, kept := range keptSources(s) {
		if cursor := &o.records[rank]; s.Sources[rank].Usable {
			tail.YourSerial, tail.FirstRecord = kept.Serial, uint32(cursor.before)
			*wire.At[wire.Header](g.Peers[rank].TheirInbox, l.Area[s.Area].Header) = wire.Header{
				Records: uint32(cursor.count), Tag: s.Tag, Placement: l.Hash + uint64(s.Chunk), HeaderTail: tail,
			}
		}
	}
	o.packAndSignal(s, dispatching)
	return nil
}

// pushKept pushes a token's records, and turns each slot's position into the number of its returned row.
func (o *onCPU) pushKept(s *exchange.Step, token int, slots []wire.Slot) error {
	for k := range slots {
		slot := &slots[k]
		rank := slot.Route.Rank()
		if rank >= o.Ranks {
			return errSpoiledRoutes
		}
		if rank < 0 || !s.Sources[rank].Usable {
			continue
		}
		switch {
		case s.Unweighted && repeats(slots, k):
			slot.Weight = 0
		case s.Unweighted:
			slot.Weight = 1
		case s.Weights.Host != nil:
			slot.Weight = *wire.At[float32](s.Weights.Host, 4*(token*len(slots)+k))
		}
		cursor := &o.records[rank]
		first := cursor.take(token)
		slot.Record = uint32(cursor.count - 1)
		o.push(s, token, k, slot, first)

		switch inPlace := rank == o.group.Rank && s.OwnInPlace(); {
		case !inPlace:
			rows := o.group.Peers[rank].View.RecordRows
			slot.Index = slot.Record*uint32(rows) + uint32(min(laterRows(slots, slot.Route), rows-1))
		case o.PerToken:
			slot.Index = keptSources(s)[rank].FirstRecord + uint32(cursor.before) + slot.Record
		case slot.Route.Expert() < len(keptRuns(s, rank)):
			slot.Index += keptRuns(s, rank)[slot.Route.Expert()].First
		default:
			return errSpoiledRoutes
		}
	}
	return nil
}

// laterRows counts a token's other experts on a route's rank that come after it. A record's rows return last first.
func laterRows(slots []wire.Slot, route wire.Route) (rows int) {
	for k := range slots {
		if other := slots[k].Route; other.Rank() == route.Rank() && other > route && !repeats(slots, k) {
			rows++
		}
	}
	return rows
}

func (o *onCPU) ReceiveChunk(ctx context.Context, s *exchange.Step) error {
	g, l := o.group, s.Layout
	if err := g.Await(ctx, s, wire.Dispatch); err != nil {
		return err
	}
	records := 0
	for rank, kept := range keptSources(s) {
		state := &s.Sources[rank]
		if s.Chunk == 0 {
			o.chunks[rank] = 1
		}
		first := 0
		if state.Usable = state.Usable && g.Peers[rank].Active; state.Usable {
			first = o.admitChunk(s, rank)
		}
		if !state.Usable {
			state.Lost = s.Chunk == 0 && l.Variant.Along == wire.DispatchAlong && kept.Records > 0
			continue
		}
		state.FirstRecord, records = records, records+state.Records

		reply := wire.At[wire.Reply](g.Peers[rank].TheirInbox, l.Area[s.Area].Reply)
		if *reply = (wire.Reply{}); l.Variant.Along == wire.CombineAlong {
			reply.Records, reply.RowStride = uint32(state.Records), uint32(l.Returned.Stride)
		}
		if l.Variant.Gradients {
			reply.Gradients = 1
		}
		o.scatter(s, source{rank: rank, runs: keptRuns(s, rank), firstRow: int(kept.FirstRecord) + first}, int(keptHead(s).Rows))
	}
	g.CheckLeases(s)
	return nil
}

// admitChunk checks a source's header, and returns the number of its first record. The first chunk settles how many
// there will be with it: as many as the longer batch has, or one if the two have no routes in common.
func (o *onCPU) admitChunk(s *exchange.Step, rank int) (firstRecord int) {
	l, head, kept := s.Layout, keptHead(s), keptSources(s)[rank]
	header := *wire.At[wire.Header](o.group.Peers[rank].Inbox, l.Area[s.Area].Header)
	if kept.Serial == 0 || header.YourSerial == 0 {
		s.Sources[rank].Usable = false
		return 0
	}
	want := l.Hash + uint64(s.Chunk)
	if header.Serial != kept.Serial || header.YourSerial != head.Serial {
		header.Placement = ^want
	}
	inRange := int(header.FirstRecord)+int(header.Records) <= int(kept.Records) && header.Tokens <= head.MostTokens
	if !o.checkHeader(s, rank, &header, want, inRange) {
		return 0
	}
	if s.Chunk == 0 {
		o.chunks[rank] = max(1, wire.DivideUp(int(max(header.Tokens, head.Tokens)), l.MostRecords))
	}
	s.Sources[rank].Records = int(header.Records)
	return int(header.FirstRecord)
}
