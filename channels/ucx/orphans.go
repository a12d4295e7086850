package ucx

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// process names a process to those that have the same PID namespace.
type process struct {
	Namespace string
	PID       int
}

var thisProcess = sync.OnceValue(func() process {
	namespace, _ := os.Readlink("/proc/self/ns/pid")
	return process{namespace, os.Getpid()}
})

// orphans removes the System V segments that killed peers leave. UCX makes a segment and marks it for removal in
// separate calls, and the kernel keeps for ever one whose process dies between them.
type orphans struct {
	mu    sync.Mutex
	peers map[int]bool // by PID: those that have not been seen to end
}

// watch is for a peer on this host that has our IPC namespace.
func (o *orphans) watch(peer process) {
	if ours := thisProcess(); peer.Namespace == "" || peer.Namespace != ours.Namespace || peer.PID <= 0 {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.peers == nil {
		o.peers = map[int]bool{}
	}
	o.peers[peer.PID] = true
}

// sweep takes only what can be of use to nobody: a segment of an ended peer's without a key, a mapping or any data.
func (o *orphans) sweep() {
	o.mu.Lock()
	defer o.mu.Unlock()
	gone := map[string]bool{}
	for pid := range o.peers {
		if ended(pid) {
			gone[strconv.Itoa(pid)] = true
			delete(o.peers, pid)
		}
	}
	if len(gone) == 0 {
		return
	}
	const key, id, creator, attached, resident, swapped = 0, 1, 4, 6, 14, 15
	table, _ := os.ReadFile("/proc/sysvipc/shm")
	for line := range strings.Lines(string(table)) {
		f := strings.Fields(line)
		if len(f) <= swapped || !gone[f[creator]] || f[key] != "0" || f[attached] != "0" || f[resident] != "0" || f[swapped] != "0" {
			continue
		}
		if segment, err := strconv.Atoi(f[id]); err == nil {
			_, _ = unix.SysvShmCtl(segment, unix.IPC_RMID, nil) // another survivor may have been first
		}
	}
}

// ended reports whether a process is gone, or only waits for its parent.
func ended(pid int) bool {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err != nil {
		return errors.Is(unix.Kill(pid, 0), unix.ESRCH)
	}
	return strings.Contains(string(status), "\nState:\tZ") && strings.Contains(string(status), "\nThreads:\t1\n")
}
