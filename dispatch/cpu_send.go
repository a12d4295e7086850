package dispatch

import (
	"math"
	"slices"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

func (o *onCPU) Send(s *exchange.Step) error {
	slots := wire.Slice[wire.Slot](s.Slots(device.Memory{Host: o.private}).Host, 0, s.Tokens*o.TopK)
	if err := o.route(s, slots); err != nil {
		return err
	}
	o.group.Begin(s)
	o.number(s, slots)
	o.packAndSignal(s, !s.Layout.Variant.CountOnly)
	return nil
}

// packAndSignal ends a send half whose headers and records are in place.
func (o *onCPU) packAndSignal(s *exchange.Step, withRows bool) {
	g, word := o.group, wire.Dispatch+s.Area
	o.job.step = s
	for from, to := 0, 0; withRows && from < s.Tokens; from = to {
		if to = s.Tokens; g.Sends() {
			to = min(to, from+exchange.PieceRows(o.cpu.Threads(), s.Layout.Dispatched.Stride))
		}
		o.job.firstToken = from
		o.cpu.Split(o.packRange, to-from, s.Layout.Output.Stride+s.Layout.Dispatched.Stride)
		for _, p := range g.Live() {
			if cursor := &o.records[p.Rank]; to < s.Tokens && p.Sent() && !s.Sources[p.Rank].Skipped {
				cursor.sent = o.rows(g.Spans(), p, s.Area, cursor.sent, to)
				p.Push(word)
			}
		}
	}
	for _, p := range g.Live() {
		if s.Sources[p.Rank].Skipped {
			continue
		}
		if p.Sent() {
			o.rest(g.Spans(), p, s.Area, o.records[p.Rank].sent)
		}
		p.Signal(word, false)
	}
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
	weights := wire.Slice[float32](s.Weights.Host, 0, len(s.Weights.Host)/4) // there may be none yet
	for i, id := range wire.Slice[ID](s.IDs.Host, 0, len(slots)) {
		switch {
		case id == none:
			slots[i] = wire.Slot{Route: wire.NoRoute}
		case id < 0 || int64(id) >= int64(o.Experts):
			return device.BadID(i/o.TopK, i%o.TopK, int64(id), o.Experts)
		default:
			replicas := s.Placement.Of(int(id))
			if slots[i] = (wire.Slot{Route: replicas[0]}); len(replicas) > 1 {
				slots[i].Route = o.choose(replicas, i/o.TopK, int(id))
			}
			if weights != nil {
				slots[i].Weight = weights[i]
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
	tail := wire.HeaderTail{Tokens: uint32(s.Tokens), Serial: s.RoutesSerial()}
	if l := s.Layout; !l.Variant.CountOnly {
		tail.RowStride, tail.RecordWords = uint32(l.Dispatched.Stride), uint32(l.RecordWords)
	}
	for rank := range peers {
		if !peers[rank].Active {
			continue
		}
		inbox, held := peers[rank].TheirInbox, placement.Held[rank]
		copy(wire.Slice[uint32](inbox, area.SentCounts, held), o.positions[placement.Before[rank]:])
		*wire.At[wire.Header](inbox, area.Header) = wire.Header{
			Records: uint32(o.records[rank].count), Experts: uint32(held), Tag: s.Tag, Placement: placement.Hash ^ s.Layout.Hash,
			HeaderTail: tail,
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
		first := o.records[rank].take(token)

		// A slot that repeats an expert takes the position of the one before it.
		count := &o.positions[s.Placement.Before[rank]+slot.Route.Expert()]
		if first || !repeats(slots, k) {
			*count++
		}
		slot.Index, slot.Record = *count-1, uint32(o.records[rank].count-1)
		if !s.Layout.Variant.CountOnly {
			o.push(s, token, k, slot, first)
		}
	}
}

// take counts a slot of a token, and reports whether it starts a record.
func (c *recordCursor) take(token int) (first bool) {
	if first = c.lastToken != token; first {
		c.count, c.lastToken = c.count+1, token
	}
	return first
}

func repeats(slots []wire.Slot, k int) bool {
	return slices.ContainsFunc(slots[:k], func(other wire.Slot) bool { return other.Route == slots[k].Route })
}

// push writes slot k of a token to its rank's record. The first slot starts that.
func (o *onCPU) push(s *exchange.Step, token, k int, slot *wire.Slot, first bool) {
	l := s.Layout
	record := wire.Slice[uint32](o.group.Peers[slot.Route.Rank()].TheirInbox, l.RecordAt(s.Area, int(slot.Record)), l.RecordWords)
	if first {
		record[0] = uint32(token)
		for i := range l.TopK {
			record[1+i] = uint32(wire.NoTarget)
		}
	}
	record[1+k] = uint32(wire.NewTarget(slot.Route.Expert(), int(slot.Index)))
	if len(record) > 1+l.TopK {
		record[1+l.TopK+k] = math.Float32bits(slot.Weight)
	}
}

// packTokens writes rows to the outbox. It counts from the job's first token.
func (o *onCPU) packTokens(_, from, to int) {
	s := o.job.step
	l, format := s.Layout, &s.Layout.Dispatched
	for token := o.job.firstToken + from; token < o.job.firstToken+to; token++ {
		row := o.window[l.Area[s.Area].Outbox+token*format.Stride:][:format.Stride]
		if l.Format == wire.FP8 || l.Format == wire.FP8Pow2 {
			o.cpu.Quantize(row[:l.Hidden], wire.Slice[float32](row, format.ScalesAt, format.ScaleBytes/4),
				wire.Slice[uint16](s.X.Host, token*l.Output.Stride, l.Hidden), nil, l.F16, l.Format == wire.FP8Pow2)
			continue
		}
		copy(row, s.X.Host[token*format.PayloadBytes:][:format.PayloadBytes])
		copy(row[format.ScalesAt:], s.Scales.Host[token*format.ScaleBytes:][:format.ScaleBytes])
	}
}
