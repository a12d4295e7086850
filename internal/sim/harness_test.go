//go:build cudasim

package sim

import (
	_ "embed"
	"os"
	"runtime"
	"sync/atomic"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

//go:embed testdata/kernels.ptx
var kernels []byte

func TestMain(m *testing.M) {
	// Devices 0, 1 and 2 are peers; device 3 stands alone.
	os.Setenv("EPMESH_SIM_DEVICES", "4")
	os.Setenv("EPMESH_SIM_ISLAND", "3")
	os.Exit(m.Run())
}

type arguments struct{ a, b, n uintptr }

// A harness is an open device with the test kernels and a stream. Closing its context cleans everything up.
type harness struct {
	*launcher.Context
	t      *testing.T
	module *launcher.Module
	stream uintptr
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		require.NoError(t, err)
		return value
	}
}

func open(t *testing.T, ordinal int) *harness {
	c := must(must(Driver())(t).Open(ordinal))(t)
	t.Cleanup(func() { require.NoError(t, c.Close()) })
	return &harness{c, t, must(c.LoadModule(kernels))(t), must(c.CreateStream())(t)}
}

func lockThread(t *testing.T) {
	runtime.LockOSThread()
	t.Cleanup(runtime.UnlockOSThread)
}

// elsewhere runs f on another thread than that of a locked caller.
func elsewhere(f func() error) error {
	done := make(chan error)
	go func() { done <- f() }()
	return <-done
}

func requireResult(t *testing.T, want result, err error) {
	t.Helper()
	var refusal *launcher.Error
	require.ErrorAs(t, err, &refusal)
	require.Equal(t, resultNames[want], refusal.Name, "%v", err)
}

func second[T any](_ T, err error) error { return err }

func (r *harness) function(name string) *launcher.Function { return must(r.module.Function(name))(r.t) }

func (r *harness) launch(stream uintptr, name string, threads int, args arguments) error {
	return r.Launch(r.function(name), 1, threads, stream, unsafe.Pointer(&args), unsafe.Sizeof(args))
}

// run launches one block and waits for it.
func (r *harness) run(name string, threads int, args arguments) error {
	require.NoError(r.t, r.launch(r.stream, name, threads, args))
	return r.SynchronizeStream(r.stream)
}

func asBytes(words []uint32) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(&words[0])), 4*len(words))
}

func (r *harness) upload(words ...uint32) uintptr {
	address := must(r.Alloc(4 * len(words)))(r.t)
	require.NoError(r.t, r.CopyToDevice(address, asBytes(words), r.stream))
	require.NoError(r.t, r.SynchronizeStream(r.stream))
	return address
}

func (r *harness) download(address uintptr, n int) []uint32 {
	words := make([]uint32, n)
	require.NoError(r.t, r.CopyToHost(asBytes(words), address, r.stream))
	require.NoError(r.t, r.SynchronizeStream(r.stream))
	return words
}

// flag returns a pinned word that holds zero, and its device address.
func (r *harness) flag() (*atomic.Uint32, uintptr) {
	host := must(r.HostAlloc(4))(r.t)
	clear(host)
	return (*atomic.Uint32)(unsafe.Pointer(&host[0])), must(r.DevicePointer(host))(r.t)
}

// hold blocks a stream with a waiting kernel until the returned function is called.
func (r *harness) hold(stream uintptr) (release func()) {
	word, address := r.flag()
	require.NoError(r.t, r.launch(stream, "await", 1, arguments{a: address}))
	return func() { word.Store(1) }
}
