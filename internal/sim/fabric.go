//go:build cudasim

package sim

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// fabricHandle fills a CUmemFabricHandle. It names the exporter's own descriptor, so like a real one it is plain
// bytes that need no socket, and is void once the exporter has released the memory.
type fabricHandle struct {
	domain, process, fd, inode uint64
	_                          [4]uint64
}

func exportFabric(to *fabricHandle, p *physical) result {
	var stat unix.Stat_t
	if err := unix.Fstat(p.fd, &stat); err != nil {
		return errOperatingSystem.because(err)
	}
	*to = fabricHandle{domain: uint64(p.device.traits.Fabric), process: uint64(os.Getpid()), fd: uint64(p.fd), inode: stat.Ino}
	return success
}

func importFabric(handle *uintptr, from *fabricHandle, on *device) result {
	switch {
	case on.traits.Fabric == 0:
		return errNotSupported
	case on.traits.NoIMEX:
		return errNotPermitted
	case from.domain != uint64(on.traits.Fabric):
		return errInvalidHandle
	}
	path := fmt.Sprintf("/proc/%d/fd/%d", from.process, from.fd)
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil || stat.Ino != from.inode {
		return errInvalidHandle
	}
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return errOperatingSystem.because(err)
	}
	defer unix.Close(fd)
	return importFile(handle, uintptr(fd), true)
}
