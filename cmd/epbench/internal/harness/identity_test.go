package harness

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

func environment(text string) func(string) (string, bool) {
	return func(name string) (string, bool) {
		for variable := range strings.FieldsSeq(text) {
			if value, found := strings.CutPrefix(variable, name+"="); found {
				return value, true
			}
		}
		return "", false
	}
}

func TestEachLauncherNumbersARank(t *testing.T) {
	const mpirun = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4"
	for text, want := range map[string]Identity{
		"RANK=5 WORLD_SIZE=8": {5, 8, 5, 1},
		"RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4": {5, 8, 1, 4},
		"PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1":             {5, 8, 1, 1},
		"SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1":       {5, 8, 1, 1},
		"JOB_COMPLETION_INDEX=5 WORLD_SIZE=8":                 {5, 8, 5, 1},
		"SLURM_PROCID=0 SLURM_NTASKS=2 RANK= " + mpirun:       {5, 8, 1, 4},
	} {
		got, err := identify(environment(text))
		assert.NoError(t, err, text)
		assert.Equal(t, want, got, text)
	}
	for text, want := range map[string]string{
		"":                      "RANK and WORLD_SIZE",
		"RANK=1":                "WORLD_SIZE is not",
		"RANK=one WORLD_SIZE=2": `RANK is "one"`,
		"RANK=2 WORLD_SIZE=2":   "RANK is 2 but WORLD_SIZE is 2",
	} {
		_, err := identify(environment(text))
		assert.ErrorContains(t, err, want)
		assert.True(t, usage.Is(err))
	}
}

func TestTheLocalRankComesFromAnyLauncherThatNumbersTheProcessTheSame(t *testing.T) {
	const srun = "SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=2(x2),3,1 "
	for text, want := range map[string]Identity{
		srun:                           {5, 8, 1, 3},
		srun + "PMI_RANK=5 PMI_SIZE=8": {5, 8, 1, 3},
		srun + "RANK=5 WORLD_SIZE=8":   {5, 8, 1, 3},
		srun + "RANK=5 WORLD_SIZE=8 LOCAL_RANK=0":                                                        {5, 8, 0, 1},
		srun + "RANK=5 WORLD_SIZE=16":                                                                    {5, 16, 5, 1},
		srun + "RANK=4 WORLD_SIZE=8":                                                                     {4, 8, 4, 1},
		"SLURM_NODEID=1 " + srun:                                                                         {5, 8, 1, 2},
		"PMI_RANK=5 PMI_SIZE=8 PMI_LOCAL_RANK=2 PMI_LOCAL_SIZE=3":                                        {5, 8, 2, 3},
		"MV2_COMM_WORLD_RANK=5 MV2_COMM_WORLD_SIZE=8 MV2_COMM_WORLD_LOCAL_RANK=2":                        {5, 8, 2, 1},
		"RANK=5 WORLD_SIZE=8 OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=2": {5, 8, 2, 1},
	} {
		got, err := identify(environment(text))
		assert.NoError(t, err, text)
		assert.Equal(t, want, got, text)
	}
}

func TestRanksGetCPUsOfTheirOwnOrNone(t *testing.T) {
	mask := []int{2, 3, 6, 7, 9}
	assert.Equal(t, []int{2, 3}, share(mask, 0, 2, 1))
	assert.Equal(t, []int{6, 7, 9}, share(mask, 1, 2, 1))
	assert.Nil(t, share(mask, 0, 6, 1))
}

func TestARankIsPinnedOnlyIfEachOfItsThreadsGetsACPU(t *testing.T) {
	for threads, want := range map[int][]int{0: {3, 4, 5}, 3: {3, 4, 5}, 4: nil} {
		assert.Equal(t, want, share([]int{0, 1, 2, 3, 4, 5}, 1, 2, threads), "%d threads", threads)
	}
}
