package tests

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// gpu returns the program and the device for the GPU suites, or skips the test.
func gpu(t *testing.T) (program, device string) {
	t.Helper()
	if os.Getenv("EPBENCH_GPU") == "cuda-sim" {
		return epbenchSim(t), "cuda-sim"
	}
	if why := whyNoGPU(t); why != "" {
		t.Skip("no GPU: ", why)
	}
	return epbench(t), "cuda"
}

func whyNoGPU(t *testing.T) string {
	t.Helper()
	return decode[struct{ CUDA struct{ Error string } }](t, start(t, epbench(t), args("info --json")).succeeds()).CUDA.Error
}

func TestGPUConformance(t *testing.T) {
	program, device := gpu(t)
	for i, ranks := range []int{1, 2, 4} {
		t.Run(fmt.Sprint("ranks=", ranks), func(t *testing.T) {
			for j, c := range conformanceCases(t) {
				c.replay(t, program, ranks, "--device "+device+" "+replayPaths[(i+j)%len(replayPaths)]+" "+formats[(i+j)%len(formats)])
				if (i+j)%2 == 0 {
					c.replay(t, program, ranks, "--device "+device+" "+prefillOnGPU(i+j/2))
				}
			}
		})
	}
}

func TestGPURun(t *testing.T) {
	program, device := gpu(t)
	runOnEveryGPUPath(t, program, device)
}

func TestRunOnTheSimulator(t *testing.T) { runOnEveryGPUPath(t, epbenchSim(t), "cuda-sim") }

func runOnEveryGPUPath(t *testing.T, program, device string) {
	streamed := []string{gpuPaths[0] + chunks + fp8Combine, gpuPaths[1] + chunks + perToken, gpuPaths[5] + chunks + " --layout batched"}
	for i, path := range slices.Concat(gpuPaths, streamed) {
		flags := path + []string{"", " --uneven"}[i%2]
		t.Run(flags, func(t *testing.T) {
			t.Parallel()
			p := start(t, program, args("run --json --iters 3 --warmup 1 --device "+device+" "+flags+small))
			report := decode[runReport](t, p.succeeds())
			report.check(t)
			assert.Equal(t, device, report.Device)
			assert.Contains(t, path, "--window "+report.Window)
			assert.Equal(t, strings.Contains(path, "--graph"), report.Halves == "separate eager rounds")
			require.NotNil(t, report.Copy)
			assert.Positive(t, report.Copy.Share)
			assert.Equal(t, device == "cuda-sim", strings.Contains(report.Clock, "simulator"))
			assert.Equal(t, device == "cuda-sim", strings.Contains(p.stderr.String(), "say nothing of a GPU"))
		})
	}
}

func TestDefaultDeviceIsAGPUIfThereIsOne(t *testing.T) {
	t.Parallel()
	report := decode[runReport](t, start(t, epbench(t), args("run --json --ranks 1 --iters 2"+small)).succeeds())
	if whyNoGPU(t) == "" {
		assert.Equal(t, "cuda", report.Device)
		return
	}
	assert.Equal(t, "cpu", report.Device)
	start(t, epbench(t), args("run --device cuda")).fails(1, "--device cuda", "no CUDA")
}
