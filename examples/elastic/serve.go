package main

import (
	"context"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/p2p"
	"github.com/epmesh/epmesh/ep"
)

// serve is the whole control plane. It is the same for a first start and for a restart.
func serve(ctx context.Context, meshConfig channels.Config, groupConfig ep.Config, e *engine, rounds uint64) error {
	meshConfig.Members = []int{meshConfig.Rank} // Join finds the others
	mesh, err := channels.Connect(ctx, meshConfig)
	if err != nil {
		return err
	}
	defer mesh.Close()
	endpoint, err := p2p.Open(mesh, p2p.Config{})
	if err != nil {
		return err
	}
	member, at, err := ep.Join(ctx, mesh, ep.JoinConfig{
		Group: groupConfig, Layers: layers, Spare: spareReplicas,
		Endpoint: endpoint, Weights: e.weights, Load: e.load, Keep: e.keep,
	})
	for err == nil && !at.Left && at.Round < rounds {
		if at.Joined {
			e.dropRequests() // rounds have passed without this rank
		}
		failure := e.decode(ctx, member.Group(), member.Placements(), at.Round)
		next := at.Round + 1
		at, err = member.Sync(ctx, ep.SyncRequest{Err: failure, Rebalance: next%rebalanceEvery == 0, Leave: next == rounds})
		if at.Committed { // otherwise the next turn of this loop takes the same round again
			e.emit()
		}
		e.report(at, member.Group().Active())
	}
	return err
}
