package p2p

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

const (
	defaultStagingBytes = 32 << 20
	minStagingBytes     = 4 * chunkBytes
)

// Config describes one rank's endpoint. Ranks need not agree on it.
type Config struct {
	// Devices are the GPUs whose memory this rank sends or receives. They must outlive the endpoint.
	Devices []Device
	// StagingBytes is the size of the one pool through which GPU memory and ordinary host memory pass,
	// in both directions and for all peers: at least 4 MiB, and 32 MiB by default.
	StagingBytes int
}

// Endpoint is one rank's transfers. It is safe for concurrent use.
type Endpoint struct {
	mesh      *mesh.Mesh
	rank      int
	headBytes int
	woken     chan struct{}
	stopped   chan struct{} // closed when run has returned
	driving   atomic.Bool   // the transport's first worker has been taken from its thread

	pendingMu     sync.Mutex
	pending       []pendingFrame
	pendingClosed bool

	copying sync.RWMutex // read-locked by callers while they copy without mu
	fence   atomic.Uint32

	mu            sync.Mutex
	lastID        uint64
	copiers       map[Device]device.Copier
	pool          pool
	regions       map[uint64]*memory
	allocations   []*memory
	released      []*memory // but not yet freed
	byPeer        map[*mesh.Peer]*conn
	conns         []*conn // that are not closed
	spans         []link.Span
	notifications []Notification
	news          chan struct{}
	relays        map[*relay]context.CancelCauseFunc
	closing       bool
	closeBy       time.Duration
	closeErr      error
}

// Open starts this rank's endpoint, and waits for no peer. A mesh has one endpoint in its life.
//
// With Devices, Open and Close pin and unpin the staging pool, which waits for those GPUs' running
// kernels. No other call does.
func Open(on *channels.Mesh, config Config) (*Endpoint, error) {
	staging := cmp.Or(config.StagingBytes, defaultStagingBytes)
	switch {
	case on == nil:
		return nil, wrap(badInput("the mesh is nil"))
	case staging < minStagingBytes:
		return nil, wrap(badInput("StagingBytes is %d but at least %d are needed", staging, minStagingBytes))
	}
	if err := hostmem.Check(staging); err != nil {
		return nil, wrap(badInput("the staging pool %v", err))
	}
	e := &Endpoint{
		mesh: (*mesh.Mesh)(on), rank: on.Rank(), headBytes: headBytes(on.MaxRanks()),
		woken: make(chan struct{}, 1), stopped: make(chan struct{}), news: make(chan struct{}),
		copiers: map[Device]device.Copier{}, regions: map[uint64]*memory{}, byPeer: map[*mesh.Peer]*conn{},
		relays: map[*relay]context.CancelCauseFunc{},
		// A random start keeps the descriptors and signals of a rank's earlier incarnation from passing for ours.
		lastID: leaseReleased + rand.Uint64N(1<<60),
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	leave, err := e.mesh.Use("the one p2p endpoint", func() { _ = e.Close() })
	if err != nil {
		return nil, wrap(err)
	}
	if err := e.prepare(staging, config.Devices); err != nil {
		leave()
		e.closing = true
		close(e.stopped)
		return nil, wrap(errors.Join(err, e.freeAll()))
	}
	e.mesh.Handle(topic, func(from *mesh.Peer, body []byte) { e.deliver(from, decodeFrame(body)) })
	go e.run()
	return e, nil
}

func (e *Endpoint) prepare(stagingBytes int, devices []Device) error {
	staging, err := e.allocate(stagingBytes)
	if err != nil {
		return err
	}
	e.pool, staging.pinned = newPool(staging), len(devices) > 0
	for i, d := range devices {
		if d == nil || e.copiers[d] != nil {
			return badInput("device %d is nil or repeated", i)
		}
		copier, err := d.NewCopier(staging.host)
		if err != nil {
			return fmt.Errorf("device %d: %w", i, err)
		}
		e.copiers[d] = copier
	}
	return nil
}

func (e *Endpoint) newID() uint64 {
	e.lastID++
	return e.lastID
}

// Close fails the requests that are not done, with channels.ErrClosed here and channels.ErrGone on their
// peers, and releases every region. It waits for this rank's broadcasts to return, and for no peer beyond
// a second. Closing the mesh calls it. Calling it again does nothing.
func (e *Endpoint) Close() error {
	e.mu.Lock()
	first := !e.closing
	if first {
		e.closing, e.closeBy = true, mesh.Now()+mesh.Linger
		for _, l := range e.conns {
			l.ending = cmp.Or(l.ending, errClosed)
		}
		for _, cancel := range e.relays {
			cancel(errClosed)
		}
		e.spreadNews()
	}
	e.mu.Unlock()
	e.wake()
	if <-e.stopped; !first {
		return nil
	}
	return wrap(e.closeErr)
}

// finishClosing frees everything, and reports that it has, once the peers have answered or time is up.
func (e *Endpoint) finishClosing() bool {
	// A broadcast's caller may still be reading its bucket.
	if len(e.relays) > 0 || len(e.conns) > 0 && mesh.Now() < e.closeBy {
		return false
	}
	for _, l := range e.conns {
		if l.sending() {
			l.peer.Drop(mesh.Explain(mesh.ErrTimeout, "rank %d did not take what was sent before closing", l.rank))
		}
		l.windDown()
		l.close()
	}
	e.pendingMu.Lock()
	e.conns, e.pendingClosed = nil, true
	e.pendingMu.Unlock()
	e.takeMail()
	e.closeErr = e.freeAll()
	return true
}

func (e *Endpoint) freeAll() (err error) {
	for _, copier := range e.copiers {
		err = errors.Join(err, copier.Close())
	}
	for _, m := range e.regions {
		e.release(m)
	}
	e.freeReleased()
	return err
}
