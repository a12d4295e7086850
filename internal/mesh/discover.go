package mesh

import (
	"context"
	"errors"
	"hash/fnv"
	"time"

	"golang.org/x/sync/errgroup"
)

// callsAtOnce bounds the calls of one Discover, each of which reads the store and may take a socket.
const callsAtOnce = 64

// Identity tells one process under a rank's number from the next.
type Identity struct {
	Rank        int
	Incarnation uint64
}

func identify(rank int, token string) Identity {
	hash := fnv.New64a()
	hash.Write([]byte(token))
	return Identity{rank, hash.Sum64()}
}

// Identity is that of this rank.
func (m *Mesh) Identity() Identity { return identify(m.Rank(), m.token) }

// Identity is that of the process at the other end.
func (p *Peer) Identity() Identity { return identify(p.Rank, p.token) }

// Discover connects to those of the ranks that have a record in the store and answer. Unlike Await it waits for
// none that does not. The error is a refusal, or says that the store could not be read.
func (m *Mesh) Discover(ctx context.Context, ranks []int) error {
	m.mu.Lock()
	if m.isClosing {
		m.mu.Unlock()
		return Explain(ErrClosed, "the mesh is closed")
	}
	m.work.Add(1)
	m.mu.Unlock()
	defer m.work.Done()

	ctx, cancel := context.WithTimeout(ctx, m.Timeout())
	defer cancel()
	defer context.AfterFunc(m.ctx, cancel)()
	var calls errgroup.Group
	calls.SetLimit(callsAtOnce)
	for _, rank := range ranks {
		if rank != m.Rank() {
			calls.Go(func() error { return m.discover(ctx, rank) })
		}
	}
	return calls.Wait()
}

func (m *Mesh) discover(ctx context.Context, rank int) error {
	for ctx.Err() == nil {
		if p := m.Peer(rank); p != nil && p.Err() == nil {
			break
		}
		switch err := m.dial(ctx, rank); {
		case isRefusal(err), errors.Is(err, errNoStore):
			return err
		case !errors.Is(err, errCrossed):
			return nil
		}
		time.Sleep(5 * time.Millisecond) // it is calling this rank, or has yet to see the last connection end
	}
	return nil
}
