package ep

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/combine"
	"github.com/epmesh/epmesh/dispatch"
	"github.com/epmesh/epmesh/ep/internal/balance"
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/wire"
	"github.com/epmesh/epmesh/kernels/cpu"
)

// Group is one rank's part in a set of ranks that take steps together. Its calls run one at a time,
// since all ranks must make them in one order, but Close, Active and Stats may come at any time.
type Group struct {
	config    Config
	mesh      *mesh.Mesh
	placement *Placement

	mu    sync.Mutex   // held by each call
	life  sync.RWMutex // held to open and close, and read by the calls that may come at any time
	inner *exchange.Group
	open  bool
	areas []area

	dispatch dispatch.Operation
	combine  combine.Operation
	kept     bool // it has closed, and its memory stays for a step that is still open, or for a hold
	holds    int

	placements []*Placement // under life
}

// Open allocates a group, and returns when it is active with all of the config's Members.
// They must be opening it too, or if they are already serving, be calling [Group.Activate] for this rank.
// The experts are placed over those ranks in consecutive blocks, unless the config has SpreadOverAll.
func Open(ctx context.Context, on *channels.Mesh, config Config) (*Group, error) {
	if on == nil {
		return nil, badInput(errors.New("the mesh is nil"))
	}
	g := &Group{config: config.withDefaults(), mesh: (*mesh.Mesh)(on)}
	members, err := g.startingRanks()
	if err != nil {
		return nil, err
	}
	if !slices.Contains(members, g.mesh.Rank()) {
		return nil, badInput(fmt.Errorf("rank %d is not among its own Members %v", g.mesh.Rank(), members))
	}
	layout, err := g.config.layOut(g.mesh.MaxRanks(), len(members))
	if err != nil {
		return nil, badInput(err)
	}
	if err := g.allocate(layout); err != nil {
		return nil, err
	}
	owners := members
	if config.SpreadOverAll {
		owners = make([]int, g.mesh.MaxRanks())
		for rank := range owners {
			owners[rank] = rank
		}
	}
	if g.placement, err = g.NewPlacement(balance.Spread(config.Experts, owners, 1)); err == nil {
		err = g.Activate(ctx, members...)
	}
	if err != nil {
		g.Close()
		return nil, err
	}
	return g, nil
}

// startingRanks returns the config's Members, or their default, in order.
func (g *Group) startingRanks() ([]int, error) {
	members := g.mesh.Members()
	if len(g.config.Members) > 0 {
		members = slices.Compact(slices.Sorted(slices.Values(g.config.Members)))
	}
	if err := g.mesh.CheckRanks(members...); err != nil {
		return nil, badInput(fmt.Errorf("in Members, %w", err))
	}
	return members, nil
}

func (g *Group) allocate(layout *wire.Layout) (err error) {
	need := layout.PoolBytes
	if g.config.Device == nil {
		g.config.Device = cpu.Device{}
	}
	switch g.config.Device.(type) {
	case cpu.Device, *cpu.Device: // a GPU's host window is checked if it is ever needed
		need += layout.WindowBytes + layout.PrivateBytes
	}
	for _, peer := range g.mesh.Peers() {
		if !peer.Link.Maps() {
			need += layout.CopyInboxBytes
		}
	}
	if err := hostmem.Check(need); err != nil {
		return badInput(fmt.Errorf("the group %w: lower MaxTokens or InFlight", err))
	}

	g.life.Lock()
	defer g.life.Unlock()
	g.inner, err = exchange.Open(g.mesh, exchange.Config{
		Name: g.config.Name, Layout: layout, Settings: g.config.settings(), Quorum: g.config.Quorum, Ways: slices.Clone(g.config.Ways),
		NewEngine: g.config.Device.NewEngine, Stop: func() { g.Close() }, Discard: g.discard,
	})
	if err != nil {
		return wrap(err)
	}
	g.dispatch, g.combine = dispatch.New(g.inner), combine.New(g.inner)
	g.inner.Start(g.dispatch, g.combine)
	g.open, g.areas = true, make([]area, layout.Areas)
	for i := range g.areas {
		g.areas[i].Step, g.areas[i].varied = g.inner.NewStep(i), new(wire.Layout)
	}
	return nil
}

// Close ends any wait in progress, lets what has been sent leave, and frees the group's memory. Any goroutine
// may call it, and calling it again does nothing.
//
// A step that has received its rows, or given out its Buffers, keeps its tensors, since the experts may be at work
// on them. The step's next call returns channels.ErrClosed and ends it, and the memory is freed then.
//
// On a GPU, Close waits for the work that is on the device, but no kernel of the group's waits for a peer for
// more than a tenth of a second. Synchronise and call Status first to know that a step was whole.
func (g *Group) Close() error {
	g.life.RLock()
	if g.open {
		g.inner.Interrupt()
	}
	g.life.RUnlock()

	g.mu.Lock()
	defer g.mu.Unlock()
	g.life.Lock()
	wasOpen := g.open
	g.open = false
	g.life.Unlock()
	if !wasOpen {
		return nil
	}
	err := g.inner.Close()
	if g.kept = g.showsTensors(); g.kept {
		g.inner.Engine.Retire()
		return wrap(err)
	}
	return wrap(errors.Join(err, g.inner.Free()))
}

// showsTensors reports whether the caller may be using a step's tensors.
func (g *Group) showsTensors() bool {
	return g.holds > 0 || slices.ContainsFunc(g.areas, func(a area) bool { return a.stage >= received || a.shown })
}

// endClosed ends a step of a closed group, and frees the memory after the last.
func (g *Group) endClosed(a *area) error {
	a.end()
	if err := g.freeIfUnused(); err != nil {
		return errors.Join(errClosed, err)
	}
	return errClosed
}

// freeIfUnused frees the memory that a closed group has kept, once nothing needs it.
func (g *Group) freeIfUnused() error {
	if !g.kept || g.showsTensors() {
		return nil
	}
	g.kept = false
	return wrap(g.inner.Free())
}

var errClosed = wrap(exchange.ErrClosed)

// Status returns what has gone wrong in the steps that a GPU has run since the last call: a
// [*PartialError], an [ErrBadInput] for an id or a count that a kernel refused, or both. The tokens are
// those of any of these steps. Status waits for nothing, so synchronise the stream first to learn about
// a particular step. On a CPU it returns nil, as the calls themselves report.
func (g *Group) Status() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.open {
		return errClosed
	}
	report, refusal := g.inner.Status()
	if refusal != nil {
		return errors.Join(badInput(refusal), reported(report))
	}
	return reported(report)
}
