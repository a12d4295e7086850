package harness

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

// Identity is a rank's place in its job and on its host.
type Identity struct {
	Rank, Ranks           int
	LocalRank, LocalRanks int
}

type launcherVariables struct{ rank, ranks, localRank, localRanks string }

// slurmTasks counts the tasks of every node, as in 8(x2),4.
const slurmTasks = "SLURM_STEP_TASKS_PER_NODE"

// launchers lists each launcher's variables. The more specific come first: torchrun or mpirun may run
// inside a Slurm allocation, whose variables they inherit.
var launchers = []launcherVariables{
	{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
	{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
	{"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"},
	{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
	{"PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"},
	{"SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", slurmTasks},
	{"JOB_COMPLETION_INDEX", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
}

// firstLauncher returns the index of the first launcher that has numbered this process, or -1.
func firstLauncher(lookup func(string) (string, bool)) int {
	return slices.IndexFunc(launchers, func(l launcherVariables) bool {
		text, _ := lookup(l.rank)
		return text != ""
	})
}

// identify takes the rank from the first launcher that has numbered this process, and its place on the host from the
// first that gives one and numbers it the same: under srun --mpi=pmi2, or with RANK copied from SLURM_PROCID, only
// Slurm does. Failing that, ranks are taken to fill the hosts in order, so that the rank itself picks a GPU.
func identify(lookup func(string) (string, bool)) (Identity, error) {
	first := firstLauncher(lookup)
	if first < 0 {
		return Identity{}, usage.Errorf("--store makes this process one rank: set RANK and WORLD_SIZE, or start it with torchrun, mpirun or srun")
	}
	l := launchers[first]
	id, err := l.read(lookup)
	switch {
	case err != nil:
		return id, err
	case id.Ranks < 0:
		return id, usage.Errorf("%s is set but %s is not: set it to the number of ranks", l.rank, l.ranks)
	case id.Rank >= id.Ranks:
		return id, usage.Errorf("%s is %d but %s is %d: ranks count from 0", l.rank, id.Rank, l.ranks, id.Ranks)
	}
	for _, other := range launchers[first+1:] {
		if same, err := other.read(lookup); err == nil && same.Rank == id.Rank && same.Ranks == id.Ranks {
			if id.LocalRank < 0 {
				id.LocalRank = same.LocalRank
			}
			if id.LocalRanks < 0 && same.LocalRank == id.LocalRank {
				id.LocalRanks = same.LocalRanks
			}
		}
	}
	if id.LocalRank < 0 {
		id.LocalRank = id.Rank
	}
	id.LocalRanks = max(id.LocalRanks, 1)
	return id, nil
}

// NoStoreNotice returns what to tell a process without a store if a launcher has made it one of several, or else nothing.
func NoStoreNotice(lookup func(string) (string, bool)) string {
	first := firstLauncher(lookup)
	if first < 0 {
		return ""
	}
	l := launchers[first]
	if id, err := l.read(lookup); err == nil && id.Ranks > 1 {
		return fmt.Sprintf("%s and %s make this process rank %d of %d, but without --store it runs a job of its own, on this host only: "+
			"for one job of all %[4]d, give --store dir:PATH or etcd://HOST:PORT", l.rank, l.ranks, id.Rank, id.Ranks)
	}
	return ""
}

// read gives -1 for a variable that is not set.
func (l launcherVariables) read(lookup func(string) (string, bool)) (Identity, error) {
	id := Identity{-1, -1, -1, -1}
	for _, v := range []struct {
		name  string
		value *int
	}{{l.rank, &id.Rank}, {l.ranks, &id.Ranks}, {l.localRank, &id.LocalRank}, {l.localRanks, &id.LocalRanks}} {
		text, _ := lookup(v.name)
		if v.name == slurmTasks {
			node, _ := lookup("SLURM_NODEID")
			text = tasksOnNode(text, node)
		}
		if text == "" {
			continue
		}
		n, err := strconv.Atoi(strings.TrimSpace(text))
		if err != nil || n < 0 {
			return id, usage.Errorf("%s is %q but must be a number from 0 up", v.name, text)
		}
		*v.value = n
	}
	return id, nil
}

// tasksOnNode picks a node's count from a value of slurmTasks, or gives nothing.
func tasksOnNode(counts, node string) string {
	before, err := strconv.Atoi(node)
	if err != nil {
		return ""
	}
	for entry := range strings.SplitSeq(counts, ",") {
		count, times, _ := strings.Cut(strings.TrimSuffix(entry, ")"), "(x")
		nodes, _ := strconv.Atoi(times)
		if before -= max(nodes, 1); before < 0 {
			return count
		}
	}
	return ""
}
