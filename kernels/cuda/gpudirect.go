package cuda

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/internal/wire"
)

var errNoGPUDirect = errors.New("the CUDA driver gives no memory for GPUDirect RDMA")

func (e *engine) NICReachesWindow() error {
	if !e.forNIC {
		return errNoGPUDirect
	}
	return nil
}

func (e *engine) AllocForNIC(bytes int) (device.Attachment, error) {
	switch {
	case e.device.config.HostInboxes:
		return nil, device.ErrHostInboxes
	case !e.forNIC:
		return nil, errNoGPUDirect
	case e.NeedsFlush() && !e.context.CanFlushRemoteWrites:
		return nil, errors.New("the GPU does not order a NIC's writes, and the CUDA driver cannot flush them")
	}
	memory, err := e.context.CreateForNIC(bytes)
	if err != nil {
		return nil, fmt.Errorf("%s cannot be had on the GPU (%w)", hostmem.Size(bytes), err)
	}
	if !memory.ForNIC {
		return nil, errors.Join(errNoGPUDirect, memory.Close())
	}
	return imported{memory: memory}, nil
}

func (e *engine) NeedsFlush() bool { return !e.context.OrdersRemoteWrites }
func (e *engine) Flush() error     { return e.context.FlushRemoteWrites() }

func (e *engine) CheckProbe(address uintptr) (same bool, err error) {
	if e.NeedsFlush() {
		if err := e.Flush(); err != nil {
			return false, err
		}
	}
	a := &kernelArgs{x: u64(address), addend: u64(e.window) + u64(e.Probe), y: u64(e.private) + u64(e.state.probed)}
	err = e.context.Launch(e.device.kernels[device.CheckProbe], 1, wire.ProbeBytes/16, e.stream, unsafe.Pointer(a), unsafe.Sizeof(*a))
	wrong := []uint32{1}
	if err == nil {
		err = e.read(bytesOf(wrong...), e.state.probed)
	}
	return wrong[0] == 0, err
}
