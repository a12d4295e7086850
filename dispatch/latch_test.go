//go:build cudasim

package dispatch

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/internal/sim"
	"github.com/epmesh/epmesh/internal/wire"
	"github.com/epmesh/epmesh/kernels/cuda"
)

// receiver is rank 0 of three on a simulated GPU. The test plays the other two, in host memory.
type receiver struct {
	*wire.Layout
	t      *testing.T
	device *cuda.Device
	gpu    device.GPU
	call   device.Call
}

const late, healthy = 1, 2

func newReceiver(t *testing.T) *receiver {
	require.NoError(t, sim.Install())
	l := wire.NewLayout(wire.Shape{Ranks: 3, Experts: 1, TopK: 1, Hidden: 8, MaxTokens: 24, MaxLocal: 1, Areas: 1, Alignment: 1})
	r := &receiver{Layout: l, t: t, call: device.Call{Layout: l, IDType: dtype.I64, RowCapacity: l.Capacity}}
	var err error
	r.device, err = cuda.Open(0, cuda.Config{})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, r.device.Close()) })
	engine, err := r.device.NewEngine(device.Setup{Layout: l})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, engine.Close()) })
	r.gpu = engine.(device.GPU)
	r.call.In, r.call.Origins = r.gpu.Private().From(l.Area[0].In), r.gpu.Private().From(l.Area[0].Sources)
	r.gpu.StatusBlock().SetTimeout(time.Minute)

	table, err := wire.NewPlacement([][]int{{0}}, 1, 3, 0)
	require.NoError(t, err)
	require.NoError(t, r.gpu.Place(&r.call.Placement, table, 0))
	return r
}

// connect starts a session with a rank that has sent a full batch but for the signal, which it returns a way to send.
// Each row holds its rank and token.
func (r *receiver) connect(rank int, session uint32) (signal func()) {
	memory, err := hostmem.Alloc(r.CopyInboxBytes + r.InboxBytes)
	require.NoError(r.t, err)
	pinned, err := r.gpu.Pin(memory)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { pinned.Close(); hostmem.Free(memory) })
	require.NoError(r.t, r.gpu.SetPeer(rank, device.Peer{
		Session: session, Inbox: pinned.Address(), Rows: pinned.Address(), View: *r.CopyView(),
		TheirInbox: pinned.Address() + uintptr(r.CopyInboxBytes),
	}))

	area := r.Area[0]
	*wire.At[wire.Header](memory, area.Header) = wire.Header{Records: uint32(r.MaxTokens), Placement: r.call.Placement.Hash ^ r.Hash}
	*wire.At[uint32](memory, area.SentCounts) = uint32(r.MaxTokens)
	for token := range r.MaxTokens {
		*wire.At[[2]wire.Target](memory, r.RecordAt(0, token)) = [2]wire.Target{wire.Target(token), wire.NewTarget(0, token)}
		*wire.At[origin](memory, r.CopyView().Outbox[0]+token*r.Dispatched.Stride) = origin{int32(rank), int32(token)}
	}
	return func() {
		wire.At[atomic.Uint64](memory, 8*wire.Dispatch).Store(wire.NextSignal(wire.FirstSignal(session)))
	}
}

// requireRowsOf holds that In has exactly the full batches of the given ranks.
func (r *receiver) requireRowsOf(ranks ...int) {
	private := make([]byte, r.PrivateBytes)
	require.NoError(r.t, r.device.Download(private, r.gpu.Private().Address, 0))
	area := r.Area[0]
	require.EqualValues(r.t, len(ranks)*r.MaxTokens, *wire.At[int32](private, area.Counts))
	for row := range r.Capacity {
		want := origin{-1, -1}
		if row < len(ranks)*r.MaxTokens {
			want = origin{int32(ranks[row/r.MaxTokens]), int32(row % r.MaxTokens)}
			require.Equal(r.t, want, *wire.At[origin](private, area.In+row*r.Dispatched.PayloadBytes), "row %d", row)
		}
		require.Equal(r.t, want, *wire.At[origin](private, area.Sources+8*row), "the source of row %d", row)
	}
}

// The host has given up on a rank, which one block learns long before the others. The rank's signal arrives in
// between. If the others counted it, they would put the next rank's rows further on than the first block does.
func TestEveryBlockObeysOneDecisionOnALateSignal(t *testing.T) {
	r := newReceiver(t)
	status, gaveUp := r.gpu.StatusBlock(), 0
	for session := uint32(1); session <= 40; session++ {
		r.connect(healthy, session)()
		signal := r.connect(late, session)
		status.GiveUp(late, session)
		require.NoError(t, r.gpu.Launch(&r.call, planSend(r.Layout, r.gpu.Geometry(), 0)))
		require.NoError(t, r.device.Synchronize(0))
		require.NoError(t, r.gpu.Launch(&r.call, device.Launch{Kernel: device.DispatchReceive, Grid: device.Grid{Blocks: 8, Threads: 32}}))

		// In odd sessions the signal comes the moment a block has given up, and in even ones at about that time.
		for start := time.Now(); status.Masked(late) != session; {
			if session%2 == 0 && time.Since(start) > time.Duration(session)*10*time.Microsecond {
				break
			}
			require.Less(t, time.Since(start), time.Minute)
		}
		signal()
		require.NoError(t, r.device.Synchronize(0))
		if status.Masked(late) == session {
			gaveUp++
			r.requireRowsOf(healthy)
		} else {
			r.requireRowsOf(late, healthy)
		}
	}
	require.GreaterOrEqual(t, gaveUp, 20)
}
