package tests

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

type doctorFinding struct {
	Check, Severity, Text, Remedy string
	Ranks                         []int
}

type doctorReport struct {
	Failures int
	Findings []doctorFinding
	Pairs    []struct {
		Ranks              [2]int
		Ways, Reasons      [2]string
		GBps               *float64 `json:"gb_per_s"`
		Loopback, Verified bool
	}
}

// diagnosis waits for the exit status, and returns the report.
func (p *process) diagnosis(status int) doctorReport {
	p.t.Helper()
	require.Equal(p.t, status, p.status(), "%v\n%s\n%s", p.Args, &p.stdout, &p.stderr)
	report := decode[doctorReport](p.t, p.stdout.String())
	assert.Equal(p.t, status == 1, report.Failures > 0)
	return report
}

// finds requires a finding of the check with the severity and the words, and returns it.
func (r doctorReport) finds(t *testing.T, check, severity, words string) doctorFinding {
	t.Helper()
	for _, f := range r.Findings {
		if f.Check == check && f.Severity == severity && strings.Contains(f.Text, words) {
			return f
		}
	}
	require.FailNow(t, fmt.Sprintf("%s has no %s with %q", check, severity, words), "%+v", r.Findings)
	return doctorFinding{}
}

const doctorOnCPU = "doctor --json --device cpu"

