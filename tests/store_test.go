package tests

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/etcdtest"
)

const (
	endless = "run --verbose --iters 3000000" + small
	timing  = "timing rounds" // what a verbose rank logs when it starts on them
)

func TestSurvivorsNameTheRankThatFailed(t *testing.T) {
	const timeout, slack = 2 * time.Second, 5 * time.Second // for closing, on a busy machine
	for i, transport := range transports {
		for j, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP, syscall.SIGTERM} {
			t.Run(transport+" "+signal.String(), func(t *testing.T) {
				t.Parallel()
				ranks := startRanks(t, 3, func(int) []string {
					return args(fmt.Sprint(endless, " --transport ", transport, " --timeout ", timeout))
				})
				for _, p := range ranks {
					p.awaitLog(timing, 1)
				}
				victim := (i + j) % len(ranks)
				require.NoError(t, ranks[victim].Process.Signal(signal))
				signalled := time.Now()
				for rank, p := range ranks {
					if rank != victim {
						p.fails(1, fmt.Sprintf("rank %d ", victim))
					}
				}
				assert.Less(t, time.Since(signalled), timeout+slack)

				if signal == syscall.SIGSTOP {
					require.NoError(t, ranks[victim].Process.Signal(syscall.SIGCONT))
					ranks[victim].fails(1)
				}
			})
		}
	}
}

func TestARankThatNeverArrivesIsNamed(t *testing.T) {
	t.Parallel()
	start(t, epbench(t), args("run --device cpu --timeout 300ms --net-devices lo"+small+" --store", "dir:"+t.TempDir()),
		"RANK=0", "WORLD_SIZE=2").fails(1, "rank 1 ", "300ms")
}

func TestRanksThatDisagreeAreRefusedByName(t *testing.T) {
	for flags, words := range map[string][]string{
		"--iters 7":        {"--iters", "7", "200"},
		"--seed 5":         {"--seed", "5", "1"},
		"--hidden 256":     {"--hidden", "256", "192"},
		"--routing skewed": {"--routing"},
		"--channels 2":     {"hannels", "2", "1"},
	} {
		t.Run(flags, func(t *testing.T) {
			t.Parallel()
			for _, p := range startRanks(t, 3, func(rank int) []string { return args("run" + small + " " + []string{"", "", flags}[rank]) }) {
				p.fails(2, words...)
			}
		})
	}
}

func TestRanksNeedTheSameSecret(t *testing.T) {
	t.Parallel()
	arguments := args("run --device cpu --timeout 3s --net-devices lo"+small+" --store", "dir:"+t.TempDir())
	first := start(t, epbench(t), arguments, "RANK=0", "WORLD_SIZE=2", "EPMESH_SECRET=one")
	second := start(t, epbench(t), arguments, "RANK=1", "WORLD_SIZE=2", "EPMESH_SECRET=another")
	assert.NotZero(t, first.status())
	assert.NotZero(t, second.status())
	assert.Contains(t, first.stderr.String(), "Secret")
	assert.Contains(t, second.stderr.String(), "Secret")
}

// Two ranks get traces that differ in one row, past what they compare on connecting. So one sends a token
// to an expert that the other does not expect it at, as faulty kernels might.
func TestAWrongRoundFailsEveryRank(t *testing.T) {
	t.Parallel()
	const rows = 1000
	honest := writeFile(t, "honest.jsonl", traceOf(rows, func(row int) int { return row % 4 }))
	altered := writeFile(t, "altered.jsonl", traceOf(rows, func(row int) int {
		if row == rows-1 {
			return (row + 2) % 4
		}
		return row % 4
	}))

	ranks := startRanks(t, 2, func(rank int) []string {
		return args(fmt.Sprint("run --json --iters 2 --hidden 16 --experts 4 --tokens ", rows, " --routing"), []string{honest, altered}[rank])
	})
	for _, p := range ranks {
		assert.Equal(t, 1, p.status())
		assert.Regexp(t, `wrong result: rank 0, expert \d: received \d+ rows`, p.stderr.String())
	}
	assert.False(t, decode[runReport](t, ranks[0].stdout.String()).Verified)
}

func TestRanksMeetInEtcd(t *testing.T) {
	t.Parallel()
	store := "etcd://" + etcdtest.Start(t, etcdtest.Options{}).Address
	var ranks []*process
	for rank := range 2 {
		ranks = append(ranks, start(t, epbench(t), args("run --json --device cpu --transport tcp --net-devices lo"+small+" --store", store),
			fmt.Sprint("SLURM_PROCID=", rank), "SLURM_NTASKS=2", "EPMESH_SECRET=shared"))
	}
	decode[runReport](t, ranks[0].succeeds()).check(t)
	assert.Empty(t, ranks[1].succeeds())
}

func TestMpirunNumbersTheRanks(t *testing.T) {
	t.Parallel()
	if version, _ := exec.Command("mpirun", "--version").Output(); !slices.Contains(args(string(version)), "(Open") {
		t.Skip("Open MPI's mpirun is not installed")
	}
	store := t.TempDir()
	mpirun := args("--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -n 3", epbench(t))
	p := start(t, "mpirun", append(mpirun, args("run --json --device cpu --net-devices lo"+small+" --store", "dir:"+store)...))
	report := decode[runReport](t, p.succeeds())
	report.check(t)
	assert.Equal(t, 3, report.Ranks)
	records, err := filepath.Glob(filepath.Join(store, "*", "*"))
	require.NoError(t, err)
	assert.Empty(t, records)
}
