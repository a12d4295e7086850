package mesh

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/epmesh/epmesh/internal/mesh/link"
)

var errStalled = errors.New("its control connection works, but its channels did not open")

// advise adds the driver's advice to an error of channels that did not open.
func (m *Mesh) advise(err error) error {
	if driver, ok := m.driver.(link.Fallible); ok {
		return fmt.Errorf("%w: %s", err, driver.Advice())
	}
	return err
}

// establish opens the channels to a peer that has said hello, and makes it the rank's connection.
func (m *Mesh) establish(ctx context.Context, conn net.Conn, h hello) error {
	if old := m.Peer(h.Rank); old != nil {
		old.Drop(Explain(ErrGone, "rank %d has started again", h.Rank))
	}
	p := newPeer(m, conn, h)
	m.Logger().Debug("opening channels", "peer", h.Rank)
	m.update(h.Rank, func(s *slot) { s.opening = true })
	err := p.openChannels(ctx, h.WorkerAddress)
	m.update(h.Rank, func(s *slot) {
		s.opening, s.failure = false, &err
		if err = cmp.Or(err, m.ctx.Err()); err == nil {
			s.peer, s.failure = p, nil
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
func (p *Peer) openChannels(caller context.Context, workerAddress []byte) error {
	ctx, cancel := context.WithCancel(context.WithoutCancel(caller))
	defer cancel()
	giveUp := func() { time.AfterFunc(Linger, cancel) }
	defer context.AfterFunc(caller, giveUp)()

	err := p.inStep(ctx, giveUp, func() (err error) {
		p.Link, err = p.mesh.driver.Connect(ctx, p.Rank, workerAddress, p.channelBroke)
		return err
	})
	if err != nil {
		return err
	}
	return p.inStep(ctx, giveUp, func() error { return p.Link.WireUp(ctx) })
}

// failure is what a rank says in place of being ready.
type failure struct {
	Why      string
	Mismatch bool
}

// inStep runs a stage, and returns when the peer has got as far. It listens meanwhile, since an RDMA network is slow
// to tell that the peer has gone, and never tells why.
func (p *Peer) inStep(ctx context.Context, giveUp func(), stage func() error) error {
	heard := make(chan error, 1)
	go func() {
		err := p.hearReady()
		if heard <- err; err != nil {
			giveUp()
		}
	}()
	err := stage()
	if err == nil {
		err = within(ctx, p.conn, func() error {
			said := writeJSON(p.conn, topicReady, true)
			return cmp.Or(<-heard, said)
		})
		if err != nil && !isRefusal(err) && ctx.Err() != nil {
			return p.mesh.advise(errStalled)
		}
		return err
	}

	if errors.Is(err, context.Canceled) {
		select {
		case theirs := <-heard:
			if theirs != nil {
				return theirs
			}
		default:
		}
		err = p.mesh.advise(errStalled)
	}
	_ = p.conn.SetWriteDeadline(time.Now().Add(Linger)) // if these fail, the peer has gone and needs no telling
	_ = writeJSON(p.conn, topicFailed, failure{err.Error(), errors.Is(err, ErrMismatch)})
	return err
}

func (p *Peer) hearReady() error {
	var theirs failure
	switch topic, body, err := readFrame(p.conn); {
	case err != nil:
		return fmt.Errorf("it hung up while its channels were opening (%w)", err)
	case topic == topicReady:
		return nil
	case topic != topicFailed || json.Unmarshal(body, &theirs) != nil:
		return fmt.Errorf("got a %q message in place of %q", topic, topicReady)
	case theirs.Mismatch:
		return Explain(ErrMismatch, "rank %d reports: %s", p.Rank, theirs.Why)
	}
	return fmt.Errorf("it reports: %s", theirs.Why)
}
