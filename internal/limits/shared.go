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
	workers := t.ucpWorkers()
	switch {
	case t.Way == "tcp":
		return Need{}
	case t.mapsPeers():
		workers++
	}
	return Need{Segments: 2 * workers * ranks, Largest: queueBytes, Bytes: queueBytes * workers * ranks}
}

// Shortage is the error for a need that there is no room for.
type Shortage struct{ Figures, Remedy string }

func (s Shortage) Error() string { return s.Figures + ": " + s.Remedy }

func shortage(remedy, format string, args ...any) error {
	return Shortage{fmt.Sprintf(format, args...), remedy}
}

// SystemV is the limits on System V shared memory in this IPC namespace.
type SystemV struct {
	Limit  Need // shmmni, shmmax and shmall
	Used   Need
	Unread bool // a limit could not be read, and is taken for none
}

// ReadSystemV reads the limits, and what is in use.
func ReadSystemV() (s SystemV) {
	s.Limit = Need{Segments: s.sysctl("shmmni", 1), Largest: s.sysctl("shmmax", 1), Bytes: s.sysctl("shmall", os.Getpagesize())}
	const size = 3
	table, _ := os.ReadFile("/proc/sysvipc/shm")
	for line := range strings.Lines(string(table)) {
		if fields := strings.Fields(line); len(fields) > size {
			if bytes, err := strconv.Atoi(fields[size]); err == nil {
				s.Used.Segments, s.Used.Bytes = s.Used.Segments+1, s.Used.Bytes+bytes
			}
		}
	}
	return s
}

// sysctl returns a kernel setting times its unit.
func (s *SystemV) sysctl(name string, unit int) int {
	text, _ := os.ReadFile("/proc/sys/kernel/" + name)
	value, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
	s.Unread = s.Unread || err != nil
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

// Check returns a Shortage unless there is room for need, beside what is in use.
func (s SystemV) Check(need Need) error {
	const remedy = "raise it with sysctl, or docker run --sysctl"
	switch {
	case need.Largest > s.Limit.Largest:
		return shortage(remedy, "a System V segment of %s (%d bytes) is needed but kernel.shmmax is %d",
			hostmem.Size(need.Largest), need.Largest, s.Limit.Largest)
	case need.Segments > s.Limit.Segments-s.Used.Segments:
		return shortage(remedy, "%d System V segment(s) are needed beside the %d in use but kernel.shmmni is %d",
			need.Segments, s.Used.Segments, s.Limit.Segments)
	case need.Bytes > s.Limit.Bytes-s.Used.Bytes:
		return shortage(remedy, "%s of System V memory is needed beside the %s in use but kernel.shmall is %d pages (%s)",
			hostmem.Size(need.Bytes), hostmem.Size(s.Used.Bytes), s.Limit.Bytes/os.Getpagesize(), hostmem.Size(s.Limit.Bytes))
	}
	return nil
}

// POSIX is the room where UCX keeps POSIX shared memory.
type POSIX struct {
	Dir        string
	Size, Free int    // a tmpfs without a limit has no size
	Unusable   string // why, or empty
}

// ReadPOSIX reads the room.
func ReadPOSIX() POSIX {
	p := POSIX{Dir: cmp.Or(os.Getenv("UCX_POSIX_DIR"), "/dev/shm")}
	var stat unix.Statfs_t
	if err := unix.Statfs(p.Dir, &stat); err != nil {
		p.Unusable = err.Error()
	}
	p.Size, p.Free = int(stat.Blocks)*int(stat.Bsize), int(stat.Bavail)*int(stat.Bsize)
	return p
}

// Check returns a Shortage unless there is room for need.
func (p POSIX) Check(need Need) error {
	const remedy = "give it more with docker run --shm-size, or an emptyDir of medium Memory in Kubernetes"
	switch {
	case p.Unusable != "":
		return shortage(remedy, "%s is needed in %s (%s)", hostmem.Size(need.Bytes), p.Dir, p.Unusable)
	case p.Size != 0 && need.Bytes > p.Free:
		return shortage(remedy, "%s is needed in %s but it has %s free of %s", hostmem.Size(need.Bytes), p.Dir, hostmem.Size(p.Free), hostmem.Size(p.Size))
	}
	return nil
}
