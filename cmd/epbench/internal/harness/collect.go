package harness

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"

	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

// The calls in this file go over the mesh's control connections, never through the store. All members make
// them in one order.
const (
	topicShare = "bench/share"
	topicChunk = "bench/chunk"
	topicNext  = "bench/next"

	chunkBytes = 4 << 20
)

// Share gives every member each member's value, in the order of Members. Values are small: they travel as
// JSON in one message. It waits for all members even after one has failed, so that its error names every culprit.
func Share[T any](ctx context.Context, r *Rank, ours T) ([]T, error) {
	body, err := json.Marshal(ours)
	if err != nil {
		return nil, err
	}
	if len(body) > chunkBytes {
		return nil, fmt.Errorf("a value of %d bytes is too large to share: the most is %d", len(body), chunkBytes)
	}
	for _, peer := range r.others() {
		peer.Send(topicShare, body)
	}
	all := make([]T, len(r.Members))
	var faults mesh.Faults
	for i, rank := range r.Members {
		if rank == r.Rank {
			all[i] = ours
			continue
		}
		theirs, err := r.control().Peer(rank).Receive(ctx, topicShare)
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		if err == nil {
			err = json.Unmarshal(theirs, &all[i])
		}
		if err != nil {
			faults = append(faults, mesh.Fault{Rank: rank, Err: err})
		}
	}
	return all, faults.Err()
}

// Meet returns when every member has called it. Unlike a group's barrier, it may come inside a step.
func (r *Rank) Meet(ctx context.Context) error {
	if r.phased != nil {
		return Lead(ctx, r, 0, func([]int) error { return nil })
	}
	_, err := Share(ctx, r, 0)
	return err
}

// Setting is something that ranks must agree on, under the name of its flag.
type Setting = link.Setting

// Flag returns a setting with its value as text.
func Flag(name string, value any) Setting { return Setting{Name: name, Value: fmt.Sprint(value)} }

// Agree returns an error that names the first setting in which a member differs, and both values.
func (r *Rank) Agree(ctx context.Context, settings ...Setting) error {
	all, err := Share(ctx, r, settings)
	for i := 0; i < len(all) && err == nil; i++ {
		err = mesh.Compare(r.Rank, settings, r.Members[i], all[i])
	}
	return err
}

// Gather gives the first member each member's data, of any size, in the order of Members. The others get nil.
func (r *Rank) Gather(ctx context.Context, data []byte) ([][]byte, error) {
	if r.Rank != r.Members[0] {
		return nil, sendChunks(ctx, r.control().Peer(r.Members[0]), data)
	}
	all := [][]byte{data}
	for _, peer := range r.others() {
		theirs, err := receiveChunks(ctx, peer)
		if err != nil {
			return nil, err
		}
		all = append(all, theirs)
	}
	return all, nil
}

// sendChunks sends the length, and then each chunk when it is asked for, since unread messages are bounded.
func sendChunks(ctx context.Context, to *mesh.Peer, data []byte) error {
	to.Send(topicChunk, binary.LittleEndian.AppendUint64(nil, uint64(len(data))))
	for len(data) > 0 {
		if _, err := to.Receive(ctx, topicNext); err != nil {
			return err
		}
		n := min(len(data), chunkBytes)
		to.Send(topicChunk, data[:n])
		data = data[n:]
	}
	return nil
}

func receiveChunks(ctx context.Context, from *mesh.Peer) ([]byte, error) {
	header, err := from.Receive(ctx, topicChunk)
	if err != nil {
		return nil, err
	}
	if len(header) != 8 {
		return nil, fmt.Errorf("rank %d sent a chunk where a length was due", from.Rank)
	}
	var data []byte
	for size := binary.LittleEndian.Uint64(header); uint64(len(data)) < size; {
		from.Send(topicNext, nil)
		chunk, err := from.Receive(ctx, topicChunk)
		if err != nil {
			return nil, err
		}
		data = append(data, chunk...)
	}
	return data, nil
}
