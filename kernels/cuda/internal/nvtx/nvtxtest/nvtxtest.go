// Package nvtxtest runs code under a profiler that records its NVTX ranges. It needs a C compiler.
package nvtxtest

import (
	"context"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

//go:embed testdata/recorder.c
var recorderSource string

// childVariable marks the process that runs a body.
const childVariable = "EPMESH_NVTXTEST_CHILD"

// Record runs body under a profiler and returns its ranges, as [Recorder.Ranges] does. The rules of [Under] apply.
func Record(t *testing.T, body func()) []string {
	t.Helper()
	runIfChild(t, body)
	recorder := NewRecorder(t)
	Under(t, recorder.Library, body)
	return recorder.Ranges(t)
}

// Under runs body with the given injection library, or with none if that is empty, and fails t if body fails it.
//
// A process looks for a profiler only once, so body runs in a new one, which repeats the test up to the end of body.
// A test or subtest can therefore have only one body, and it does not see what body stores in variables.
func Under(t *testing.T, library string, body func()) {
	t.Helper()
	runIfChild(t, body)
	self, err := os.Executable()
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	child := exec.CommandContext(ctx, self, "-test.run", pattern, "-test.v")
	child.Env = append(os.Environ(), childVariable+"=1", "NVTX_INJECTION64_PATH="+library)
	out, err := child.CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), finished, "the new process did not run the body to its end")
}

const finished = "nvtxtest: the body has returned"

func runIfChild(t *testing.T, body func()) {
	if os.Getenv(childVariable) != "" {
		body()
		t.Skip(finished)
	}
}

// Compile builds a shared library from C source and returns its path.
func Compile(t *testing.T, source string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "injection.so")
	cc := exec.CommandContext(t.Context(), "cc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", path, "-x", "c", "-")
	cc.Stdin = strings.NewReader(source)
	out, err := cc.CombinedOutput()
	require.NoError(t, err, "%s", out)
	return path
}

// A Recorder is an injection library that records the ranges of every process that loads it.
type Recorder struct {
	Library string // the value for NVTX_INJECTION64_PATH
	record  string
}

// NewRecorder builds a Recorder that lasts until the test ends.
func NewRecorder(t *testing.T) Recorder {
	t.Helper()
	record := filepath.Join(t.TempDir(), "ranges")
	require.NoError(t, os.WriteFile(record, nil, 0o600))
	return Recorder{Compile(t, fmt.Sprintf("#define RECORD %q\n%s", record, recorderSource)), record}
}

// Ranges lists the ranges in the order in which they were opened. One inside another is named "outer/inner".
// It fails t unless each range was closed by the thread that opened it.
func (r Recorder) Ranges(t *testing.T) (ranges []string) {
	t.Helper()
	text, err := os.ReadFile(r.record)
	require.NoError(t, err)
	stacks := map[string][]string{}
	for line := range strings.Lines(string(text)) {
		thread, call, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
		if name, isPush := strings.CutPrefix(call, "push "); isPush {
			stacks[thread] = append(stacks[thread], name)
			ranges = append(ranges, strings.Join(stacks[thread], "/"))
			continue
		}
		require.Equal(t, "pop", call)
		require.NotEmpty(t, stacks[thread], "thread %s closed a range that it had not opened", thread)
		stacks[thread] = stacks[thread][:len(stacks[thread])-1]
	}
	for thread, stack := range stacks {
		require.Empty(t, stack, "thread %s left ranges open", thread)
	}
	return ranges
}
