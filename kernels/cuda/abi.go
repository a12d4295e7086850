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
	peerEntry     = C.epm_peer
	groupState    = C.epm_group
	areaState     = C.epm_area
	placementHead = C.epm_placement
	outboxHeader  = C.epm_header
	groupStatus   = C.epm_status
	peerStatus    = C.epm_peer_status
)

const (
	packBytes     = C.EPM_PACK_BYTES
	copyBytes     = C.EPM_COPY_BYTES
	sumBytes      = C.EPM_SUM_BYTES
	planThreads   = C.EPM_PLAN_THREADS
	planSpareRows = C.EPM_PLAN_SPARE_ROWS
	cursorRows    = C.EPM_CURSOR_ROWS
	sharedCursors = C.EPM_SHARED_CURSORS

	readsWindow = C.EPM_READS_WINDOW
	readsMirror = C.EPM_READS_MIRROR
	readsSplit  = C.EPM_READS_SPLIT
)

// sharedConstants are the kernels' values for what Go code defines too. A test compares them.
var sharedConstants = [...]int{
	C.EPM_AREAS, C.EPM_MAX_RANKS, C.EPM_MAX_TOPK, C.EPM_BLOCK, C.EPM_ROUTE_RANK_SHIFT, C.EPM_ROUTE_SLOT_SHIFT,
	C.EPM_LEASE, C.EPM_DISPATCH, C.EPM_COMBINE, C.EPM_I16, C.EPM_I32, C.EPM_I64, C.EPM_U32,
	C.EPM_PLAIN, C.EPM_FP8, C.EPM_FP8_POW2, C.EPM_OPAQUE, C.EPM_SCALES_ROWS, C.EPM_SCALES_COLUMNS, C.EPM_SCALES_UE8M0,
	C.EPM_FAULT_GONE, C.EPM_FAULT_TAG, C.EPM_FAULT_PLACEMENT, C.EPM_FAULT_CORRUPT, C.EPM_FAULT_REVOKED,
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
