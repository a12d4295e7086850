package exchange

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"

	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/wire"
)

// hasValue is how a barrier's signal arrives if a value was sent ahead of it, over the control connection.
// So ranks that have nothing to say pay only for the barrier.
const hasValue = withheld

// AllGather returns when every active peer has called it or has failed, and gives take each value that is not
// empty. A nil take makes it a barrier. After an ended context the next call goes on with the same one, and the
// value that was sent first stands.
func (g *Group) AllGather(ctx context.Context, value []byte, take func(rank int, value []byte)) (mesh.Faults, error) {
	g.backend.beforeHostWait()
	g.proxyMu.Lock()
	for _, p := range g.live {
		if !p.inBarrier {
			p.barriers++ // a peer can be one barrier ahead, so two words take turns
			p.inBarrier = true
			if len(value) > 0 {
				p.peer.Send(g.topic("gather"), append(p.gatherHeader(), value...))
			}
			p.Signal(wire.Barrier+p.barriers%2, len(value) > 0)
		}
	}
	g.proxyMu.Unlock()

	var senders []*Session
	err := g.await(ctx, wire.Barrier, func(p *Session, found arrival) {
		switch found {
		case failed:
			g.unreported = append(g.unreported, mesh.Fault{Rank: p.Rank, Err: p.cause()})
		case hasValue:
			senders = append(senders, p)
		}
	})
	if err != nil {
		return nil, err
	}
	for _, p := range g.live {
		p.inBarrier = false
	}
	if len(value) > 0 {
		g.mesh.Flush()
	}
	for _, p := range senders {
		switch theirs, failure := p.receiveValue(); {
		case g.closing.Load():
			return nil, ErrClosed
		case failure != nil:
			g.unreported = append(g.unreported, mesh.Fault{Rank: p.Rank, Err: failure})
			err = errors.Join(err, g.mask(p, failure))
			g.refresh()
		case take != nil:
			take(p.Rank, theirs)
		}
	}
	return g.takeUnreported(), err
}

// gatherHeader names the barrier that a value belongs to.
func (p *Session) gatherHeader() []byte {
	return binary.LittleEndian.AppendUint64(nil, uint64(p.id)<<32|uint64(uint32(p.barriers)))
}

// receiveValue waits for a value that is on its way, so the caller's context has no say. It skips what is left
// of calls that failed.
func (p *Session) receiveValue() ([]byte, error) {
	for {
		body, err := p.peer.Receive(p.g.ctx, p.g.topic("gather"))
		if value, current := bytes.CutPrefix(body, p.gatherHeader()); err != nil || current {
			return value, err
		}
	}
}

var yes = []byte{1}

// Poll is a barrier that also reports whether any rank votes yes, and whether any has failed.
func (g *Group) Poll(ctx context.Context, vote bool) (anyYes, anyFailed bool, err error) {
	var value []byte
	if vote {
		value = yes
	}
	faults, err := g.AllGather(ctx, value, func(int, []byte) { vote = true })
	return vote, len(faults) > 0, err
}

// Changed reports whether the number of active ranks is another than the given one, and if so, whether a step
// has failed since the last agreement.
func (g *Group) Changed(ranks int) (changed, failed bool, err error) {
	if g.refresh(); len(g.live)+1 == ranks {
		return false, false, nil
	}
	progress, err := g.backend.progress()
	return true, progress.FailedStep != 0, err
}
