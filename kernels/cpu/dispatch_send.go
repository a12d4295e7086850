package cpu

import (
	"math"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/wire"
)

func (e *engine) Route(s *device.HostStep) (err error) {
	switch s.IDType {
	case dtype.I16:
		err = route[int16](e, s, -1)
	case dtype.I32:
		err = route[int32](e, s, -1)
	case dtype.U32:
		err = route[uint32](e, s, math.MaxUint32)
	default:
		err = route[int64](e, s, -1)
	}
	if err == nil {
		*wire.At[wire.Header](e.window, e.Area[s.Area].Outbox) = wire.Header{
			Tokens: uint32(s.Tokens), Tag: s.Tag, Placement: s.Placement.Hash,
		}
	}
	return err
}

func route[ID int16 | int32 | int64 | uint32](e *engine, s *device.HostStep, none ID) error {
	routes, weights := e.outbox(s, e.rank, s.Tokens)
	ids, given := wire.Slice[ID](s.IDs.Host, 0, len(routes)), wire.Slice[float32](s.Weights.Host, 0, len(routes))
	for token := range s.Tokens {
		base := token * e.TopK
		own := ids[base : base+e.TopK]
		for slot, id := range own {
			if id == none {
				routes[base+slot], weights[base+slot] = wire.NoRoute, 0
				continue
			}
			if id < 0 || int64(id) >= int64(e.Experts) {
				return device.BadID(token, slot, int64(id), e.Experts)
			}
			first := 0
			for first < slot && own[first] != id {
				first++
			}
			routes[base+slot], weights[base+slot] = e.replica(s, token, int(id)).WithSlot(first), given[base+slot]
		}
	}
	return nil
}

// replica chooses among an expert's replicas on active ranks. If there is none, the slot will be lost.
func (e *engine) replica(s *device.HostStep, token, expert int) wire.Route {
	replicas := s.Placement.Of(expert)
	if len(replicas) == 1 {
		return replicas[0]
	}
	live := 0
	for _, r := range replicas {
		if s.Ranks[r.Rank()].Active {
			live++
		}
	}
	skip := wire.PickReplica(token, e.rank, expert, live)
	for _, r := range replicas {
		if s.Ranks[r.Rank()].Active {
			if skip--; skip < 0 {
				return r
			}
		}
	}
	return replicas[0]
}

func (e *engine) Pack(s *device.HostStep, from, to int) {
	for token := from; token < to; token++ {
		row := e.window[e.Area[s.Area].Outbox+e.RowAt(token):][:e.RowStride]
		if e.Format == wire.FP8 || e.Format == wire.FP8Pow2 {
			quantizeRow(row[:e.Hidden], wire.Slice[float32](row, e.ScalesAt, e.ScaleBytes/4),
				wire.Slice[uint16](s.X.Host, 2*token*e.Hidden, e.Hidden), e.F16, e.Format == wire.FP8Pow2)
			continue
		}
		copy(row, s.X.Host[token*e.PayloadBytes:][:e.PayloadBytes])
		copy(row[e.ScalesAt:], s.Scales.Host[token*e.ScaleBytes:][:e.ScaleBytes])
	}
}
