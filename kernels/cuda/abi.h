// What the kernels and the Go code that launches them agree on. Addresses are device addresses.
// The offsets and sizes come from internal/wire, and a test holds the constants to the Go packages'.
#ifndef EPMESH_ABI_H
#define EPMESH_ABI_H

#include <stdint.h>

enum {
  EPM_AREAS = 2,
  EPM_MAX_RANKS = 1024,
  EPM_MAX_TOPK = 64,
  EPM_BLOCK = 128,  // channels that share one FP8 scale

  // A route is a rank and a local expert, and a target a local expert and a position. All ones is none.
  EPM_PAIR_SHIFT = 16,

  // Words of a line.
  EPM_REVOKED = 0,
  EPM_DISPATCH = 1,  // plus the area
  EPM_COMBINE = 3,   // plus the area

  EPM_ANNOUNCED_AT = 128,
  EPM_PROBE_BYTES = 4096,

  // The bytes of a row that one warp takes at a time.
  EPM_PACK_BYTES = 2048,
  EPM_COPY_BYTES = 2048,
  EPM_SUM_BYTES = 512,

  EPM_THREAD_SLOTS = 4,
  EPM_MAX_CHUNK_TOKENS = 256,
  EPM_SHARED_TABLE_WORDS = 34 * 256 + 1,
  EPM_SHARED_RANKS = 256,
};

enum { EPM_I16 = 1, EPM_I32, EPM_I64, EPM_U32 };
enum { EPM_PLAIN, EPM_FP8, EPM_FP8_POW2, EPM_OPAQUE };
enum { EPM_SCALES_ROWS, EPM_SCALES_COLUMNS, EPM_SCALES_UE8M0 };
enum { EPM_STEP, EPM_DISPATCH_ALONG, EPM_COMBINE_ALONG };
enum {
  EPM_FAULT_GONE = 1,
  EPM_FAULT_TAG,
  EPM_FAULT_PLACEMENT,
  EPM_FAULT_CORRUPT,
  EPM_FAULT_REVOKED,
  EPM_FAULT_OVERFLOW,
};

// The states of a latch, which says whether a peer counts in one half of a step.
enum {
  EPM_UNDECIDED,
  EPM_ARRIVED,
  EPM_ABSENT,    // it is masked, or has withheld its outputs
  EPM_GIVEN_UP,  // this half masks it
};

// These are the structures of the same names in package wire, which says what the fields mean.
typedef struct {
  uint32_t payload_bytes, scale_bytes, scales_at, stride;
} epm_row;

typedef struct {
  uint32_t records, experts;
  uint64_t tag, placement;
} epm_header;

typedef struct {
  uint32_t row_stride, record_words;
  uint32_t tokens, serial, your_serial, first_record;
} epm_header_tail;

typedef struct {
  uint32_t records, experts, row_stride, gradients;
} epm_reply;

typedef struct {
  uint32_t serial, tokens, experts, rows, most_tokens, id;
} epm_routes_head;

typedef struct {
  uint32_t serial, first_record, records;
} epm_routes_source;

typedef struct __attribute__((aligned(16))) {
  uint32_t route, index;
  float weight;
  uint32_t record;
} epm_slot;

typedef struct __attribute__((aligned(8))) {
  uint32_t first, rows;
} epm_run;

// A placement. After it come uint32 arrays: where each expert's replicas start (experts + 1), the ids
// of this rank's experts (max_local), how many experts each rank holds (ranks), and the replicas as routes.
typedef struct {
  uint64_t hash;
  uint32_t local_experts, replicas;
} epm_placement;

// How the step in one area stands with one peer. The dispatch's send starts it afresh.
typedef struct {
  uint32_t count, combine_count;  // of the dispatch signals, and of the last combine signal
  uint32_t dispatch_latch, combine_latch;
  uint32_t rejected;  // its dispatch arrived, and does not fit ours
} epm_peer_step;

// One rank as the kernels see it, this rank included.
typedef struct {
  uint64_t inbox, their_inbox;
  uint64_t outbox[EPM_AREAS], returns[EPM_AREAS];  // where its rows are read
  uint64_t share[EPM_AREAS];                       // where those of a combine along routes are
  uint32_t return_rows, record_rows;
  uint32_t session;     // 0: masked
  uint32_t mirrored;    // it takes our rows from the window's mirror in host memory
  uint32_t sent;        // the host sends it copies
  uint32_t signals_at;  // where in the inbox its signals are awaited
  epm_peer_step step[EPM_AREAS];

  // Of the call along routes that is running.
  uint32_t chunks;                      // that the two exchange
  uint32_t next_record, chunk_records;  // that we have sent it before this chunk, and in it
} epm_peer;

