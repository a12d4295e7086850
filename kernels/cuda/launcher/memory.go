package launcher

// #include "calls.h"
import "C"

import (
	"fmt"
	"unsafe"
)

// Memory returns the device's free and total bytes.
func (c *Context) Memory() (free, total int, err error) {
	r := C.ep_memory_info(c.scope)
	return int(r.free_bytes), int(r.total_bytes), c.check(r.status)
}

// Alloc returns size bytes of uninitialised device memory, aligned to 256.
func (c *Context) Alloc(size int) (uintptr, error) {
	if err := checkSize("cuMemAlloc", size, 1); err != nil {
		return 0, err
	}
	r := C.ep_alloc(c.scope, C.size_t(size))
	return uintptr(r.value), c.check(r.status)
}

// Free releases memory from Alloc. It waits for running kernels.
func (c *Context) Free(address uintptr) error { return c.check(C.ep_free(c.scope, C.cu_u64(address))) }

// Memset enqueues the filling of size bytes at dst.
func (c *Context) Memset(dst uintptr, value byte, size int, stream uintptr) error {
	if size <= 0 {
		return checkSize("cuMemsetD8Async", size, 0)
	}
	return c.check(C.ep_memset(c.scope, C.cu_u64(dst), C.uchar(value), C.size_t(size), C.uintptr_t(stream)))
}

// CopyToDevice enqueues a copy of src to dst. Pinned memory is read when the stream gets there; any other is
// read before the call returns, which may wait for the stream.
func (c *Context) CopyToDevice(dst uintptr, src []byte, stream uintptr) error {
	if len(src) == 0 {
		return nil
	}
	return c.check(C.ep_copy_to_device(c.scope, C.cu_u64(dst), first(src), C.size_t(len(src)), C.uintptr_t(stream)))
}

// CopyToHost enqueues a copy from src that fills dst. Keep dst, and leave it alone, until the stream has been
// synchronised. Unless dst is pinned the call may wait for the stream.
func (c *Context) CopyToHost(dst []byte, src, stream uintptr) error {
	if len(dst) == 0 {
		return nil
	}
	return c.check(C.ep_copy_to_host(c.scope, first(dst), C.cu_u64(src), C.size_t(len(dst)), C.uintptr_t(stream)))
}

// Copy enqueues a copy between two device addresses.
func (c *Context) Copy(dst, src uintptr, size int, stream uintptr) error {
	if size <= 0 {
		return checkSize("cuMemcpyDtoDAsync", size, 0)
	}
	return c.check(C.ep_copy(c.scope, C.cu_u64(dst), C.cu_u64(src), C.size_t(size), C.uintptr_t(stream)))
}

// HostAlloc returns uninitialised pinned host memory that every device can address.
func (c *Context) HostAlloc(size int) ([]byte, error) {
	if err := checkSize("cuMemHostAlloc", size, 1); err != nil {
		return nil, err
	}
	r := C.ep_host_alloc(c.scope, C.size_t(size))
	if err := c.check(r.status); err != nil {
		return nil, err
	}
	return unsafe.Slice((*byte)(r.pointer), size), nil
}

// FreeHost releases memory from HostAlloc. It waits for running kernels.
func (c *Context) FreeHost(host []byte) error { return c.check(C.ep_host_free(c.scope, first(host))) }

// HostRegister pins host, which must lie outside Go's heap, and maps it for every device. A range can be
// registered once in a process: see [ErrAlreadyRegistered].
func (c *Context) HostRegister(host []byte) error {
	return c.check(C.ep_host_register(c.scope, first(host), C.size_t(len(host))))
}

// HostUnregister undoes HostRegister. It waits for running kernels.
func (c *Context) HostUnregister(host []byte) error {
	return c.check(C.ep_host_unregister(c.scope, first(host)))
}

// DevicePointer returns the address by which kernels know pinned host memory.
func (c *Context) DevicePointer(host []byte) (uintptr, error) {
	r := C.ep_host_address(c.scope, first(host))
	return uintptr(r.value), c.check(r.status)
}

// MemoryType says where an address points.
type MemoryType int

// The kinds of memory that the driver tells apart.
const (
	UnknownMemory MemoryType = 0 // ordinary host memory, or none at all
	HostMemory    MemoryType = C.EP_CU_MEMORYTYPE_HOST
	DeviceMemory  MemoryType = C.EP_CU_MEMORYTYPE_DEVICE
)

// Pointer is what the driver knows of an address. For [UnknownMemory] every field is zero.
type Pointer struct {
	Type    MemoryType
	Managed bool    // unified memory, which any device can use
	Ordinal int     // the device that holds the memory, or that pinned it
	Start   uintptr // the allocation, or for mapped memory the whole reserved range
	Size    int
}

// Pointer looks an address up. It allocates nothing and is allowed during stream capture.
func (c *Context) Pointer(address uintptr) (Pointer, error) {
	r := C.ep_pointer_info(c.scope, C.cu_u64(address))
	if r.status.code != 0 || r._type == 0 {
		return Pointer{}, c.check(r.status)
	}
	return Pointer{
		Type:    MemoryType(r._type),
		Managed: r.managed != 0,
		Ordinal: int(r.ordinal),
		Start:   uintptr(r.start),
		Size:    int(r.size),
	}, nil
}

func first(b []byte) *C.char { return (*C.char)(unsafe.Pointer(unsafe.SliceData(b))) }

func checkSize(call string, size, least int) error {
	if size < least {
		return fmt.Errorf("%s: the size is %d bytes but must be at least %d", call, size, least)
	}
	return nil
}
