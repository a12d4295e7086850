package cuda

import (
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/wire"
)

func TestKernelsShareTheWireConstants(t *testing.T) {
	assert.Equal(t, [...]int{
		wire.MaxAreas, wire.MaxRanks, wire.MaxTopK, wire.Block, wire.PairShift,
		wire.Revoked, wire.Dispatch, wire.Combine, int(dtype.I16), int(dtype.I32), int(dtype.I64), int(dtype.U32),
		int(wire.Plain), int(wire.FP8), int(wire.FP8Pow2), int(wire.Opaque),
		int(wire.ScaleRows), int(wire.ScaleColumns), int(wire.ScaleUE8M0),
		int(device.FaultGone), int(device.FaultTag), int(device.FaultPlacement), int(device.FaultCorrupt), int(device.FaultRevoked),
		int(device.FaultOverflow), int(wire.Step), int(wire.DispatchAlong), int(wire.CombineAlong),
		device.PackBytes, device.CopyBytes, device.SumBytes, device.ThreadSlots, device.MaxChunkTokens,
		device.SharedTableWords, device.SharedRanks, wire.AnnouncedAt, wire.ProbeBytes,
	}, sharedConstants)
	assert.Equal(t, []int{wire.SlotBytes, wire.SlotBytes}, []int{sizeOf[wire.Slot](), sizeOf[wireSlot]()})
	assert.Equal(t, []int{wire.RunBytes, wire.RunBytes}, []int{sizeOf[wire.Run](), sizeOf[wireRun]()})
	assert.Equal(t, unsafe.Offsetof(wire.Slot{}.Weight), unsafe.Offsetof(wireSlot{}.weight))
	assert.Equal(t, sizeOf[wire.Header](), sizeOf[wireHeader]()+sizeOf[wireTail]())
	assert.Equal(t, []int{wire.ReplyBytes, wire.ReplyBytes}, []int{sizeOf[wire.Reply](), sizeOf[wireReply]()})
	assert.Equal(t, []int{wire.RoutesHeadBytes, wire.RoutesHeadBytes}, []int{sizeOf[wire.RoutesHead](), sizeOf[routesHead]()})
	assert.Equal(t, []int{wire.RoutesSourceBytes, wire.RoutesSourceBytes}, []int{sizeOf[wire.RoutesSource](), sizeOf[routesSource]()})
	assert.Equal(t, unsafe.Offsetof(wire.Header{}.Tag), unsafe.Offsetof(wireHeader{}.tag))
}
