package dispatch

import (
	"math"
	"slices"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

// chunkBytes of rows are packed before they are handed to the channels, which send them meanwhile.
const chunkBytes = 256 << 10

func (o *onCPU) Send(s *exchange.Step) error {
	g := o.group
	slots := wire.Slice[wire.Slot](o.private, o.Area[s.Area].Slots, s.Tokens*o.TopK)
	if err := o.route(s, slots); err != nil {
		return err
	}
	g.Begin(s)
	o.number(s, slots)

	word, chunk := wire.Dispatch+s.Area, max(1, chunkBytes/o.Dispatched.Stride)
	from := 0
	for ; from+chunk < s.Tokens; from += chunk {
		o.pack(s, from, from+chunk)
		for _, p := range g.Live() {
			if cursor := &o.records[p.Rank]; p.Sent() {
				cursor.sent = o.copies.rows(g.Spans(), p, s.Area, cursor.sent, from+chunk)
				p.Push(word)
			}
		}
	}
	o.pack(s, from, s.Tokens)
	for _, p := range g.Live() {
		if p.Sent() {
			o.rest(g.Spans(), p, s.Area, o.records[p.Rank].sent)
		}
		p.Signal(word, false)
	}
	return nil
}

// route checks the ids, and gives each slot its replica and weight. Peers see nothing of that yet.
func (o *onCPU) route(s *exchange.Step, slots []wire.Slot) error {
	switch s.IDType {
	case dtype.I16:
		return routeIDs[int16](o, s, slots, -1)
	case dtype.I32:
		return routeIDs[int32](o, s, slots, -1)
	case dtype.U32:
		return routeIDs[uint32](o, s, slots, math.MaxUint32)
	}
	return routeIDs[int64](o, s, slots, -1)
}

func routeIDs[ID int16 | int32 | int64 | uint32](o *onCPU, s *exchange.Step, slots []wire.Slot, none ID) error {
	weights := wire.Slice[float32](s.Weights.Host, 0, len(slots))
	for i, id := range wire.Slice[ID](s.IDs.Host, 0, len(slots)) {
		switch {
		case id == none:
			slots[i] = wire.Slot{Route: wire.NoRoute}
		case id < 0 || int64(id) >= int64(o.Experts):
			return device.BadID(i/o.TopK, i%o.TopK, int64(id), o.Experts)
		default:
			replicas := s.Placement.Of(int(id))
			if slots[i] = (wire.Slot{Route: replicas[0], Weight: weights[i]}); len(replicas) > 1 {
				slots[i].Route = o.choose(replicas, i/o.TopK, int(id))
			}
		}
	}
	return nil
}

// choose picks one of an expert's replicas on active ranks. If there is none, the slot will be lost.
func (o *onCPU) choose(replicas []wire.Route, token, expert int) wire.Route {
	g, live := o.group, 0
	for _, r := range replicas {
		if o.PreferLocal && r.Rank() == g.Rank {
			return r
		}
		if g.Peers[r.Rank()].Active {
			live++
		}
	}
	skip := wire.PickReplica(token, g.Rank, expert, live)
	for _, r := range replicas {
		if g.Peers[r.Rank()].Active {
			if skip--; skip < 0 {
				return r
			}
		}
	}
	return replicas[0]
}

// number gives each slot its position and record, and pushes every active rank its records, counts and header.
func (o *onCPU) number(s *exchange.Step, slots []wire.Slot) {
	placement, peers, area := s.Placement, o.group.Peers, &o.Area[s.Area]
	o.positions = slices.Grow(o.positions[:0], len(placement.Replicas))[:len(placement.Replicas)]
	clear(o.positions)
	for rank := range o.records {
		o.records[rank] = recordCursor{lastToken: -1}
	}
	for token := range s.Tokens {
		o.numberToken(s, token, slots[token*o.TopK:][:o.TopK])
	}
	for rank := range peers {
		if !peers[rank].Active {
			continue
		}
		inbox, held := peers[rank].TheirInbox, placement.Held[rank]
		copy(wire.Slice[uint32](inbox, area.SentCounts, held), o.positions[placement.Before[rank]:])
		*wire.At[wire.Header](inbox, area.Header) = wire.Header{
			Records: uint32(o.records[rank].count), Experts: uint32(held), Tag: s.Tag, Placement: placement.Hash,
		}
	}
}

func (o *onCPU) numberToken(s *exchange.Step, token int, slots []wire.Slot) {
	for k := range slots {
		slot := &slots[k]
		rank := slot.Route.Rank()
		if rank < 0 || !o.group.Peers[rank].Active {
			continue
		}
		cursor := &o.records[rank]
		first := cursor.lastToken != token
		if first {
			cursor.count, cursor.lastToken = cursor.count+1, token
		}
		record := wire.Slice[uint32](o.group.Peers[rank].TheirInbox, o.RecordAt(s.Area, cursor.count-1), o.RecordWords)
		if first {
			record[0] = uint32(token)
			for i := range slots {
				record[1+i] = uint32(wire.NoTarget)
			}
		}

		// A slot that repeats an expert takes the position of the one before it.
		count := &o.positions[s.Placement.Before[rank]+slot.Route.Expert()]
		if first || !slices.ContainsFunc(slots[:k], func(other wire.Slot) bool { return other.Route == slot.Route }) {
			*count++
		}
		slot.Index = *count - 1
		record[1+k] = uint32(wire.NewTarget(slot.Route.Expert(), int(slot.Index)))
		if o.Local {
			slot.Index, record[1+len(slots)+k] = uint32(cursor.count-1), math.Float32bits(slot.Weight)
		}
	}
}

// pack writes the rows of tokens from..to-1 to the outbox.
func (o *onCPU) pack(s *exchange.Step, from, to int) {
	format := &o.Dispatched
	for token := from; token < to; token++ {
		row := o.window[o.Area[s.Area].Outbox+token*format.Stride:][:format.Stride]
		if o.Format == wire.FP8 || o.Format == wire.FP8Pow2 {
			o.cpu.Quantize(row[:o.Hidden], wire.Slice[float32](row, format.ScalesAt, format.ScaleBytes/4),
				wire.Slice[uint16](s.X.Host, token*o.Output.Stride, o.Hidden), o.F16, o.Format == wire.FP8Pow2)
			continue
		}
		copy(row, s.X.Host[token*format.PayloadBytes:][:format.PayloadBytes])
		copy(row[format.ScalesAt:], s.Scales.Host[token*format.ScaleBytes:][:format.ScaleBytes])
	}
}
