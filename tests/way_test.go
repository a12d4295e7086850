package tests

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

type wayReport struct {
	Verified bool
	Notes    []string
	Peers    []struct{ Way, Reason string }
}

const oneSimulatedRound = "run --json --device cuda-sim --iters 1" + small

func TestNotesGiveEachWayOnceWithItsReason(t *testing.T) {
	t.Parallel()
	r := decode[wayReport](t, start(t, epbench(t), args("run --json --device cpu --ranks 3 --iters 1 --transport tcp --ways shm,tcp"+small)).succeeds())
	assert.Equal(t, "transport tcp was asked for", r.Peers[1].Reason)
	assert.Contains(t, r.Notes, "the way from rank 0 to rank 1 (and in 5 other pairs) is tcp: transport tcp was asked for")
}

func TestADemandedWayThatCannotBeHadEndsTheRun(t *testing.T) {
	t.Parallel()
	start(t, epbenchSim(t), args(oneSimulatedRound+" --ways device"), "EPMESH_SIM_ISLAND=1").
		fails(2, "accepts only the way device", "would be shm-staged", "CUDA_ERROR_INVALID_DEVICE", "see all GPUs")
	start(t, epbench(t), args("run --device cpu --ways nvlink")).fails(2, `"nvlink" is no way`)
}

func TestProcessesShareDeviceWindowsWithoutUCXsSharedMemory(t *testing.T) {
	for name, env := range map[string][]string{
		"file descriptor": {"EPMESH_SIM_FABRIC=0"},
		"fabric handle":   {"EPMESH_SIM_FABRIC=1", "EPMESH_SIM_ISLAND=1"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := decode[wayReport](t, start(t, epbenchSim(t), args(oneSimulatedRound), append(env, "UCX_TLS=cuda_ipc,cuda_copy,tcp")...).succeeds())
			assert.True(t, r.Verified)
			assert.Equal(t, "device", r.Peers[0].Way)
			assert.Contains(t, r.Peers[0].Reason, name)
		})
	}
}
