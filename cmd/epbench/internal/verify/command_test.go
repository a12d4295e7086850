package verify

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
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
		assert.Equal(t, len(all)+len(killCases(2)), report.Passed)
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

	t.Run("kills a rank and takes the user's layer with a store, and again in the same one", func(t *testing.T) {
		store, junit := t.TempDir(), filepath.Join(t.TempDir(), "junit.xml")
		for _, only := range []string{"^(kill|layer)/", "kill/mid-dispatch$|layer/decode"} {
			args := []string{"--only", only, "--model", "mixtral-8x7b", "--hidden", "64", "--tokens", "2000", "--json", "--junit", junit}
			other := rankOfTwo(t, "1", store, args...)
			require.NoError(t, other.Start())
			out, err := rankOfTwo(t, "0", store, args...).Output()
			require.NoError(t, errors.Join(other.Wait(), err))
			var report Report
			require.NoError(t, json.Unmarshal(out, &report))
			assert.Equal(t, "kill/mid-dispatch", report.Cases[0].Name)
			assert.Equal(t, len(report.Cases), report.Passed)
			require.NotNil(t, report.Layer)
			assert.Equal(t, []int{2000, 512, 64, 8, 2},
				[]int{report.Layer.Tokens, report.Layer.ChunkTokens, report.Layer.Hidden, report.Layer.Experts, report.Layer.TopK})
			assert.Contains(t, read(t, junit), `<property name="model" value="mixtral-8x7b">`)
			assert.NotRegexp(t, `<property name="[^"]* `, read(t, junit), "a property's name is one word")
			assert.Contains(t, read(t, junit), `<testcase name="layer/decode"`)
			left, err := filepath.Glob(filepath.Join(store, "*", "*rank*"))
			require.NoError(t, err)
			assert.Empty(t, left)
		}
	})

	t.Run("refuses a layer before any case runs", func(t *testing.T) {
		for flags, want := range map[string]string{
			"--tokens 65537":         "at most 65536",
			"--tokens 0":             "--tokens is 0",
			"--model nothing":        "neither a file",
			"--experts 4 --topk 5":   "4",
			"--layout per-token":     "needs --combine local",
			"--tokens 5 --only ^ids": "let it match layer/",
			"--tokens 65536 --hidden 65536 --topk 64 --chunk-tokens 0": "of host memory",
		} {
			out, err := command(t, strings.Fields("--device cpu "+flags)...).CombinedOutput()
			assert.EqualError(t, err, "exit status 2", flags)
			assert.Contains(t, string(out), want, flags)
		}
	})

	t.Run("fails and writes JUnit if a rank never arrives", func(t *testing.T) {
		junit := filepath.Join(t.TempDir(), "junit.xml")
		assert.EqualError(t, rankOfTwo(t, "0", t.TempDir(), "--timeout", "200ms", "--junit", junit).Run(), "exit status 1")
		assert.Regexp(t, `<error message="[^"]*rank 1`, read(t, junit))
	})
}