typedef struct {
  uint64_t mirror_shift;  // from the window to its mirror; 0 if no peer needs that
  uint64_t stamps;       // uint64 [area][source][token or record] in host memory; 0 if no peer is sent copies
  uint64_t steps;        // steps started
  uint64_t failed_step;  // the earliest that failed, or all ones
  uint64_t along_step;   // the number of the call along routes that is running
} epm_group;

typedef struct {
  uint64_t step, last_stamp;
  uint32_t tokens, records;  // that the step has sent, and received
  uint32_t blocks_done, numberers_done, next_chunk;
  uint32_t refusal_claimed;
  uint32_t rows_used, slab_rows;  // as the last step left its Sources
  uint32_t open;  // a step whose dispatch was captured and never ran finds 0, and then touches no peer
} epm_area;

// The status block lies in pinned host memory. Kernels touch it only when a wait drags or something fails.
typedef struct {
  uint64_t timeout_ns;        // host: the longest wait, should the host never give its verdict
  uint64_t bad_id, bad_slot;  // kernel: the value, then 1 + token * EPM_MAX_TOPK + slot
  uint64_t bad_count;         // kernel: bit 63, the batch's rows from bit 32, the count in the low half
  uint64_t
      bad_rows;  // kernel: the rows that routes have, then from bit 32 those that the caller has room for
  uint32_t bad_routes;  // kernel: the memory of some routes had been used again
  uint32_t any_lost;    // kernel: some token is marked as lost
} epm_status;

typedef struct {
  uint64_t their_tag, our_tag;   // kernel: set before EPM_FAULT_TAG
  uint32_t verdict;              // host: stop waiting in this session
  uint32_t waiting[EPM_AREAS];   // kernel: names the wait while it drags, else 0
  uint32_t stalled[EPM_AREAS];   // kernel: the half, once that wait is long and sent is set; else 0
  uint32_t sent[2 * EPM_AREAS];  // kernel: the low half of each of our step signals to the rank
  uint32_t masked;               // kernel: the session that it ended
  uint32_t fault;                // kernel
  uint32_t lost;                 // kernel: a slot on this rank was left out of a sum
} epm_peer_status;

// Every kernel's one parameter. Nothing in it depends on a session, so a captured launch outlives them.
typedef struct {
  // The group.
  uint64_t group, peers, status, peer_status, lost_tokens, waited_ns, pieces_done, no_routes;
  uint32_t rank, ranks, experts, max_local, topk, max_tokens;
  uint32_t f16, local, per_token, prefer_local, batched, alignment;
  uint32_t record_rows, skips_own_share;
  uint64_t share_bytes;

  // The area.
  uint64_t outbox, returns, out, counts, offsets;
  uint64_t state, carries, table, first_record, inboxes, slot_rows, origins;
  uint32_t area;
  uint32_t header_at, counts_at, records_at, reply_at, runs_at, gradients_at;  // within an inbox

  // The call's formats.
  uint32_t format, record_words, most_records;
  epm_row dispatched, output, returned;
  uint32_t capacity, slab_rows, scale_order, scale_words, scale_row_stride;
  uint64_t scale_column_stride, scale_slab_stride, variant;

  // The call.
  uint32_t tokens, id_type;
  uint32_t aligned;  // every row of the caller's starts on a multiple of 16 bytes
  uint32_t abandon, own_in_place, count_only;
  uint64_t tag, placement, expert_rows, valid_tokens, x, x_scales, ids, weights, late_weights, slots;
  uint64_t in, in_scales, sources, in_experts, in_weights, outputs, addend, y;

  // Its routes, if it keeps them or goes along them.
  uint64_t routes, routes_sources, routes_counts, routes_offsets, routes_runs, routes_slots;
  uint64_t row_gradients, slot_gradients;
  uint32_t routes_id, along, chunk, row_capacity, unweighted, gradients;

  // The launch.
  uint32_t numbering_blocks, chunk_tokens;
  uint32_t sum_bytes;  // of a row, for one warp: a multiple of EPM_SUM_BYTES
  uint32_t waits, sums;
} epm_args;

#endif
