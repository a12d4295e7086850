//go:build cudasim

package sim

import "C"

import (
	"fmt"

	"github.com/epmesh/epmesh/internal/sim/ptx"
)

// remoteWrite is bytes that a NIC has delivered, in the form in which device memory keeps them.
type remoteWrite struct{ to, bytes []byte }

// onNICMemory runs body under the lock, with the stored form of a range that a NIC may reach.
func onNICMemory(address uintptr, size int, body func(a *allocation, stored []byte)) error {
	mu.Lock()
	defer mu.Unlock()
	a := space.holding(uint64(address), uint64(size))
	if a == nil || !a.forNIC {
		return fmt.Errorf("cudasim: the %d bytes at %#x were not created for GPUDirect RDMA", size, address)
	}
	body(a, a.Data[uint64(address)-a.Start:][:size])
	return nil
}

func toggled(to, from []byte) []byte {
	for i, b := range from {
		to[i] = b ^ ptx.Poison
	}
	return to
}

// RemoteRead reads device memory as a NIC does.
func RemoteRead(to []byte, address uintptr) error {
	return onNICMemory(address, len(to), func(_ *allocation, stored []byte) { toggled(to, stored) })
}

// RemoteWrite writes device memory as a NIC does. Unless the device orders such writes, nothing sees the bytes
// before cuFlushGPUDirectRDMAWrites.
func RemoteWrite(address uintptr, from []byte) error {
	return onNICMemory(address, len(from), func(a *allocation, stored []byte) {
		if a.device.traits.OrdersRemoteWrites {
			toggled(stored, from)
		} else {
			a.unflushed = append(a.unflushed, remoteWrite{stored, toggled(make([]byte, len(from)), from)})
		}
	})
}

//export cuFlushGPUDirectRDMAWrites
func cuFlushGPUDirectRDMAWrites(target, scope uint32) result {
	return inContext(func(c *context) result {
		switch {
		case target != 0 || scope != 100 && scope != 200:
			return errInvalidValue
		case c.device.traits.NoFlush:
			return errNotSupported
		}
		for _, a := range space.sorted {
			if a.device != c.device {
				continue
			}
			for _, w := range a.unflushed {
				copy(w.to, w.bytes)
			}
			a.unflushed = nil
		}
		return success
	})
}
