// Package exchange is what dispatch and combine share: a group's window, its session with each peer,
// signals and waits, and changes of membership.
//
// Nothing is acknowledged, so reuse rests on two rules. Each receive half waits for every active peer,
// even one that has no rows for it. A peer's combine signal releases our outbox, and its next dispatch
// signal in that area releases our Out. A rank that stops waiting for a peer first revokes its lease.
package exchange

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

// The reasons, beside the mesh's, for which a step goes without a rank. Package ep documents them.
var (
	ErrMasked    = errors.New("rank is masked")
	ErrAbandoned = errors.New("step was abandoned")
	ErrAgreeing  = errors.New("peer is waiting in Agree")
)

// ErrClosed is returned by every call on a closed group.
var ErrClosed = fmt.Errorf("the group is %w", mesh.ErrClosed)

// Gather appends the spans of the window that a peer's inbox needs for one half of a step.
type Gather func(spans []link.Span, g *Group, p *Session, area int) []link.Span

// Config describes a new group.
type Config struct {
	Name      string
	Layout    *wire.Layout
	Settings  []link.Setting
	NewEngine func(device.Setup) (device.Engine, error)
	Stop      func() // closes the group, should the mesh close first

	// On a GPU a host thread sends for the kernels, and asks these what.
	GatherDispatch, GatherCombine Gather
}

// Group is one rank's side of a group. One goroutine at a time may call it, except where noted.
type Group struct {
	Layout *wire.Layout
	Rank   int
	Window []byte // in host memory
	Engine device.Engine
	Host   device.Host  // the engine, on a CPU
	Queue  device.Queue // the engine, on a GPU

	config Config
	mesh   *mesh.Mesh
	driver link.Driver
	leave  func()
	region link.Region

	gpuRegion link.Region // the device window, if a transport sends from it

	ctx       context.Context // ends when the group begins to close
	interrupt context.CancelCauseFunc
	closing   atomic.Bool

	sessions []atomic.Pointer[Session] // the latest session with each rank, ended or not
	live     []*Session                // the active ones, as of the last look
	retired  []*Session                // replaced, and not yet released
	ranks    []device.Rank
	pending  []*Session
	spans    []link.Span
	sends    bool // some active peer is sent copies, or sends them

	steps      atomic.Uint64 // on a GPU the device counts instead
	failedStep uint64
	agreements uint64
	unreported mesh.Faults
	counters   []counters
	fence      atomic.Uint32

	proxyMu sync.Mutex // held by the proxy during a round
	proxy   *proxy
}

type counters struct {
	waited   atomic.Int64
	failures atomic.Uint64
}

// Open allocates a group in which only this rank is active.
func Open(on *mesh.Mesh, config Config) (g *Group, err error) {
	l := config.Layout
	g = &Group{
		Layout: l, Rank: on.Rank(), config: config, mesh: on, driver: on.Driver(),
		sessions: make([]atomic.Pointer[Session], l.Ranks), ranks: make([]device.Rank, l.Ranks),
		counters: make([]counters, l.Ranks),
	}
	g.ctx, g.interrupt = context.WithCancelCause(context.Background())
	if g.leave, err = on.Use(fmt.Sprintf("a group named %q", config.Name), config.Stop); err != nil {
		return nil, err
	}
	if err := g.allocate(); err != nil {
		g.leave()
		return nil, err
	}
	g.ranks[g.Rank] = device.Rank{Active: true, Memory: g.Window, View: l.WindowView(g.Rank)}
	on.Handle(g.topic("notice"), g.takeNotice)
	if g.Queue != nil && l.Ranks > 1 {
		g.proxy = startProxy(g)
	}
	return g, nil
}

func (g *Group) allocate() (err error) {
	if g.region, err = g.driver.Alloc(g.Layout.WindowBytes); err != nil {
		return fmt.Errorf("allocating a window of %s: %w", hostmem.Size(g.Layout.WindowBytes), err)
	}
	g.Window = g.region.Bytes()
	if g.Engine, err = g.config.NewEngine(device.Setup{Layout: g.Layout, Rank: g.Rank, Window: g.Window}); err != nil {
		g.region.Close()
		return err
	}
	g.Host, _ = g.Engine.(device.Host)
	g.Queue, _ = g.Engine.(device.Queue)
	return nil
}

