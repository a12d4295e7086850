package mesh

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/epmesh/epmesh/internal/mesh/link"
)

// refusalGrace is how long connecting goes on after a refusal, so that other ranks learn of it too.
const refusalGrace = 2 * time.Second

var (
	errAbsent  = errors.New("it has left no record in the store")
	errNoStore = errors.New("reading the store")
	errCrossed = errors.New("it is still connected to an earlier call")
)

type hello struct {
	Rank          int
	Token         string // tells one incarnation from the next
	Settings      []link.Setting
	WorkerAddress []byte
	NoRoom        string `json:",omitempty"` // why the speaker refuses the connection
}

type welcome struct {
	hello
	Crossed bool
}

func (m *Mesh) hello() hello {
	return hello{Rank: m.Rank(), Token: m.token, Settings: m.settings, WorkerAddress: m.driver.WorkerAddress()}
}

// Await returns a connection to each of the ranks but this one, calling those that have not called us.
func (m *Mesh) Await(ctx context.Context, ranks []int) ([]*Peer, Faults) {
	m.mu.Lock()
	before := slices.Clone(m.slots)
	m.mu.Unlock()
	return m.awaitSince(ctx, ranks, before)
}

// awaitSince is Await, for which all that has happened since the slots were as given counts as news.
func (m *Mesh) awaitSince(ctx context.Context, ranks []int, before []slot) ([]*Peer, Faults) {
	timeout := m.Timeout()
	bounded, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	defer context.AfterFunc(m.ctx, cancel)()

	peers, errs := make([]*Peer, len(ranks)), make([]error, len(ranks))
	var all sync.WaitGroup
	for i, rank := range ranks {
		if rank == m.Rank() {
			continue
		}
		all.Go(func() {
			m.countWait(rank, 1)
			defer m.countWait(rank, -1)
			if peers[i], errs[i] = m.awaitOne(bounded, rank, before[rank]); isRefusal(errs[i]) {
				time.AfterFunc(refusalGrace, cancel)
			}
		})
	}
	all.Wait()

	var connected []*Peer
	var faults Faults
	for i, err := range errs {
		switch {
		case peers[i] != nil:
			connected = append(connected, peers[i])
			continue
		case err == nil:
			continue
		case isRefusal(err):
		case ctx.Err() != nil:
			err = fmt.Errorf("waiting for rank %d to connect: %w", ranks[i], context.Cause(ctx))
		case m.ctx.Err() != nil:
			err = fmt.Errorf("waiting for rank %d to connect: the mesh is %w", ranks[i], ErrClosed)
		case errors.Is(bounded.Err(), context.Canceled):
			err = Explain(ErrTimeout, "rank %d has not connected: %v", ranks[i], err)
		case m.badSecret.Load(): // which rank that was is unknown, since its word counts for nothing
			err = Explain(ErrTimeout, "rank %d did not connect within %v, and a caller had another Secret than rank %d", ranks[i], timeout, m.Rank())
		default:
			err = Explain(ErrTimeout, "rank %d did not connect within %v: %v", ranks[i], timeout, err)
		}
		faults = append(faults, Fault{ranks[i], err})
	}
	return connected, faults
}

func (m *Mesh) awaitOne(ctx context.Context, rank int, before slot) (*Peer, error) {
	if before.peer != nil && before.peer.Stays() {
		return before.peer, nil
	}

	// Whoever arrives later calls at once, so polling the store is only a fallback and can be slow.
	last, pause := errAbsent, 5*time.Millisecond
	retry := time.NewTimer(0)
	defer retry.Stop()
	for {
		m.mu.Lock()
		now, changed := m.slots[rank], m.changed
		m.mu.Unlock()
		switch {
		case now.peer != before.peer: // even if it has left again: it did arrive
			return now.peer, nil
		case now.refusals != before.refusals:
			return nil, now.refusal
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, m.whyAbsent(rank, before, last)
		case <-retry.C:
			err := m.dial(ctx, rank)
			if isRefusal(err) {
				return nil, err
			}
			if err != nil && (ctx.Err() == nil || errors.Is(last, errAbsent)) {
				last = err
			}
			pause = min(2*pause, 250*time.Millisecond)
			retry.Reset(pause)
		}
	}
}

// whyAbsent puts what happened to a rank's channels, whichever end had called, before the outcome of our last call.
func (m *Mesh) whyAbsent(rank int, before slot, lastCall error) error {
	m.mu.Lock()
	now := m.slots[rank]
	m.mu.Unlock()
	switch {
	case now.failure != before.failure && now.failure != nil:
		return *now.failure
	case now.opening:
		return m.advise(errStalled)
	}
	return lastCall
}

