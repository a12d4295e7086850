package limits

import (
	"cmp"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/epmesh/epmesh/internal/hostmem"
)

const (
	// queueBytes covers a worker's receive queue on one kind of shared memory, which is two segments.
	queueBytes = 4<<20 + 256<<10
	// defaultSegments is the kernel's default for shmmni.
	defaultSegments = 4096
)

// Need is an amount of shared memory.
type Need struct {
	Segments int
	Largest  int // the bytes of one segment
	Bytes    int // of all
}

// Segment is the need of one allocation.
func Segment(bytes int) Need { return Need{Segments: 1, Largest: bytes, Bytes: bytes} }

// Queues returns what so many ranks take of each kind of shared memory that they use, before any window.
func (t Transport) Queues(ranks int) Need {
	workers := t.Workers
	switch {
	case t.Way == "tcp":
		return Need{}
	case t.mapsPeers():
		workers++
	}
	return Need{Segments: 2 * workers * ranks, Largest: queueBytes, Bytes: queueBytes * workers * ranks}
}

// SystemV is the limits on System V shared memory in this IPC namespace.
type SystemV struct {
	Limit Need // shmmni, shmmax and shmall
}

// ReadSystemV reads the limits.
func ReadSystemV() SystemV {
	return SystemV{Need{Segments: sysctl("shmmni", 1), Largest: sysctl("shmmax", 1), Bytes: sysctl("shmall", os.Getpagesize())}}
}

// sysctl returns a kernel setting times its unit. One that cannot be read is taken for no limit.
func sysctl(name string, unit int) int {
	text, _ := os.ReadFile("/proc/sys/kernel/" + name)
	value, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
	if err != nil || value > uint64(math.MaxInt/unit) {
		return math.MaxInt
	}
	return int(value) * unit
}

// Ample reports whether the limits are out of the way, as the kernel's defaults are.
func (s SystemV) Ample() bool {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // it fails only for a bad pointer
	memory := int(info.Totalram) * int(info.Unit)
	return s.Limit.Segments >= defaultSegments && min(s.Limit.Largest, s.Limit.Bytes) >= memory
}

// Check returns an error with the figures and the remedy unless there is room for need, beside what is in use.
func (s SystemV) Check(need Need) error {
	const size = 3
	var used Need
	table, _ := os.ReadFile("/proc/sysvipc/shm")
	for line := range strings.Lines(string(table)) {
		if fields := strings.Fields(line); len(fields) > size {
			if bytes, err := strconv.Atoi(fields[size]); err == nil {
				used.Segments, used.Bytes = used.Segments+1, used.Bytes+bytes
			}
		}
	}
	const remedy = "raise it with sysctl, or docker run --sysctl"
	switch {
	case need.Largest > s.Limit.Largest:
		return fmt.Errorf("a System V segment of %s (%d bytes) is needed but kernel.shmmax is %d: %s",
			hostmem.Size(need.Largest), need.Largest, s.Limit.Largest, remedy)
	case need.Segments > s.Limit.Segments-used.Segments:
		return fmt.Errorf("%d System V segment(s) are needed beside the %d in use but kernel.shmmni is %d: %s",
			need.Segments, used.Segments, s.Limit.Segments, remedy)
	case need.Bytes > s.Limit.Bytes-used.Bytes:
		return fmt.Errorf("%s of System V memory is needed beside the %s in use but kernel.shmall is %d pages (%s): %s",
			hostmem.Size(need.Bytes), hostmem.Size(used.Bytes), s.Limit.Bytes/os.Getpagesize(), hostmem.Size(s.Limit.Bytes), remedy)
	}
	return nil
}

// CheckPOSIX returns an error with the figures and the remedy unless there is room for need where UCX keeps POSIX
// shared memory.
func CheckPOSIX(need Need) error {
	dir := cmp.Or(os.Getenv("UCX_POSIX_DIR"), "/dev/shm")
	const remedy = "give it more with docker run --shm-size, or an emptyDir of medium Memory in Kubernetes"
	var stat unix.Statfs_t
	if err := unix.Statfs(dir, &stat); err != nil {
		return fmt.Errorf("%s is needed in %s (%w): %s", hostmem.Size(need.Bytes), dir, err, remedy)
	}
	size, free := int(stat.Blocks)*int(stat.Bsize), int(stat.Bavail)*int(stat.Bsize)
	if size == 0 || need.Bytes <= free { // a tmpfs without a limit has no size
		return nil
	}
	return fmt.Errorf("%s is needed in %s but it has %s free of %s: %s", hostmem.Size(need.Bytes), dir, hostmem.Size(free), hostmem.Size(size), remedy)
}
