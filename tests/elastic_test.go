package tests

import (
	"fmt"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type phase struct {
	Ranks, Failed []int
	lost          bool // whether its last step loses slots
}

const elasticFlags = "elastic --json --iters 4 "

// playPlan runs a plan, checks that each phase went as expected, and returns the experts that each moved.
func playPlan(t *testing.T, program, flags, plan string, want ...phase) []int {
	t.Helper()
	return checkPhases(t, start(t, program, args(elasticFlags+flags+small+" --plan", plan)), want...)
}

func checkPhases(t *testing.T, p *process, want ...phase) (moved []int) {
	t.Helper()
	const iters = 4
	report := decode[struct {
		Verified bool
		Phases   []struct {
			phase
			Steps, Repeated int
			StallMS         float64 `json:"stall_ms"`
			LostSlots       int     `json:"lost_slots"`
			Moved           int     `json:"moved_experts"`
		}
	}](t, p.succeeds())
	assert.True(t, report.Verified)
	require.Len(t, report.Phases, len(want))
	for i, got := range report.Phases {
		got.lost, want[i].Failed = got.LostSlots > 0, append([]int{}, want[i].Failed...)
		assert.Equal(t, want[i], got.phase, "phase %d", i)
		assert.GreaterOrEqual(t, got.Steps, iters, "phase %d", i)
		assert.Equal(t, len(got.Failed) > 0, got.Repeated > 0, "phase %d repeated %d steps", i, got.Repeated)
		assert.Positive(t, got.StallMS, "phase %d", i)
		moved = append(moved, got.Moved)
	}
	left, err := os.ReadDir(p.tmp)
	require.NoError(t, err)
	assert.Empty(t, left)
	return moved
}

// playExample grows past a gap, kills rank 0, and then takes it back while draining two others.
func playExample(t *testing.T, program, flags string, losesSlots bool) {
	t.Helper()
	playPlan(t, program, flags, "testdata/plan.json",
		phase{Ranks: []int{0, 1, 2}},
		phase{Ranks: []int{0, 1, 2, 3, 5}},
		phase{Ranks: []int{0, 1, 2, 3, 5}, Failed: []int{0}, lost: losesSlots},
		phase{Ranks: []int{0, 2, 5}})
}

func TestAKilledRanksSlotsAreLostAndNoOthers(t *testing.T) {
	t.Parallel()
	for _, flags := range []string{
		"--transport shm", "--transport tcp --combine local", "--transport rma --layout batched", "--transport inproc",
		"--transport shm --threads 2" + perToken + fp8Combine,
	} {
		t.Run(flags, func(t *testing.T) { playExample(t, epbench(t), "--device cpu "+flags, true) })
	}
}

func TestReplicasHideAKill(t *testing.T) {
	t.Parallel()
	for _, flags := range []string{"--transport tcp --workers 2 --uneven", "--transport shm --combine local --dtype bf16"} {
		t.Run(flags, func(t *testing.T) { playExample(t, epbench(t), "--device cpu --replicas 2 "+flags, false) })
	}
}

func TestAPlanMayKillAllButOneRankAndReplaceThemAll(t *testing.T) {
	t.Parallel()
	playPlan(t, epbench(t), "--device cpu", writeFile(t, "plan.json", []byte("[[-0, 1, -2], [0, 3], [4]]")),
		phase{Ranks: []int{0, 1, 2}, Failed: []int{0, 2}, lost: true}, phase{Ranks: []int{0, 3}}, phase{Ranks: []int{4}})
}

func TestAPlanMovesOnlyWhatAChangeOfRanksRequires(t *testing.T) {
	t.Parallel()
	plan := writeFile(t, "plan.json", []byte("[[0, 1, 2], [0, 1, 2, 3], [0, -1, 2, 3], [0, 2, 3], [0, 2, 3], [0, 3]]"))
	for replicas := 1; replicas <= 2; replicas++ {
		p := start(t, epbench(t), args(fmt.Sprint(elasticFlags, "--device cpu --tokens 8 --hidden 64 --experts 24 --replicas ", replicas, " --plan"), plan))
		moved := checkPhases(t, p,
			phase{Ranks: []int{0, 1, 2}}, phase{Ranks: []int{0, 1, 2, 3}}, phase{Ranks: []int{0, 1, 2, 3}, Failed: []int{1}, lost: replicas == 1},
			phase{Ranks: []int{0, 2, 3}}, phase{Ranks: []int{0, 2, 3}}, phase{Ranks: []int{0, 3}})
		assert.Equal(t, []int{24 * replicas, 6 * replicas, 0, 6 * replicas, 0}, moved[:5])
		// The rank that leaves had its 6 for each replica, and a part of the killed rank's.
		assert.InDelta(t, 8*replicas, moved[5], float64(2*replicas))
	}
}

func TestAgentsThatShareAStorePlayOnePlan(t *testing.T) {
	t.Parallel()
	agents := startRanks(t, 2, func(int) []string { return args(elasticFlags+small+" --plan", "testdata/plan.json") })
	checkPhases(t, agents[0], phase{Ranks: []int{0, 1, 2}}, phase{Ranks: []int{0, 1, 2, 3, 5}},
		phase{Ranks: []int{0, 1, 2, 3, 5}, Failed: []int{0}, lost: true}, phase{Ranks: []int{0, 2, 5}})
	assert.Empty(t, agents[1].succeeds())

	plan := writeFile(t, "plan.json", []byte("[[0, -1, 2], [0, 1]]"))
	agents = startRanks(t, 3, func(int) []string { return args(elasticFlags+small+" --plan", plan) })
	checkPhases(t, agents[0], phase{Ranks: []int{0, 1, 2}, Failed: []int{1}, lost: true}, phase{Ranks: []int{0, 1}})

	for _, p := range startRanks(t, 2, func(agent int) []string {
		return args(elasticFlags+small+" --plan", []string{plan, "testdata/plan.json"}[agent])
	}) {
		p.fails(2, "--plan")
	}
}

func TestTheLossOfAnAgentEndsThePlan(t *testing.T) {
	t.Parallel()
	for victim, signal := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGKILL} {
		agents := startRanks(t, 2, func(int) []string {
			return args("elastic --verbose --timeout 2s --iters 3000000"+small+" --plan", "testdata/plan.json")
		})
		agents[1].awaitLog("connected", 3) // to the other agent, and its rank to two more
		require.NoError(t, agents[victim].Process.Signal(signal))
		agents[1-victim].fails(1)
		_ = agents[victim].Process.Signal(syscall.SIGCONT) // so that it can end
	}
}

