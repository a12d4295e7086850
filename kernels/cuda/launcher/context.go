package launcher

// #include "calls.h"
import "C"

import (
	"fmt"
	"sync/atomic"
	"unsafe"
)

// Device describes a GPU.
type Device struct {
	Ordinal         int
	Name            string
	UUID            string // as NVML and nvidia-smi print it: GPU-xxxxxxxx-xxxx-...
	PCIBusID        string // domain:bus:device.function
	Multiprocessors int
	Major, Minor    int  // compute capability
	CanShare        bool // whether [Context.CreateShared] and [Context.ImportShared] work
	HasFabric       bool // whether it knows of fabric handles, which may still be refused

	// OrdersRemoteWrites says that a running kernel sees what a NIC has written to device memory. Otherwise
	// [Context.FlushRemoteWrites] must come between the two, if CanFlushRemoteWrites.
	OrdersRemoteWrites, CanFlushRemoteWrites bool

	handle C.int
	rdma   C.int
}

// Device describes a device without creating a context on it.
func (d *Driver) Device(ordinal int) (Device, error) {
	if ordinal < 0 || ordinal >= d.count {
		return Device{}, fmt.Errorf("CUDA device %d is outside 0..%d (check CUDA_VISIBLE_DEVICES)", ordinal, d.count-1)
	}
	r := C.ep_describe(d.api, C.int(ordinal))
	if err := d.check(r.status); err != nil {
		return Device{}, err
	}
	id := C.GoBytes(unsafe.Pointer(&r.uuid[0]), C.int(len(r.uuid)))
	return Device{
		Ordinal:         ordinal,
		Name:            C.GoString(&r.name[0]),
		UUID:            fmt.Sprintf("GPU-%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:]),
		PCIBusID:        C.GoString(&r.bus_id[0]),
		Multiprocessors: int(r.multiprocessors),
		Major:           int(r.major),
		Minor:           int(r.minor),
		CanShare:        r.vmm != 0 && r.posix_fd != 0,
		HasFabric:       r.fabric != 0,

		OrdersRemoteWrites:   r.write_ordering >= C.EP_CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER,
		CanFlushRemoteWrites: r.flush_options&C.EP_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST != 0,

		handle: r.device,
		rdma:   r.rdma,
	}, nil
}

// Context is a reference to a device's primary context, the one that the CUDA runtime and PyTorch use.
// It is safe for concurrent use.
type Context struct {
	Device
	driver *Driver
	scope  C.ep_scope
	closed *atomic.Bool
}

// Open retains the primary context of a device. Close releases it.
func (d *Driver) Open(ordinal int) (*Context, error) {
	device, err := d.Device(ordinal)
	if err != nil {
		return nil, err
	}
	r := C.ep_retain(d.api, device.handle)
	if err := d.check(r.status); err != nil {
		return nil, err
	}
	scope := C.ep_scope{api: d.api, context: C.uintptr_t(r.value)}
	return &Context{Device: device, driver: d, scope: scope, closed: new(atomic.Bool)}, nil
}

// Close releases the reference, once however often it is called. The last reference in the process takes
// the context's memory, modules and streams with it.
func (c *Context) Close() error {
	if c.closed.Swap(true) {
		return nil
	}
	return c.check(C.ep_release(c.scope.api, c.handle))
}

// Relaxed returns a view of c whose calls run in the relaxed capture mode. A background goroutine needs it:
// otherwise its waits are refused while any thread captures in the global mode, and ruin that capture.
// The view shares c's reference, so closing either closes both.
func (c *Context) Relaxed() *Context {
	view := *c
	view.scope.relaxed = 1
	return &view
}

// Driver returns the driver that opened c.
func (c *Context) Driver() *Driver { return c.driver }

// Handle returns the CUcontext.
func (c *Context) Handle() uintptr { return uintptr(c.scope.context) }

// Synchronize waits for all work in the context.
func (c *Context) Synchronize() error { return c.check(C.ep_synchronize(c.scope)) }

// FlushRemoteWrites returns when kernels can see all that NICs have written to the context's memory. It waits
// for no kernel.
func (c *Context) FlushRemoteWrites() error { return c.check(C.ep_flush_remote_writes(c.scope)) }

// CanAccessPeer reports whether this device can map the memory of another. It is false for the device itself.
func (c *Context) CanAccessPeer(ordinal int) (bool, error) {
	r := C.ep_can_access_peer(c.scope.api, c.handle, C.int(ordinal))
	return r.value != 0, c.check(r.status)
}

// EnablePeerAccess lets this context's kernels use what peer has from [Context.Alloc]. Repeating it is harmless.
func (c *Context) EnablePeerAccess(peer *Context) error {
	status := C.ep_enable_peer(c.scope, peer.scope.context)
	if status.code == C.EP_CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED {
		return nil
	}
	return c.check(status)
}

func (c *Context) check(status C.ep_status) error { return c.driver.check(status) }
