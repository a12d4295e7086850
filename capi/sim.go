//go:build cudasim

package main

// #include "front.h"
import "C"

import (
	"errors"
	"runtime"

	contract "github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/sim"
	"github.com/epmesh/epmesh/kernels"
	"github.com/epmesh/epmesh/kernels/cuda"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

func init() {
	openGPU = func(ordinal int, config cuda.Config) (*cuda.Device, error) {
		if err := sim.Install(); err != nil {
			return nil, err
		}
		return cuda.Open(ordinal, config)
	}
}

// onGPU gives work the device, and arguments that it checks itself.
func onGPU(h handle, work func(*args, *cuda.Device) error) C.int {
	return call(func() error {
		var a args
		d := a.gpu(h)
		if a.err != nil {
			return a.err
		}
		return errors.Join(work(&a, d.gpu), a.err)
	})
}

// onDriver goes round package cuda, as another library in the process would.
func onDriver(h handle, work func(*args, *launcher.Context) error) C.int {
	return onGPU(h, func(a *args, gpu *cuda.Device) error {
		driver, err := launcher.Load(contract.Key{})
		if err != nil {
			return err
		}
		context, err := driver.Open(gpu.Ordinal())
		if err != nil {
			return err
		}
		return errors.Join(work(a, context), context.Close())
	})
}

//export goSimAlloc
func goSimAlloc(h handle, bytes int, to *uintptr) C.int {
	return onGPU(h, func(a *args, gpu *cuda.Device) (err error) {
		*result(a, "address", to), err = gpu.Alloc(bytes)
		return err
	})
}

//export goSimFree
func goSimFree(h handle, address uintptr) C.int {
	return onGPU(h, func(_ *args, gpu *cuda.Device) error { return gpu.Free(address) })
}

//export goSimUpload
func goSimUpload(h handle, to, from uintptr, bytes C.int64_t, stream uintptr) C.int {
	return onGPU(h, func(a *args, gpu *cuda.Device) error {
		return gpu.Upload(to, view[byte](a, "from", &from, bytes), kernels.Stream(stream))
	})
}

//export goSimDownload
func goSimDownload(h handle, to, from uintptr, bytes C.int64_t, stream uintptr) C.int {
	return onGPU(h, func(a *args, gpu *cuda.Device) error {
		return gpu.Download(view[byte](a, "to", &to, bytes), from, kernels.Stream(stream))
	})
}

//export goSimStreamCreate
func goSimStreamCreate(h handle, to *uintptr) C.int {
	return onGPU(h, func(a *args, gpu *cuda.Device) error {
		stream, err := gpu.NewStream()
		*result(a, "stream", to) = uintptr(stream)
		return err
	})
}

//export goSimStreamDestroy
func goSimStreamDestroy(h handle, stream uintptr) C.int {
	return onGPU(h, func(_ *args, gpu *cuda.Device) error { return gpu.DestroyStream(kernels.Stream(stream)) })
}

//export goSimSynchronize
func goSimSynchronize(h handle, stream uintptr) C.int {
	return onGPU(h, func(_ *args, gpu *cuda.Device) error { return gpu.Synchronize(kernels.Stream(stream)) })
}

//export goSimBeginCapture
func goSimBeginCapture(h handle, stream uintptr) C.int {
	return onDriver(h, func(_ *args, c *launcher.Context) error { return c.BeginCapture(stream, launcher.CaptureThreadLocal) })
}

//export goSimEndCapture
func goSimEndCapture(h handle, stream uintptr, to *uintptr) C.int {
	return onDriver(h, func(a *args, c *launcher.Context) error {
		graph, err := c.EndCapture(stream)
		*result(a, "graph", to) = uintptr(graph)
		return err
	})
}

//export goSimGraphLaunch
func goSimGraphLaunch(h handle, graph, stream uintptr) C.int {
	return onDriver(h, func(_ *args, c *launcher.Context) error { return c.LaunchGraph(launcher.Graph(graph), stream) })
}

//export goSimGraphDestroy
func goSimGraphDestroy(h handle, graph uintptr) C.int {
	return onDriver(h, func(_ *args, c *launcher.Context) error { return c.DestroyGraph(launcher.Graph(graph)) })
}

//export goSimAllocations
func goSimAllocations() int64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.Mallocs)
}
