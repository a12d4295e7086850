package transfer

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

func inProcess(ranks int) harness.Setup {
	return harness.Setup{Ranks: ranks, Transport: harness.InProcess, Workers: 1, Channels: 1, Timeout: time.Minute, Device: harness.CPU, Window: "auto"}
}

func smallSpec(op string) Spec {
	return Spec{Op: op, BlockBytes: []int{5, 70000}, Batches: []int{1, 3}, Iters: 3, InFlight: 1, Devices: 1, Memory: "mesh"}
}

var once = Sweep{Workers: []int{1}, Channels: []int{1}, Repeats: 1}

func TestEveryOperationIsTimedAndVerified(t *testing.T) {
	for _, op := range Ops {
		for _, memory := range Memories {
			spec := smallSpec(op)
			if spec.Memory = memory; op != Broadcast {
				spec.InFlight = 2
			}
			report, err := Run(t.Context(), inProcess(4), spec, once, nil)
			require.NoError(t, err, op)
			require.NoError(t, report.Err())
			require.Len(t, report.Results, 4)
			last := report.Results[3]
			assert.Equal(t, []any{70000, 3, true}, []any{last.BlockBytes, last.Batch, last.Verified})
			assert.InEpsilon(t, 70000/last.Latency/1e3, last.GBps, 1e-9)
		}
	}
}

func TestBlocksThatDidNotArriveAreFound(t *testing.T) {
	r, err := harness.Connect(t.Context(), inProcess(1), harness.Enrollment{Store: rendezvous.Memory(), Network: &inproc.Network{}})
	require.NoError(t, err)
	defer r.Close()
	a, err := openArena(r, smallSpec(Write))
	require.NoError(t, err)
	want := pattern{seed: 1}
	require.NoError(t, a.load(size{5, 3}, want, true))
	require.NoError(t, a.load(size{5, 2}, want, false))
	block, err := a.differs(size{5, 3}, want)
	require.NoError(t, err)
	assert.Equal(t, 2, block)
}

func TestBadSpecsAreBadUsage(t *testing.T) {
	for want, change := range map[string]func(*Spec, *harness.Setup){
		"--block-size is 0": func(s *Spec, _ *harness.Setup) { s.BlockBytes[0] = 0 },
		"--batch is -1":     func(s *Spec, _ *harness.Setup) { s.Batches[1] = -1 },
		"--devices is 2":    func(s *Spec, _ *harness.Setup) { s.Devices = 2 },
		"is available":      func(s *Spec, _ *harness.Setup) { s.BlockBytes[0], s.Batches[0] = maxBlock, maxBatch },
		"in pairs":          func(_ *Spec, setup *harness.Setup) { setup.Ranks = 3 },
	} {
		spec, setup := smallSpec(Write), inProcess(2)
		change(&spec, &setup)
		_, err := Run(t.Context(), setup, spec, once, nil)
		assert.ErrorContains(t, err, want)
		assert.True(t, usage.Is(err), want)
	}
}
