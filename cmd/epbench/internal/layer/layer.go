package layer

import (
	"context"
	"encoding/binary"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/ep"
)

// Layer is a group with the tensors that its steps take, on the rank's device.
type Layer struct {
	Options
	Group *ep.Group

	rank    *harness.Rank
	device  *harness.Device
	x, y    harness.Buffer
	outputs harness.Buffer // with CopyOut or ChunkTokens
	feeds   []feed         // one for each routing, and last the one that graphs read
	step    ep.Step        // the latest
	stream  *stream        // with ChunkTokens, in place of steps

	// With Graph: the captured round and the tensors that it fills. Of phased ranks, rank 0 replays for all.
	replay   func() error
	captured ep.Buffers

	placements     map[*[]int]*ep.Placement // by the address of the table
	playing        *ep.Placement            // that of the latest Play
	graphPlacement *ep.Placement            // whose table the graph has

	scratch scratch
}

// feed is one routing on the device, and the arguments of a step that uses it.
type feed struct {
	routing harness.Buffer // the token count, the ids and the weights, so that one copy moves them all
	tokens  int
	batch   ep.Batch
	y       ep.Tensor
}

const routingAlignment = 256

func (o Options) routingOffsets() (ids, weights, end int) {
	slots := o.Tokens * o.TopK
	weights = routingAlignment + (slots*idTypes[o.IDType].Size()+routingAlignment-1)/routingAlignment*routingAlignment
	return routingAlignment, weights, weights + 4*slots
}

// Open opens a group for the options on the rank's mesh, allocates room for the rank's tokens and for a number of
// routings, and with Graph captures a round. Unless uneven is set, every routing for that graph must have
// Options.Tokens tokens. With ChunkTokens, the layer has room for what it receives from any of the inputs.
func Open(ctx context.Context, r *harness.Rank, o Options, routings int, uneven bool, inputs ...Inputs) (*Layer, error) {
	config := o.Config()
	config.Device = r.Device.Kernels
	group, err := ep.Open(ctx, r.Mesh, config)
	if err != nil {
		return nil, err
	}
	l, err := allocate(r, group, o, routings)
	if err == nil && o.ChunkTokens > 0 {
		err = l.allocateStream(inputs)
	}
	if err != nil || !o.Graph {
		return l, err
	}
	l.feeds[l.selected()] = l.graphFeed(l.feeds[l.selected()].routing, uneven)
	return l, l.captureRound(ctx)
}

func allocate(r *harness.Rank, group *ep.Group, o Options, routings int) (*Layer, error) {
	l := &Layer{Options: o, Group: group, rank: r, device: r.Device, feeds: make([]feed, routings+1), placements: map[*[]int]*ep.Placement{}}
	outputBytes, err := o.outputBytes(r.Setup.Ranks)
	alloc := l.device.Allocator(&err)
	_, _, routingBytes := o.routingOffsets()
	l.x, l.y, l.outputs = alloc(2*o.Tokens*o.Hidden), alloc(2*o.Tokens*o.Hidden), alloc(outputBytes)
	for i := range l.feeds {
		l.feeds[i].routing = alloc(routingBytes)
	}
	return l, err
}

func (l *Layer) captureRound(ctx context.Context) (err error) {
	if l.rank.Setup.Phased {
		return l.Lead(ctx, func(all Phased) (err error) {
			l.replay, err = all.Capture(ctx, WholeStep[:]...)
			return err
		})
	}
	l.replay, err = l.device.Capture(func() error {
		if err := l.Dispatch(ctx, l.selected()); err != nil {
			return err
		}
		l.captured = l.tensors()
		return l.Combine(ctx, l.selected())
	})
	return err
}

// Routings returns the number of routings that the layer has room for.
func (l *Layer) Routings() int { return len(l.feeds) - 1 }

// selected is the number of the routing that graphs read.
func (l *Layer) selected() int { return l.Routings() }

// graphFeed returns a feed that suits whichever routing is put in the buffer later.
func (l *Layer) graphFeed(routing harness.Buffer, uneven bool) feed {
	f := l.feedFrom(routing, l.Tokens)
	if uneven {
		f.batch.ValidTokens = routing.Tensor(ep.I32, 1)
	}
	return f
}

func (l *Layer) feedFrom(routing harness.Buffer, tokens int) feed {
	f := feed{routing: routing, tokens: tokens, batch: ep.Batch{Stream: l.device.Stream}}
	if tokens > 0 {
		ids, weights, end := l.routingOffsets()
		f.batch.Tokens, f.y = l.x.Tensor(ep.BF16, tokens, l.Hidden), l.y.Tensor(ep.BF16, tokens, l.Hidden)
		f.batch.Experts = routing.Slice(ids, weights-ids).Tensor(idTypes[l.IDType], tokens, l.TopK)
		f.batch.Weights = routing.Slice(weights, end-weights).Tensor(ep.F32, tokens, l.TopK)
	}
	return f
}

// SetRouting puts a routing on the device, as the one numbered i.
func (l *Layer) SetRouting(i int, routing Routing) error {
	ids, weights, end := l.routingOffsets()
	packed, tokens, width := make([]byte, end), len(routing.IDs)/l.TopK, idTypes[l.IDType].Size()
	binary.LittleEndian.PutUint32(packed, uint32(tokens))
	for slot := range routing.IDs {
		copy(packed[ids+slot*width:][:width], harness.Bytes(routing.IDs[slot:slot+1])) // the low bytes come first
	}
	copy(packed[weights:], harness.Bytes(routing.Weights))
	placement, err := l.placementOf(routing.Table)
	if err != nil {
		return err
	}
	l.feeds[i] = l.feedFrom(l.feeds[i].routing, tokens)
	l.feeds[i].batch.Placement = placement
	return l.device.Write(l.feeds[i].routing, packed)
}

// SetTokens puts this rank's first rows of the inputs on the device. Every routing uses them.
func (l *Layer) SetTokens(inputs Inputs, tokens int) error {
	x := make([]uint16, tokens*l.Hidden)
	for token := range tokens {
		if err := inputs.Row(x[token*l.Hidden:][:l.Hidden], l.rank.Rank, token); err != nil {
			return err
		}
	}
	return l.device.Write(l.x, harness.Bytes(x))
}

// Load makes this rank's batch of the inputs the tokens and routing 0.
func (l *Layer) Load(inputs Inputs) error {
	if err := l.SetRouting(0, inputs.Routing(l.rank.Rank)); err != nil {
		return err
	}
	return l.SetTokens(inputs, l.feeds[0].tokens)
}

// Select enqueues the copy that makes the graph use routing i. If that has another table, it first waits for the stream.
func (l *Layer) Select(i int) error {
	if err := l.placeGraph(i); err != nil {
		return err
	}
	return l.device.Copy(l.feeds[l.selected()].routing, l.feeds[i].routing)
}

// Replay enqueues the graph. With phased ranks it is for the work of [Layer.Lead], and holds the round of all.
func (l *Layer) Replay() error { return l.replay() }

// Settle waits for the steps that have been enqueued, and returns what went wrong in them.
func (l *Layer) Settle() error {
	if err := l.device.Synchronize(); err != nil {
		return err
	}
	return l.Group.Status()
}
