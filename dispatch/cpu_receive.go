package dispatch

import (
	"context"
	"encoding/binary"
	"slices"
	"sync/atomic"

	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

// streamBytes is the size of In from which rows are written past the cache. Less than that is likely
// to be there still when the experts read it.
const streamBytes = 16 << 20

// origin is a row's source rank and token.
type origin [2]int32

func blank(rows []origin) {
	for i := range rows {
		rows[i] = origin{-1, -1}
	}
}

func (o *onCPU) sources(area int) []origin {
	return wire.Slice[origin](o.private, o.Area[area].Sources, o.Capacity)
}

// counts returns where our copy of a source's counts is.
func (o *onCPU) counts(s *exchange.Step, source int) []uint32 {
	experts := len(s.Placement.Local)
	return wire.Slice[uint32](o.private, o.Area[s.Area].Table+4*source*experts, experts)
}

func (o *onCPU) Receive(ctx context.Context, s *exchange.Step) error {
	g := o.group
	if err := g.Await(ctx, s, wire.Dispatch); err != nil {
		return err
	}
	clear(o.tally)
	rows, records := 0, 0
	for rank := range s.Sources {
		source := &s.Sources[rank]
		if source.Usable = source.Usable && g.Peers[rank].Active; source.Usable {
			rows += o.admit(s, rank)
		}
		source.FirstRecord, records = records, records+source.Records
	}
	o.layOut(s)

	stream := rows*o.Dispatched.PayloadBytes >= streamBytes
	for rank := range s.Sources {
		if s.Sources[rank].Usable {
			o.reply(s, rank)
			o.scatter(s, rank, stream)
		}
	}
	if stream {
		o.cpu.FenceStreams()
	}
	g.CheckLeases(s)
	return nil
}

// admit checks a source's header against ours, and adds its counts to the tally. A source that claims more rows
// than its records can have gets none, so In cannot overflow.
func (o *onCPU) admit(s *exchange.Step, rank int) (rows int) {
	g, area := o.group, &o.Area[s.Area]
	inbox := g.Peers[rank].Inbox
	header, counts := *wire.At[wire.Header](inbox, area.Header), o.counts(s, rank)
	copy(counts, wire.Slice[uint32](inbox, area.SentCounts, len(counts)))
	var most uint32
	for _, count := range counts {
		rows, most = rows+int(count), max(most, count)
	}
	switch records := int(header.Records); {
	case header.Tag != s.Tag:
		s.Reject(rank, exchange.TagError(rank, header.Tag, g.Rank, s.Tag))
	case header.Placement != s.Placement.Hash:
		s.Reject(rank, exchange.PlacementError(rank, g.Rank))
	case records > o.MaxTokens || int(most) > records || rows > records*o.TopK:
		s.Reject(rank, exchange.CorruptError(rank))
	default:
		tally := o.tally[:len(counts)]
		for expert, count := range counts {
			tally[expert] += count
		}
		s.Sources[rank].Records = records
		return rows
	}
	return 0
}

// layOut turns the tally into counts and offsets, starts the runs, and marks the rows that hold nothing.
func (o *onCPU) layOut(s *exchange.Step) {
	area := &o.Area[s.Area]
	counts, offsets := wire.Slice[int32](o.private, area.Counts, o.MaxLocal), wire.Slice[int32](o.private, area.Offsets, o.MaxLocal+1)
	sources, received := o.sources(s.Area), wire.Slice[atomic.Uint64](s.Placement.Rows.Host, 0, o.Experts)
	start := 0
	for expert, tally := range o.tally {
		count := int(tally)
		room, stale := count, count
		if o.Batched {
			room, stale = o.SlabRows, int(counts[expert])
		} else if o.Alignment > 1 {
			room = wire.RoundUp(count, o.Alignment)
			stale = room
		}
		if stale > count {
			blank(sources[start+count : start+stale])
		}
		if count > 0 {
			received[s.Placement.Local[expert]].Add(uint64(count))
		}
		counts[expert], offsets[expert], o.runs[expert] = int32(count), int32(start), wire.Run{First: uint32(start)}
		start += room
	}
	offsets[o.MaxLocal] = int32(start)
}

// reply moves the runs on to a source's rows, and tells it where they are.
func (o *onCPU) reply(s *exchange.Step, rank int) {
	counts := o.counts(s, rank)
	runs := o.runs[:len(counts)]
	for expert, count := range counts {
		runs[expert] = wire.Run{First: runs[expert].First + runs[expert].Rows, Rows: count}
	}
	if o.Local { // which returns a row for each record instead
		runs = nil
	}
	inbox, area := o.group.Peers[rank].TheirInbox, &o.Area[s.Area]
	*wire.At[wire.Reply](inbox, area.Reply) = wire.Reply{Records: uint32(s.Sources[rank].Records), Experts: uint32(len(runs))}
	copy(wire.Slice[wire.Run](inbox, area.Runs, len(runs)), runs)
}

// scatter reads each of a source's tokens once, and writes it to all its rows.
func (o *onCPU) scatter(s *exchange.Step, rank int, stream bool) {
	area, format, from, source := &o.Area[s.Area], &o.Dispatched, &o.group.Peers[rank], s.Sources[rank]
	sources, rows := o.sources(s.Area), o.rows[:o.TopK]
	for number := range source.Records {
		record := wire.Slice[wire.Target](from.Inbox, o.RecordAt(s.Area, number), 1+o.TopK)
		token := int(record[0])
		if token >= o.MaxTokens || !o.findRows(rows, record[1:], len(s.Placement.Local)) {
			s.Reject(rank, exchange.CorruptError(rank))
			return
		}
		if o.Local {
			copy(wire.Slice[int32](o.private, area.SlotRows+4*(source.FirstRecord+number)*o.TopK, o.TopK), rows)
		}
		packed, targets := from.Rows[from.View.Outbox[s.Area]+token*format.Stride:][:format.Stride], o.targets[:0]
		for k, row := range rows {
			if row >= 0 && !slices.Contains(rows[:k], row) {
				sources[row] = origin{int32(rank), int32(token)}
				targets = append(targets, &o.private[area.In+int(row)*format.PayloadBytes])
			}
		}
		o.cpu.Scatter(targets, packed[:format.PayloadBytes], stream)
		for _, row := range rows {
			if row >= 0 && format.ScaleBytes > 0 {
				o.storeScales(o.private[area.Scales+o.ScaleAt(int(row)):], packed[format.ScalesAt:][:format.ScaleBytes])
			}
		}
	}
}

// findRows gives each slot's row, or -1. It reads each target once, and reports whether all lie in their runs.
func (o *onCPU) findRows(rows []int32, targets []wire.Target, experts int) bool {
	for k, target := range targets {
		if rows[k] = -1; target == wire.NoTarget {
			continue
		}
		if target.Expert() >= experts || target.Position() >= int(o.runs[target.Expert()].Rows) {
			return false
		}
		rows[k] = int32(int(o.runs[target.Expert()].First) + target.Position())
	}
	return true
}

func (o *onCPU) storeScales(to, scales []byte) {
	switch o.Scales {
	case wire.ScaleRows:
		copy(to, scales)
	case wire.ScaleColumns:
		for word := range o.ScaleWords {
			copy(to[word*o.ScaleColumnStride:], scales[4*word:][:4])
		}
	case wire.ScaleUE8M0: // a power of two is its exponent; the last word's spare bytes stay 0
		for block := range len(scales) / 4 {
			to[block/4*o.ScaleColumnStride+block%4] = byte(binary.LittleEndian.Uint32(scales[4*block:]) >> 23)
		}
	}
}
