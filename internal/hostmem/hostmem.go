// Package hostmem gets large blocks of host memory from the kernel, and knows how much is left.
package hostmem

import (
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"
)

// Alloc returns zeroed memory outside Go's heap. Pages cost nothing until they are touched.
func Alloc(bytes int) ([]byte, error) {
	memory, err := unix.Mmap(-1, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return nil, fmt.Errorf("cannot allocate %s of host memory: %w", Size(bytes), err)
	}
	PreferHugePages(memory)
	return memory, nil
}

// PreferHugePages asks for huge pages of 2 MiB, which the kernel is free to refuse. With 64 KiB pages, as on many arm64
// hosts, a huge one has 512 MiB, and touching a few rows of a worst-case buffer would commit all of it.
func PreferHugePages(memory []byte) {
	if os.Getpagesize() == 4096 {
		_ = unix.Madvise(memory, unix.MADV_HUGEPAGE)
	}
}

// Free releases memory from Alloc.
func Free(memory []byte) { _ = unix.Munmap(memory) } // fails only for memory that is not from Alloc

// Size formats a number of bytes for a message.
func Size(bytes int) string { return humanize.IBytes(uint64(bytes)) }

// Check returns an error that gives both figures if less than need is available.
func Check(need int) error {
	if have := available(os.DirFS("/")); need > have {
		return fmt.Errorf("needs %s (%d bytes) of host memory but %s is available", Size(need), need, Size(have))
	}
	return nil
}

// available is the least of what the machine and this process's control groups have left.
func available(root fs.FS) int {
	least := math.MaxInt
	if kib, ok := number(root, "proc/meminfo", "MemAvailable:"); ok {
		least = kib << 10
	}
	groups, _ := fs.ReadFile(root, "proc/self/cgroup")
	for line := range strings.Lines(string(groups)) {
		group, ok := strings.CutPrefix(strings.TrimSpace(line), "0::/")
		for ; ok; group = path.Dir(group) {
			dir := path.Join("sys/fs/cgroup", group)
			if limit, limited := number(root, dir+"/memory.max", ""); limited {
				// The page cache gives way, so only these two count as used.
				anon, _ := number(root, dir+"/memory.stat", "anon ")
				shared, _ := number(root, dir+"/memory.stat", "shmem ")
				least = min(least, max(0, limit-anon-shared))
			}
			ok = group != "" && group != "."
		}
	}
	return least
}

// number reads the integer that follows prefix on a line of a file.
func number(root fs.FS, file, prefix string) (int, bool) {
	text, _ := fs.ReadFile(root, file)
	for line := range strings.Lines(string(text)) {
		if rest, ok := strings.CutPrefix(line, prefix); ok {
			digits, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
			n, err := strconv.Atoi(digits)
			return n, err == nil
		}
	}
	return 0, false
}
