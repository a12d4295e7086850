//go:build cudasim

package sim

import "C"

import (
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/epmesh/epmesh/internal/sim/ptx"
)

const (
	granule        = 2 << 20
	posixFD        = 1 // CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
	fabricType     = 8 // CU_MEM_HANDLE_TYPE_FABRIC
	pinnedType     = 1 // CU_MEM_ALLOCATION_TYPE_PINNED
	deviceLocation = 1 // CU_MEM_LOCATION_TYPE_DEVICE
	readWriteFlags = 3 // CU_MEM_ACCESS_FLAGS_PROT_READWRITE

	// After its contents, the file of a physical allocation holds this text and the ordinal of its device.
	trailerText  = "epmesh cudasim memory of device "
	trailerBytes = len(trailerText) + 1
)

// allocationProp is the start of CUmemAllocationProp.
type allocationProp struct {
	typ, handleTypes, location uint32
	ordinal                    int32
	_                          uintptr
	_, forNIC                  uint8
}

// accessDesc is CUmemAccessDesc.
type accessDesc struct {
	location uint32
	ordinal  int32
	flags    uint32
}

// physical is device memory without an address: a memfd, which the kernel keeps while anyone has it open or mapped.
type physical struct {
	fd          int
	size        uint64
	device      *device
	charged     uint64 // against the device, in the process that created it
	handleTypes uint32 // that it can be exported as
	forNIC      bool
	imported    bool
	overFabric  bool // imported so, which needs no peer access
	references  int  // its handle and its mappings
}

func (p *physical) drop() {
	if p.references--; p.references == 0 {
		p.device.used -= p.charged
		_ = unix.Close(p.fd) // nothing is written through the descriptor
	}
}

type reservation struct {
	start, size uint64
	pages       []byte
}

var reservations []*reservation

func reservationHolding(address, size uint64) *reservation {
	for _, r := range reservations {
		if address >= r.start && size <= r.size && address-r.start <= r.size-size {
			return r
		}
	}
	return nil
}

func onLocation(pointer unsafe.Pointer, body func(*allocationProp, *device) result) result {
	prop := (*allocationProp)(pointer)
	if prop.typ != pinnedType || prop.location != deviceLocation || prop.handleTypes&^(posixFD|fabricType) != 0 {
		return errInvalidValue
	}
	return onDevice(prop.ordinal, func(d *device) result { return body(prop, d) })
}

//export cuMemGetAllocationGranularity
func cuMemGetAllocationGranularity(size *uint64, prop unsafe.Pointer, _ uint32) result {
	return onLocation(prop, func(*allocationProp, *device) result {
		*size = granule
		return success
	})
}

//export cuMemCreate
func cuMemCreate(handle *uintptr, size uint64, pointer unsafe.Pointer, flags uint64) result {
	return onLocation(pointer, func(prop *allocationProp, d *device) result {
		switch {
		case size == 0 || size%granule != 0 || flags != 0:
			return errInvalidValue
		case prop.forNIC != 0 && d.traits.NoGPUDirect, prop.handleTypes&fabricType != 0 && d.traits.Fabric == 0:
			return errNotSupported
		case prop.handleTypes&fabricType != 0 && d.traits.NoIMEX:
			return errNotPermitted
		case size > deviceBytes-d.used:
			return errOutOfMemory
		}
		fd, err := unix.MemfdCreate("epmesh-cudasim", unix.MFD_CLOEXEC)
		if err != nil {
			return errOperatingSystem.because(err)
		}
		p := &physical{fd: fd, size: size, device: d, charged: size, handleTypes: prop.handleTypes, forNIC: prop.forNIC != 0, references: 1}
		d.used += size
		if _, err := unix.Pwrite(fd, append([]byte(trailerText), byte(d.ordinal)), int64(size)); err != nil {
			p.drop()
			return errOperatingSystem.because(err)
		}
		*handle = newHandle(p)
		return success
	})
}

func onPhysical(handle uintptr, body func(*physical) result) result {
	return initialised(func() result {
		if p := lookup[physical](handle); p != nil {
			return body(p)
		}
		return errInvalidValue
	})
}

//export cuMemRelease
func cuMemRelease(handle uintptr) result {
	return onPhysical(handle, func(p *physical) result {
		delete(handles, handle)
		p.drop()
		return success
	})
}

//export cuMemExportToShareableHandle
func cuMemExportToShareableHandle(to unsafe.Pointer, handle uintptr, typ uint32, flags uint64) result {
	return onPhysical(handle, func(p *physical) result {
		switch {
		case p.handleTypes&typ == 0 || typ != posixFD && typ != fabricType || flags != 0:
			return errInvalidValue
		case typ == fabricType:
			return exportFabric((*fabricHandle)(to), p)
		}
		exported, err := unix.FcntlInt(uintptr(p.fd), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return errOperatingSystem.because(err)
		}
		*(*int32)(to) = int32(exported)
		return success
	})
}

