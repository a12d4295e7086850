package doctor

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
)

// order carries the facts of the process that was started. The ranks that it launches inherit its host and limits.
type order struct {
	Facts    Facts
	Duration time.Duration
}

// visit is what a rank has when the job ends, even in an error. Only rank 0 has evidence.
type visit struct {
	evidence
	Connected bool
	Failed    []string // the checks
}

var job = harness.NewJob("doctor", runRank)

func runRank(ctx context.Context, r *harness.Rank, o order) (done visit, err error) {
	done.Connected = true
	ours := o.Facts
	if ours.Rank = r.Rank; r.Device.Context != nil {
		ours.GPU.UUID = r.Device.Context.UUID
	}
	if done.Ranks, err = collect(ctx, r, []Facts{ours}); err != nil {
		return done, err
	}
	p, err := newProbe(ctx, r, o.Duration)
	if err != nil {
		return done, err
	}
	rounds := allRounds(r.Setup.Ranks)
	r.Progress.Expect(len(rounds))
	if done.Pairs, err = p.measureRounds(ctx, rounds, done.Ranks); err != nil {
		return done, err
	}

	// A pair may have been slow only because of the others in its round, so it gets a second try.
	if rounds, err = fromRankZero(ctx, r, roundsOf(done.slowPairs())); err != nil {
		return done, err
	}
	again, err := p.measureRounds(ctx, rounds, done.Ranks)
	if err != nil {
		return done, err
	}
	keepFaster(done.Pairs, again)
	done.Failed, err = fromRankZero(ctx, r, failedChecks(done.judge()))
	return done, err
}

// collect gives rank 0 the values of all ranks, in rank order, and the others nil.
func collect[T any](ctx context.Context, r *harness.Rank, ours []T) ([]T, error) {
	packed, err := json.Marshal(ours)
	if err != nil {
		return nil, err
	}
	parts, err := r.Gather(ctx, packed)
	if err != nil {
		return nil, err
	}
	all := make([][]T, len(parts))
	for rank, part := range parts {
		if err := json.Unmarshal(part, &all[rank]); err != nil {
			return nil, fmt.Errorf("what rank %d sent cannot be read: %w", rank, err)
		}
	}
	return slices.Concat(all...), nil
}

// fromRankZero gives every rank the value of rank 0, once all have called it.
func fromRankZero[T any](ctx context.Context, r *harness.Rank, value T) (T, error) {
	all, err := harness.Share(ctx, r, value)
	if err != nil {
		return value, err
	}
	return all[0], nil
}
