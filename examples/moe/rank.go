package main

import (
	"context"
	"time"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/channels/ucx"
	"github.com/epmesh/epmesh/ep"
)

const (
	maxMicroBatch = 128
	// A rank that reads or runs large experts keeps the others waiting. One that dies is noticed at once.
	timeout = 10 * time.Minute
)

// runRank returns the results of one rank's share of the tokens. The ranks meet in dir.
func runRank(ctx context.Context, m *model, x *input, dir string, rank, ranks int) ([]uint16, error) {
	share := (x.tokens + ranks - 1) / ranks
	size := min(max((share+1)/2, 1), maxMicroBatch)

	store, err := rendezvous.Dir(dir, "moe")
	if err != nil {
		return nil, err
	}
	mesh, err := channels.Connect(ctx, channels.Config{
		Rank: rank, Ranks: ranks, Store: store, Transport: ucx.Transport{Devices: "lo"}, Timeout: timeout,
	})
	if err != nil {
		return nil, err
	}
	defer mesh.Close()
	group, err := ep.Open(ctx, mesh, ep.Config{Experts: m.Experts, TopK: m.TopK, Hidden: m.Hidden, MaxTokens: size})
	if err != nil {
		return nil, err
	}
	defer group.Close()

	router, experts, err := m.load(group.Placement().Local())
	if err != nil {
		return nil, err
	}
	first := min(rank*share, x.tokens)
	tokens := min(share, x.tokens-first)
	values, err := x.read(first*m.Hidden, tokens*m.Hidden)
	if err != nil {
		return nil, err
	}

	y := make([]uint16, len(values))
	cut := func(start int) microBatch {
		from, to := min(start, tokens)*m.Hidden, min(start+size, tokens)*m.Hidden
		rows := (to - from) / m.Hidden
		ids, weights := router.route(values[from:to])
		return microBatch{
			Batch: ep.Batch{
				Tokens:  ep.Host(ep.BF16, convert(values[from:to], toBF16), rows, m.Hidden),
				Experts: ep.Host(ep.I32, ids, rows, m.TopK),
				Weights: ep.Host(ep.F32, weights, rows, m.TopK),
			},
			y: ep.Host(ep.BF16, y[from:to], rows, m.Hidden),
		}
	}
	expert := func(local int, out, in []uint16) { experts[local].run(out, in) }
	// The bound is the largest share, since a rank that has run out of tokens still serves the others'.
	for start := 0; start < share; start += 2 * size {
		if err := serve(ctx, group, expert, [2]microBatch{cut(start), cut(start + size)}); err != nil {
			return nil, err
		}
	}
	return y, nil
}
