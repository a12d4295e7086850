package launcher

// #include "calls.h"
import "C"

import (
	"errors"
	"fmt"
	"syscall"
	"unsafe"
)

// Shared is one mapping of device memory that several devices and processes can map. The memory lives until
// its last mapping and descriptor are closed, so an owner that leaves never frees it under a peer.
type Shared struct {
	Address uintptr
	Size    int    // rounded up to the driver's granule
	FD      int    // for ImportShared; -1 in a mapping that was itself imported. Close closes it.
	Fabric  []byte // for ImportFabric; nil unless the driver has given a fabric handle
	ForNIC  bool   // it was made for GPUDirect RDMA

	context *Context
	handle  C.cu_u64
}

// CreateShared allocates at least size bytes of uninitialised device memory and maps it for this device.
func (c *Context) CreateShared(size int) (*Shared, error) {
	if c.HasFabric {
		return c.create(size, C.EP_CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR|C.EP_CU_MEM_HANDLE_TYPE_FABRIC)
	}
	return c.create(size, C.EP_CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
}

// CreateForNIC is CreateShared for memory that no other GPU will map, and so takes no descriptor.
func (c *Context) CreateForNIC(size int) (*Shared, error) { return c.create(size, 0) }

func (c *Context) create(size int, handleTypes C.uint) (*Shared, error) {
	if err := checkSize("cuMemCreate", size, 1); err != nil {
		return nil, err
	}
	return c.shared(C.ep_shared_create(c.scope, c.handle, C.size_t(size), handleTypes, c.rdma))
}

// ImportShared maps for this device the memory behind a [Shared.FD] of this process or another. The size is
// the one given to CreateShared, or the one it returned. The caller still owns fd and may close it at once.
// Memory on another device needs [Context.CanAccessPeer].
func (c *Context) ImportShared(fd, size int) (*Shared, error) {
	if err := checkSize("cuMemImportFromShareableHandle", size, 1); err != nil {
		return nil, err
	}
	return c.shared(C.ep_shared_import(c.scope, c.handle, C.size_t(size), C.int(fd)))
}

// ImportFabric is ImportShared for a [Shared.Fabric], which may come from any host of one NVLink domain.
func (c *Context) ImportFabric(fabric []byte, size int) (*Shared, error) {
	var handle C.ep_fabric_handle
	if len(fabric) != len(handle.data) {
		return nil, fmt.Errorf("the fabric handle has %d bytes but must have %d", len(fabric), len(handle.data))
	}
	if err := checkSize("cuMemImportFromShareableHandle", size, 1); err != nil {
		return nil, err
	}
	copy(fabricBytes(&handle), fabric)
	return c.shared(C.ep_fabric_import(c.scope, c.handle, C.size_t(size), handle))
}

func fabricBytes(handle *C.ep_fabric_handle) []byte {
	return unsafe.Slice((*byte)(&handle.data[0]), len(handle.data))
}

func (c *Context) shared(r C.ep_shared) (*Shared, error) {
	if err := c.check(r.status); err != nil {
		return nil, err
	}
	s := &Shared{Address: uintptr(r.address), Size: int(r.size), FD: int(r.fd), ForNIC: r.rdma != 0, context: c, handle: r.handle}
	if r.has_fabric != 0 {
		s.Fabric = fabricBytes(&r.fabric)
	}
	return s, nil
}

// Close unmaps the memory. Work that uses this mapping must have finished: the driver need not wait for it.
func (s *Shared) Close() error {
	c := s.context
	if c == nil {
		return nil
	}
	s.context = nil
	err := c.check(C.ep_shared_close(c.scope, s.handle, C.cu_u64(s.Address), C.size_t(s.Size)))
	if s.FD >= 0 {
		err = errors.Join(err, syscall.Close(s.FD))
	}
	return err
}
