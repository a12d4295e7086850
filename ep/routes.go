package ep

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/wire"
)

// Routing says where one rank's tokens go, for [Group.Route]. The zero Routing has no tokens; a rank without
// any must still give the Placement, Tag and MostTokens.
type Routing struct {
	// Experts, ValidTokens, Placement, Tag and Stream are as in a [Batch], but there may be up to 65,536 tokens.
	Experts, ValidTokens Tensor
	Placement            *Placement
	Tag                  uint64
	Stream               Stream

	// Weights, if set, is F32 [tokens, TopK]. The routes keep them for the calls that are given none.
	Weights Tensor
	// Memory is U8 [at least Group.RoutesBytes(tokens)], at a multiple of 16 bytes. On a CPU it may be left out.
	Memory Tensor
	// MostTokens, if set, is the most tokens that any rank has, and must be the same on all. A GPU then need not
	// wait for the counts, so the call can be captured, and [Routes.Rows] is unknown.
	MostTokens int
	// SlabRows is the rows of each expert in the batched layout: MaxRanks × MaxTokens by default, or with
	// MostTokens, MaxRanks times that. It must be at least the tokens that this rank receives.
	SlabRows int
}

// Routes is where one batch's slots went, and where its rows are on this rank. It lives in memory of the
// caller's, which must stay as it is, and so any number can be kept for any time. Later changes of placement
// or membership do not change it. [Group.DispatchAlong] and [Group.CombineAlong] use it, as often as need be.
//
// Those calls refuse routes whose memory has been used again. On a GPU a kernel finds that out, so the rank takes
// part with no tokens and no rows, and [Group.Status] returns the [ErrBadInput].
//
// A rank that joined later takes part in those calls with the zero Routes.
type Routes struct {
	group      *Group
	memory     device.Memory
	tokens     int // rows of the batch, valid or not
	mostTokens int // of any rank
	experts    int
	slabRows   int
	rows       int // -1 if only the device knows
	weighted   bool
	serial     uint32 // in the head, if the host has read that
	id         uint32 // in the head on a GPU
}

// RoutesBytes returns the memory that the routes of a batch of so many tokens take.
func (g *Group) RoutesBytes(tokens int) int { return g.inner.Layout.RoutesBytes(max(tokens, 0)) }

// Route exchanges counts, so that every rank knows the place of each row before any is sent. It is a step, and
// moves no rows. On a GPU it waits for the stream, unless MostTokens is set.
//
// After a peer's failure there are still routes, and a [*PartialError]; on a GPU, [Group.Status] returns that.
// A context that ends midway masks all peers, as it does in the calls along routes.
func (g *Group) Route(ctx context.Context, routing Routing) (Routes, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	a, err := g.freeArea()
	if err = cmp.Or(err, wrap(ctx.Err())); err != nil {
		return Routes{}, err
	}
	defer a.end()
	if err := g.acceptRouting(&routing, a); err != nil {
		return Routes{}, badInput(err)
	}
	if err := g.dispatch.Send(a.Step); err != nil {
		return Routes{}, wrap(err)
	}
	a.stage, a.Abandon = dispatchSent, true // the combine runs empty
	routes := a.routes
	if err = g.receive(ctx, a); err == nil {
		err = g.finish(ctx, a)
	}
	if a.stage != free {
		return Routes{}, g.leaveMidway(err)
	}

	head, known, failure := g.dispatch.ReadRoutes(routes.memory, uintptr(routing.Stream), routing.MostTokens == 0)
	if failure != nil {
		return Routes{}, wrap(failure)
	}
	if known {
		routes.rows, routes.mostTokens, routes.serial = int(head.Rows), int(max(head.MostTokens, head.Tokens)), head.Serial
	}
	return routes, err
}

