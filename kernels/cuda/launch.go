package cuda

import (
	"unsafe"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/kernels/cuda/internal/nvtx"
)

var kernelNames = [device.KernelCount]string{
	device.DispatchSend: "dispatch_send", device.DispatchReceive: "dispatch_receive",
	device.DispatchPlan: "dispatch_plan", device.DispatchScatter: "dispatch_scatter",
	device.CombineCopy: "combine_copy", device.CombineSend: "combine_send", device.CombineReceive: "combine_receive",
	device.CombineSendFP8: "combine_send_fp8", device.CombineReceiveFP8: "combine_receive_fp8",
	device.AlongSend: "along_send", device.AlongAdmit: "along_admit", device.AlongScatter: "along_scatter",
	device.AlongFinish: "along_finish", device.WriteActive: "write_active", device.CheckProbe: "check_probe",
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
	setFormats(a, c.Layout)
	e.setCall(a, c)
	a.aligned = flag(aligned(c, l.Kernel))
	a.numbering_blocks, a.chunk_tokens = u32(l.NumberingBlocks), u32(l.ChunkTokens)
	a.sum_bytes, a.waits, a.sums = u32(l.SumBytes), flag(l.Waits), flag(l.Sums)
	return e.context.Launch(e.device.kernels[l.Kernel], l.Blocks, l.Threads, c.Stream, unsafe.Pointer(a), unsafe.Sizeof(*a))
}

func (*engine) Mark(name string) { nvtx.Push(name) }
func (*engine) Unmark()          { nvtx.Pop() }
