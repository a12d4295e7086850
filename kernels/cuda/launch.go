package cuda

import (
	"cmp"
	"unsafe"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/wire"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

type kernelID int

const (
	dispatchSend kernelID = iota
	dispatchPlan
	dispatchAdmit
	dispatchCount
	dispatchPlace
	dispatchReceive
	combineCopy
	combineSend
	combineWait
	combineReceive
	kernelCount
)

var kernelNames = [kernelCount]string{
	"dispatch_send", "dispatch_plan", "dispatch_admit", "dispatch_count", "dispatch_place", "dispatch_receive",
	"combine_copy", "combine_send", "combine_wait", "combine_receive",
}

const (
	warpThreads = 32
	// Small blocks spread a small step over more multiprocessors. Under a budget, a block stands for one.
	spreadThreads = 256
	budgetThreads = 1024
)

// kernel is a function and the largest grid that is worth launching.
type kernel struct {
	function        *launcher.Function
	blocks, threads int
}

func (k *kernel) warps() int { return k.blocks * k.threads / warpThreads }

// loadKernels loads them all now, since loading one later could wait for a kernel that waits for a peer.
func (d *Device) loadKernels() (err error) {
	if d.module, err = d.context.LoadModule(fatbin); err != nil {
		return err
	}
	for id, name := range kernelNames {
		k := &d.kernels[id]
		if k.function, err = d.module.Function(name); err != nil {
			return err
		}
		if k.blocks, k.threads = d.config.Multiprocessors, budgetThreads; k.blocks > 0 {
			continue
		}
		resident, err := d.context.Occupancy(k.function, spreadThreads)
		if err != nil {
			return err
		}
		k.blocks, k.threads = max(1, resident)*d.context.Multiprocessors, spreadThreads
	}
	return nil
}

func divideUp(n, by int) int { return (n + by - 1) / by }

// prepare fills in the call's part of its area's arguments.
func (e *engine) prepare(c *device.Call, rowBytes int, rows ...device.Memory) *kernelArgs {
	a := &e.args[c.Area]
	a.tokens, a.valid_tokens, a.id_type = u32(c.Tokens), u64(c.ValidTokens), u32(c.IDType)
	a.tag, a.placement, a.abandon = u64(c.Tag), u64(c.Placement.Address), flag(c.Abandon)
	a.expert_rows = u64(c.Placement.Rows.Address)
	a.x, a.x_scales, a.ids, a.weights = u64(c.X.Address), u64(c.Scales.Address), u64(c.IDs.Address), u64(c.Weights.Address)
	a.outputs, a.addend, a.y = u64(c.Outputs.Address), u64(c.Addend.Address), u64(c.Y.Address)
	bits := uintptr(rowBytes)
	for _, m := range rows {
		bits |= m.Address
	}
	a.aligned = flag(bits%16 == 0)
	return a
}

func (e *engine) launchGrid(id kernelID, blocks, threads int, c *device.Call, a *kernelArgs) error {
	return e.context.Launch(e.device.kernels[id].function, blocks, threads, c.Stream, unsafe.Pointer(a), unsafe.Sizeof(*a))
}

// launch starts a kernel with a warp for each of the pieces, or with as many as fit. No grid waits
// for anything, so none depends on how many of its blocks run at once.
func (e *engine) launch(id kernelID, pieces int, c *device.Call, a *kernelArgs) error {
	k := &e.device.kernels[id]
	return e.launchGrid(id, max(1, min(k.blocks, divideUp(pieces*warpThreads, k.threads))), k.threads, c, a)
}

// mostReceived bounds a step's received tokens. Only the device knows how many the peers have.
func (e *engine) mostReceived(c *device.Call) int { return c.Tokens + (e.Ranks-1)*e.MaxTokens }

// cutSums chooses how much of a row one warp sums, and returns the pieces in all rows. Short pieces
// keep every warp busy in a small step, and long ones save looking up the same rows again in a large one.
func (e *engine) cutSums(id kernelID, tokens int, a *kernelArgs) int {
	shortest := divideUp(e.OutBytes, sumBytes)
	pieces := min(shortest, divideUp(4*e.device.kernels[id].warps(), max(1, tokens)))
	a.sum_bytes = u32(divideUp(shortest, pieces) * sumBytes)
	return tokens * divideUp(e.OutBytes, int(a.sum_bytes))
}

func (e *engine) DispatchSend(c *device.Call) error {
	rowBytes := e.OutBytes
	if e.Format == wire.Opaque {
		rowBytes = e.PayloadBytes
	}
	return e.launch(dispatchSend, c.Tokens*(1+divideUp(rowBytes, packBytes)), c, e.prepare(c, rowBytes, c.X))
}

// loneSortSlots is the most slots that one block sorts faster than the three kernels of a grid do.
const loneSortSlots = 6144

// plan guesses that the peers' batches are like ours. A wrong guess costs only time.
func (e *engine) plan(c *device.Call, a *kernelArgs) error {
	slots := c.Tokens * e.TopK * e.Ranks
	blocks := min(cursorRows, divideUp(slots, planThreads), cmp.Or(e.device.config.Multiprocessors, e.context.Multiprocessors))
	if slots <= loneSortSlots || blocks == 1 || sharedCursors/e.MaxLocal <= planSpareRows {
		return e.launchGrid(dispatchPlan, 1, planThreads, c, a)
	}
	if err := e.launchGrid(dispatchAdmit, 1, planThreads, c, a); err != nil {
		return err
	}
	if err := e.launchGrid(dispatchCount, blocks, planThreads, c, a); err != nil {
		return err
	}
	return e.launchGrid(dispatchPlace, blocks, planThreads, c, a)
}

func (e *engine) DispatchReceive(c *device.Call) error {
	a := e.prepare(c, 0)
	if err := e.plan(c, a); err != nil {
		return err
	}
	return e.launch(dispatchReceive, e.mostReceived(c)*(1+divideUp(e.PayloadBytes, copyBytes))+e.MaxLocal+1, c, a)
}

func (e *engine) CopyOutputs(c *device.Call) error {
	return e.launch(combineCopy, e.mostReceived(c)*divideUp(e.OutBytes, copyBytes), c, e.prepare(c, e.OutBytes, c.Outputs))
}

func (e *engine) CombineSend(c *device.Call) error {
	a, pieces := e.prepare(c, e.OutBytes), 0
	switch {
	case e.Local:
		pieces = e.cutSums(combineSend, e.mostReceived(c), a)
	case e.Ranks == 1: // nobody to tell
		return nil
	case e.hasDeviceWindow(): // a peer that needs a mirror may join after this has been captured
		pieces = (e.Ranks - 1) * e.MaxTokens * divideUp(e.OutBytes, copyBytes)
	}
	return e.launch(combineSend, pieces, c, a)
}

func (e *engine) CombineReceive(c *device.Call) error {
	a := e.prepare(c, e.OutBytes, c.Y, c.Addend)
	if e.Ranks > 1 {
		if err := e.launchGrid(combineWait, 1, wire.RoundUp(e.Ranks, warpThreads), c, a); err != nil {
			return err
		}
	}
	if c.Abandon {
		return nil
	}
	return e.launch(combineReceive, e.cutSums(combineReceive, c.Tokens, a), c, a)
}
