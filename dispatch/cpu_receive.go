package dispatch

import (
	"context"
	"sync/atomic"

	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

// counts returns where our copy of a source's counts is.
func (o *onCPU) counts(s *exchange.Step, source int) []uint32 {
	experts := len(s.Placement.Local)
	return wire.Slice[uint32](o.private, o.Area[s.Area].Table+4*source*experts, experts)
}

func (o *onCPU) Receive(ctx context.Context, s *exchange.Step) error {
	g, variant := o.group, &s.Layout.Variant
	if err := g.Await(ctx, s, wire.Dispatch); err != nil {
		return err
	}
	clear(o.tally)
	if variant.Keep {
		*keptHead(s) = wire.RoutesHead{Serial: s.RoutesSerial(), Tokens: uint32(s.Tokens), Experts: uint32(len(s.Placement.Local))}
		clear(keptSources(s))
	}
	rows, records := 0, 0
	for rank := range s.Sources {
		source := &s.Sources[rank]
		source.FirstRecord = records
		if source.Usable = source.Usable && g.Peers[rank].Active; source.Usable {
			rows += o.admit(s, rank)
		}
		records += source.Records
	}
	if o.PerToken {
		rows = records
	}
	o.layOut(s, records)

	for rank := range s.Sources {
		if !s.Sources[rank].Usable {
			continue
		}
		runs := o.advanceRuns(s, rank)
		if variant.Keep {
			copy(keptRuns(s, rank), runs)
		}
		if !variant.CountOnly {
			o.reply(s, rank, runs)
			o.scatter(s, source{rank: rank, runs: runs, firstRow: s.Sources[rank].FirstRecord}, rows)
		}
	}
	g.CheckLeases(s)
	return nil
}

// checkHeader rejects a source whose call is not like ours, and reports whether it is.
func (o *onCPU) checkHeader(s *exchange.Step, rank int, header *wire.Header, placement uint64, inRange bool) bool {
	switch {
	case header.Tag != s.Tag:
		s.Reject(rank, exchange.TagError(rank, header.Tag, o.group.Rank, s.Tag))
	case header.Placement != placement:
		s.Reject(rank, exchange.PlacementError(rank, o.group.Rank))
	case !inRange || int(header.Records) > s.Layout.MostRecords:
		s.Reject(rank, exchange.CorruptError(rank))
	}
	return s.Sources[rank].Usable
}

// admit checks a source's header against ours, and adds its counts to the tally. A source that claims more rows
// than its records can have gets none, so In cannot overflow.
func (o *onCPU) admit(s *exchange.Step, rank int) (rows int) {
	l, area, inbox, source := s.Layout, &o.Area[s.Area], o.group.Peers[rank].Inbox, &s.Sources[rank]
	header, counts := *wire.At[wire.Header](inbox, area.Header), o.counts(s, rank)
	copy(counts, wire.Slice[uint32](inbox, area.SentCounts, len(counts)))
	var most uint32
	for _, count := range counts {
		rows, most = rows+int(count), max(most, count)
	}
	records := int(header.Records)
	if !o.checkHeader(s, rank, &header, s.Placement.Hash^l.Hash, int(most) <= records && rows <= records*l.TopK) {
		return 0
	}
	if l.Batched && source.FirstRecord+records > l.SlabRows {
		s.Reject(rank, exchange.OverflowError(rank, o.group.Rank))
		return 0
	}

	tally := o.tally[:len(counts)]
	for expert, count := range counts {
		tally[expert] += count
	}
	source.Records = records
	if l.Variant.Keep {
		head := keptHead(s)
		head.MostTokens = max(head.MostTokens, min(header.Tokens, uint32(l.MostRecords)))
		keptSources(s)[rank] = wire.RoutesSource{Serial: header.Serial, FirstRecord: uint32(source.FirstRecord), Records: header.Records}
	}
	return rows
}

// layOut turns the tally into counts and offsets, for the step and for its routes, and starts the runs.
func (o *onCPU) layOut(s *exchange.Step, records int) {
	l, area, experts := s.Layout, &o.Area[s.Area], len(s.Placement.Local)
	memory, countsAt, offsetsAt := o.private, area.Counts, area.Offsets
	if l.Variant.CountOnly {
		memory, countsAt, offsetsAt = s.Routes.Host, l.Routes.Counts, l.Routes.Offsets
	} else if !l.PerToken {
		o.blankUnused(s)
	}
	counts, offsets := wire.Slice[uint32](memory, countsAt, l.MaxLocal), wire.Slice[uint32](memory, offsetsAt, l.OffsetCount(l.MaxLocal))
	copy(counts, o.tally)

	received, start := wire.Slice[atomic.Uint64](s.Placement.Rows.Host, 0, l.Experts), uint32(0)
	for expert, count := range o.tally {
		if count > 0 {
			received[s.Placement.Local[expert]].Add(uint64(count))
		}
		if o.runs[expert] = (wire.Run{First: start}); !l.PerToken {
			offsets[expert] = start
		}
		start += room(l, count)
	}
	if l.PerToken {
		for rank := range s.Sources {
			offsets[rank] = uint32(s.Sources[rank].FirstRecord)
		}
		start = uint32(records)
	}
	offsets[len(offsets)-1] = start

	if l.Variant.Keep {
		keptHead(s).Rows = offsets[l.OffsetCount(experts)-1]
		copy(wire.Slice[uint32](s.Routes.Host, l.Routes.Counts, len(counts)), counts)
		copy(wire.Slice[uint32](s.Routes.Host, l.Routes.Offsets, len(offsets)), offsets)
	}
}

// room returns the rows from an expert's start to the next one's.
func room(l *wire.Layout, count uint32) uint32 {
	switch {
	case l.Batched:
		return uint32(l.SlabRows)
	case l.Alignment > 1:
		return uint32(wire.RoundUp(int(count), l.Alignment))
	}
	return count
}

// blankUnused marks the padding, and in the batched layout the rows that the last step may have left there.
func (o *onCPU) blankUnused(s *exchange.Step) {
	l := s.Layout
	if !l.Batched && l.Alignment == 1 {
		return
	}
	sources, last := wire.Slice[origin](s.Origins.Host, 0, l.Capacity), wire.Slice[uint32](o.private, l.Area[s.Area].Counts, l.MaxLocal)
	sameSlabs, start := l.Batched && o.slabRows[s.Area] == l.SlabRows, uint32(0)
	for expert, count := range o.tally {
		stale := room(l, count)
		if sameSlabs {
			stale = last[expert]
		}
		if stale > count {
			blank(sources[start+count : start+stale])
		}
		start += room(l, count)
	}
	o.slabRows[s.Area] = l.SlabRows
}

// advanceRuns moves the runs on to a source's rows, and returns them.
func (o *onCPU) advanceRuns(s *exchange.Step, rank int) []wire.Run {
	counts := o.counts(s, rank)
	runs := o.runs[:len(counts)]
	for expert, count := range counts {
		runs[expert] = wire.Run{First: runs[expert].First + runs[expert].Rows, Rows: count}
	}
	return runs
}

// reply tells a source where its outputs will be. Sums need no run, and rows that are tokens only one.
func (o *onCPU) reply(s *exchange.Step, rank int, runs []wire.Run) {
	source := &s.Sources[rank]
	if o.PerToken {
		runs = []wire.Run{{First: uint32(source.FirstRecord), Rows: uint32(source.Records)}}
	} else if o.Local {
		runs = nil
	}
	inbox, area := o.group.Peers[rank].TheirInbox, &o.Area[s.Area]
	*wire.At[wire.Reply](inbox, area.Reply) = wire.Reply{Records: uint32(source.Records), Experts: uint32(len(runs))}
	copy(wire.Slice[wire.Run](inbox, area.Runs, len(runs)), runs)
}
