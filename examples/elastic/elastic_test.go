package main

import (
	"bufio"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	kills = flag.Int("elastic.kills", 8, "how many ranks to kill")
	seed  = flag.Uint64("elastic.seed", 1, "chooses the victims and the moments")
)

// asProgram makes the test binary the example itself.
const asProgram = "EPMESH_ELASTIC_EXAMPLE"

// patience is under the ranks' timeout, so that a kill which only a timeout resolves fails the test.
const ranks, patience = 4, 25 * time.Second

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) == "" {
		os.Exit(m.Run())
	}
	main()
}

type tokenID struct{ prompt, index int }

// job is the processes of one group, and what they have printed.
type job struct {
	t         *testing.T
	flags     []string
	processes map[int]*process

	mu                           sync.Mutex
	bits                         map[tokenID]string // as first emitted
	tokens, rebalances, reloaded int
}

type process struct {
	*exec.Cmd
	ended chan error

	// Under the job's lock.
	round, emitted int    // of its last token, and how many in all
	active         string // the ranks of its last report
}

func newJob(t *testing.T, bits map[tokenID]string, flags ...string) *job {
	j := &job{t: t, bits: bits, flags: append(flags, "--dir", t.TempDir(), "--ranks", strconv.Itoa(ranks)), processes: map[int]*process{}}
	t.Cleanup(func() {
		for rank := range j.processes {
			_ = j.end(rank, syscall.SIGKILL) // only after a failure
		}
	})
	for rank := range ranks {
		j.start(rank)
	}
	return j
}

func (j *job) start(rank int) {
	p := &process{Cmd: exec.Command(os.Args[0], append(j.flags, "--rank", strconv.Itoa(rank))...), ended: make(chan error, 1)}
	p.Env, p.SysProcAttr = append(os.Environ(), asProgram+"=1"), &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	output, err := p.StdoutPipe()
	require.NoError(j.t, err)
	p.Stderr = p.Stdout
	require.NoError(j.t, p.Start())
	j.processes[rank] = p
	go func() {
		for lines := bufio.NewScanner(output); lines.Scan(); {
			j.read(rank, p, lines.Text())
		}
		p.ended <- p.Wait()
	}()
}

func (j *job) read(rank int, p *process, line string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	var id tokenID
	var round, moved, reloaded int
	var bits string
	if _, err := fmt.Sscanf(line, "round %d: prompt %d token %d is %s", &round, &id.prompt, &id.index, &bits); err == nil {
		if j.bits[id] == "" {
			j.bits[id] = bits
		}
		if j.bits[id] != bits {
			j.t.Errorf("rank %d, %s, but in a healthy run it is %s", rank, line, j.bits[id])
		}
		// A process emits every round from its first, and none twice.
		if due := p.round + 1 - min(1, p.emitted%(2*batchRows)); p.emitted > 0 && round != due {
			j.t.Errorf("rank %d, %s, but round %d was due", rank, line, due)
		}
		p.round, p.emitted, j.tokens = round, p.emitted+1, j.tokens+1
		return
	}
	head, tail, _ := strings.Cut(line, "], ")
	if _, err := fmt.Sscanf(tail, "%d experts moved, %d reloaded", &moved, &reloaded); err != nil {
		j.t.Logf("rank %d: %s", rank, line)
		return
	}
	_, active, _ := strings.Cut(head, "[")
	if rank == 0 && active == p.active && reloaded == 0 {
		j.rebalances++
	}
	p.active, j.reloaded = active, j.reloaded+reloaded
}

// end sends a signal, which may be 0, and returns how the process exits.
func (j *job) end(rank int, signal syscall.Signal) error {
	p := j.processes[rank]
	_ = p.Process.Signal(signal) // it may have exited
	select {
	case err := <-p.ended:
		delete(j.processes, rank)
		return err
	case <-time.After(patience):
		return fmt.Errorf("rank %d has not exited", rank)
	}
}

func (j *job) kill(rank int) {
	require.ErrorContains(j.t, j.end(rank, syscall.SIGKILL), "killed", "rank %d had exited by itself", rank)
}

// awaitTokens returns when each of the ranks has emitted more.
func (j *job) awaitTokens(ranks ...int) {
	emitted := func(rank int) int {
		j.mu.Lock()
		defer j.mu.Unlock()
		return j.processes[rank].emitted
	}
	for _, rank := range ranks {
		before := emitted(rank)
		require.Eventually(j.t, func() bool { return emitted(rank) > before }, patience, time.Millisecond, "rank %d emits nothing", rank)
	}
}

// healthyBits returns every token of every prompt, from a job that nothing disturbs and that ends by itself.
func healthyBits(t *testing.T) map[tokenID]string {
	const rounds = requestLength * prompts / (2 * batchRows)
	j := newJob(t, map[tokenID]string{}, "--rounds", strconv.Itoa(rounds))
	for rank := range ranks {
		require.NoError(t, j.end(rank, 0))
	}
	require.Equal(t, ranks*rounds*2*batchRows, j.tokens)
	distinct := map[string]bool{}
	for _, bits := range j.bits {
		distinct[bits] = true
	}
	require.Len(t, distinct, prompts*requestLength)
	return j.bits
}

// A kill comes while all ranks serve, while the others recover from the last, or while its victim comes back.
// At most two ranks are away at once.
func TestEveryTokenHasAHealthyRunsBitsWhateverIsKilledWhen(t *testing.T) {
	j, random := newJob(t, healthyBits(t)), rand.New(rand.NewPCG(*seed, 0))
	pause := func(most time.Duration) { time.Sleep(time.Duration(random.Int64N(int64(most)))) }
	j.awaitTokens(0, 1, 2, 3)
	comeback, killed := 200*time.Millisecond, 0
	for killed < *kills {
		order := random.Perm(ranks)
		away := order[:1]
		pause(100 * time.Millisecond)
		j.kill(order[0])
		switch kind := random.IntN(4); {
		case killed+1 == *kills || kind == 0:
		case kind == 1:
			pause(20 * time.Millisecond)
			j.kill(order[1])
			away, killed = order[:2], killed+1
		default:
			j.start(order[0])
			pause(comeback)
			j.kill(order[kind-2]) // the joiner or a member
			if killed++; kind == 3 {
				away = order[1:2]
			}
		}
		if killed++; random.IntN(2) == 0 {
			j.awaitTokens(slices.DeleteFunc(slices.Clone(order), func(rank int) bool { return slices.Contains(away, rank) })...)
		}
		began := time.Now()
		for _, rank := range away {
			j.start(rank)
		}
		j.awaitTokens(away...)
		comeback = time.Since(began)
		j.awaitTokens(order...)
	}
	for rank := range ranks {
		assert.NoError(t, j.end(rank, syscall.SIGTERM))
	}
	t.Logf("%d kills, %d tokens checked, %d rebalances that moved experts", killed, j.tokens, j.rebalances)
	assert.Positive(t, j.rebalances)
	assert.Positive(t, j.reloaded)
}
