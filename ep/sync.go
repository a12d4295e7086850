package ep

import (
	"context"
	"errors"
	"fmt"

	"github.com/epmesh/epmesh/channels"
)

const maxValueBytes = 64 << 10

// SyncRequest is a rank's account of a round: the steps that it has taken since the last Sync.
type SyncRequest struct {
	// Err is the error of the round's steps, if any. On a GPU, Sync also reads [Group.Status].
	Err error
	// Value is the caller's state after the round, in up to 64 KiB. A rank that joins gets that of the last round
	// that stood, from the lowest rank that has it.
	Value []byte
	// Rebalance moves experts if the round stands, to even out the load that they have had under their table.
	// It is enough that one rank asks.
	Rebalance bool
	// Leave takes this rank out of the group if the round stands, once the others have its experts.
	// It is also how a job ends, with all ranks leaving after the same round.
	Leave bool
}

// SyncResult says how a rank goes on.
type SyncResult struct {
	// Round is the number of the round to take next, from 0. It is the same on all ranks.
	Round uint64
	// Committed says that the round stood: its results are right, and no rank will ask for it again. Otherwise
	// discard them, and unless Joined is set, take the round again with the same inputs.
	Committed bool
	// Joined says that this rank has come into the group, in Join or after the others had dropped it. Rounds may
	// have passed without it, and Value is from the last of them.
	Joined bool
	Value  []byte
	// Left says that this rank has left as it asked to, and that its group is closed.
	Left bool

	// Moved is how many replicas ranks hold now and did not before, over all ranks and layers.
	Moved int
	// Lost lists for each layer the experts that no rank held any more, and that came from Load.
	// It is nil unless the tables were planned again.
	Lost [][]int
}

// Sync ends a round, such as the layers of one token. All ranks call it after the same step, or as soon as a step
// has failed and the others in flight are combined. On a GPU, synchronise the streams first.
//
// If nothing has happened it costs a [Group.Barrier], and allocates nothing. Otherwise it agrees with the survivors
// of a failure, admits the ranks that are ready, plans, moves weights, and switches the tables on all ranks
// before the same round. Ranks may die at any point of that. When it returns, every expert is on an active rank
// that has its weights. A rank that has been dropped, or is among too few for Quorum or for the experts, waits
// to be admitted again as in [Join].
//
// An [ErrBadInput] or [ErrOutOfOrder] for the call itself changes nothing. After any other error the group is
// closed, and the others go on without this rank. That includes the end of the context, a callback's error, and
// an Err that taking the round again would not mend: channels.ErrMismatch, or anything but a [*PartialError].
func (m *Member) Sync(ctx context.Context, request SyncRequest) (SyncResult, error) {
	g := m.group
	if len(request.Value) > maxValueBytes {
		return SyncResult{}, badInput(fmt.Errorf("the Value has %d bytes but may have up to %d", len(request.Value), maxValueBytes))
	}
	if err := errors.Join(request.Err, g.Status(), wrap(context.Cause(ctx))); err != nil {
		if !isPeerFailure(err) {
			g.Close()
			return SyncResult{}, err
		}
		request.Err = err
	}
	if err := g.betweenSteps("Sync"); err != nil {
		return SyncResult{}, err
	}
	news, failed, err := g.inner.Changed(len(m.ranks)) // in case the caller has kept an error to itself
	whole := !failed && request.Err == nil

	// A rank enters this barrier only after a whole round, so one that passes it knows that the round stood.
	if failed = !whole; whole && err == nil {
		news, failed, err = g.inner.Poll(ctx, news || request.Rebalance || request.Leave || m.admission.HasNews())
	}
	g.mu.Unlock()
	switch {
	case err != nil:
		g.Close()
		return SyncResult{}, wrap(err)
	case !failed && !news:
		m.commit(&request)
		return SyncResult{Round: m.round, Committed: true}, nil
	}

	s := &settling{Member: m, request: request, whole: whole}
	if !failed {
		s.commitRound()
	}
	return s.run(ctx, failed)
}

func (m *Member) commit(request *SyncRequest) {
	m.round, m.value = m.round+1, append(m.value[:0], request.Value...)
	m.wantsRebalance, m.leaving = request.Rebalance, request.Leave
}

// isPeerFailure reports whether all that an error says is that calls went without some ranks.
func isPeerFailure(err error) bool {
	switch err := err.(type) {
	case *PartialError:
		return !errors.Is(err, channels.ErrMismatch)
	case interface{ Unwrap() error }:
		return isPeerFailure(err.Unwrap())
	case interface{ Unwrap() []error }:
		for _, part := range err.Unwrap() {
			if !isPeerFailure(part) {
				return false
			}
		}
		return true
	}
	return false
}