// cuMemImportFromShareableHandle takes a descriptor as the value of its second argument, which Go must
// therefore not take for a pointer.
//
//export cuMemImportFromShareableHandle
func cuMemImportFromShareableHandle(handle *uintptr, exported uintptr, typ uint32) result {
	switch typ {
	case fabricType:
		return inContext(func(c *context) result {
			return importFabric(handle, *(**fabricHandle)(unsafe.Pointer(&exported)), c.device)
		})
	case posixFD:
		return initialised(func() result { return importFile(handle, exported, false) })
	}
	return errInvalidValue
}

// importFile makes a handle for the file of a physical allocation. Over the fabric its device need not be visible.
func importFile(handle *uintptr, fd uintptr, overFabric bool) result {
	var stat unix.Stat_t
	if unix.Fstat(int(fd), &stat) != nil || stat.Size%granule != int64(trailerBytes) {
		return errInvalidValue
	}
	var trailer [trailerBytes]byte
	size := stat.Size - int64(trailerBytes)
	if _, err := unix.Pread(int(fd), trailer[:], size); err != nil || string(trailer[:len(trailerText)]) != trailerText {
		return errInvalidValue
	}
	d := deviceAt(int32(trailer[len(trailerText)]))
	if d == nil || d.traits.Hidden && !overFabric {
		return errInvalidDevice
	}
	own, err := unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return errOperatingSystem.because(err)
	}
	*handle = newHandle(&physical{fd: own, size: uint64(size), device: d, imported: true, overFabric: overFabric, references: 1})
	return success
}

//export cuMemAddressReserve
func cuMemAddressReserve(address *uint64, size, alignment, _, flags uint64) result {
	return initialised(func() result {
		if size == 0 || size%granule != 0 || alignment&(alignment-1) != 0 || flags != 0 {
			return errInvalidValue
		}
		alignment = max(alignment, granule)
		reserved, err := pages(size+alignment+guardBytes, unix.PROT_NONE)
		if err != nil {
			return errOutOfMemory
		}
		*address = (addressOf(reserved) + alignment) &^ (alignment - 1)
		reservations = append(reservations, &reservation{*address, size, reserved})
		return success
	})
}

//export cuMemAddressFree
func cuMemAddressFree(address, size uint64) result {
	return initialised(func() result {
		r := reservationHolding(address, size)
		if r == nil || r.size != size || space.overlapping(address, size) != nil {
			return errInvalidValue
		}
		reservations = slices.DeleteFunc(reservations, func(other *reservation) bool { return other == r })
		unmap(r.pages)
		return success
	})
}

//export cuMemMap
func cuMemMap(address, size, offset uint64, handle uintptr, flags uint64) result {
	return onPhysical(handle, func(p *physical) result {
		switch {
		case address%granule != 0 || flags != 0 || size > p.size:
			return errInvalidValue
		case reservationHolding(address, size) == nil || space.overlapping(address, size) != nil:
			return errInvalidValue
		case offset != 0 || size != p.size:
			return errNotSupported
		}
		data, err := unix.Mmap(p.fd, 0, int(size), readWrite, unix.MAP_SHARED)
		if err != nil {
			return errOutOfMemory
		}
		p.references++
		space.add(&allocation{
			kind: mapped, device: p.device, imported: p.imported, overFabric: p.overFabric, forNIC: p.forNIC,
			Region: ptx.Region{Start: address, Data: data, Key: ptx.Poison},
			release: func() {
				unmap(data)
				p.drop()
			},
		})
		return success
	})
}

func onMapping(address, size uint64, body func(*allocation) result) result {
	return initialised(func() result {
		if a := space.starting(address, mapped); a != nil && uint64(len(a.Data)) == size {
			return body(a)
		}
		return errInvalidValue
	})
}

// cuMemUnmap does not wait, so a kernel that still uses the mapping faults.
//
//export cuMemUnmap
func cuMemUnmap(address, size uint64) result {
	return onMapping(address, size, func(a *allocation) result {
		space.remove(a)
		return success
	})
}

//export cuMemSetAccess
func cuMemSetAccess(address, size uint64, descriptions unsafe.Pointer, count uint64) result {
	return onMapping(address, size, func(a *allocation) result {
		space.Lock()
		defer space.Unlock()
		for _, access := range unsafe.Slice((*accessDesc)(descriptions), count) {
			switch d := deviceAt(access.ordinal); {
			case access.location != deviceLocation || access.flags != readWriteFlags:
				return errNotSupported
			case d == nil || !a.overFabric && !d.reaches(a.device):
				return errInvalidDevice
			default:
				a.readers |= d.bit()
			}
		}
		return success
	})
}
