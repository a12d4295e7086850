//go:build cudasim

package sim

import (
	"os"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/sim/ptx"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

func TestDevicesAreDistinctAndSayThatTheyAreSimulated(t *testing.T) {
	driver := must(Driver())(t)
	require.Equal(t, 4, driver.Count())
	require.Equal(t, 12090, driver.Version())
	first, last := must(driver.Device(0))(t), must(driver.Device(3))(t)
	require.Contains(t, first.Name, "simulator")
	require.Equal(t, "GPU-65706d65-7368-2063-7564-6173696d2000", first.UUID)
	require.NotEqual(t, first.UUID, last.UUID)
	require.NotEqual(t, first.PCIBusID, last.PCIBusID)
	require.Equal(t, config.arch, 10*first.Major+first.Minor)
	require.Equal(t, config.multiprocessors, first.Multiprocessors)
	require.True(t, first.CanShare)
	require.ErrorContains(t, second(driver.Open(4)), "device 4 is outside 0..3")
}

func TestABadSettingIsNamed(t *testing.T) {
	_, err := parseSettings(func(name string) string { return map[string]string{"EPMESH_SIM_ARCH": "75"}[name] })
	require.ErrorContains(t, err, `EPMESH_SIM_ARCH is "75" but must be a number in 80..90`)
}

func TestCallsLeaveTheThreadsContextAsItWas(t *testing.T) {
	lockThread(t)
	a, b := open(t, 0), open(t, 1)
	driver := a.Driver()
	for _, current := range []uintptr{b.Handle(), a.Handle(), 0} {
		require.NoError(t, driver.SetCurrent(current))
		require.Equal(t, 0, must(a.Pointer(a.upload(1)))(t).Ordinal)
		requireResult(t, errInvalidValue, a.Relaxed().Free(12345))
		require.Equal(t, current, must(driver.Current())(t))
		require.Equal(t, launcher.CaptureGlobal, must(driver.ExchangeCaptureMode(launcher.CaptureGlobal))(t))
	}
}

func TestACurrentContextBelongsToOneThread(t *testing.T) {
	lockThread(t)
	r := open(t, 0)
	var address uint64
	require.Equal(t, errInvalidContext, cuMemAlloc_v2(&address, 8))
	require.NoError(t, r.Driver().SetCurrent(r.Handle()))
	require.Equal(t, success, cuMemAlloc_v2(&address, 8))
	other := make(chan result)
	go func() { other <- cuMemAlloc_v2(&address, 8) }()
	require.Equal(t, errInvalidContext, <-other)
	require.NoError(t, r.Driver().SetCurrent(0))
}

func TestAWrongContextIsCaught(t *testing.T) {
	a, b := open(t, 0), open(t, 1)
	args := arguments{a: a.upload(0), n: 1}
	requireResult(t, errInvalidHandle, a.launch(b.stream, "signal", 1, args))
	requireResult(t, errInvalidHandle, a.Launch(b.function("signal"), 1, 1, a.stream, unsafe.Pointer(&args), unsafe.Sizeof(args)))
	requireResult(t, errInvalidHandle, a.RecordEvent(must(b.CreateEvent(false))(t), a.stream))
	requireResult(t, errInvalidValue, b.Memset(args.a, 0, 4, b.stream))
	err := b.run("signal", 1, args)
	requireResult(t, errIllegalAddress, err)
	require.ErrorContains(t, err, "memory of device 0, to which device 1 has no access")
}

func TestPeerAccessIsOneWayAndOnlyBetweenPeers(t *testing.T) {
	a, b, alone := open(t, 0), open(t, 1), open(t, 3)
	for ordinal, want := range []bool{false, true, true, false} {
		require.Equal(t, want, must(a.CanAccessPeer(ordinal))(t))
	}
	requireResult(t, errPeerAccessUnsupported, a.EnablePeerAccess(alone.Context))
	require.NoError(t, a.EnablePeerAccess(b.Context))
	require.NoError(t, a.EnablePeerAccess(b.Context))
	ours, theirs := a.upload(0), b.upload(0)
	require.NoError(t, a.run("signal", 1, arguments{a: theirs, n: 7}))
	require.Equal(t, []uint32{7}, b.download(theirs, 1))
	requireResult(t, errIllegalAddress, b.run("signal", 1, arguments{a: ours}))
}

func TestPlantedKernelBugsAreCaughtAndStick(t *testing.T) {
	for _, c := range []struct {
		name, kernel string
		threads      int
		offset       uintptr
		result       result
		kind         ptx.FaultKind
	}{
		{"dropped barrier", "reverse", 64, 0, errLaunchFailed, ptx.Race},
		{"overrun", "add", 65, 0, errIllegalAddress, ptx.OutOfBounds},
		{"misaligned load", "add", 1, 2, errMisalignedAddress, ptx.Misaligned},
	} {
		t.Run(c.name, func(t *testing.T) {
			r, bystander := open(t, 0), open(t, 1)
			data := r.upload(make([]uint32, 64)...)
			require.NoError(t, r.run(c.kernel, min(c.threads, 64), arguments{data, data, 1}), "without the bug")
			require.NoError(t, Fault(0))

			err := r.run(c.kernel, c.threads, arguments{data, data + c.offset, 0})
			requireResult(t, c.result, err)
			require.ErrorContains(t, err, string(c.kind)+" in kernel "+c.kernel)
			var fault *ptx.Fault
			require.ErrorAs(t, Fault(0), &fault)
			require.Equal(t, c.kind, fault.Kind)
			requireResult(t, c.result, second(r.Alloc(4)))
			require.NoError(t, second(bystander.Alloc(4)))
		})
	}
}

func TestTheLastCloseEndsKernelsAndFreesTheContext(t *testing.T) {
	r := open(t, 2)
	again := must(r.Driver().Open(2))(t)
	address := r.upload(1)
	r.hold(r.stream)
	require.NoError(t, again.Close())
	require.NoError(t, again.Close())
	require.False(t, must(r.QueryStream(r.stream))(t))
	require.NoError(t, r.Close())
	requireResult(t, errContextIsDestroyed, second(r.Alloc(4)))

	fresh := open(t, 2)
	requireResult(t, errInvalidHandle, fresh.SynchronizeStream(r.stream))
	require.Zero(t, must(fresh.Pointer(address))(t))
}

func TestBadModulesAndLaunchesAreRefused(t *testing.T) {
	r := open(t, 0)
	err := second(r.LoadModule([]byte(".target sm_80 .entry k() { frob; }")))
	requireResult(t, errInvalidPTX, err)
	require.ErrorContains(t, err, "unknown instruction frob")
	require.EqualError(t, second(r.module.Function("absent")), "kernel absent: cuModuleGetFunction: CUDA_ERROR_NOT_FOUND")

	add, args := r.function("add"), unsafe.Pointer(new(arguments))
	require.Equal(t, 4, must(r.Occupancy(add, 256))(t))
	require.ErrorContains(t, r.Launch(add, 1, 1, 0, args, 16), "takes 24 bytes of arguments but was given 16")
	require.ErrorContains(t, r.Launch(add, 0, 1, 0, args, 24), "0 blocks is outside")
	require.ErrorContains(t, r.Launch(add, 1, 1025, 0, args, 24), "1025 threads a block is outside 1..1024")
	require.NoError(t, r.module.Unload())
	requireResult(t, errInvalidHandle, r.Launch(add, 1, 1, 0, args, 24))
}

func TestTheShippedFatbinLoads(t *testing.T) {
	fatbin := must(os.ReadFile("../../kernels/cuda/epmesh.fatbin"))(t)
	module := must(open(t, 0).LoadModule(fatbin))(t)
	names := must(ptx.Parse(must(ptx.Select(fatbin, config.arch))(t)))(t).Names()
	require.NotEmpty(t, names)
	for _, name := range names {
		require.Positive(t, must(module.Function(name))(t).ArgBytes, name)
	}
}
