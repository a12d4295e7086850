//go:build cudasim

package sim

import (
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAStreamKeepsOrderWhileOthersRun(t *testing.T) {
	r := open(t, 0)
	data, side := r.upload(0), must(r.CreateStream())(t)
	_, flag := r.flag()
	require.NoError(t, r.launch(r.stream, "await", 1, arguments{a: flag}))
	for n := range uintptr(100) {
		require.NoError(t, r.launch(r.stream, "add", 1, arguments{data, data, n}))
	}
	require.False(t, must(r.QueryStream(r.stream))(t))
	require.NoError(t, r.launch(side, "signal", 1, arguments{a: flag, n: 1}))
	require.NoError(t, r.DestroyStream(side))
	require.Equal(t, []uint32{4950}, r.download(data, 1))
	require.True(t, must(r.QueryStream(r.stream))(t))
	requireResult(t, errInvalidHandle, r.SynchronizeStream(side))
}

func TestEventsOrderStreamsAndMeasureTime(t *testing.T) {
	r, other := open(t, 0), open(t, 1)
	start, end, untimed := must(r.CreateEvent(true))(t), must(r.CreateEvent(true))(t), must(r.CreateEvent(false))(t)
	require.NoError(t, r.RecordEvent(start, r.stream))
	require.NoError(t, r.SynchronizeEvent(start))
	release := r.hold(r.stream)
	require.NoError(t, r.RecordEvent(end, r.stream))
	require.NoError(t, other.WaitEvent(other.stream, end))

	const pause = 10 * time.Millisecond
	time.Sleep(pause)
	require.False(t, must(r.QueryEvent(end))(t))
	require.False(t, must(other.QueryStream(other.stream))(t))
	requireResult(t, errNotReady, second(r.Elapsed(start, end)))
	release()
	require.NoError(t, other.SynchronizeStream(other.stream))
	require.GreaterOrEqual(t, must(r.Elapsed(start, end))(t), pause)

	require.NoError(t, r.RecordEvent(untimed, r.stream))
	requireResult(t, errInvalidHandle, second(r.Elapsed(start, untimed)))
	require.NoError(t, r.DestroyEvent(end))
	requireResult(t, errInvalidHandle, r.SynchronizeEvent(end))
}

func TestCallsThatSynchroniseTheDeviceWaitForAKernel(t *testing.T) {
	r := open(t, 0)
	device, pinned, spare := r.upload(0), must(r.HostAlloc(4))(t), must(r.LoadModule(kernels))(t)
	registered := must(pages(4096, readWrite))(t)
	defer unmap(registered)
	require.NoError(t, r.HostRegister(registered))
	calls := map[string]func() error{
		"Free":           func() error { return r.Free(device) },
		"FreeHost":       func() error { return r.FreeHost(pinned) },
		"HostUnregister": func() error { return r.HostUnregister(registered) },
		"Synchronize":    r.Synchronize,
		"LoadModule":     func() error { return second(r.LoadModule(kernels)) },
		"Unload":         spare.Unload,
	}
	release := r.hold(r.stream)
	returned := make(chan string, len(calls))
	for name, call := range calls {
		go func() {
			assert.NoError(t, call(), name)
			returned <- name
		}()
	}
	select {
	case name := <-returned:
		t.Errorf("%s returned while a kernel ran", name)
		returned <- name
	case <-time.After(50 * time.Millisecond):
	}
	release()
	for range calls {
		<-returned
	}
}

func TestASteadyLaunchAllocatesNothing(t *testing.T) {
	r := open(t, 0)
	data := r.upload(make([]uint32, 128)...)
	// The arguments may lie in an object that has pointers elsewhere.
	caller := &struct {
		*harness
		args arguments
	}{r, arguments{data, data, 1}}
	add, relaxed := r.function("add"), r.Relaxed()
	const warmUp, measured = 20, 100
	step := func() {
		_, err := r.Pointer(data)
		if err != nil || r.Launch(add, 2, 64, r.stream, unsafe.Pointer(&caller.args), 24) != nil ||
			relaxed.SynchronizeStream(r.stream) != nil {
			t.Error("a call failed")
		}
	}
	for range warmUp {
		step()
	}
	require.Zero(t, testing.AllocsPerRun(measured, step))
	require.Equal(t, []uint32{warmUp + 1 + measured}, r.download(data+4*127, 1))
}
