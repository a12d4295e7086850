package tests

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestGPUPhasedRun(t *testing.T) {
	program, device := gpu(t)
	runPhased(t, program, device)
}

func TestPhasedRunOnTheSimulator(t *testing.T) { runPhased(t, epbenchSim(t), "cuda-sim") }

func runPhased(t *testing.T, program, device string) {
	for _, flags := range []string{
		"--ranks 3 --uneven --copy-out --combine local",
		"--ranks 5 --graph --layout batched",
		"--ranks 3 --graph --uneven --copy-out --window host",
		"--ranks 1 --graph",
	} {
		t.Run(flags, func(t *testing.T) {
			t.Parallel()
			p := start(t, program, args("run --phased --json --iters 3 --warmup 1 --device "+device+" "+flags+small))
			r := decode[runReport](t, p.succeeds())
			r.check(t)
			assert.True(t, r.Phased)
			assert.Equal(t, "inproc", r.Transport)
			assert.Contains(t, p.stderr.String(), "nothing of NVLink")
			require.Len(t, r.Kernels, 4)
			assert.InDelta(t, r.Dispatch.Mean, r.Kernels["dispatch_send"].Mean+r.Kernels["dispatch_receive"].Mean, 1e-6)
			assert.InDelta(t, r.Combine.Mean, r.Kernels["combine_send"].Mean+r.Kernels["combine_receive"].Mean, 1e-6)
			assert.Equal(t, device == "cuda-sim", r.Cost != nil)
		})
	}
}

func TestPhasedRunPrintsEachKernel(t *testing.T) {
	t.Parallel()
	assert.Regexp(t, `(?s)caller's buffer.*phased.*µs a rank.*dispatch_send +\d.*dispatch_receive +\d.*combine_send +\d.*combine_receive +\d.*launches \d`,
		start(t, epbenchSim(t), args("run --device cuda-sim --phased --copy-out --iters 1"+small)).succeeds())
}

func TestPhasedRunStopsAtOnceWhenInterrupted(t *testing.T) {
	t.Parallel()
	p := start(t, epbenchSim(t), args("run --device cuda-sim --phased --ranks 3 --iters 1000000 --verbose"+small))
	p.awaitLog("timing rounds", 3)
	require.NoError(t, p.Process.Signal(syscall.SIGINT))
	p.fails(1, "stopped")
}

func TestPhasedSweepNeedsNoTransport(t *testing.T) {
	t.Parallel()
	report := decode[sweepReport](t, start(t, epbenchSim(t), args("sweep --json --device cuda-sim --phased --copy-out --repeats 2 --iters 1"+small)).succeeds())
	require.Len(t, report.Results, 1)
	m := report.Results[0]
	assert.Equal(t, []any{true, true, true, "inproc"}, []any{m.Verified, m.Phased, m.CopyOut, m.Transport})
}
