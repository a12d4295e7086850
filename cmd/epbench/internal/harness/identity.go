package harness

import (
	"strconv"
	"strings"

	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

// Identity is a rank's place in its job and on its host.
type Identity struct {
	Rank, Ranks           int
	LocalRank, LocalRanks int
}

// launchers lists each launcher's variables. The more specific come first: torchrun or mpirun may run
// inside a Slurm allocation, whose variables they inherit.
var launchers = []struct{ rank, ranks, localRank, localRanks string }{
	{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
	{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
	{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
	{"SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", ""},
	{"JOB_COMPLETION_INDEX", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
}

// identify reads the variables of the first launcher that has numbered this process. Without a local rank,
// ranks are taken to fill the hosts in order, so that the rank itself picks a GPU.
func identify(lookup func(string) (string, bool)) (Identity, error) {
	for _, l := range launchers {
		if text, _ := lookup(l.rank); text == "" {
			continue
		}
		id := Identity{Ranks: -1, LocalRank: -1, LocalRanks: 1}
		for _, v := range []struct {
			name  string
			value *int
		}{{l.rank, &id.Rank}, {l.ranks, &id.Ranks}, {l.localRank, &id.LocalRank}, {l.localRanks, &id.LocalRanks}} {
			text, _ := lookup(v.name)
			if text == "" {
				continue
			}
			n, err := strconv.Atoi(strings.TrimSpace(text))
			if err != nil || n < 0 {
				return id, usage.Errorf("%s is %q but must be a number from 0 up", v.name, text)
			}
			*v.value = n
		}
		switch {
		case id.Ranks < 0:
			return id, usage.Errorf("%s is set but %s is not: set it to the number of ranks", l.rank, l.ranks)
		case id.Rank >= id.Ranks:
			return id, usage.Errorf("%s is %d but %s is %d: ranks count from 0", l.rank, id.Rank, l.ranks, id.Ranks)
		case id.LocalRank < 0:
			id.LocalRank = id.Rank
		}
		return id, nil
	}
	return Identity{}, usage.Errorf("--store makes this process one rank: set RANK and WORLD_SIZE, or start it with torchrun, mpirun or srun")
}
