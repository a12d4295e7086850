// Package exchange is what dispatch and combine share: a group's window, its session with each peer,
// signals and waits, and the proxy that sends for a GPU.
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
	ErrAgreeing  = mesh.ErrAgreeing
)

// ErrNoQuorum is for a rank that must not serve. Package ep documents it.
var ErrNoQuorum = errors.New("too few ranks are left")

// ErrClosed is returned by every call on a closed group.
var ErrClosed = fmt.Errorf("the group is %w", mesh.ErrClosed)

// Operation is dispatch or combine, as the proxy sees it.
type Operation interface {
	// Spans adds all that a peer which is sent copies needs of a finished send half. It is called once for each.
	// It leaves out what has been sent ahead.
	Spans(spans *Spans, p *Session, area int, sent *Ahead)
	// SpansAhead adds the rows that are in place while a step's send half still runs, and notes them in sent. They
	// are those of this rank's first so many tokens in a dispatch, and of the peer's first records in a combine.
	SpansAhead(spans *Spans, p *Session, area int, sent *Ahead, ready int)
}

// Config describes a new group.
type Config struct {
	Name      string
	Layout    *wire.Layout
	Settings  []link.Setting
	Quorum    int
	Ways      []string // that a peer may have; none means any
	NewEngine func(device.Setup) (device.Engine, error)
	Stop      func()                        // closes the group, should the mesh close first
	Discard   func(area int, serial uint64) // see device.Setup
}

// Group is one rank's side of a group. One goroutine at a time may call it, except where noted.
type Group struct {
	Layout *wire.Layout
	Rank   int
	Engine device.Engine
	// Peers says where host code finds each rank's data, this one's included. It is for a group on a CPU.
	Peers []Peer

	backend backend
	config  Config
	mesh    *mesh.Mesh
	driver  link.Driver
	leave   func()
	region  link.Region  // the host window, or nil until something needs it
	windows atomic.Int64 // that the transport has registered: that one, and a GPU's

	inboxes   pool[link.Region]
	members   *members
	admission *Admission // nil unless ranks join by themselves

	ctx       context.Context // ends when the group begins to close
	interrupt context.CancelCauseFunc
	closing   atomic.Bool

	sessions []atomic.Pointer[Session] // the latest session with each rank, ended or not
	live     []*Session                // the active ones, as of the last look
	retired  []*Session                // replaced, and not yet released
	pending  []*Session
	spans    Spans
	sends    bool // some active session has a sender
	lent     bool // channels have been given rows in memory of the caller's

	steps      atomic.Uint64 // on a GPU the device counts instead
	failedStep uint64
	alongStep  uint64 // the number of the latest call along routes
	unreported mesh.Faults
	counters   []counters
	fence      atomic.Uint32

	proxyMu sync.Mutex // held by the proxy during a round
}

type counters struct {
	waited   atomic.Int64
	failures atomic.Uint64
}

// Open allocates a group in which only this rank is active. Call Start next.
func Open(on *mesh.Mesh, config Config) (g *Group, err error) {
	l := config.Layout
	g = &Group{
		Layout: l, Rank: on.Rank(), config: config, mesh: on, driver: on.Driver(),
		sessions: make([]atomic.Pointer[Session], l.Ranks), Peers: make([]Peer, l.Ranks), counters: make([]counters, l.Ranks),
	}
	g.ctx, g.interrupt = context.WithCancelCause(context.Background())
	if g.leave, err = on.Use(fmt.Sprintf("a group named %q", config.Name), config.Stop); err != nil {
		return nil, err
	}
	if err := g.allocate(); err != nil {
		g.leave()
		return nil, err
	}
	g.members = newMembers(g)
	on.Handle(g.topic("notice"), g.takeNotice)
	on.SetSummoner(config.Name, g.summons)
	return g, nil
}

func (g *Group) allocate() (err error) {
	l := g.Layout
	setup := device.Setup{Layout: l, Rank: g.Rank, HostWindow: g.hostWindow, Discard: g.config.Discard}
	if g.Engine, err = g.config.NewEngine(setup); err != nil {
		g.freeHostWindow()
		return err
	}
	g.inboxes.layout, g.inboxes.alloc = l, g.driver.Alloc
	if err := g.inboxes.refill(); err != nil {
		return errors.Join(err, g.Free())
	}
	if gpu, ok := g.Engine.(device.GPU); ok {
		g.backend = newGPUBackend(g, gpu)
	} else {
		g.backend = newCPUBackend(g)
	}
	return nil
}

// hostWindow allocates the window in host memory when it is first needed. A GPU whose peers all read its device
// window never does.
func (g *Group) hostWindow() ([]byte, error) {
	if bytes := g.Layout.WindowBytes; g.region == nil {
		if err := hostmem.Check(bytes); err != nil {
			return nil, mesh.Explain(mesh.ErrBadInput, "the window %v: lower MaxTokens or InFlight", err)
		}
		region, err := g.driver.Alloc(bytes)
		if err != nil {
			return nil, fmt.Errorf("allocating a window of %s: %w", hostmem.Size(bytes), err)
		}
		g.region = region
		g.windows.Add(1)
	}
	return g.region.Bytes(), nil
}

func (g *Group) freeHostWindow() {
	if g.region != nil {
		g.region.Close()
	}
}

// WriteActive sets an int32 for each rank to 1 if it is active and else to 0, in the order of a GPU's stream.
func (g *Group) WriteActive(to device.Memory, stream uintptr) error {
	return g.backend.writeActive(to, stream)
}

// Start gives the group its operations, and on a GPU starts the proxy.
func (g *Group) Start(dispatch, combine Operation) { g.backend.start(dispatch, combine) }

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

// Close lets what has been sent leave, tells the peers, and frees all but what Free does. Leases are not
// revoked: a peer that maps the window may still be reading the last step, and its mapping outlives ours.
func (g *Group) Close() error {
	err := g.backend.finish()
	g.refresh()
	g.flush(g.live)
	g.mesh.Handle(g.topic("notice"), nil)
	g.mesh.SetSummoner(g.config.Name, nil)
	g.admission.close()
	for rank := range g.sessions {
		if p := g.sessions[rank].Swap(nil); p != nil {
			p.notify(noticeClosed)
			g.retired = append(g.retired, p)
		}
	}
	g.members.machine.Close()
	g.mesh.Flush()
	g.releaseRetired(g.flush)
	g.inboxes.close()
	g.backend.close()
	g.leave()
	return err
}

// Free releases the memory that a step's tensors are in. It comes after Close, and may come after the mesh's.
func (g *Group) Free() error {
	defer g.freeHostWindow()
	return g.Engine.Close()
}

// refresh brings the list of active sessions up to date with what kernels have done.
func (g *Group) refresh() {
	g.backend.catchUp()
	g.live, g.sends = g.live[:0], false
	for rank := range g.sessions {
		if p := g.sessions[rank].Load(); p != nil && p.active.Load() {
			g.live = append(g.live, p)
			g.sends = g.sends || p.sender != nil
		}
	}
}

// Sends reports whether any active peer of a group on a CPU is sent copies.
func (g *Group) Sends() bool { return g.sends }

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
	return p.active.Load() && !g.backend.masked(p)
}
