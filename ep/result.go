package ep

import (
	"errors"

	"github.com/epmesh/epmesh/internal/device"
)

// extent is a range of addresses, on the group's device.
type extent struct {
	start uintptr
	bytes int
}

func (e extent) overlaps(other extent) bool {
	return e.bytes > 0 && other.bytes > 0 && e.start < other.start+uintptr(other.bytes) && other.start < e.start+uintptr(e.bytes)
}

// straddles reports whether two extents overlap and do not start together.
func (e extent) straddles(other extent) bool { return e.overlaps(other) && e.start != other.start }

func (g *Group) window() extent {
	return extent{g.inner.Engine.Window().Start(), g.inner.Layout.WindowBytes}
}

// owns reports whether any of an extent lies in the group's memory.
func (g *Group) owns(e extent) bool {
	return e.overlaps(g.window()) || e.overlaps(extent{g.inner.Engine.Private().Start(), g.inner.Layout.PrivateBytes})
}

// acceptOutputs checks a tensor of the experts' outputs, and makes it the step's.
func (g *Group) acceptOutputs(a *area, outputs *Tensor) error {
	out := g.frame(a).out()
	memory, err := outputs.check(g.inner.Engine, "outputs", out.dtype, out.shape[:out.dims]...)
	if err != nil {
		return err
	}
	if given := (extent{memory.Start(), out.ByteSize()}); given.overlaps(g.window()) && given.start != out.memory.Start() {
		return errors.New("outputs overlaps the group's window without being this step's Out: use a buffer of your own")
	}
	a.Outputs = memory
	return nil
}

// acceptResult checks y and the addend, which may be nil, and makes them the step's.
// Peers read the window while y is written, and other tokens' sums read the rest.
func (g *Group) acceptResult(a *area, y, addend *Tensor) (err error) {
	engine, c := g.inner.Engine, &g.config
	var to, added device.Memory
	if to, err = y.check(engine, "y", c.Element, a.rows, c.Hidden); err != nil {
		return err
	}
	result, term := extent{to.Start(), a.rows * g.inner.Layout.Output.Stride}, extent{}
	if addend != nil {
		if added, err = addend.check(engine, "addend", c.Element, a.rows, c.Hidden); err != nil {
			return err
		}
		term = extent{added.Start(), result.bytes}
	}
	bound := a.Outputs.Start() != g.outMemory(a).Start() && (a.stage == received || a.OutputsStay)

	switch {
	case result.overlaps(g.window()):
		return errors.New("y overlaps the group's window, which holds Out and which peers read: use a buffer of your own")
	case g.owns(result):
		return errors.New("y overlaps the group's memory for In and its kin: use a buffer of your own")
	case term.overlaps(g.window()):
		return errors.New("addend overlaps the group's window, which holds Out and which peers read: use a buffer of your own")
	case term.straddles(result):
		return errors.New("addend overlaps y without being y: give the same tensor, or one apart from it")
	case bound && result.overlaps(extent{a.Outputs.Start(), g.frame(a).out().ByteSize()}):
		return errors.New("y overlaps the outputs that BindOut was given: use another buffer, or call SendCombine first")
	case result.overlaps(a.routes.extent()) || result.overlaps(extent{a.LateWeights.Start(), 4 * a.rows * c.TopK}):
		return errors.New("y overlaps the step's Keep or its bound weights, which the combine reads: use another buffer")
	}
	a.Y, a.Addend = to, added
	return nil
}