func TestAKillOnTheSimulator(t *testing.T) {
	t.Parallel()
	killOnAGPU(t, epbenchSim(t), "cuda-sim")
}

func TestGPUKill(t *testing.T) {
	program, device := gpu(t)
	killOnAGPU(t, program, device)
}

func killOnAGPU(t *testing.T, program, device string) {
	plan := writeFile(t, "plan.json", []byte("[[0, -1, 2], [0, 1]]"))
	for flags, lost := range map[string]bool{"--transport shm --graph": true, "--transport tcp --replicas 2": false} {
		t.Run(flags, func(t *testing.T) {
			playPlan(t, program, "--device "+device+" "+flags, plan,
				phase{Ranks: []int{0, 1, 2}, Failed: []int{1}, lost: lost}, phase{Ranks: []int{0, 1}})
		})
	}
}

func TestElasticRefusesBadPlansAndFlags(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		plan, flags string
		words       []string
	}{
		{"[[0, 1], [0, 1, 1]]", "", []string{"phase 1", "rank 1 is listed twice"}},
		{"[[0], [0, 1], [-0, -1]]", "", []string{"phase 2", "not killed"}},
		{"[[0], [0, 1", "", []string{"phase 1"}},
		{"[[0]]", "--replicas 0", []string{"--replicas is 0"}},
		{"[[0]]", "--iters 0", []string{"--iters is 0"}},
		{"[[0]]", "--ranks 2", []string{"leave out --ranks"}},
		{"[[0]]", "--graph", []string{"--graph is for a GPU"}},
		{"[[0, 1023]]", "--tokens 8192", []string{"rank 1023", "fewer tokens"}},
	} {
		start(t, epbench(t), args("elastic --device cpu "+c.flags+" --plan", writeFile(t, "plan.json", []byte(c.plan)))).fails(2, c.words...)
	}
	start(t, epbench(t), args("elastic")).fails(2, "--plan is needed")
}