// startDoctors starts one rank of a job with each of the variables.
func startDoctors(t *testing.T, program, flags string, variables ...string) (ranks []*process) {
	store := "dir:" + t.TempDir()
	for rank, variable := range variables {
		ranks = append(ranks, start(t, program, args(flags+" --net-devices lo --store", store),
			append(args(variable), fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", len(variables)))...))
	}
	return ranks
}

func TestDoctorMeasuresEveryPair(t *testing.T) {
	for _, transport := range transports {
		t.Run(transport, func(t *testing.T) {
			t.Parallel()
			p := start(t, epbench(t), args(doctorOnCPU+" --ranks 3 --transport "+transport+small))
			report := p.diagnosis(0)
			require.Len(t, report.Pairs, 3)
			for i, pair := range report.Pairs {
				assert.Equal(t, [][2]int{{0, 1}, {0, 2}, {1, 2}}[i], pair.Ranks)
				assert.Equal(t, [2]string{transport, transport}, pair.Ways)
				assert.Contains(t, pair.Reasons[1], transport)
				assert.Positive(t, *pair.GBps)
				assert.True(t, pair.Verified)
				assert.Equal(t, transport != "shm", pair.Loopback)
			}
			assert.Equal(t, transport != "shm", strings.Contains(p.stderr.String(), "says little about a network"))
			report.finds(t, "gpudirect", "unchecked", "cpu")
		})
	}
}

func TestDoctorSaysWhichPairsItHadNoTimeFor(t *testing.T) {
	t.Parallel()
	report := start(t, epbench(t), args(doctorOnCPU+" --ranks 4 --duration 1ns"+small)).diagnosis(0)
	assert.Len(t, report.Pairs, 2)
	report.finds(t, "ways", "unchecked", "2 of the 6 pairs")
}

func TestDoctorWarnsOfRanksThatShareACore(t *testing.T) {
	t.Parallel()
	if _, err := exec.LookPath("taskset"); err != nil {
		t.Skip(err)
	}
	var mask unix.CPUSet
	require.NoError(t, unix.SchedGetaffinity(0, &mask))
	cpu := 0
	for !mask.IsSet(cpu) {
		cpu++
	}
	text := start(t, "taskset", append(args(fmt.Sprint("-c ", cpu), epbench(t)), args("doctor --device cpu"+small)...)).succeeds()
	assert.Regexp(t, `warning +cores: 2 busy threads of 2 ranks are confined to 1 core.*\n +remedy: .*--cpus-per-task`, text)
	assert.Regexp(t, `\nshm +1 +one host +\d`, text)
}

func TestDoctorFailsWithTooFewDescriptors(t *testing.T) {
	t.Parallel()
	report := start(t, "sh", append([]string{"-c", `ulimit -n 48 && exec "$@"`, "sh", epbench(t)}, args(doctorOnCPU+" --channels 8"+small)...)).diagnosis(1)
	assert.Contains(t, report.finds(t, "descriptors", "failure", "the limit is 48").Remedy, "ulimit -n")
	report.finds(t, "connection", "failure", "descriptors")
}

func TestDoctorFailsOnEveryRankIfAWayThatIsDemandedCannotBeHad(t *testing.T) {
	t.Parallel()
	ranks := startDoctors(t, epbench(t), doctorOnCPU+" --ways shm"+small, "", "UCX_TLS=tcp")
	ranks[0].diagnosis(1).finds(t, "ways", "failure", "tcp, which is not in --ways")
	ranks[1].fails(1, "1 check failed: ways")
}

func TestDoctorReportsForAllRanksOnRankZero(t *testing.T) {
	t.Parallel()
	ranks := startDoctors(t, epbench(t), doctorOnCPU+small, "", "", "UCX_TLS=tcp")
	report := ranks[0].diagnosis(0)
	assert.Empty(t, ranks[1].succeeds()+ranks[2].succeeds())
	assert.Equal(t, []int{0, 1, 2}, report.finds(t, "connection", "ok", "3 ranks").Ranks)
	assert.Equal(t, []int{2}, report.finds(t, "ucx-settings", "warning", "UCX_TLS=tcp").Ranks)
	assert.Equal(t, []int{0, 1}, report.finds(t, "ucx-settings", "ok", "").Ranks)
	assert.Equal(t, []int{2}, report.finds(t, "ranks-alike", "warning", "UCX_TLS differs").Ranks)
	assert.Contains(t, report.finds(t, "ways", "warning", "tcp within a host").Remedy, "UCX_TLS")
	assert.Equal(t, [2]string{"shm", "shm"}, report.Pairs[0].Ways)
	assert.Equal(t, [2]string{"tcp", "tcp"}, report.Pairs[1].Ways)
}

func TestDoctorKeepsItsLocalFindingsIfTheRanksCannotConnect(t *testing.T) {
	t.Parallel()
	alone := start(t, epbench(t), args(doctorOnCPU+" --timeout 300ms --net-devices lo --store", "dir:"+t.TempDir()),
		"RANK=1", "WORLD_SIZE=2", "UCX_ALLOC_PRIO=mmap").diagnosis(1)
	alone.finds(t, "connection", "failure", "rank 0 ")
	alone.finds(t, "rows", "unchecked", "no pair")
	assert.Equal(t, []int{1}, alone.finds(t, "ucx-settings", "warning", "UCX_ALLOC_PRIO").Ranks)

	launched := start(t, epbench(t), args(doctorOnCPU), "UCX_TLS=nothing").diagnosis(1)
	launched.finds(t, "connection", "failure", "nothing")
	launched.finds(t, "ucx-settings", "failure", "nothing")
}

func TestDoctorFindsGPUsThatAreHiddenOrOutOfReach(t *testing.T) {
	t.Parallel()
	const flags = "doctor --json --device cuda-sim" + small
	ranks := startDoctors(t, epbenchSim(t), flags, "EPMESH_SIM_DEVICES=1", "EPMESH_SIM_DEVICES=2")
	assert.Equal(t, []int{0}, ranks[0].diagnosis(0).finds(t, "gpus", "warning", "hidden").Ranks)

	report := start(t, epbenchSim(t), args(flags+" --ranks 3"), "EPMESH_SIM_ISLAND=2").diagnosis(0)
	report.finds(t, "gpus", "ok", "")
	report.finds(t, "ways", "warning", "shm-staged between the GPUs")
	report.finds(t, "bandwidth", "unchecked", "simulator")
	require.Len(t, report.Pairs, 3)
	for i, pair := range report.Pairs {
		assert.Equal(t, []string{"device", "shm-staged", "shm-staged"}[i], pair.Ways[0])
		assert.True(t, pair.Verified)
		assert.Nil(t, pair.GBps)
	}
}

func TestDoctorRefusesBadUsage(t *testing.T) {
	t.Parallel()
	for flags, word := range map[string]string{
		"--transport inproc": "inproc", "--duration 0s": "--duration", "--ranks 0": "0 ranks", "--tokens -1": "--tokens", "--tokens 70000": "70000",
	} {
		start(t, epbench(t), args(doctorOnCPU+" "+flags)).fails(2, word)
	}
}
