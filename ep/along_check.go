package ep

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/wire"
)

// checker takes the tensors of a call along routes one by one. It keeps the first error, and refuses a tensor that
// is written and overlaps another.
type checker struct {
	g    *Group
	lead [2]int // the first dimensions of those that have an entry for each received row
	err  error

	taken [10]taken
	count int
}

type taken struct {
	extent
	name    string
	written bool
}

const read, written = false, true

// begin starts with the tensor whose first dimensions the others must share.
func (c *checker) begin(routes *Routes, name string, t *Tensor, a *area, variant wire.Variant) {
	rows, batched := t.Dim(0), c.g.config.Layout == Batched
	if c.lead[0], variant.SlabRows = rows, rows; batched {
		c.lead[1] = cmp.Or(routes.slabRows, t.Dim(1))
		rows, variant.SlabRows = rows*c.lead[1], c.lead[1]
	}
	switch c.fail(checkBounds(bounded{"Hidden", variant.Hidden, 1, wire.MaxHidden})); {
	case min(c.lead[0], c.lead[1]) < 0 || max(c.lead[0], c.lead[1], rows) > math.MaxInt32:
		c.fail(fmt.Errorf("%s is %v, but rows are numbered from 0 to %d", name, *t, math.MaxInt32))
	case rows < routes.rows:
		c.fail(fmt.Errorf("%s is %v, and %w", name, *t, device.BadRows(rows, routes.rows)))
	case c.err == nil:
		c.fail(c.g.vary(a, variant))
	}
	a.RowCapacity = rows
	c.note("the routes' memory", routes.extent(), read)
}

func (c *checker) fail(err error) { c.err = cmp.Or(c.err, err) }

func (c *checker) note(name string, e extent, writes bool) {
	if writes && c.g.owns(e) || e.overlaps(c.g.window()) { // the chunks go through the window
		c.fail(fmt.Errorf("%s overlaps memory of the group's: use a buffer of your own", name))
	}
	for _, other := range c.taken[:c.count] {
		if (writes || other.written) && e.overlaps(other.extent) {
			c.fail(fmt.Errorf("%s overlaps %s: use another buffer", name, other.name))
		}
	}
	c.taken[c.count], c.count = taken{e, name, writes}, c.count+1
}

func (c *checker) tensor(name string, t *Tensor, writes bool, dtype DType, shape ...int) device.Memory {
	if c.err != nil {
		return device.Memory{}
	}
	memory, err := t.check(c.g.inner.Engine, name, dtype, shape...)
	if c.fail(err); err == nil {
		c.note(name, extent{memory.Start(), t.ByteSize()}, writes)
	}
	return memory
}

func (c *checker) perRow(name string, t *Tensor, writes bool, dtype DType, width int) device.Memory {
	if c.g.config.Layout == Batched {
		return c.tensor(name, t, writes, dtype, c.lead[0], c.lead[1], width)
	}
	return c.tensor(name, t, writes, dtype, c.lead[0], width)
}

func (c *checker) inScales(t *Tensor, l *wire.Layout) device.Memory {
	dtype, width := scaleType(l)
	switch {
	case l.Scales == wire.ScaleRows:
		return c.perRow("InScales", t, written, dtype, width)
	case l.Batched:
		return c.tensor("InScales", t, written, dtype, c.lead[0], width, wire.RoundUp(c.lead[1], 4))
	}
	return c.tensor("InScales", t, written, dtype, width, wire.RoundUp(c.lead[0], 4))
}

// weights takes the call's own, which may be left out unless they are needed and the routes have none.
func (c *checker) weights(t *Tensor, routes *Routes, needed bool) device.Memory {
	if !t.isZero() {
		return c.tensor("Weights", t, read, F32, routes.tokens, c.g.config.TopK)
	}
	if needed && !routes.weighted && routes.tokens > 0 {
		c.fail(errors.New("the routes were made without weights: give Weights"))
	}
	return device.Memory{}
}

// slotWidth is how many weights or gradients a received row has.
func (g *Group) slotWidth() int {
	if g.config.Layout == PerToken {
		return g.config.TopK
	}
	return 1
}

