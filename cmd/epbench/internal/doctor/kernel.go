package doctor

import (
	"fmt"
	"io/fs"
	"math"
	"path"
	"slices"
	"strings"
	"syscall"
)

// unlimited stands for any limit that is too large to matter.
const unlimited = math.MaxInt64

// kernelFiles reads /proc and /sys, from a file system that is rooted at /.
type kernelFiles struct{ fs.FS }

// text is empty for a file that cannot be read.
func (k kernelFiles) text(elements ...string) string {
	data, _ := fs.ReadFile(k.FS, path.Join(elements...))
	return strings.TrimSpace(string(data))
}

// identify returns a file's device and inode, which do not depend on the namespace that it is seen from.
func (k kernelFiles) identify(name string) [2]uint64 {
	if info, err := fs.Stat(k.FS, name); err == nil {
		if stat, ok := info.Sys().(*syscall.Stat_t); ok {
			return [2]uint64{stat.Dev, stat.Ino}
		}
	}
	return [2]uint64{}
}

type lockedMemory struct {
	Limit  int
	Exempt bool
}

// quota is the CPU time that all processes under one control group may take.
type quota struct {
	Group [2]uint64
	Cores float64
}

// quotas returns those of the process's control group and its ancestors, in either version of the hierarchy.
func (k kernelFiles) quotas() (found []quota) {
	for line := range strings.Lines(k.text("proc/self/cgroup")) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 || fields[1] != "" && !slices.Contains(strings.Split(fields[1], ","), "cpu") {
			continue
		}
		// A container may have its own group mounted as the root, where the walk ends.
		for group, more := path.Clean("/"+fields[2]), true; more; group, more = path.Dir(group), group != "/" {
			dir := path.Join("sys/fs/cgroup", group)
			limit := k.text(dir, "cpu.max")
			if fields[1] != "" {
				dir = path.Join("sys/fs/cgroup/cpu", group)
				limit = k.text(dir, "cpu.cfs_quota_us") + " " + k.text(dir, "cpu.cfs_period_us")
			}
			var allowed, period float64
			if _, none := fmt.Sscan(limit, &allowed, &period); none == nil && allowed > 0 && period > 0 {
				found = append(found, quota{k.identify(dir), allowed / period})
			}
		}
	}
	return found
}

func (k kernelFiles) hasPeerMemory() bool {
	return slices.ContainsFunc([]string{"sys/module/nvidia_peermem", "sys/module/nv_peer_mem", "sys/kernel/mm/memory_peers/nv_mem"}, func(dir string) bool {
		_, err := fs.Stat(k.FS, dir)
		return err == nil
	})
}

// hasDMABuf asks for NVIDIA's open kernel module and Linux 5.12, and returns nil if either version is hidden.
func (k kernelFiles) hasDMABuf() *bool {
	var major, minor int
	driver := k.text("proc/driver/nvidia/version")
	if _, err := fmt.Sscanf(k.text("proc/sys/kernel/osrelease"), "%d.%d", &major, &minor); err != nil || driver == "" {
		return nil
	}
	return new(strings.Contains(driver, "Open Kernel Module") && (major > 5 || major == 5 && minor >= 12))
}
