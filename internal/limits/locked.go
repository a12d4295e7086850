package limits

import (
	"fmt"
	"math"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/epmesh/epmesh/internal/hostmem"
)

// poolBytes bounds what UCX locks for each worker and RDMA port. It takes that when it first needs it, and if it
// then cannot, it spins for ever or aborts. So the room must be free from the start.
const poolBytes = 128 << 20

// Locked returns the memory that a rank locks when it registers so many bytes.
func (t Transport) Locked(registered int) int {
	return t.RDMAPorts * (t.Workers*poolBytes + registered)
}

// Locked is the memory that this process has pinned for devices such as RDMA NICs, and may pin, in bytes.
type Locked struct {
	Used, Limit int // the limit is math.MaxInt if none applies
}

// ReadLocked asks the kernel.
func ReadLocked() Locked {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		limit.Cur = unix.RLIM_INFINITY
	}
	status, _ := os.ReadFile("/proc/self/status")
	users, _ := os.ReadFile("/proc/self/uid_map")
	return parseLocked(limit.Cur, string(status), string(users))
}

func parseLocked(limit uint64, status, users string) Locked {
	field := func(name, format string) (value uint64) {
		_, rest, _ := strings.Cut(status, "\n"+name+":")
		_, _ = fmt.Sscanf(rest, format, &value) // it stays 0 if it cannot be read
		return value
	}
	// CAP_IPC_LOCK lifts the limit, but only in the first user namespace.
	firstNamespace := users == "" || slices.Equal(strings.Fields(users), []string{"0", "0", "4294967295"})
	if firstNamespace && field("CapEff", "%x")>>unix.CAP_IPC_LOCK&1 != 0 {
		limit = math.MaxInt
	}
	return Locked{Used: int(field("VmPin", "%d") << 10), Limit: int(min(limit, math.MaxInt))}
}

// Check returns an error, which reads on from the name of what has the need, if that is over the limit.
func (l Locked) Check(need int) error {
	if need <= l.Limit {
		return nil
	}
	return fmt.Errorf("needs %s of locked memory but the limit is %s: lift it with ulimit -l unlimited, "+
		"or in a container with --ulimit memlock=-1 or CAP_IPC_LOCK", hostmem.Size(need), hostmem.Size(l.Limit))
}
