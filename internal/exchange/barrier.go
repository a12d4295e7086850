package exchange

import (
	"context"

	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/wire"
)

// Barrier returns when every active peer has called it or has failed.
// After an ended context the next call goes on with the same barrier.
func (g *Group) Barrier(ctx context.Context) (mesh.Faults, error) {
	g.backend.beforeHostWait()
	g.proxyMu.Lock()
	for _, p := range g.live {
		if !p.inBarrier {
			p.barriers++ // a peer can be one barrier ahead, so two words take turns
			p.inBarrier = true
			p.Signal(wire.Barrier+p.barriers%2, false)
		}
	}
	g.proxyMu.Unlock()

	err := g.await(ctx, wire.Barrier, func(p *Session, found arrival) {
		if found == failed {
			g.unreported = append(g.unreported, mesh.Fault{Rank: p.Rank, Err: p.cause()})
		}
	})
	if err != nil {
		return nil, err
	}
	for _, p := range g.live {
		p.inBarrier = false
	}
	return g.takeUnreported(), nil
}
