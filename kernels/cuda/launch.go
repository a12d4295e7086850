package cuda

import (
	"unsafe"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/wire"
	"github.com/epmesh/epmesh/kernels/cuda/internal/nvtx"
)

var kernelNames = [device.KernelCount]string{
	device.DispatchSend: "dispatch_send", device.DispatchReceive: "dispatch_receive",
	device.DispatchPlan: "dispatch_plan", device.DispatchScatter: "dispatch_scatter",
	device.CombineCopy: "combine_copy", device.CombineSend: "combine_send", device.CombineReceive: "combine_receive",
}

// capturesDependentLaunches is the first driver that can put a programmatic dependent launch in a graph.
const capturesDependentLaunches = 12030

// loadKernels loads them all now, since loading one later could wait for a kernel that waits for a peer.
func (d *Device) loadKernels() (err error) {
	if d.module, err = d.context.LoadModule(fatbin); err != nil {
		return err
	}
	budget := d.config.Multiprocessors
	d.geometry = device.Geometry{Multiprocessors: d.context.Multiprocessors, OneBlockWaits: budget > 0}
	for id, name := range kernelNames {
		if d.kernels[id], err = d.module.Function(name); err != nil {
			return err
		}
		d.kernels[id].Dependent = d.context.Major >= 9 && d.context.Driver().Version() >= capturesDependentLaunches
		resident, err := d.context.Occupancy(d.kernels[id], device.SmallBlock)
		if err != nil {
			return err
		}
		switch largest := &d.geometry.Largest[id]; {
		case budget > 0:
			*largest = device.Grid{Blocks: budget, Threads: device.LargeBlock}
		case resident*device.SmallBlock < device.LargeBlock: // there is too little shared memory for small blocks
			*largest = device.Grid{Blocks: d.context.Multiprocessors, Threads: device.LargeBlock}
		default:
			*largest = device.Grid{Blocks: resident * d.context.Multiprocessors, Threads: device.SmallBlock}
		}
	}
	return nil
}

func (e *engine) Geometry() *device.Geometry { return &e.geometry }

func (e *engine) Launch(c *device.Call, l device.Launch) error {
	e.noteStream(c)
	a := &e.args[c.Area]
	a.tokens, a.valid_tokens, a.id_type = u32(c.Tokens), u64(c.ValidTokens), u32(c.IDType)
	a.tag, a.placement, a.expert_rows = u64(c.Tag), u64(c.Placement.Address), u64(c.Placement.Rows.Address)
	a.x, a.x_scales, a.ids, a.weights = u64(c.X.Address), u64(c.Scales.Address), u64(c.IDs.Address), u64(c.Weights.Address)
	a.outputs, a.addend, a.y = u64(c.Outputs.Address), u64(c.Addend.Address), u64(c.Y.Address)
	a.abandon, a.outputs_stay, a.aligned = flag(c.Abandon), flag(c.OutputsStay), flag(e.aligned(c, l.Kernel))
	a.numbering_blocks, a.chunk_tokens = u32(l.NumberingBlocks), u32(l.ChunkTokens)
	a.sum_bytes, a.waits, a.sums = u32(l.SumBytes), flag(l.Waits), flag(l.Sums)
	return e.context.Launch(e.device.kernels[l.Kernel], l.Blocks, l.Threads, c.Stream, unsafe.Pointer(a), unsafe.Sizeof(*a))
}

// aligned reports whether all of the caller's rows that a kernel touches start on a multiple of 16 bytes.
func (e *engine) aligned(c *device.Call, kernel device.Kernel) bool {
	bits := uintptr(e.Output.Stride)
	switch {
	case kernel == device.DispatchSend && e.Format == wire.Opaque:
		bits = uintptr(e.Dispatched.PayloadBytes) | c.X.Address
	case kernel == device.DispatchSend:
		bits |= c.X.Address
	case kernel == device.CombineReceive:
		bits |= c.Outputs.Address | c.Y.Address | c.Addend.Address
	default:
		bits |= c.Outputs.Address
	}
	return bits%16 == 0
}

func (*engine) Mark(name string) { nvtx.Push(name) }
func (*engine) Unmark()          { nvtx.Pop() }
