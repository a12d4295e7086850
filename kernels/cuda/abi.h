// What the kernels and the Go code that launches them agree on. Addresses are device addresses.
// The offsets and sizes come from internal/wire, and a test holds the constants to that package's.
#ifndef EPMESH_ABI_H
#define EPMESH_ABI_H

#include <stdint.h>

enum {
  EPM_AREAS = 2,
  EPM_MAX_RANKS = 1024,
  EPM_MAX_TOPK = 64,
  EPM_BLOCK = 128,  // channels that share one FP8 scale

  // A route is rank, first slot and local expert, from the high bits down; negative means empty.
  EPM_ROUTE_RANK_SHIFT = 21,
  EPM_ROUTE_SLOT_SHIFT = 15,

  // Words of a line.
  EPM_LEASE = 0,
  EPM_DISPATCH = 1,  // plus the area
  EPM_COMBINE = 3,   // plus the area

  // The bytes of a row that one warp takes at a time.
  EPM_PACK_BYTES = 2048,
  EPM_COPY_BYTES = 2048,
  EPM_SUM_BYTES = 512,

  EPM_PLAN_THREADS = 1024,
  EPM_SHARED_CURSORS = 10240,  // a cursor table that does not fit in these is in global memory
  EPM_PLAN_SPARE_ROWS = 2,     // rows of the cursor table beyond one for each warp
  EPM_CURSOR_ROWS = 34,        // in global memory: such a table, or a row of counts for each block of a sort
};

enum { EPM_I16 = 1, EPM_I32, EPM_I64, EPM_U32 };
enum { EPM_PLAIN, EPM_FP8, EPM_FP8_POW2, EPM_OPAQUE };
enum { EPM_SCALES_ROWS, EPM_SCALES_COLUMNS, EPM_SCALES_UE8M0 };
enum { EPM_FAULT_GONE = 1, EPM_FAULT_TAG, EPM_FAULT_PLACEMENT, EPM_FAULT_CORRUPT, EPM_FAULT_REVOKED };

// Where a peer reads what this rank has for it.
enum {
  EPM_READS_WINDOW,  // the window that the kernels work in
  EPM_READS_MIRROR,  // its copy in pinned host memory
  EPM_READS_SPLIT,   // routes and signals from the copy, rows from the window
};

typedef struct {
  uint32_t tokens, unused;
  uint64_t tag, placement;
} epm_header;

// A placement. After it come uint32 arrays: where each expert's replicas start (experts + 1), the ids
// of this rank's experts (max_local), and the replicas as routes.
typedef struct {
  uint64_t hash;
  uint32_t local_experts, unused;
} epm_placement;

// One rank as the kernels see it, this rank included.
typedef struct {
  uint64_t line, our_line;  // its signals to us, and ours to it
  uint64_t outbox[EPM_AREAS];
  uint64_t slot_rows[EPM_AREAS];  // 0: returned rows are indexed by token and slot
  uint64_t returns[EPM_AREAS];
  uint32_t return_rows;
  uint32_t session;  // 0: masked
  uint32_t count[EPM_AREAS];
  uint32_t reads;
  uint32_t sent;  // the host sends it copies
} epm_peer;

typedef struct {
  uint64_t mirror;       // 0: no peer reads it
  uint64_t mirror_rows;  // whether some peer reads rows there
  uint64_t steps;        // steps started
  uint64_t failed_step;  // the earliest that failed, or all ones
} epm_group;

typedef struct {
  uint64_t step;
  uint32_t blocks_done;
  uint32_t refusal_claimed;
  uint32_t rows_used, unused;
} epm_area;

// The status lies in pinned host memory. Kernels touch it only when a wait drags or something fails.
typedef struct {
  uint64_t timeout_ns;        // host: the longest wait, should the host never give its verdict
  uint64_t bad_id, bad_slot;  // kernel: the value, then 1 + token * EPM_MAX_TOPK + slot
  uint64_t bad_count;         // kernel: bit 63, the batch's rows from bit 32, the count in the low half
} epm_status;

typedef struct {
  uint64_t their_tag, our_tag;  // kernel: set before EPM_FAULT_TAG
  uint32_t verdict;             // host: stop waiting in this session
  uint32_t waiting[EPM_AREAS];  // kernel: names the wait while it drags, else 0
  uint32_t masked;              // kernel: the session that it ended
  uint32_t fault;               // kernel
  uint32_t lost;                // kernel: a slot on this rank was left out of a sum
} epm_peer_status;

// Every kernel's one parameter.
typedef struct {
  // The group.
  uint64_t window, group, peers, status, peer_status, lost_tokens, waited_ns;
  uint32_t rank, ranks, experts, max_local, topk, max_tokens, hidden;
  uint32_t format, f16, local, batched, alignment;
  uint32_t routes_at, weights_at, rows_at;                     // within an outbox
  uint32_t row_stride, payload_bytes, scales_at, scale_bytes;  // of a row there
  uint32_t capacity, slab_rows, scale_order, scale_words, scale_row_stride;
  uint64_t scale_column_stride, scale_slab_stride;

  // The area.
  uint64_t outbox, slot_rows, partials, out;
  uint64_t in, in_scales, sources, counts, offsets;
  uint64_t state, first_token, usable, blanks, cursors;
  uint32_t area;

  // The call.
  uint32_t tokens, id_type;
  uint32_t aligned;  // every row of the caller's starts on a multiple of 16 bytes
  uint32_t abandon;
  uint32_t sum_bytes;  // of a row, for one warp: a multiple of EPM_SUM_BYTES
  uint64_t tag, placement, expert_rows, valid_tokens, x, x_scales, ids, weights, outputs, addend, y;
} epm_args;

#endif
