//go:build cudasim

package ep_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/ucx"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/sim"
	"github.com/epmesh/epmesh/kernels/cuda"
)

// onSimulatedGPUs returns a backend whose ranks take GPUs with the given traits in turn.
func onSimulatedGPUs(t *testing.T, transport func() channels.Transport, traits ...sim.Traits) backend {
	b := backend{name: "simulated/", transport: transport}
	for ordinal, these := range traits {
		t.Cleanup(sim.SetTraits(ordinal, these))
		b.devices = append(b.devices, openerOn(ordinal, cuda.Config{}))
	}
	return b
}

func TestAFailedImportIsTheReasonForStaging(t *testing.T) {
	c, logs := startLogging(t, onSimulatedGPUs(t, transports["inproc"], sim.Traits{Hidden: true}, sim.Traits{}), small, 2)
	c.requireWay(0, 1, "inproc-staged", "it cannot import this rank's window", "CUDA_ERROR_INVALID_DEVICE", "let every rank see all GPUs of its host")
	c.requireWay(1, 0, "device")
	c.rounds(2)
	c.close()
	require.Contains(t, logs[0].String(), `level=WARN msg="fell back to a slower way"`)
	require.NotContains(t, logs[1].String(), "WARN")
}

func TestFabricHandlesServeWhereDescriptorsDoNot(t *testing.T) {
	for name, c := range map[string]struct {
		owner, importer sim.Traits
		way, reason     string
	}{
		"descriptors first":   {sim.Traits{Fabric: 1}, sim.Traits{Fabric: 1}, "device", "with a file descriptor"},
		"no IMEX at all":      {sim.Traits{Fabric: 1, NoIMEX: true}, sim.Traits{Fabric: 1, NoIMEX: true}, "device", "with a file descriptor"},
		"one domain":          {sim.Traits{Fabric: 1, Hidden: true}, sim.Traits{Fabric: 1}, "device", "with a fabric handle"},
		"two domains":         {sim.Traits{Fabric: 1, Hidden: true}, sim.Traits{Fabric: 2}, "inproc-staged", "outside one NVLink domain"},
		"no IMEX at importer": {sim.Traits{Fabric: 1, Hidden: true}, sim.Traits{Fabric: 1, NoIMEX: true}, "inproc-staged", "the same IMEX channel"},
	} {
		t.Run(name, func(t *testing.T) {
			job := start(t, onSimulatedGPUs(t, transports["inproc"], c.owner, c.importer), small, 2)
			job.requireWay(0, 1, c.way, c.reason)
			job.rounds(1)
		})
	}
}

// withoutSharedMemory sets UCX_TLS as many launch scripts do, so that no host memory can be mapped.
func withoutSharedMemory(t *testing.T) func() channels.Transport {
	t.Setenv("UCX_TLS", "cuda_ipc,cuda_copy,tcp")
	return func() channels.Transport { return ucx.Transport{Devices: "lo"} }
}

func TestGPUsShareTheirWindowsThoughUCXCannotMapHostMemory(t *testing.T) {
	b := onSimulatedGPUs(t, withoutSharedMemory(t), sim.Traits{}, sim.Traits{}, sim.Traits{})
	b.devices = append(b.devices, nil)
	c := start(t, b, roomy, 4)
	c.rounds(2)
	require.Equal(t, []uint64{0}, c.requireWay(0, 1, "device").ChannelBytes)
	c.requireWay(1, 0, "device")
	c.requireWay(0, 3, "tcp-staged", "it runs on a CPU")
	c.requireWay(3, 0, "tcp")
	for range 3 {
		c.each(func(r *rank) { require.NoError(r, r.group.Barrier(r.ctx)) })
	}

	// A rank that leaves is missed as any other is, and can come back.
	require.NoError(t, c.ranks[2].mesh.Close())
	l := fanned(c)
	c.members = []int{0, 1, 3}
	c.each(func(r *rank) { r.requireLoss(r.attempt(l), channels.ErrGone, 2) })
	c.admit(2)
	c.rounds(1)
	c.requireWay(2, 0, "device")
}

func TestWithoutHostMemoryInCommonBothImportsMustSucceed(t *testing.T) {
	config := small
	config.Combine = ep.Local
	c := start(t, onSimulatedGPUs(t, withoutSharedMemory(t), sim.Traits{Hidden: true}, sim.Traits{}), config, 2)
	c.requireWay(0, 1, "tcp-staged", "it cannot import this rank's window")
	c.requireWay(1, 0, "tcp-staged", "this rank cannot import its window")
	c.rounds(2)
}
