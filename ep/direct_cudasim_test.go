//go:build cudasim

package ep_test

import (
	"testing"

	"github.com/epmesh/epmesh/internal/sim"
)

func init() {
	accessGPU = func(r *gpuRegion, at int, bytes []byte, write bool) error {
		if write {
			return sim.RemoteWrite(r.address+uintptr(at), bytes)
		}
		return sim.RemoteRead(bytes, r.address+uintptr(at))
	}
}

// The simulator refuses a flush where the traits have none, and shows no unflushed row where they need one.
func TestWhatTheDriverSaysOfGPUDirectDecidesWhereRowsGo(t *testing.T) {
	for name, want := range map[string]struct {
		traits      sim.Traits
		way, reason string
	}{
		"flushed":   {sim.Traits{}, "inproc-direct", intoGPU},
		"ordered":   {sim.Traits{OrdersRemoteWrites: true, NoFlush: true}, "inproc-direct", intoGPU},
		"unordered": {sim.Traits{NoFlush: true}, "inproc-direct", intoHost + ", since the GPU does not order a NIC's writes"},
		"none":      {sim.Traits{NoGPUDirect: true}, "inproc-staged", "the CUDA driver gives no memory for GPUDirect RDMA"},
	} {
		t.Run(name, func(t *testing.T) {
			c := start(t, onSimulatedGPUs(t, transports["direct"], want.traits, want.traits), small, 2)
			c.requireWay(0, 1, want.way, want.reason)
			c.rounds(3)
		})
	}
}
