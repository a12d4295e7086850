//go:build cudasim

package sim

import "C"

import (
	"crypto/subtle"
	"fmt"
	"unsafe"

	"github.com/epmesh/epmesh/internal/sim/ptx"
)

// A copy from pageable memory of up to stagedBytes returns at once. A longer one waits for the stream.
const stagedBytes = 64 << 10

// A place is one end of a copy. An address is looked up when the copy runs, since a graph may outlive it.
type place struct {
	address  uint64
	pageable []byte
}

func (p place) resolve(size uint64) (data []byte, key byte, err error) {
	if p.pageable != nil {
		return p.pageable, 0, nil
	}
	a := space.holding(p.address, size)
	if a == nil {
		return nil, 0, fmt.Errorf("the %d bytes at %#x were freed before a copy or fill reached them", size, p.address)
	}
	return a.Data[p.address-a.Start:][:size], a.Key, nil
}

var poisonPage = func() (page [4096]byte) {
	fill(page[:], ptx.Poison)
	return page
}()

func (o *op) transfer() error {
	space.RLock()
	defer space.RUnlock()
	dst, dstKey, err := o.dst.resolve(o.size)
	if err != nil {
		return err
	}
	if o.kind == opFill {
		fill(dst, o.value^dstKey)
		return nil
	}
	src, srcKey, err := o.src.resolve(o.size)
	if err != nil {
		return err
	}
	if dstKey == srcKey {
		copy(dst, src)
		return nil
	}
	for len(src) > 0 {
		n := subtle.XORBytes(dst, src, poisonPage[:])
		dst, src = dst[n:], src[n:]
	}
	return nil
}

// copyable reports whether a range lies in one allocation. Copy engines need no peer access.
func copyable(address, size uint64) bool {
	a := space.holding(address, size)
	return a != nil && (a.kind != mapped || a.readers != 0)
}

// hostPlace refuses device memory, and a range that is only partly pinned.
func hostPlace(pointer *byte, size uint64) (place, bool) {
	if pointer == nil {
		return place{}, false
	}
	address := uint64(uintptr(unsafe.Pointer(pointer)))
	if space.overlapping(address, size) == nil {
		return place{pageable: unsafe.Slice(pointer, size)}, true
	}
	a := space.holding(address, size)
	return place{address: address}, a != nil && a.onHost()
}

// submitCopy returns only when it has done with the caller's pageable memory.
func (s *stream) submitCopy(dst, src place, size uint64) result {
	o := op{kind: opCopy, dst: dst, src: src, size: size}
	switch {
	case dst.pageable == nil && src.pageable == nil:
		return s.submit(o)
	case s.capture != nil:
		return s.refuseCapture()
	case src.pageable != nil && size <= stagedBytes:
		o.src.pageable, o.bytes = nil, src.pageable
		return s.submit(o)
	}
	s.enqueue(o)
	return s.mark().wait()
}

//export cuMemsetD8Async
func cuMemsetD8Async(dst uint64, value byte, size uint64, handle uintptr) result {
	return onStream(handle, func(s *stream) result {
		if a := space.holding(dst, size); a == nil || !a.visibleTo(s.context) {
			return errInvalidValue
		}
		return s.submit(op{kind: opFill, dst: place{address: dst}, value: value, size: size})
	})
}

//export cuMemcpyHtoDAsync_v2
func cuMemcpyHtoDAsync_v2(dst uint64, src *byte, size uint64, handle uintptr) result {
	return onStream(handle, func(s *stream) result {
		from, ok := hostPlace(src, size)
		if !ok || !copyable(dst, size) {
			return errInvalidValue
		}
		return s.submitCopy(place{address: dst}, from, size)
	})
}

//export cuMemcpyDtoHAsync_v2
func cuMemcpyDtoHAsync_v2(dst *byte, src, size uint64, handle uintptr) result {
	return onStream(handle, func(s *stream) result {
		to, ok := hostPlace(dst, size)
		if !ok || !copyable(src, size) {
			return errInvalidValue
		}
		return s.submitCopy(to, place{address: src}, size)
	})
}

//export cuMemcpyDtoDAsync_v2
func cuMemcpyDtoDAsync_v2(dst, src, size uint64, handle uintptr) result {
	return onStream(handle, func(s *stream) result {
		if !copyable(dst, size) || !copyable(src, size) {
			return errInvalidValue
		}
		return s.submitCopy(place{address: dst}, place{address: src}, size)
	})
}
