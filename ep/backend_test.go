package ep_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/kernels"
)

// gpu is the part of a cuda.Device that builds without cgo.
type gpu interface {
	kernels.Device
	Alloc(bytes int) (uintptr, error)
	Free(address uintptr) error
	Upload(address uintptr, from []byte, stream kernels.Stream) error
	Download(to []byte, address uintptr, stream kernels.Stream) error
	NewStream() (kernels.Stream, error)
	DestroyStream(kernels.Stream) error
	Synchronize(kernels.Stream) error
	Close() error
}

// A opener opens the device of one rank. The nil opener is the CPU.
type opener func() (gpu, error)

// A backend is a choice of devices and a transport, named "devices/transport".
type backend struct {
	name      string
	devices   []opener // taken by the ranks in turn
	transport func() channels.Transport
}

func (b backend) onGPU() bool { return len(b.devices) > 0 }

// inPlace reports whether ranks read each other's windows, and so send no copies.
func (b backend) inPlace() bool {
	return strings.HasSuffix(b.name, "/inproc") || strings.HasSuffix(b.name, "/shm")
}

// transports grows with cgo.
var transports = map[string]func() channels.Transport{
	"inproc": func() channels.Transport { return &inproc.Network{} },
	"copy":   func() channels.Transport { return &inproc.Network{Copy: true} },
}

var (
	// gpuBackends is empty without cgo, or without a GPU or the simulator.
	gpuBackends = func() []backend { return nil }
	// simulated says that the GPUs are the simulator's.
	simulated bool
)

func backendsOf(name string, devices []opener, ways ...string) (backends []backend) {
	for _, way := range ways {
		if transport := transports[way]; transport != nil {
			backends = append(backends, backend{name + "/" + way, devices, transport})
		}
	}
	return backends
}

func allBackends() []backend {
	return append(backendsOf("cpu", nil, "inproc", "copy", "shm", "tcp", "rma"), gpuBackends()...)
}

// plainBackend is for what depends on neither device nor transport.
func plainBackend() backend { return allBackends()[0] }

// The prefixes of the backends that most tests run on: every transport on the CPU, and the three ways in which a GPU waits and sends.
var (
	mainGPUs     = []string{"grid/inproc", "device/inproc", "host/copy"}
	mainBackends = append([]string{"cpu/"}, mainGPUs...)
)

// onBackends runs a subtest on each backend whose name has one of the prefixes.
func onBackends(t *testing.T, prefixes []string, test func(*testing.T, backend)) {
	t.Helper()
	backends := slices.DeleteFunc(allBackends(), func(b backend) bool {
		return !slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(b.name, prefix) })
	})
	if len(backends) == 0 {
		t.Skipf("none of %v is here: GPU backends need cgo, and a GPU or -tags cudasim", prefixes)
	}
	for _, b := range backends {
		t.Run(b.name, func(t *testing.T) { test(t, b) })
	}
}
