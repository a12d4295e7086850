package tests

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// testTimeout bounds every process and every wait.
const testTimeout = 2 * time.Minute

// transports lists those between processes.
var transports = []string{"shm", "tcp", "rma"}

// small is a layer whose rounds take microseconds.
const small = " --tokens 6 --hidden 192 --experts 12 --topk 3"

// args splits flags at spaces, and adds paths as they are.
func args(flags string, paths ...string) []string { return append(strings.Fields(flags), paths...) }

type output struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.Write(p)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.String()
}

// process is a program that a test has started, with a temporary directory of its own. It ends with the test.
type process struct {
	*exec.Cmd
	t              *testing.T
	tmp            string
	stdout, stderr output
	ended          chan struct{}
}

func prepare(t *testing.T, program string, arguments []string, env ...string) *process {
	ctx, cancel := context.WithTimeout(context.Background(), testTimeout)
	t.Cleanup(cancel)
	p := &process{Cmd: exec.CommandContext(ctx, program, arguments...), t: t, tmp: t.TempDir(), ended: make(chan struct{})}
	inherited := slices.DeleteFunc(os.Environ(), func(v string) bool { // from a launcher that runs the tests
		return slices.ContainsFunc([]string{"RANK=", "WORLD_SIZE=", "LOCAL_", "OMPI_", "PMI_", "SLURM_", "JOB_COMPLETION_"},
			func(prefix string) bool { return strings.HasPrefix(v, prefix) })
	})
	p.Env = slices.Concat(inherited, []string{"TMPDIR=" + p.tmp}, env)
	p.Stdout, p.Stderr, p.WaitDelay = &p.stdout, &p.stderr, 10*time.Second
	return p
}

func (p *process) start() *process {
	p.t.Helper()
	require.NoError(p.t, p.Start())
	go func() {
		defer close(p.ended)
		_ = p.Wait() // status tells
	}()
	p.t.Cleanup(func() {
		_ = p.Process.Kill() // it has usually ended
		<-p.ended
	})
	return p
}

func start(t *testing.T, program string, arguments []string, env ...string) *process {
	t.Helper()
	return prepare(t, program, arguments, env...).start()
}

// status waits for the process, and returns its exit status.
func (p *process) status() int {
	<-p.ended
	return p.ProcessState.ExitCode()
}

// succeeds waits for exit status 0, and returns the standard output.
func (p *process) succeeds() string {
	p.t.Helper()
	require.Zero(p.t, p.status(), "%v\n%s", p.Args, &p.stderr)
	return p.stdout.String()
}

// fails waits for the status, with no result and with one message that has all the words.
func (p *process) fails(status int, words ...string) {
	p.t.Helper()
	require.Equal(p.t, status, p.status(), "%v\n%s", p.Args, &p.stderr)
	assert.Empty(p.t, p.stdout.String())
	var messages []string
	for line := range strings.Lines(p.stderr.String()) {
		if !strings.HasPrefix(line, "time=") { // the log
			messages = append(messages, line)
		}
	}
	require.Len(p.t, messages, 1)
	for _, word := range words {
		assert.Contains(p.t, messages[0], word)
	}
}

// awaitLog waits until the standard error has the text so many times.
func (p *process) awaitLog(text string, times int) {
	p.t.Helper()
	for deadline := time.After(testTimeout / 4); strings.Count(p.stderr.String(), text) < times; {
		select {
		case <-deadline:
			require.FailNow(p.t, "never logged "+text, "%v\n%s", p.Args, &p.stderr)
		case <-p.ended:
			require.FailNow(p.t, "ended early", "%v\n%s", p.Args, &p.stderr)
		case <-time.After(5 * time.Millisecond):
		}
	}
}

// decode requires text to be exactly one JSON value.
func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(text), &value), text)
	return value
}

// startRanks starts the ranks of one job on a directory store, each with the arguments that it is given.
func startRanks(t *testing.T, ranks int, arguments func(rank int) []string) []*process {
	t.Helper()
	store := "dir:" + t.TempDir()
	var started []*process
	for rank := range ranks {
		started = append(started, start(t, epbench(t), append(arguments(rank), args("--device cpu --net-devices lo --job test --store", store)...),
			fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", ranks)))
	}
	return started
}

func writeFile(t *testing.T, name string, data []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, data, 0o600))
	return path
}
