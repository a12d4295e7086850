package tests

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

const ownJob = "without --store it runs a job of its own"

func TestEveryCommandWarnsOfALauncherWithoutAStore(t *testing.T) {
	t.Parallel()
	// The bad --workers ends each command as soon as it has looked at its setup.
	const stop = " --device cpu --workers 0"
	for _, arguments := range [][]string{
		args("run" + stop), args("verify" + stop), args("doctor" + stop),
		args("sweep --device cpu --timeout 0"), args("transfer --device cpu --timeout 0"),
		args("elastic"+stop+" --plan", writeFile(t, "plan.json", []byte("[[0]]"))),
		args("replay"+stop+" testdata/conformance/fp8-ties.safetensors --out", filepath.Join(t.TempDir(), "out")),
	} {
		p := start(t, epbench(t), arguments, "RANK=1", "WORLD_SIZE=4")
		assert.Equal(t, 2, p.status())
		assert.Contains(t, p.stderr.String(), "RANK and WORLD_SIZE make this process rank 1 of 4, but "+ownJob, arguments[0])
	}
}

func TestALaunchedProcessWithoutAStoreWarnsOnceAndRuns(t *testing.T) {
	t.Parallel()
	for env, warnings := range map[string]int{
		"OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2": 1,
		"SLURM_PROCID=7 SLURM_NTASKS=8":                 1,
		"SLURM_PROCID=0 SLURM_NTASKS=1":                 0,
		"RANK=gold":                                     0,
	} {
		p := start(t, epbench(t), args("run --json --device cpu --iters 1"+small), strings.Fields(env)...)
		assert.True(t, decode[runReport](t, p.succeeds()).Verified)
		assert.Equal(t, warnings, strings.Count(p.stderr.String(), ownJob), env)
	}
	for _, p := range startRanks(t, 2, func(int) []string { return args("run --iters 1" + small) }) {
		p.succeeds()
		assert.NotContains(t, p.stderr.String(), ownJob)
	}
}