func (g *Group) acceptDelivery(routes *Routes, d *Delivery, a *area) error {
	variant := g.inner.Layout.Variant
	variant.Along, variant.Hidden = wire.DispatchAlong, cmp.Or(d.Hidden, variant.Hidden)
	c := checker{g: g, err: d.Format.apply(&variant)}
	if c.begin(routes, "In", &d.In, a, variant); c.err != nil {
		return c.err
	}
	l := a.Layout
	if a.X, a.Scales, c.err = g.acceptRows(l, &d.Tokens, &d.Scales, routes.tokens); c.err != nil {
		return c.err
	}
	c.note("Tokens", extent{a.X.Start(), d.Tokens.ByteSize()}, read)
	c.note("Scales", extent{a.Scales.Start(), d.Scales.ByteSize()}, read)
	a.Tag, a.Stream, a.Weights = d.Tag, uintptr(d.Stream), c.weights(&d.Weights, routes, !d.InWeights.isZero())

	rowType := g.rowType(l)
	if l.Format == wire.Opaque && d.In.dtype == E4M3 {
		rowType = E4M3
	}
	a.In = c.perRow("In", &d.In, written, rowType, l.Dispatched.PayloadBytes/rowType.Size())
	a.InScales = c.inScales(&d.InScales, l)
	if !d.Sources.isZero() {
		if a.Origins = c.perRow("Sources", &d.Sources, written, I32, 2); a.Origins.Start()%8 != 0 {
			c.fail(fmt.Errorf("the delivery's Sources starts at %#x, which is no multiple of 8 bytes", a.Origins.Start()))
		}
	}
	if !d.InWeights.isZero() {
		a.InWeights = c.perRow("InWeights", &d.InWeights, written, F32, g.slotWidth())
	}
	if !d.InExperts.isZero() {
		if !l.PerToken {
			c.fail(fmt.Errorf("InExperts is for the per-token layout, but Layout is %v", g.config.Layout))
		}
		a.InExperts = c.perRow("InExperts", &d.InExperts, written, I32, l.TopK)
	}
	return c.err
}

func (g *Group) acceptReturn(routes *Routes, r *Return, a *area) error {
	config, variant := &g.config, g.inner.Layout.Variant
	variant.Along, variant.Hidden, variant.Gradients = wire.CombineAlong, cmp.Or(r.Hidden, variant.Hidden), r.Gradients
	if r.Wire != nil {
		variant.ReturnFP8 = *r.Wire == FP8
	}
	unweighted := r.Unweighted || config.Layout == PerToken
	switch {
	case r.Wire != nil && *r.Wire > FP8:
		return fmt.Errorf("the return's Wire is %v but must be %v or %v", *r.Wire, Plain, FP8)
	case unweighted && !r.Weights.isZero():
		return errors.New("the return has Weights, but its sum is unweighted")
	case !r.Gradients && (!r.RowGradients.isZero() || !r.SlotGradients.isZero()):
		return errors.New("the return has RowGradients or SlotGradients, but Gradients is not set")
	}
	c := checker{g: g}
	c.begin(routes, "Outputs", &r.Outputs, a, variant)
	a.Tag, a.Stream, a.Unweighted, a.Weights = r.Tag, uintptr(r.Stream), unweighted, c.weights(&r.Weights, routes, !unweighted)
	a.Outputs = c.perRow("Outputs", &r.Outputs, read, config.Element, variant.Hidden)
	if !r.Addend.isZero() {
		a.Addend = c.tensor("Addend", &r.Addend, read, config.Element, routes.tokens, variant.Hidden)
		if c.err == nil && a.Addend.Start() == r.Y.memory.Start() {
			c.count-- // it may be Y itself
		}
	}
	a.Y = c.tensor("Y", &r.Y, written, config.Element, routes.tokens, variant.Hidden)
	if r.Gradients {
		a.RowGradients = c.perRow("RowGradients", &r.RowGradients, read, F32, g.slotWidth())
		a.SlotGradients = c.tensor("SlotGradients", &r.SlotGradients, written, F32, routes.tokens, config.TopK)
	}
	return c.err
}
