package nvtx

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/kernels/cuda/internal/nvtx/nvtxtest"
)

func mark(name string) {
	Push(name)
	Pop()
}

func TestAProfilerSeesNestedRangesByName(t *testing.T) {
	long := strings.Repeat("n", 1000)
	ranges := nvtxtest.Record(t, func() {
		Push("step")
		mark("dispatch and more"[:8])
		mark("combine")
		Pop()
		mark("")
		mark(long)
	})
	assert.Equal(t, []string{"step", "step/dispatch", "step/combine", "", long[:255]}, ranges)
}

func TestARangeStaysOnItsThreadWhileItsGoroutineSleeps(t *testing.T) {
	const goroutines, rounds = 8, 20
	ranges := nvtxtest.Record(t, func() {
		var running sync.WaitGroup
		for g := range goroutines {
			running.Go(func() {
				for range rounds {
					Push(fmt.Sprint(g))
					mark("before")
					time.Sleep(50 * time.Microsecond)
					mark("after")
					Pop()
				}
			})
		}
		running.Wait()
	})
	var want []string
	for i := range goroutines * rounds {
		outer := fmt.Sprint(i % goroutines)
		want = append(want, outer, outer+"/before", outer+"/after")
	}
	assert.ElementsMatch(t, want, ranges)
}

func TestRangesAllocateNothingUnderAProfiler(t *testing.T) {
	const runs = 50
	ranges := nvtxtest.Record(t, func() { assert.Zero(t, testing.AllocsPerRun(runs, func() { mark("step") })) })
	assert.Len(t, ranges, runs+1)
}

func TestWithoutAWorkingLibraryRangesCallNoCAndAllocateNothing(t *testing.T) {
	const entry = "int InitializeInjectionNvtx2(void* tables)"
	for name, c := range map[string]struct{ path, source string }{
		"unset":            {},
		"missing":          {path: "testdata/missing.so"},
		"not a library":    {path: "testdata/abi_check.c"},
		"no entry point":   {source: "int unrelated;"},
		"undefined symbol": {source: "int undefined(void); " + entry + " { return undefined(); }"},
		"declines":         {source: entry + " { return 0; }"},
	} {
		t.Run(name, func(t *testing.T) {
			if c.source != "" {
				c.path = nvtxtest.Compile(t, c.source)
			}
			nvtxtest.Under(t, c.path, func() {
				mark("first")
				before := runtime.NumCgoCall()
				assert.Zero(t, testing.AllocsPerRun(50, func() { mark("step") }))
				assert.Equal(t, before, runtime.NumCgoCall())
			})
		})
	}
}

func TestALibraryMayInstallNoCallbacks(t *testing.T) {
	nvtxtest.Under(t, nvtxtest.Compile(t, "int InitializeInjectionNvtx2(void* tables) { return 1; }"), func() {
		mark("step")
		assert.EqualValues(t, attached, profiler.Load())
	})
}

func TestDeclarationsAndTheRecorderAgreeWithNVIDIAsHeaders(t *testing.T) {
	include := os.Getenv("NVTX_INCLUDE")
	if include == "" {
		t.Skip("set NVTX_INCLUDE to the directory that holds nvtx3/")
	}
	program := filepath.Join(t.TempDir(), "abi_check")
	out, err := exec.CommandContext(t.Context(), "cc", "-Wall", "-Werror", "-isystem", include, "-o", program,
		"testdata/abi_check.c", "-ldl").CombinedOutput()
	require.NoError(t, err, "%s", out)

	recorder := nvtxtest.NewRecorder(t)
	t.Setenv("NVTX_INJECTION64_PATH", recorder.Library)
	require.NoError(t, exec.CommandContext(t.Context(), program).Run())
	assert.Equal(t, []string{"outer", "outer/inner"}, recorder.Ranges(t))
}
