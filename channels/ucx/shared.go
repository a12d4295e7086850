package ucx

// #include "binding.h"
import "C"

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/internal/limits"
)

// bothKinds are UCX's names for System V and POSIX shared memory together.
var bothKinds = []string{"all", "sm", "shm", "mm"}

// sharedKinds reports which kinds of shared memory a value of TLS allows.
func sharedKinds(tls string) (systemV, posix bool) {
	list, excluding := strings.CutPrefix(tls, "^")
	allows := func(kind string) bool {
		return excluding != slices.ContainsFunc(strings.Split(list, ","), func(name string) bool {
			return name == kind || slices.Contains(bothKinds, name)
		})
	}
	return allows("sysv"), allows("posix")
}

// preferSystemV takes POSIX shared memory out of a value of TLS that allows both kinds. It would add nothing, fill a
// container's small /dev/shm with 4 MiB for each worker, and leave a file there if the process is killed as it starts.
func preferSystemV(tls string) string {
	names := strings.Split(tls, ",")
	switch systemV, posix := sharedKinds(tls); {
	case !systemV || !posix:
		return tls
	case strings.HasPrefix(tls, "^"):
		return tls + ",posix"
	case slices.Contains(names, "all"):
		return "^posix"
	}
	names = slices.DeleteFunc(names, func(name string) bool { return name == "posix" || name == "sysv" || slices.Contains(bothKinds, name) })
	return strings.Join(append(names, "sysv"), ",")
}

// shortages returns what each kind of shared memory that the transport uses lacks for a need.
func (t Transport) shortages(need limits.Need) (systemV, posix error) {
	usesSystemV, usesPOSIX := sharedKinds(t.ucxConfig()["TLS"])
	if usesSystemV {
		systemV = limits.ReadSystemV().Check(need)
	}
	if usesPOSIX {
		posix = limits.ReadPOSIX().Check(need)
	}
	return systemV, posix
}

// explainOpening adds the cause to an error of UCX's that comes from a lack of shared memory.
func (t Transport) explainOpening(err error, needs limits.Transport, ranks int) error {
	for _, status := range []C.ucs_status_t{C.UCS_ERR_NO_RESOURCE, C.UCS_ERR_NO_MEMORY, C.UCS_ERR_SHMEM_SEGMENT} {
		if !strings.Contains(err.Error(), statusError(status).Error()) {
			continue
		}
		if why := cmp.Or(t.shortages(needs.Queues(ranks))); why != nil {
			return fmt.Errorf("%w: for %d rank(s) on one host, %w", err, ranks, why)
		}
	}
	return err
}

// checkShared looks at memory from UCX, which falls back on private memory when it gets no shared segment. That is an
// error if a peer is to map it, and is otherwise logged once.
func (d *driver) checkShared(memory []byte) error {
	systemV, posix := sharedKinds(d.local.tls)
	if !systemV && !posix || os.Getenv("UCX_ALLOC_PRIO") != "" || !isPrivate(memory) {
		return nil
	}
	var causes []string
	first, second := d.config.shortages(limits.Segment(len(memory)))
	for _, why := range []error{first, second} {
		if why != nil {
			causes = append(causes, why.Error())
		}
	}
	err := fmt.Errorf("UCX cannot allocate %s of shared memory: %s", hostmem.Size(len(memory)),
		cmp.Or(strings.Join(causes, "; or "), "check kernel.shmall, kernel.shmmni and the size of /dev/shm"))
	if d.local.mapped.Load() {
		return err
	}
	d.local.unshared.Do(func() {
		d.local.log.Warn("this rank's memory cannot be shared with others on this host", "error", err)
	})
	return nil
}

// isPrivate reports whether the kernel says that memory is in a private mapping.
func isPrivate(memory []byte) bool {
	address := uint64(uintptr(unsafe.Pointer(unsafe.SliceData(memory))))
	maps, _ := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(maps)) {
		_, line, _ = strings.Cut(line, "-") // start-end rwxp, in ascending order
		digits, mode, _ := strings.Cut(line, " ")
		if end, _ := strconv.ParseUint(digits, 16, 64); end > address {
			return len(mode) > 3 && mode[3] == 'p'
		}
	}
	return false
}
