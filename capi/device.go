package main

// #include "front.h"
import "C"

import (
	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/kernels"
	"github.com/epmesh/epmesh/kernels/cpu"
	"github.com/epmesh/epmesh/kernels/cuda"
)

type device struct {
	kernels.Device
	gpu   *cuda.Device // nil for a CPU
	users shared       // its handle, and the groups and endpoints that are on it
}

func (d *device) close() error { return d.users.release() }

var windows = [...]cuda.Window{
	C.EPMESH_WINDOW_AUTO: cuda.AutoWindow, C.EPMESH_WINDOW_HOST: cuda.HostWindow, C.EPMESH_WINDOW_DEVICE: cuda.DeviceWindow,
}

// openGPU is replaced in the build with the simulator.
var openGPU = cuda.Open

//export goDeviceOpen
func goDeviceOpen(config *C.epmesh_device_config, to *handle) C.int {
	return call(func() error {
		var a args
		c, to := input(&a, "config", config), result(&a, "device", to)
		isGPU := a.choice("kind", c.kind, C.EPMESH_DEVICE_CUDA) == C.EPMESH_DEVICE_CUDA
		settings := cuda.Config{
			Window:          windows[a.choice("window", c.window, C.EPMESH_WINDOW_DEVICE)],
			Multiprocessors: int(c.multiprocessors), Phased: a.flag("phased", c.phased),
			HostInboxes: a.flag("host_inboxes", c.host_inboxes),
		}
		if !isGPU && (c.ordinal != 0 || settings != cuda.Config{}) {
			a.refuse("the device is a CPU but has settings of a GPU: set its kind to EPMESH_DEVICE_CUDA")
		}
		if a.err != nil {
			return a.err
		}
		if !isGPU {
			return publish(to, deviceKind, 0, &device{Device: cpu.Device{Threads: int(c.threads)}, users: shared{free: func() error { return nil }}})
		}
		gpu, err := openGPU(int(c.ordinal), settings)
		if err != nil {
			return err
		}
		return publish(to, deviceKind, 0, &device{Device: gpu, gpu: gpu, users: shared{free: gpu.Close}})
	})
}

// use keeps a device open until leave. Nil is the default CPU.
func (d *device) use() error {
	if d != nil && !d.users.acquire() {
		return explain(channels.ErrClosed, "the device has been closed")
	}
	return nil
}

func (d *device) leave() error {
	if d == nil {
		return nil
	}
	return d.close()
}

func (a *args) gpu(h handle) *device {
	d := find[device](a, h, deviceKind)
	if d != nil && d.gpu == nil {
		a.refuse("the device is a CPU but must be a GPU: host memory needs none")
	}
	return d
}
