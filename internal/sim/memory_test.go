//go:build cudasim

package sim

import (
	"os"
	"os/exec"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

const poisoned = 0xcdcdcdcd

func TestFreshMemoryIsPoisonedHoweverLarge(t *testing.T) {
	r := open(t, 0)
	const size = 16 << 30
	end := must(r.Alloc(size))(t) + size
	require.NoError(t, r.run("add", 1, arguments{end - 4, end - 8, 1}))
	require.Equal(t, []uint32{poisoned, poisoned + 1}, r.download(end-8, 2))
	free, total, err := r.Memory()
	require.NoError(t, err)
	require.Equal(t, size, total-free)
	requireResult(t, errOutOfMemory, second(r.Alloc(free+1)))
	require.NoError(t, r.Free(end-size))
	requireResult(t, errInvalidValue, r.Free(end-size))
	require.Equal(t, []byte{0xcd, 0xcd}, must(r.HostAlloc(2))(t))
}

func TestTheHostCannotReadDeviceMemory(t *testing.T) {
	r := open(t, 0)
	in, out, err := os.Pipe()
	require.NoError(t, err)
	defer in.Close()
	defer out.Close()
	_, _, errno := unix.Syscall(unix.SYS_WRITE, out.Fd(), r.upload(1), 4)
	require.Equal(t, unix.EFAULT, errno)
}

func TestCopiesAndFillsMoveTheRightBytes(t *testing.T) {
	r, alone := open(t, 0), open(t, 3)
	for _, n := range []int{3, stagedBytes} {
		want := make([]uint32, n)
		for i := range want {
			want[i] = uint32(i) * 2654435761
		}
		src, dst := alone.upload(want...), must(r.Alloc(4*n))(t)
		require.NoError(t, r.Copy(dst, src, 4*n, r.stream))
		require.NoError(t, r.Memset(dst+4, 0x11, 4, r.stream))
		want[1] = 0x11111111
		require.True(t, slices.Equal(want, r.download(dst, n)))

		requireResult(t, errInvalidValue, r.Copy(dst+1, src, 4*n, r.stream))
		requireResult(t, errInvalidValue, r.Memset(dst, 0, 4*n+1, r.stream))
		requireResult(t, errInvalidValue, r.CopyToHost(make([]byte, 4*n+1), dst, r.stream))
		requireResult(t, errInvalidValue, r.CopyToDevice(dst, make([]byte, 4*n+1), r.stream))
	}
}

func TestPinnedMemoryIsReadLateAndPageableMemoryAtOnce(t *testing.T) {
	r := open(t, 0)
	dst, pinned, pageable := r.upload(0, 0), must(r.HostAlloc(1))(t), []byte{1}
	pinned[0] = 1
	release := r.hold(r.stream)
	require.NoError(t, r.CopyToDevice(dst, pinned, r.stream))
	require.NoError(t, r.CopyToDevice(dst+4, pageable, r.stream))
	pinned[0], pageable[0] = 2, 2
	release()
	require.Equal(t, []uint32{2, 1}, r.download(dst, 2))
}

func TestKernelsReachHostMemoryOnlyWhileItIsRegistered(t *testing.T) {
	r, other := open(t, 0), open(t, 3)
	host := must(pages(8192, readWrite))(t)
	defer unmap(host)
	requireResult(t, errInvalidValue, second(r.DevicePointer(host)))
	require.NoError(t, r.HostRegister(host))
	require.ErrorIs(t, other.HostRegister(host[4096:]), launcher.ErrAlreadyRegistered)
	requireResult(t, errInvalidValue, r.HostRegister(must(r.HostAlloc(8))(t)))

	address := must(other.DevicePointer(host[8:]))(t)
	require.Equal(t, launcher.Pointer{Type: launcher.HostMemory, Start: address - 8, Size: 8192}, must(r.Pointer(address))(t))
	require.NoError(t, other.run("signal", 1, arguments{a: address, n: 9}))
	require.EqualValues(t, 9, host[8])

	require.NoError(t, r.HostUnregister(host))
	requireResult(t, errNotRegistered, r.HostUnregister(host))
	require.ErrorContains(t, other.run("signal", 1, arguments{a: address}), "neither device memory nor pinned")
}

func TestPointerNamesTheOwningDevice(t *testing.T) {
	r, other := open(t, 0), open(t, 2)
	address := other.upload(1, 2, 3)
	require.Equal(t, launcher.Pointer{Type: launcher.DeviceMemory, Ordinal: 2, Start: address, Size: 12},
		must(r.Pointer(address+11))(t))
	require.Zero(t, must(r.Pointer(address+12))(t))
	require.Zero(t, must(r.Pointer(uintptr(unsafe.Pointer(r))))(t))
}

func TestSharedMemoryOutlivesItsCreator(t *testing.T) {
	a, b, alone := open(t, 0), open(t, 1), open(t, 3)
	created := must(a.CreateShared(100))(t)
	require.Equal(t, granule, created.Size)
	requireResult(t, errInvalidDevice, second(alone.ImportShared(created.FD, 100)))
	requireResult(t, errInvalidValue, second(b.ImportShared(created.FD, granule+1)))
	requireResult(t, errInvalidValue, second(b.ImportShared(-1, 100)))
	imported := must(b.ImportShared(created.FD, 100))(t)
	require.Equal(t, 0, must(b.Pointer(imported.Address))(t).Ordinal)

	require.NoError(t, a.run("signal", 1, arguments{a: created.Address, n: 5}))
	require.NoError(t, created.Close())
	require.Equal(t, []uint32{5, poisoned}, b.download(imported.Address, 2))
	requireResult(t, errIllegalAddress, a.run("signal", 1, arguments{a: imported.Address}))
	require.NoError(t, imported.Close())
	require.Empty(t, reservations)
}

func TestKernelsOfTwoProcessesSignalThroughSharedMemory(t *testing.T) {
	const role, inherited = "CUDASIM_TEST_PEER", 3
	if os.Getenv(role) != "" {
		r := open(t, 1)
		shared := must(r.ImportShared(inherited, 8))(t)
		require.NoError(t, r.run("signal", 1, arguments{a: shared.Address, n: 42}))
		return
	}
	r := open(t, 0)
	shared := must(r.CreateShared(8))(t)
	defer shared.Close()
	require.NoError(t, r.Memset(shared.Address, 0, 8, r.stream))
	require.NoError(t, r.SynchronizeStream(r.stream))
	require.NoError(t, r.launch(r.stream, "await", 1, arguments{a: shared.Address}))

	file := os.NewFile(uintptr(must(unix.Dup(shared.FD))(t)), "shared")
	defer file.Close()
	peer := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$", "-test.timeout=1m")
	peer.Env, peer.ExtraFiles = append(os.Environ(), role+"=1"), []*os.File{file}
	out, err := peer.CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Equal(t, []uint32{42}, r.download(shared.Address, 1))
}
