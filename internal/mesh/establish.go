package mesh

import (
	"cmp"
	"context"
	"net"
	"time"
)

// establish opens the channels to a peer that has said hello, and makes it the rank's connection.
func (m *Mesh) establish(ctx context.Context, conn net.Conn, h hello) error {
	if old := m.Peer(h.Rank); old != nil {
		old.Drop(Explain(ErrGone, "rank %d has started again", h.Rank))
	}
	p := newPeer(m, conn, h)
	err := p.openChannels(ctx, h.WorkerAddress)
	m.update(h.Rank, func(s *slot) {
		if err = cmp.Or(err, m.ctx.Err()); err == nil {
			s.peer = p
			m.work.Go(p.read)
			m.work.Go(p.write)
		}
	})
	if err != nil {
		if p.Link != nil {
			p.Link.Close()
		}
		conn.Close()
		close(p.done)
		return err
	}
	close(p.ready)
	m.Logger().Debug("connected", "peer", h.Rank, "way", p.Link.Way())
	return nil
}

// openChannels keeps in step with the peer, and goes on for a while after the context has ended:
// UCX 1.13 can abort at either end if one closes its channels while the other is wiring up.
func (p *Peer) openChannels(caller context.Context, workerAddress []byte) (err error) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(caller))
	defer cancel()
	defer context.AfterFunc(caller, func() { time.AfterFunc(Linger, cancel) })()

	if p.Link, err = p.mesh.driver.Connect(ctx, p.Rank, workerAddress, p.channelBroke); err != nil {
		return err
	}
	if err := p.meet(ctx); err != nil {
		return err
	}
	if err := p.Link.WireUp(ctx); err != nil {
		return err
	}
	return p.meet(ctx)
}

// meet returns when the peer has got as far. The two speak in turn, since a connection may have no buffer.
func (p *Peer) meet(ctx context.Context) error {
	say := func() error { return writeJSON(p.conn, topicReady, true) }
	hear := func() error { return readJSON(p.conn, topicReady, new(bool)) }
	return within(ctx, p.conn, func() error {
		if p.mesh.Rank() < p.Rank {
			return cmp.Or(say(), hear())
		}
		return cmp.Or(hear(), say())
	})
}
