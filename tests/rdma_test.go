package tests

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// These tests need RDMA ports. scripts/test-rdma runs them in a virtual machine that has two in software.

// rdmaJob is an epbench job of two ranks.
type rdmaJob struct {
	flags  string
	paths  []string
	under  [2]string // for each rank, a command that runs the rest
	lossy  bool      // its path drops the packets of UCX's wire-up, as a wrong GID does on real RoCE
	spread bool      // over both ports
}

func (j rdmaJob) start(t *testing.T) (ranks []*process) {
	t.Helper()
	ports := strings.Split(os.Getenv("EPMESH_TEST_RDMA_PORTS"), ",")
	if len(ports) < 2 {
		t.Skip("this needs two RDMA ports: run make test-rdma")
	}
	common := args("--device cpu --bind none --job test --store", "dir:"+t.TempDir())
	for rank, under := range j.under {
		port, env := ports[0], []string{fmt.Sprint("RANK=", rank), "WORLD_SIZE=2"}
		if j.lossy { // nothing joins the two ports, and with this variable UCX 1.13 drops its packets on either
			port, env = ports[rank], append(env, "UCX_UD_ETH_DGID_CHECK=y")
		}
		if j.spread {
			port = strings.Join(ports, ",")
		}
		command := slices.Concat(args(under, epbench(t)), args(j.flags, j.paths...), common, []string{"--net-devices", port})
		ranks = append(ranks, start(t, command[0], command[1:], env...))
	}
	return ranks
}

// report returns rank 0's, once both ranks have succeeded.
func (j rdmaJob) report(t *testing.T) string {
	t.Helper()
	ranks := j.start(t)
	ranks[1].succeeds()
	return ranks[0].succeeds()
}

// withLockLimit runs a rank as a user would who has that much for ulimit -l.
func withLockLimit(bytes int) string {
	return fmt.Sprintf("prlimit --memlock=%d setpriv --bounding-set -ipc_lock", bytes)
}

func TestRDMASpreadsPutsOverTwoPorts(t *testing.T) {
	job := rdmaJob{flags: "run --json --iters 2 --warmup 0 --tokens 4 --channels 2", under: [2]string{"unshare --ipc", ""}, spread: true}
	r := decode[wayReport](t, job.report(t))
	assert.True(t, r.Verified)
	assert.Regexp(t, `puts are native .*; the channels go from \S+ to its \S+, and from`, r.Peers[0].Reason)
}

func TestRDMAPassesVerify(t *testing.T) {
	job := rdmaJob{flags: "verify --json --transport rma --channels 2 --only ^(slots/hot|tokens/(idle|big)|shape/odd|steps/two)"}
	report := decode[struct{ Passed, Failed int }](t, job.report(t))
	assert.GreaterOrEqual(t, report.Passed, 6)
	assert.Zero(t, report.Failed)
}

const shortRun = "run --json --iters 3 --warmup 1" + small

// The ranks have UCX's own queue lengths here, and little more locked memory than they ask for.
func TestRDMAIsChosenForAPeerWhoseMemoryCannotBeMapped(t *testing.T) {
	under := "env -u UCX_IB_RX_QUEUE_LEN -u UCX_IB_TX_BUFS_GROW " + withLockLimit(132<<20) + " unshare --ipc"
	report := decode[wayReport](t, rdmaJob{flags: shortRun, under: [2]string{under, under}}.report(t))
	assert.True(t, report.Verified)
	require.Len(t, report.Peers, 1)
	assert.Equal(t, "rma", report.Peers[0].Way)
	assert.Contains(t, report.Peers[0].Reason, "puts are native on rc_verbs/")
}

func TestRDMACarriesTransfers(t *testing.T) {
	for _, op := range []string{"write", "read", "sendrecv"} {
		job := rdmaJob{flags: "transfer --json --transport rma --channels 2 --block-size 100,300KiB --batch 3 --iters 2 --warmup 1 --op " + op}
		report := decode[struct {
			Verified bool
			Results  []any
		}](t, job.report(t))
		assert.True(t, report.Verified, op)
		assert.Len(t, report.Results, 2, op)
	}
}

func TestRDMAPlaysAPlanWithAKill(t *testing.T) {
	plan := writeFile(t, "plan.json", []byte("[[0, 1], [-0, 1, 2], [0, 2]]"))
	ranks := rdmaJob{flags: elasticFlags + "--transport rma" + small + " --plan", paths: []string{plan}}.start(t)
	checkPhases(t, ranks[0], phase{Ranks: []int{0, 1}}, phase{Ranks: []int{0, 1, 2}, Failed: []int{0}, lost: true}, phase{Ranks: []int{0, 2}})
	ranks[1].succeeds()
}

func TestRDMAPathThatDropsPacketsIsAnErrorOnEveryRank(t *testing.T) {
	for _, p := range (rdmaJob{flags: "run --transport rma --timeout 10s" + small, lossy: true}).start(t) {
		p.fails(1, "did not connect within 10s", "drops packets", "UCX_IB_GID_INDEX")
	}
}

func TestRDMAPortsWithNoPathBetweenThemDoNotHinderRanksOfOneHost(t *testing.T) {
	report := decode[wayReport](t, rdmaJob{flags: shortRun, lossy: true}.report(t))
	assert.True(t, report.Verified)
	require.Len(t, report.Peers, 1)
	assert.Equal(t, "shm", report.Peers[0].Way)
}

func TestRDMARankThatWaitsForLostPacketsObeysSIGTERM(t *testing.T) {
	ranks := rdmaJob{flags: "run -v --transport rma --timeout 1h" + small, lossy: true}.start(t)
	for _, p := range ranks {
		p.awaitLog("opening channels", 1)
	}
	time.Sleep(time.Second) // for the wire-up to be on its way
	for _, p := range ranks {
		require.NoError(t, p.Process.Signal(syscall.SIGTERM))
		p.fails(1, "stopped")
	}
}

func TestRDMAWithTooLittleLockedMemoryIsAnErrorOnEveryRank(t *testing.T) {
	// The timeout is longer than the test's, so no rank may wait for it.
	const flags, remedy = "run --transport rma --timeout 1h", "ulimit -l unlimited"
	for name, c := range map[string]struct {
		limits [2]int
		layer  string
		words  string
	}{
		"for UCX's queues": {[2]int{64 << 10, 64 << 10}, small, "the limit is 64 KiB"},
		"for its pools":    {[2]int{8 << 20, 8 << 20}, small, "the limit is 8.0 MiB"},
		"on one rank":      {[2]int{1 << 30, 8 << 20}, small, "rank 1 cannot connect"},
		"for the window":   {[2]int{1 << 30, 129 << 20}, " --tokens 64 --hidden 4096 --experts 4 --topk 2", "the limit is 129 MiB"},
	} {
		t.Run(name, func(t *testing.T) {
			for _, p := range (rdmaJob{flags: flags + c.layer, under: [2]string{withLockLimit(c.limits[0]), withLockLimit(c.limits[1])}}).start(t) {
				p.fails(1, c.words, remedy)
			}
		})
	}
}