func (g *Group) acceptRouting(r *Routing, a *area) (err error) {
	l, rows := g.inner.Layout, r.Experts.Dim(0)
	switch most := l.MaxRoutedTokens(); {
	case rows < 0 || rows > most || r.MostTokens > most || r.MostTokens < 0:
		return fmt.Errorf("the routing has %d tokens and MostTokens %d, but the limit is %d: split it", rows, r.MostTokens, most)
	case r.MostTokens > 0 && rows > r.MostTokens:
		return fmt.Errorf("the routing has %d tokens but MostTokens is %d", rows, r.MostTokens)
	case l.Batched && rows > l.MaxTokens && r.MostTokens == 0 && r.SlabRows == 0:
		return fmt.Errorf("the routing has %d tokens but the default slabs are for %d a rank: set MostTokens or SlabRows", rows, l.MaxTokens)
	}
	variant := l.Variant
	variant.CountOnly, variant.Keep, variant.MostTokens = true, true, r.MostTokens
	if variant.SlabRows = r.SlabRows; l.Batched && r.SlabRows == 0 {
		variant.SlabRows = l.Ranks * r.MostTokens
	}
	if err := cmp.Or(g.checkSlab(r.SlabRows, rows), g.vary(a, variant)); err != nil {
		return err
	}
	if canWait, err := g.dispatch.CanWait(uintptr(r.Stream)); err != nil || !canWait && r.MostTokens == 0 {
		return cmp.Or(err, errors.New("a capture cannot wait for the counts: set MostTokens"))
	}
	memory := r.Memory
	if memory.isZero() && g.inner.Engine.Private().Address == 0 {
		bytes := g.RoutesBytes(rows)
		memory = Host(U8, make([]int64, bytes/8), bytes)
	}
	batch := Batch{
		Experts: r.Experts, Weights: r.Weights, LateWeights: r.Weights.isZero() && rows > 0, ValidTokens: r.ValidTokens,
		Placement: r.Placement, Tag: r.Tag, Stream: r.Stream,
	}
	if err := g.acceptSlots(&batch, a, rows); err != nil {
		return err
	}
	return g.acceptRoutesMemory("Memory", &memory, a, r.MostTokens)
}

// acceptRoutesMemory has the area's step write its routes to the caller's memory.
func (g *Group) acceptRoutesMemory(name string, t *Tensor, a *area, mostTokens int) (err error) {
	need := g.RoutesBytes(a.rows)
	if t.dims != 1 || t.Dim(0) < need {
		return fmt.Errorf("%s is %v but the routes of %d tokens take U8 [%d]", name, *t, a.rows, need)
	}
	if a.Routes, err = t.check(g.inner.Engine, name, U8, t.Dim(0)); err != nil {
		return err
	}
	if a.Routes.Start()%16 != 0 {
		return fmt.Errorf("%s starts at %#x, which is no multiple of 16 bytes", name, a.Routes.Start())
	}
	if g.owns(extent{a.Routes.Start(), need}) {
		return fmt.Errorf("%s overlaps memory of the group's: use a buffer of your own", name)
	}
	a.RoutesID = rand.Uint32() | 1 // a count would not tell them from another group's
	a.routes = Routes{
		id: a.RoutesID, group: g, memory: a.Routes, tokens: a.rows, mostTokens: mostTokens, experts: g.frame(a).experts,
		slabRows: a.Layout.SlabRows, rows: -1, weighted: !a.lateWeights,
	}
	return nil
}

// leaveMidway is for a call of several waits that cannot go on. Its peers' counts of signals would differ from ours.
func (g *Group) leaveMidway(why error) error {
	var peers []int
	for _, rank := range g.inner.Active() {
		if rank != g.inner.Rank {
			peers = append(peers, rank)
		}
	}
	return errors.Join(why, wrap(g.inner.Mask(peers)))
}

// Routes returns the routes of a step whose batch had Keep, from Receive until the step ends. They outlast it.
func (s Step) Routes() (routes Routes) {
	s.view(received, combineSent, func(f frame) Tensor {
		if routes = f.a.routes; routes.group != nil {
			if head, known, _ := f.g.dispatch.ReadRoutes(routes.memory, 0, false); known { // it fails only in waiting
				routes.rows, routes.serial = int(head.Rows), head.Serial
			}
		}
		return Tensor{}
	})
	return routes
}

// Rows returns how many rows this rank gets, padding included: the least that In may have. In the batched layout
// it is the rows of all slabs. It is -1 if only the GPU knows, and In must then have a bound on it.
func (r Routes) Rows() int { return r.rows }

// Counts is as [Step.Counts]. It lies in the routes' memory.
func (r Routes) Counts() Tensor {
	if r.group == nil {
		return Tensor{}
	}
	return trim(newTensor(I32, r.memory.From(r.layout().Counts), r.experts))
}

// Offsets is as [Step.Offsets]. It lies in the routes' memory.
func (r Routes) Offsets() Tensor {
	if r.group == nil {
		return Tensor{}
	}
	return trim(newTensor(I32, r.memory.From(r.layout().Offsets), r.group.inner.Layout.OffsetCount(r.experts)))
}

// overwritten can tell only in host memory. On a GPU the kernels compare the id.
func (r *Routes) overwritten() bool {
	return r.memory.Host != nil && wire.At[wire.RoutesHead](r.memory.Host, 0).Serial != r.serial
}

func (r *Routes) extent() extent {
	if r.group == nil {
		return extent{}
	}
	return extent{r.memory.Start(), r.group.RoutesBytes(r.tokens)}
}

func (r Routes) layout() *wire.RoutesLayout { return &r.group.inner.Layout.Routes }
