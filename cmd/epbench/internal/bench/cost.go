package bench

import (
	"context"
	"slices"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
)

// CostReport is what the simulator counts in one eager round of rank 0, with the first of the timed routings.
type CostReport struct {
	harness.Cost
	// PeerRowBytes is not counted but follows from the routing: the rows that rank 0 needs from other ranks.
	// A rank that reads its peers' memory in place cannot read less.
	PeerRowBytes uint64 `json:"peer_row_bytes"`
}

// countCost takes one more round, with routing 0. All ranks must call it, and the report is rank 0's.
// There is none for ranks that stream in one process, since their kernels must run at the same time.
func countCost(ctx context.Context, r *harness.Rank, l *layer.Layer, inputs layer.Inputs) (*CostReport, error) {
	count := countHalves
	if l.ChunkTokens > 0 {
		if count = countStream; r.Setup.Transport == harness.InProcess && r.Setup.Ranks > 1 {
			return nil, nil
		}
	}
	report := &CostReport{PeerRowBytes: uint64(peerRowBytes(l.Options, inputs, r.Setup.Ranks))}
	if err := r.Meet(ctx); err != nil {
		return nil, err
	}
	if err := count(ctx, r, l, &report.Cost); err != nil {
		return nil, err
	}
	return report, l.Settle()
}

// countStream has all ranks take the round at once, each in a process of its own.
func countStream(ctx context.Context, r *harness.Rank, l *layer.Layer, cost *harness.Cost) error {
	return r.AddCost(cost, func() error {
		if err := l.Dispatch(ctx, 0); err != nil {
			return err
		}
		if err := l.Combine(ctx, 0); err != nil {
			return err
		}
		return r.Device.Synchronize()
	})
}

// countHalves has rank 0 take each half alone, after all have finished the half before. So what runs meanwhile is
// its own, and no kernel has to poll twice, which makes the counts the same in every run.
func countHalves(ctx context.Context, r *harness.Rank, l *layer.Layer, cost *harness.Cost) error {
	for _, half := range layer.WholeStep {
		take := func() error {
			if err := l.Take(ctx, half, 0); err != nil {
				return err
			}
			return r.Device.Synchronize()
		}
		var err error
		if r.Rank == 0 {
			err = r.AddCost(cost, take)
		}
		if err == nil {
			err = r.Meet(ctx)
		}
		if err == nil && r.Rank != 0 {
			err = take()
		}
		if err == nil {
			err = r.Meet(ctx)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// peerRowBytes counts each token that another rank sends to rank 0 once, with its scales, and an output for
// each slot of rank 0's on another rank. The local combine returns one for each token and rank instead.
func peerRowBytes(o layer.Options, inputs layer.Inputs, ranks int) (total int) {
	row, scales := o.RowBytes()
	for source := range ranks {
		for owners := range slices.Chunk(o.Owners(inputs.Routing(source), source, upTo(ranks)), o.TopK) {
			targets := slices.DeleteFunc(owners, func(owner int) bool { return owner < 0 || owner == source })
			switch {
			case source == 0 && o.Combine == "local":
				total += o.ReturnedBytes() * len(slices.Compact(slices.Sorted(slices.Values(targets))))
			case source == 0:
				total += o.ReturnedBytes() * len(targets)
			case slices.Contains(targets, 0):
				total += row + scales
			}
		}
	}
	return total
}