func (g *Group) topic(kind string) string {
	return strings.Join([]string{"ep", kind, g.config.Name}, "/")
}

// Interrupt makes every wait, now and later, return ErrClosed. Any goroutine may call it.
func (g *Group) Interrupt() {
	g.closing.Store(true)
	g.interrupt(ErrClosed)
}

// bind returns a context that also ends when the group begins to close.
func (g *Group) bind(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(g.ctx, func() { cancel(ErrClosed) })
	return ctx, func() { stop(); cancel(nil) }
}

// Close lets what has been sent leave, tells the peers, and frees everything. Leases are not revoked:
// a peer that maps the window may still be reading the last step, and its mapping outlives ours.
func (g *Group) Close() error {
	var err error
	if g.Queue != nil {
		err = g.Queue.Finish()
	}
	g.proxy.stop()
	g.refresh()
	g.drain(g.live)
	g.mesh.Handle(g.topic("notice"), nil)
	for rank := range g.sessions {
		if p := g.sessions[rank].Swap(nil); p != nil {
			p.notify(noticeClosed) // a masked rank too, as it may be waiting for our vote
			g.retired = append(g.retired, p)
		}
	}
	g.releaseRetired()
	if g.gpuRegion != nil {
		g.gpuRegion.Close()
	}
	err = errors.Join(err, g.Engine.Close())
	g.region.Close()
	g.leave()
	return err
}

// drain waits until nothing is left to send to the sessions, and drops those that take too long.
func (g *Group) drain(sessions []*Session) {
	start := mesh.Now()
	for _, p := range sessions {
		for p.sender != nil && !p.sender.Idle() {
			waited := mesh.Now() - start
			if waited > mesh.Linger {
				p.peer.Drop(mesh.Explain(mesh.ErrTimeout, "rank %d does not take what is sent to it", p.Rank))
				break
			}
			if !g.driver.Poll() {
				mesh.Pause(waited, g.driver.InProcess())
			}
		}
	}
}

// refresh brings the list of active sessions up to date with what kernels have done.
func (g *Group) refresh() {
	g.proxy.runOnce()
	g.live, g.sends = g.live[:0], false
	for rank := range g.sessions {
		if p := g.sessions[rank].Load(); p != nil && p.active.Load() {
			g.live = append(g.live, p)
			g.sends = g.sends || p.sender != nil || p.inbox != nil
		}
	}
}

// Live returns the active peers of a group on a CPU. The list is valid until the next wait.
func (g *Group) Live() []*Session { return g.live }

// Active returns the active ranks in order, this one included. Any goroutine may call it.
func (g *Group) Active() []int {
	var ranks []int
	for rank := range g.sessions {
		if p := g.sessions[rank].Load(); rank == g.Rank || p != nil && g.isActive(p) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

func (g *Group) isActive(p *Session) bool {
	return p.active.Load() && (g.Queue == nil || g.Queue.StatusBlock().Masked(p.Rank) != p.id)
}

// PeerStats describes one peer that is or has been active.
type PeerStats struct {
	Rank         int
	Active       bool
	Way          string
	Waited       time.Duration
	Failures     uint64
	InboxBytes   int
	ChannelBytes []uint64
}

// Stats returns the steps started and the state of each peer. Any goroutine may call it before Close.
func (g *Group) Stats() (steps uint64, peers []PeerStats, err error) {
	steps = g.steps.Load()
	waited := make([]time.Duration, len(g.sessions))
	if g.Queue != nil {
		progress, err := g.Queue.Progress()
		if err != nil {
			return 0, nil, err
		}
		if waited, err = g.Queue.Waited(); err != nil {
			return 0, nil, err
		}
		steps = progress.Steps
	}
	for rank := range g.sessions {
		p, c := g.sessions[rank].Load(), &g.counters[rank]
		if p == nil {
			continue
		}
		s := PeerStats{
			Rank: rank, Active: g.isActive(p), Way: p.way, Waited: waited[rank] + time.Duration(c.waited.Load()),
			Failures: c.failures.Load(), ChannelBytes: p.peer.Link.ChannelBytes(),
		}
		if p.hasInbox && !p.released.Load() {
			s.InboxBytes = g.Layout.InboxBytes
		}
		peers = append(peers, s)
	}
	return steps, peers, nil
}
