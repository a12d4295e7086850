//go:build cudasim

package sim

import "C"

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/epmesh/epmesh/internal/sim/ptx"
)

const (
	readWrite = unix.PROT_READ | unix.PROT_WRITE
	// guardBytes of address lie unused on either side of an allocation, so that an overrun hits no neighbour.
	guardBytes = 1 << 20
	// allocAlignment is all that cuMemAlloc promises, so it is all that an allocation gets.
	allocAlignment = 256
	// The host reads pinned memory directly, so poisoning it touches it. Only this much of a block is poisoned.
	poisonedHostBytes = 1 << 20

	portableAndMapped = 3 // the flags of cuMemHostAlloc and cuMemHostRegister that are simulated
)

//export cuMemGetInfo_v2
func cuMemGetInfo_v2(free, total *uint64) result {
	return inContext(func(c *context) result {
		*free, *total = deviceBytes-c.device.used, deviceBytes
		return success
	})
}

//export cuMemAlloc_v2
func cuMemAlloc_v2(address *uint64, size uint64) result {
	return outsideCapture(func(c *context) result {
		d := c.device
		switch {
		case size == 0:
			return errInvalidValue
		case size > deviceBytes-d.used:
			return errOutOfMemory
		}
		reserved, err := pages(size+2*guardBytes, unix.PROT_NONE)
		if err != nil {
			return errOutOfMemory
		}
		data, err := pages(size, readWrite)
		if err != nil {
			unmap(reserved)
			return errOutOfMemory
		}
		d.used += size
		*address = addressOf(reserved) + guardBytes - allocAlignment
		space.add(&allocation{
			owner: owner{c}, kind: deviceAlloc, device: d,
			Region: ptx.Region{Start: *address, Data: data, Key: ptx.Poison},
			release: func() {
				d.used -= size
				unmap(data)
				unmap(reserved)
			},
		})
		return success
	})
}

// release waits for the work that may use an allocation, then removes it.
func release(address uint64, kind allocationKind, unknown result) result {
	return outsideCapture(func(c *context) result {
		a := space.starting(address, kind)
		if a == nil {
			return unknown
		}
		if r := c.synchronize(); r != success {
			return r
		}
		a.context.synchronize()
		space.remove(a)
		return success
	})
}

//export cuMemFree_v2
func cuMemFree_v2(address uint64) result {
	if address == 0 {
		return inContext(func(*context) result { return success })
	}
	return release(address, deviceAlloc, errInvalidValue)
}

//export cuMemHostAlloc
func cuMemHostAlloc(pointer *unsafe.Pointer, size uint64, flags uint32) result {
	return outsideCapture(func(c *context) result {
		switch {
		case size == 0:
			return errInvalidValue
		case flags != portableAndMapped:
			return errNotSupported
		case size > deviceBytes:
			return errOutOfMemory
		}
		block, err := pages(size+guardBytes, readWrite)
		if err != nil {
			return errOutOfMemory
		}
		fill(block[:min(size, poisonedHostBytes)], ptx.Poison)
		*pointer = unsafe.Pointer(&block[0])
		space.add(&allocation{
			owner: owner{c}, kind: hostAlloc, device: c.device,
			Region:  ptx.Region{Start: addressOf(block), Data: block[:size]},
			release: func() { unmap(block) },
		})
		return success
	})
}

//export cuMemFreeHost
func cuMemFreeHost(pointer uintptr) result {
	return release(uint64(pointer), hostAlloc, errInvalidValue)
}

//export cuMemHostRegister_v2
func cuMemHostRegister_v2(pointer *byte, size uint64, flags uint32) result {
	return outsideCapture(func(c *context) result {
		if pointer == nil || size == 0 {
			return errInvalidValue
		}
		data := unsafe.Slice(pointer, size)
		switch taken := space.overlapping(addressOf(data), size); {
		case flags != portableAndMapped:
			return errNotSupported
		case taken != nil && taken.kind == hostRegistered:
			return errAlreadyRegistered
		case taken != nil || !isMapped(addressOf(data), size):
			return errInvalidValue
		}
		space.add(&allocation{
			owner: owner{c}, kind: hostRegistered, device: c.device,
			Region: ptx.Region{Start: addressOf(data), Data: data},
		})
		return success
	})
}

// isMapped relies on msync, which fails on a range with a hole in it.
func isMapped(address, size uint64) bool {
	within := address % uint64(os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MSYNC, uintptr(address-within), uintptr(size+within), unix.MS_ASYNC)
	return errno == 0
}

//export cuMemHostUnregister
func cuMemHostUnregister(pointer uintptr) result {
	return release(uint64(pointer), hostRegistered, errNotRegistered)
}

//export cuMemHostGetDevicePointer_v2
func cuMemHostGetDevicePointer_v2(address *uint64, pointer uintptr, flags uint32) result {
	return inContext(func(*context) result {
		if a := space.holding(uint64(pointer), 1); a == nil || !a.onHost() || flags != 0 {
			return errInvalidValue
		}
		*address = uint64(pointer)
		return success
	})
}

//export cuPointerGetAttributes
func cuPointerGetAttributes(count uint32, attributes *uint32, values *unsafe.Pointer, address uint64) result {
	const (
		memoryType, isManaged, deviceOrdinal, rangeStart, rangeSize = 2, 8, 9, 11, 12
		hostMemory, deviceMemory                                    = 1, 2
		noDevice                                                    = -2
	)
	return initialised(func() result {
		typ, ordinal, start, size := 0, noDevice, uint64(0), uint64(0)
		if a := space.holding(address, 1); a != nil {
			typ, ordinal, start, size = deviceMemory, a.device.ordinal, a.Start, uint64(len(a.Data))
			if a.onHost() {
				typ = hostMemory
			}
			if a.kind == mapped {
				r := reservationHolding(start, size)
				start, size = r.start, r.size
			}
		}
		for i, value := range unsafe.Slice(values, count) {
			switch unsafe.Slice(attributes, count)[i] {
			case memoryType:
				*(*uint32)(value) = uint32(typ)
			case isManaged:
				*(*uint32)(value) = 0
			case deviceOrdinal:
				*(*int32)(value) = int32(ordinal)
			case rangeStart:
				*(*uint64)(value) = start
			case rangeSize:
				*(*uint64)(value) = size
			default:
				return errNotSupported
			}
		}
		return success
	})
}
