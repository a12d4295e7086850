//go:build cudasim

package sim

import "C"

import (
	"fmt"
	"unsafe"
)

const deviceBytes = 80 << 30

type device struct {
	ordinal int
	used    uint64
	primary *context
	traits  Traits
}

func newDevice(ordinal int) *device {
	d := &device{ordinal: ordinal, traits: Traits{Fabric: config.fabric}}
	d.primary = &context{device: d}
	d.primary.handle = newHandle(d.primary)
	return d
}

func (d *device) bit() uint64 { return 1 << d.ordinal }

func (d *device) reaches(other *device) bool {
	return d.ordinal/config.island == other.ordinal/config.island
}

func deviceAt(ordinal int32) *device {
	if ordinal < 0 || int(ordinal) >= len(devices) {
		return nil
	}
	return devices[ordinal]
}

// onDevice runs the body of an entry point that names a device.
func onDevice(ordinal int32, body func(*device) result) result {
	return initialised(func() result {
		if d := deviceAt(ordinal); d != nil {
			return body(d)
		}
		return errInvalidDevice
	})
}

func putString(buffer *byte, size int32, s string) result {
	if size < 1 {
		return errInvalidValue
	}
	out := unsafe.Slice(buffer, size)
	out[copy(out[:size-1], s)] = 0
	return success
}

//export cuDeviceGetCount
func cuDeviceGetCount(count *int32) result {
	return initialised(func() result {
		*count = int32(len(devices))
		return success
	})
}

//export cuDeviceGet
func cuDeviceGet(handle *int32, ordinal int32) result {
	return onDevice(ordinal, func(*device) result {
		*handle = ordinal
		return success
	})
}

//export cuDeviceGetName
func cuDeviceGetName(name *byte, size, ordinal int32) result {
	return onDevice(ordinal, func(*device) result {
		return putString(name, size, fmt.Sprintf("epmesh PTX simulator (sm_%d)", config.arch))
	})
}

//export cuDeviceGetPCIBusId
func cuDeviceGetPCIBusId(id *byte, size, ordinal int32) result {
	return onDevice(ordinal, func(*device) result { return putString(id, size, fmt.Sprintf("ffff:%02x:00.0", ordinal)) })
}

//export cuDeviceGetUuid_v2
func cuDeviceGetUuid_v2(uuid *byte, ordinal int32) result {
	return onDevice(ordinal, func(*device) result {
		copy(unsafe.Slice(uuid, 16), append([]byte("epmesh cudasim "), byte(ordinal)))
		return success
	})
}

func oneIf(set bool) int {
	if set {
		return 1
	}
	return 0
}

//export cuDeviceGetAttribute
func cuDeviceGetAttribute(value *int32, attribute uint32, ordinal int32) result {
	return onDevice(ordinal, func(d *device) result {
		known, ok := map[uint32]int{
			16:  config.multiprocessors,
			75:  config.arch / 10,
			76:  config.arch % 10,
			102: 1, // virtual memory management
			103: 1, // file descriptors as handles
			110: oneIf(!d.traits.NoGPUDirect),
			117: oneIf(!d.traits.NoFlush),
			118: 100 * oneIf(d.traits.OrdersRemoteWrites),
			128: oneIf(d.traits.Fabric != 0),
		}[attribute]
		if !ok {
			return errInvalidValue
		}
		*value = int32(known)
		return success
	})
}

//export cuDeviceCanAccessPeer
func cuDeviceCanAccessPeer(can *int32, ordinal, peerOrdinal int32) result {
	return onDevice(ordinal, func(d *device) result {
		peer := deviceAt(peerOrdinal)
		if peer == nil {
			return errInvalidDevice
		}
		*can = 0
		if peer != d && d.reaches(peer) {
			*can = 1
		}
		return success
	})
}
