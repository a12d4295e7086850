package ep

import (
	"context"
	"fmt"
	"slices"
)

const maxGatherBytes = 1 << 20

// AllGather gives every active rank the value of each, by rank and with its own. A value has up to 1 MiB, and
// travels over the control connections. In all else it is a [Group.Barrier]: ranks that fail meanwhile are masked,
// left out of the result, and named in a [*PartialError]. A rank that dies in the call may reach only some peers,
// so call [Group.Agree] then, and gather again.
//
// If the context ends first, call it again with the same value.
func (g *Group) AllGather(ctx context.Context, value []byte) (map[int][]byte, error) {
	if len(value) > maxGatherBytes {
		return nil, badInput(fmt.Errorf("the value has %d bytes but AllGather takes up to %d: send it with package p2p", len(value), maxGatherBytes))
	}
	return g.allGather(ctx, "AllGather", value)
}

func (g *Group) allGather(ctx context.Context, call string, value []byte) (map[int][]byte, error) {
	if err := g.betweenSteps(call); err != nil {
		return nil, err
	}
	defer g.mu.Unlock()
	values := map[int][]byte{g.inner.Rank: slices.Clone(value)}
	for _, rank := range g.inner.Active() {
		if rank != g.inner.Rank {
			values[rank] = nil
		}
	}
	faults, err := g.inner.AllGather(ctx, value, func(rank int, theirs []byte) { values[rank] = theirs })
	if err != nil {
		return nil, wrap(err)
	}
	for _, fault := range faults {
		delete(values, fault.Rank)
	}
	return values, partial(faults, nil)
}
