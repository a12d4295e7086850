package cuda

// #include "abi.h"
import "C"

import (
	_ "embed"
	"unsafe"
)

//go:embed epmesh.fatbin
var fatbin []byte

// The kernels' own structures, so that there is no second definition to drift.
type (
	u32 = C.uint32_t
	u64 = C.uint64_t

	kernelArgs    = C.epm_args
	rowFormat     = C.epm_row
	peerEntry     = C.epm_peer
	peerStep      = C.epm_peer_step
	groupState    = C.epm_group
	areaState     = C.epm_area
	placementHead = C.epm_placement
	groupStatus   = C.epm_status
	peerStatus    = C.epm_peer_status

	wireHeader   = C.epm_header
	wireTail     = C.epm_header_tail
	wireReply    = C.epm_reply
	routesHead   = C.epm_routes_head
	routesSource = C.epm_routes_source
	wireSlot     = C.epm_slot
	wireRun      = C.epm_run
)

const latchAbsent = C.EPM_ABSENT

// sharedConstants are the kernels' values for what Go code defines too. A test compares them.
var sharedConstants = [...]int{
	C.EPM_AREAS, C.EPM_MAX_RANKS, C.EPM_MAX_TOPK, C.EPM_BLOCK, C.EPM_PAIR_SHIFT,
	C.EPM_REVOKED, C.EPM_DISPATCH, C.EPM_COMBINE, C.EPM_I16, C.EPM_I32, C.EPM_I64, C.EPM_U32,
	C.EPM_PLAIN, C.EPM_FP8, C.EPM_FP8_POW2, C.EPM_OPAQUE, C.EPM_SCALES_ROWS, C.EPM_SCALES_COLUMNS, C.EPM_SCALES_UE8M0,
	C.EPM_FAULT_GONE, C.EPM_FAULT_TAG, C.EPM_FAULT_PLACEMENT, C.EPM_FAULT_CORRUPT, C.EPM_FAULT_REVOKED,
	C.EPM_FAULT_OVERFLOW, C.EPM_STEP, C.EPM_DISPATCH_ALONG, C.EPM_COMBINE_ALONG,
	C.EPM_PACK_BYTES, C.EPM_COPY_BYTES, C.EPM_SUM_BYTES, C.EPM_THREAD_SLOTS, C.EPM_MAX_CHUNK_TOKENS,
	C.EPM_SHARED_TABLE_WORDS, C.EPM_SHARED_RANKS, C.EPM_ANNOUNCED_AT, C.EPM_PROBE_BYTES,
}

func sizeOf[T any]() int {
	var value T
	return int(unsafe.Sizeof(value))
}

func bytesOf[T any](values ...T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*sizeOf[T]())
}

func flag(set bool) u32 {
	if set {
		return 1
	}
	return 0
}
