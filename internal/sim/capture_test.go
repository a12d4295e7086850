//go:build cudasim

package sim

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

func TestAGraphReplaysWithNewData(t *testing.T) {
	lockThread(t)
	r := open(t, 0)
	in, out := must(r.HostAlloc(1))(t), r.upload(0)
	require.NoError(t, r.BeginCapture(r.stream, launcher.CaptureGlobal))
	require.NotZero(t, must(r.CaptureID(r.stream))(t))
	require.NoError(t, r.CopyToDevice(out, in, r.stream))
	require.NoError(t, r.launch(r.stream, "add", 1, arguments{out, out, 10}))
	require.NoError(t, r.launch(r.stream, "add", 1, arguments{out, out, 100}))
	require.NoError(t, second(r.Pointer(out)))
	graph := must(r.EndCapture(r.stream))(t)
	require.Zero(t, must(r.CaptureID(r.stream))(t))
	require.Equal(t, []uint32{0}, r.download(out, 1), "captured work ran")

	for value := range byte(3) {
		in[0] = value
		require.NoError(t, r.LaunchGraph(graph, r.stream))
		require.Equal(t, []uint32{110 + uint32(value)}, r.download(out, 1))
	}
	require.NoError(t, r.DestroyGraph(graph))
	requireResult(t, errInvalidValue, r.LaunchGraph(graph, r.stream))
}

func TestBranchesOfAGraphRunConcurrentlyAndMustBeJoined(t *testing.T) {
	lockThread(t)
	r := open(t, 0)
	side, event, data := must(r.CreateStream())(t), must(r.CreateEvent(false))(t), r.upload(0, 0)
	capture := func(join bool) (launcher.Graph, error) {
		require.NoError(t, r.BeginCapture(r.stream, launcher.CaptureGlobal))
		require.NoError(t, r.Memset(data, 0, 4, r.stream))
		require.NoError(t, r.RecordEvent(event, r.stream))
		require.NoError(t, r.WaitEvent(side, event))
		require.NoError(t, r.launch(r.stream, "await", 1, arguments{a: data}))
		require.NoError(t, r.launch(side, "signal", 1, arguments{a: data, n: 1}))
		require.NoError(t, r.launch(side, "add", 1, arguments{data + 4, data + 4, 1}))
		if join {
			require.NoError(t, r.RecordEvent(event, side))
			require.NoError(t, r.WaitEvent(r.stream, event))
		}
		return r.EndCapture(r.stream)
	}
	requireResult(t, errCaptureUnjoined, second(capture(false)))
	graph := must(capture(true))(t)
	for range 5 {
		require.NoError(t, r.LaunchGraph(graph, r.stream))
	}
	require.Equal(t, []uint32{1, 5}, r.download(data, 2))
}

func TestTheCaptureModeSaysWhoseCallsAreIllegal(t *testing.T) {
	for _, c := range []struct {
		mode                      launcher.CaptureMode
		otherThread, relaxedCalls bool
		legal                     bool
	}{
		{mode: launcher.CaptureGlobal},
		{mode: launcher.CaptureGlobal, otherThread: true},
		{mode: launcher.CaptureGlobal, otherThread: true, relaxedCalls: true, legal: true},
		{mode: launcher.CaptureThreadLocal},
		{mode: launcher.CaptureThreadLocal, otherThread: true, legal: true},
		{mode: launcher.CaptureRelaxed, legal: true},
	} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			lockThread(t)
			r := open(t, 0)
			caller, side := r.Context, must(r.CreateStream())(t)
			if c.relaxedCalls {
				caller = r.Relaxed()
			}
			for _, call := range []func() error{
				func() error { return second(caller.Alloc(4)) },
				func() error { return caller.SynchronizeStream(side) },
			} {
				require.NoError(t, r.BeginCapture(r.stream, c.mode))
				var err error
				if c.otherThread {
					err = elsewhere(call)
				} else {
					err = call()
				}
				_, ended := r.EndCapture(r.stream)
				if c.legal {
					require.NoError(t, err)
					require.NoError(t, ended)
				} else {
					requireResult(t, errCaptureUnsupported, err)
					requireResult(t, errCaptureInvalidated, ended)
				}
			}
		})
	}
}

func TestSomeCallsRuinACaptureInEveryMode(t *testing.T) {
	r := open(t, 0)
	data, inside, outside := r.upload(0), must(r.CreateEvent(false))(t), must(r.CreateEvent(false))(t)
	require.NoError(t, r.RecordEvent(outside, 0))
	for _, c := range []struct {
		want result
		call func() error
	}{
		{errCaptureUnsupported, func() error { return r.SynchronizeStream(r.stream) }},
		{errCaptureUnsupported, func() error { return second(r.QueryStream(r.stream)) }},
		{errCaptureUnsupported, r.Synchronize},
		{errCaptureUnsupported, func() error { return r.CopyToHost(make([]byte, 4), data, r.stream) }},
		{errCapturedEvent, func() error { return second(r.QueryEvent(inside)) }},
		{errCaptureIsolation, func() error { return r.WaitEvent(r.stream, outside) }},
	} {
		require.NoError(t, r.BeginCapture(r.stream, launcher.CaptureRelaxed))
		require.NoError(t, r.RecordEvent(inside, r.stream))
		requireResult(t, c.want, c.call())
		requireResult(t, errCaptureInvalidated, r.Memset(data, 0, 4, r.stream))
		requireResult(t, errCaptureInvalidated, second(r.EndCapture(r.stream)))
	}
}

func TestACaptureBeginsAndEndsOnceOnOneThread(t *testing.T) {
	lockThread(t)
	r := open(t, 0)
	requireResult(t, errCaptureUnsupported, r.BeginCapture(0, launcher.CaptureGlobal))
	requireResult(t, errIllegalState, second(r.EndCapture(r.stream)))
	require.NoError(t, r.BeginCapture(r.stream, launcher.CaptureGlobal))
	requireResult(t, errIllegalState, r.BeginCapture(r.stream, launcher.CaptureGlobal))
	requireResult(t, errCaptureWrongThread, elsewhere(func() error { return second(r.EndCapture(r.stream)) }))
}
