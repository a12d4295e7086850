//go:build cgo

package ep_test

import (
	"os"
	"slices"
	"sync"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/ucx"
	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/kernels/cuda"
)

var internalKey device.Key

func init() {
	for _, transport := range []ucx.Transport{{Way: ucx.SHM}, {Way: ucx.TCP, Workers: 2, Channels: 2}, {Way: ucx.RMA, Channels: 2}} {
		transport.Devices = "lo"
		transports[transport.Way.String()] = func() channels.Transport { return transport }
	}
	// Streams that share one of the card's queues run in turn, so a waiting kernel would hold up its peer's.
	os.Setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")
	gpuBackends = sync.OnceValue(findGPUBackends)
}

func openerOn(ordinal int, config cuda.Config) opener {
	return func() (gpu, error) { return cuda.Open(ordinal, config) }
}

func findGPUBackends() []backend {
	count, err := cuda.Count()
	if err != nil {
		return nil
	}
	// Tests open and close the GPU again and again, and making its context takes most of a second.
	if _, err := cuda.Open(0, cuda.Config{}); err != nil {
		panic(err)
	}
	onHost, onDevice := cuda.Config{Window: cuda.HostWindow}, cuda.Config{Window: cuda.DeviceWindow}
	backends := slices.Concat(
		backendsOf("device", []opener{openerOn(0, onDevice)}, "inproc", "copy", "shm", "tcp", "rma", "direct"),
		backendsOf("host", []opener{openerOn(0, onHost)}, "inproc", "copy", "shm", "tcp", "rma"),
		backendsOf("mixed", []opener{openerOn(0, onDevice), nil, openerOn(0, onHost)}, "inproc", "copy", "shm"),
		// Ranks on one GPU wait in one block. These wait in grids, as ranks with a GPU each do, which is safe
		// side by side because the tests' grids are small.
		backendsOf("grid", []opener{openerOn(0, cuda.Config{Window: cuda.DeviceWindow, Phased: true})}, "inproc"),
		backendsOf("grid-mixed", []opener{openerOn(0, cuda.Config{Phased: true}), nil}, "inproc"),
		backendsOf("budget", []opener{openerOn(0, cuda.Config{Multiprocessors: 1})}, "inproc"),
	)
	if count == 1 {
		return backends
	}
	var several []opener
	for ordinal := range count {
		several = append(several, openerOn(ordinal, onDevice))
	}
	return append(backends, backendsOf("several", several, "inproc", "tcp")...)
}

func (r *rank) cuda() *cuda.Device { return r.gpu.(*cuda.Device) }