func (m *Mesh) dial(ctx context.Context, rank int) error {
	published, err := m.config.Store.Get(ctx, recordKey(rank))
	if err != nil {
		return fmt.Errorf("%w: %w", errNoStore, err)
	}
	var r record
	if json.Unmarshal(published, &r) != nil {
		return errAbsent
	}
	if m.Peer(rank) != nil { // this process may have been stopped since it last met that rank
		if err := m.checkHolder(ctx, m.Rank(), m.token); isRefusal(err) {
			return err
		}
	}
	conn, err := m.call(ctx, r)
	if errors.Is(err, errWrongSecret) {
		return Explain(ErrMismatch, "rank %d has another Secret than rank %d", rank, m.Rank())
	} else if err != nil {
		return err
	}

	ours := false
	m.update(rank, func(s *slot) {
		ours = !s.dialing && !s.accepting && (s.peer == nil || s.peer.Err() != nil)
		s.dialing = s.dialing || ours
	})
	if !ours {
		conn.Close()
		return errCrossed
	}
	defer m.update(rank, func(s *slot) { s.dialing = false })

	var reply welcome
	err = within(ctx, conn, func() error {
		greeting, noRoom := m.hello(), m.checkRoom(rank)
		if noRoom != nil { // the peer is told, or it would only find this rank absent
			greeting.NoRoom = noRoom.Error()
		}
		err := writeJSON(conn, topicHello, greeting)
		if err == nil {
			err = readJSON(conn, topicWelcome, &reply)
		}
		if err := cmp.Or(noRoom, err); err != nil {
			return err
		}
		if err := Compare(m.Rank(), m.settings, rank, reply.Settings); err != nil {
			return err
		}
		if reply.NoRoom != "" {
			return Explain(errNoRoom, "%s", reply.NoRoom)
		}
		if reply.Crossed || reply.Rank != rank {
			return errCrossed
		}
		return nil
	})
	if err != nil {
		return err
	}
	return m.establish(ctx, conn, reply.hello)
}

func (m *Mesh) accept() {
	for {
		conn, err := m.listener.Accept()
		if m.ctx.Err() != nil || errors.Is(err, net.ErrClosed) {
			if err == nil {
				conn.Close()
			}
			return
		}
		if err != nil { // out of descriptors, most likely
			m.Logger().Warn("cannot accept a connection", "error", err)
			time.Sleep(100 * time.Millisecond)
			continue
		}
		m.work.Go(func() {
			if err := m.answer(conn); err != nil {
				m.Logger().Debug("a call came to nothing", "from", conn.RemoteAddr(), "error", err)
			}
		})
	}
}

func (m *Mesh) answer(conn net.Conn) error {
	ctx, cancel := context.WithTimeout(m.ctx, m.Timeout())
	defer cancel()
	var caller hello
	admitted := false
	err := within(ctx, conn, func() error {
		if err := (credentials{m.token, m.config.Secret}).proveAsListener(conn); err != nil {
			m.badSecret.CompareAndSwap(false, errors.Is(err, errWrongSecret))
			return err
		}
		if err := readJSON(conn, topicHello, &caller); err != nil {
			return err
		}
		refusal := Compare(m.Rank(), m.settings, caller.Rank, caller.Settings)
		if refusal == nil && caller.NoRoom != "" {
			refusal = Explain(errNoRoom, "%s", caller.NoRoom)
		}
		known := m.CheckRanks(caller.Rank) == nil && caller.Rank != m.Rank()
		admitted = known && refusal == nil && m.admit(caller)
		welcomed := admitted && !m.isStale(ctx, caller)
		reply := welcome{hello: m.hello()}
		if welcomed {
			if refusal = m.checkRoom(caller.Rank); refusal != nil {
				welcomed, reply.NoRoom = false, refusal.Error()
			}
		}
		reply.Crossed = !welcomed
		err := writeJSON(conn, topicWelcome, reply)
		if !welcomed {
			err = errCrossed
		}
		if refusal != nil {
			return refusal
		}
		return err
	})
	if admitted {
		defer m.update(caller.Rank, func(s *slot) { s.accepting = false })
	}
	if err == nil {
		err = m.establish(ctx, conn, caller)
	}
	if isRefusal(err) && m.CheckRanks(caller.Rank) == nil {
		m.update(caller.Rank, func(s *slot) { s.refusal, s.refusals = err, s.refusals+1 })
	}
	return err
}

// isStale reports whether a caller is an incarnation that has been replaced. Only the store can tell which of
// two is the later, so while it is away a connection that works stays.
func (m *Mesh) isStale(ctx context.Context, caller hello) bool {
	old := m.Peer(caller.Rank)
	if old == nil || old.token == caller.Token {
		return false
	}
	err := m.checkHolder(ctx, caller.Rank, caller.Token)
	return isRefusal(err) || err != nil && old.Err() == nil
}

// admit decides on a call. When two ranks call each other at once, the lower one's call stands.
func (m *Mesh) admit(caller hello) (admitted bool) {
	m.update(caller.Rank, func(s *slot) {
		if s.peer != nil && s.peer.Err() == nil && s.peer.token == caller.Token {
			s.peer.Send(topicProbe, nil) // if the caller has hung up that connection, this finds out
			return
		}
		admitted = !s.accepting && (!s.dialing || caller.Rank < m.Rank())
		s.accepting = s.accepting || admitted
	})
	return admitted
}
