package verify

import (
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// program returns the epbench with the simulator that make test names, or else builds one.
func program(t *testing.T) string {
	if path := os.Getenv("EPBENCH_SIM"); path != "" {
		return path
	}
	path := filepath.Join(t.TempDir(), "epbench")
	said, err := exec.Command("go", "build", "-tags", "cudasim", "-o", path, "github.com/epmesh/epmesh/cmd/epbench").CombinedOutput()
	require.NoError(t, err, "%s", said)
	return path
}

func TestCommand(t *testing.T) {
	epbench := program(t)
	command := func(t *testing.T, args ...string) *exec.Cmd {
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
		t.Cleanup(cancel)
		return exec.CommandContext(ctx, epbench, append([]string{"verify"}, args...)...)
	}
	rankOfTwo := func(t *testing.T, rank, store string, args ...string) *exec.Cmd {
		c := command(t, append(args, "--device", "cpu", "--store", "dir:"+store, "--transport", "tcp", "--net-devices", "lo")...)
		c.Env = append(os.Environ(), "RANK="+rank, "WORLD_SIZE=2")
		return c
	}
	read := func(t *testing.T, path string) string {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		return string(text)
	}

	t.Run("passes on the simulator", func(t *testing.T) {
		out, err := command(t, "--device", "cuda-sim", "--json").Output()
		require.NoError(t, err, "%s", out)
		var report Report
		require.NoError(t, json.Unmarshal(out, &report))
		all, err := matrix(2, true)
		require.NoError(t, err)
		assert.True(t, report.Verified)
		assert.Equal(t, "cuda-sim", report.Device)
		assert.Equal(t, len(all), report.Passed)
	})

	t.Run("passes with a store, and rank 0 reports", func(t *testing.T) {
		store, junit := t.TempDir(), filepath.Join(t.TempDir(), "junit.xml")
		args := []string{"--only", "^(replicas|refused)/", "--junit", junit}
		other := rankOfTwo(t, "1", store, args...)
		require.NoError(t, other.Start())
		out, err := rankOfTwo(t, "0", store, args...).CombinedOutput()
		require.NoError(t, other.Wait())
		require.NoError(t, err, "%s", out)
		assert.Contains(t, string(out), "4 passed, 0 failed")
		assert.Contains(t, read(t, junit), `tests="4" failures="0" errors="0"`)
	})

	t.Run("fails and writes JUnit if a rank never arrives", func(t *testing.T) {
		junit := filepath.Join(t.TempDir(), "junit.xml")
		assert.EqualError(t, rankOfTwo(t, "0", t.TempDir(), "--timeout", "200ms", "--junit", junit).Run(), "exit status 1")
		assert.Regexp(t, `<error message="[^"]*rank 1`, read(t, junit))
	})
}
