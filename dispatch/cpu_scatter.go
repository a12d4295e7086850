package dispatch

import (
	"encoding/binary"
	"slices"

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

// source says where one rank's records go.
type source struct {
	rank     int
	runs     []wire.Run
	firstRow int // in the per-token layout
}

// scatter finds the rows of a source's records. Unless they are for a combine along routes, it reads each token
// once and writes it to all its rows. The call has so many rows in all.
func (o *onCPU) scatter(s *exchange.Step, from source, rows int) {
	recordBytes := 2 * s.Layout.Dispatched.Stride
	if s.Layout.Variant.Along == wire.CombineAlong {
		recordBytes = 0
	}
	o.job.step, o.job.source, o.job.stream = s, from, rows*s.Layout.Dispatched.PayloadBytes >= streamBytes
	o.cpu.Split(o.scatterRange, s.Sources[from.rank].Records, recordBytes)
	if o.job.stream {
		o.cpu.FenceStreams()
	}
	if o.corrupt.Load() {
		o.corrupt.Store(false)
		s.Reject(from.rank, exchange.CorruptError(from.rank))
	}
}

func (o *onCPU) scatterRecords(worker, from, to int) {
	s, rank, own := o.job.step, o.job.rank, &o.workers[worker]
	l, inbox := s.Layout, o.group.Peers[rank].Inbox
	targets, rows := own.targets[:l.TopK], own.rows[:l.TopK]
	for number := from; number < to; number++ {
		record := wire.Slice[wire.Target](inbox, l.RecordAt(s.Area, number), l.RecordWords)
		token := int(record[0])
		copy(targets, record[1:]) // so that each is read once
		if token >= l.MostRecords || !o.findRows(rows, targets, number) {
			o.corrupt.Store(true)
			for k := range rows {
				rows[k] = -1
			}
		}
		if !l.Direct() || l.Variant.Along == wire.CombineAlong {
			copy(wire.Slice[int32](o.private, l.Area[s.Area].SlotRows+4*(s.Sources[rank].FirstRecord+number)*l.TopK, l.TopK), rows)
		}
		if l.Variant.Along == wire.CombineAlong {
			continue
		}
		if l.PerToken || s.InWeights.Host != nil {
			o.describe(own, number, wire.Slice[float32](inbox, l.RecordAt(s.Area, number)+4*(1+l.TopK), l.TopK))
		}
		o.deliver(own, token)
	}
	clear(own.to[:l.TopK]) // they may point into the caller's memory
}

// findRows gives each slot's row, or -1, and reports whether all lie in their runs.
func (o *onCPU) findRows(rows []int32, targets []wire.Target, number int) bool {
	runs := o.job.runs
	for k, target := range targets {
		if rows[k] = -1; target == wire.NoTarget {
			continue
		}
		if target.Expert() >= len(runs) || target.Position() >= int(runs[target.Expert()].Rows) {
			return false
		}
		row := int(runs[target.Expert()].First) + target.Position()
		if o.PerToken {
			row = o.job.firstRow + number
		}
		if row >= o.job.step.RowCapacity {
			return false
		}
		rows[k] = int32(row)
	}
	return true
}

// describe writes a record's slots in the per-token layout, and in the others the sum of each row's weights.
func (o *onCPU) describe(own *scratch, number int, weights []float32) {
	s, rows := o.job.step, own.rows[:o.TopK]
	if !o.PerToken {
		for k, row := range rows {
			if row < 0 {
				continue
			}
			sum := wire.At[float32](s.InWeights.Host, 4*int(row))
			if !slices.Contains(rows[:k], row) {
				*sum = 0
			}
			*sum += weights[k]
		}
		return
	}
	row := o.job.firstRow + number
	if row >= s.RowCapacity {
		return
	}
	if s.Origins.Host != nil { // until the row has been written
		*wire.At[origin](s.Origins.Host, 8*row) = origin{-1, -1}
	}
	for k := range rows {
		expert, weight, at := int32(-1), float32(0), 4*(row*o.TopK+k)
		if rows[k] >= 0 {
			expert, weight = int32(own.targets[k].Expert()), weights[k]
		}
		if s.InExperts.Host != nil {
			*wire.At[int32](s.InExperts.Host, at) = expert
		}
		if s.InWeights.Host != nil {
			*wire.At[float32](s.InWeights.Host, at) = weight
		}
	}
}

// deliver writes a token to the rows that have been found for it.
func (o *onCPU) deliver(own *scratch, token int) {
	s, from := o.job.step, &o.group.Peers[o.job.rank]
	l, format := s.Layout, &s.Layout.Dispatched
	rows, to := own.rows[:0], own.to[:0]
	for _, row := range own.rows[:l.TopK] {
		if row >= 0 && !slices.Contains(rows, row) {
			rows, to = append(rows, row), append(to, &s.In.Host[int(row)*format.PayloadBytes:][:format.PayloadBytes][0])
		}
	}
	if len(rows) == 0 {
		return
	}
	packed := from.Rows[from.View.Outbox[s.Area]+token*format.Stride:][:format.Stride]
	o.cpu.Scatter(to, packed[:format.PayloadBytes], o.job.stream)
	for _, row := range rows {
		if s.Origins.Host != nil {
			*wire.At[origin](s.Origins.Host, 8*int(row)) = origin{int32(o.job.rank), int32(s.FirstToken() + token)}
		}
		if format.ScaleBytes > 0 {
			storeScales(l, s.InScales.Host[l.ScaleAt(int(row)):], packed[format.ScalesAt:][:format.ScaleBytes])
		}
	}
}

func storeScales(l *wire.Layout, to, scales []byte) {
	switch l.Scales {
	case wire.ScaleRows:
		copy(to, scales)
	case wire.ScaleColumns:
		for word := range l.ScaleWords {
			copy(to[word*l.ScaleColumnStride:], scales[4*word:][:4])
		}
	case wire.ScaleUE8M0: // a power of two is its exponent; the last word's spare bytes are 0
		clear(to[(l.ScaleWords-1)*l.ScaleColumnStride:][:4])
		for block := range len(scales) / 4 {
			to[block/4*l.ScaleColumnStride+block%4] = byte(binary.LittleEndian.Uint32(scales[4*block:]) >> 23)
		}
	}
}
