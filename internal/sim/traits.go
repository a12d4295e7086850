//go:build cudasim

package sim

import "time"

// Traits are how one machine's GPU differs from another's. The zero value has GPUDirect RDMA, needs its writes
// flushed as GPUs before Hopper do, and has no fabric handles.
type Traits struct {
	// Hidden makes a descriptor of its memory fail to import, as when a cgroup hides it from the importer.
	Hidden bool
	// Fabric is the NVLink domain within which its fabric handles work, or 0 for none. With NoIMEX it advertises
	// them and then refuses, as a driver without an IMEX channel does.
	Fabric int
	NoIMEX bool

	NoGPUDirect        bool
	OrdersRemoteWrites bool
	NoFlush            bool

	// ReleasePause stops a kernel for so long after each store that releases, so that the host acts on what has
	// been published before the kernel has done any more.
	ReleasePause time.Duration
}

// SetTraits changes a device of an installed simulator, and returns what puts it back. What has read the device's
// attributes already is not told.
func SetTraits(ordinal int, traits Traits) (restore func()) {
	mu.Lock()
	defer mu.Unlock()
	before := devices[ordinal].traits
	devices[ordinal].traits = traits
	return func() { SetTraits(ordinal, before) }
}
