// One chunk of a call along kept routes. It has a step's four halves, and uses the combine's kernels as they
// are. Its dispatch sends records with the positions that the routes have, and rows only if the call is a
// dispatch.
#include "pack.cuh"
#include "plan.cuh"
#include "scatter.cuh"

namespace epm {

// Whether the routes' memory has been used again. The rank then takes part as one without routes does.
EPM_INLINE bool overwritten(const epm_args& a) { return at<epm_routes_head>(a.routes)->id != a.routes_id; }

EPM_INLINE const epm_routes_head& routes_head(const epm_args& a) {
  return *at<epm_routes_head>(overwritten(a) ? a.no_routes : a.routes);
}
EPM_INLINE const epm_routes_source& routes_source(const epm_args& a, uint32_t rank) {
  return at<epm_routes_source>(a.routes_sources + (overwritten(a) ? a.no_routes - a.routes : 0))[rank];
}

// Returns the session with a rank that takes part in this chunk, or 0. Every active rank takes part in the
// first.
EPM_INLINE uint32_t chunk_session(const epm_args& a, uint32_t rank) {
  const epm_peer& peer = peer_of(a, rank);
  return a.chunk == 0 || a.chunk < peer.chunks ? load_fresh(&peer.session) : 0;
}

EPM_INLINE uint32_t first_record_for(const epm_args& a, uint32_t rank) {
  return a.chunk ? peer_of(a, rank).next_record : 0;
}

// The routes as scatter_tokens takes them.
struct KeptRows {
  const epm_args& a;
  const uint32_t experts;
  const uint32_t* first_record;
  const uint64_t* inboxes;

  EPM_INLINE explicit KeptRows(const epm_args& a)
      : a(a),
        experts(min(routes_head(a).experts, a.max_local)),
        first_record(at<uint32_t>(a.first_record)),
        inboxes(at<uint64_t>(a.inboxes)) {}

  EPM_INLINE epm_run run(uint32_t source, uint32_t expert) const {
    return at<epm_run>(a.routes_runs)[source * experts + expert];
  }
  EPM_INLINE uint32_t token_row(uint32_t source, uint32_t number) const {
    return at<uint32_t>(a.table)[source] + number;
  }
  EPM_INLINE uint32_t token_in_batch(uint32_t token) const { return a.chunk * a.most_records + token; }
  EPM_INLINE uint32_t row_bound() const { return a.row_capacity; }
};

// One of a token's slots, as a lane holds it while its warp works out the token's records. The routes are in
// the caller's memory, so whatever becomes an address is clamped.
struct ChunkSlot {
  epm_slot kept = {kNone};
  uint32_t slot, rank = kNone, record = 0;
  bool repeats = false, leads = true;  // an earlier slot has its expert; none has its rank
  uint32_t later_rows = 0;             // the token's other experts on that rank that come after this one

  EPM_INLINE ChunkSlot(const epm_args& a, uint32_t token, uint32_t slot) : slot(slot) {
    if (slot < a.topk) kept = at<epm_slot>(a.routes_slots)[token * a.topk + slot];
    if (high_of(kept.route) >= a.ranks) {
      kept.route = kNone;
      return;
    }
    rank = high_of(kept.route), record = min(kept.record - first_record_for(a, rank), a.most_records - 1);
    if (a.weights) kept.weight = at<float>(a.weights)[token * a.topk + slot];
  }

  // The row that comes back for it, among those of its rank.
  EPM_INLINE uint32_t returned_index(const epm_args& a) const {
    if (rank != a.rank || !a.own_in_place) {
      const uint32_t rows = peer_of(a, rank).record_rows;
      return record * rows + min(later_rows, max(rows, 1u) - 1);
    }
    if (a.per_token) return min(kept.record, routes_source(a, rank).records - 1);
    const KeptRows rows(a);
    return min(rows.run(rank, min(low_of(kept.route), rows.experts - 1)).first + kept.index,
               a.row_capacity - 1);
  }
};

// A warp pushes a token's records, and notes where each slot's output will be.
EPM_INLINE void push_token(const epm_args& a, uint32_t token) {
  ChunkSlot own[2] = {ChunkSlot(a, token, lane()), ChunkSlot(a, token, lane() + 32)};
  const auto from = [&](uint32_t slot, uint32_t low, uint32_t high) {
    return __shfl_sync(kAllLanes, slot < 32 ? low : high, slot % 32);
  };
#pragma unroll 1
  for (uint32_t slot = 0; slot < a.topk; slot++) {
    const uint32_t route = from(slot, own[0].kept.route, own[1].kept.route);
#pragma unroll
    for (ChunkSlot& s : own) {
      if (slot < s.slot && route == s.kept.route) s.repeats = true;
      if (slot < s.slot && high_of(route) == s.rank) s.leads = false;
    }
  }
#pragma unroll
  for (ChunkSlot& s : own) {
    if (a.unweighted) s.kept.weight = s.repeats ? 0.0f : 1.0f;
    // One lane decides for all whether the rank is still there.
    s.leads = s.leads && s.rank != kNone && chunk_session(a, s.rank);
    if (s.leads) atomicMax(&peer_of(a, s.rank).chunk_records, s.record + 1);
  }

#pragma unroll 1
  for (uint32_t slot = 0; slot < a.topk; slot++) {
    const uint32_t route =
        from(slot, own[0].repeats ? kNone : own[0].kept.route, own[1].repeats ? kNone : own[1].kept.route);
    const uint32_t number =
        from(slot, own[0].leads ? own[0].record : kNone, own[1].leads ? own[1].record : kNone);
    uint32_t* record = number == kNone ? nullptr
                                       : at<uint32_t>(peer_of(a, high_of(route)).their_inbox + a.records_at) +
                                             number * a.record_words;
    if (record && lane() == 0) record[0] = token;
#pragma unroll
    for (ChunkSlot& s : own) {
      const bool there = high_of(route) == s.rank;
      s.later_rows += there && route > s.kept.route;
      if (!record || s.slot >= a.topk) continue;
      record[1 + s.slot] = there ? pair_of(low_of(s.kept.route), low_of(s.kept.index)) : kNone;
      if (there) record[1 + a.topk + s.slot] = __float_as_uint(s.kept.weight);
    }
  }
#pragma unroll
  for (const ChunkSlot& s : own) {
    if (s.slot < a.topk)
      at<epm_slot>(a.slots)[token * a.topk + s.slot] = {
          s.kept.route, s.rank == kNone ? 0 : s.returned_index(a), s.kept.weight, s.record};
  }
}

// Marks every row as missing, until it arrives.
EPM_INLINE void blank_delivery(const epm_args& a) {
  const uint64_t thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
#pragma unroll 1
  for (uint64_t row = thread; a.sources && row < a.row_capacity; row += threads)
    at<int2>(a.sources)[row] = {-1, -1};
#pragma unroll 1
  for (uint64_t slot = thread; a.in_experts && slot < uint64_t{a.row_capacity} * a.topk; slot += threads)
    at<uint32_t>(a.in_experts)[slot] = kNone;
}

EPM_INLINE void push_headers(const epm_args& a) {
#pragma unroll 1
  for (uint32_t rank = threadIdx.x; rank < a.ranks; rank += blockDim.x) {
    epm_peer& peer = peer_of(a, rank);
    const uint32_t session = chunk_session(a, rank), first = first_record_for(a, rank),
                   records = atomicExch(&peer.chunk_records, 0u);
    peer.next_record = first + records;
    if (session) {
      *at<epm_header>(peer.their_inbox + a.header_at) = {records, 0, a.tag, a.variant};
      tail_of(a, peer.their_inbox) = {a.along == EPM_DISPATCH_ALONG ? a.dispatched.stride : 0,
                                      a.record_words,
                                      routes_head(a).tokens,
                                      routes_head(a).serial,
                                      routes_source(a, rank).serial,
                                      first};
    }
    signal_dispatch(a, peer, rank == a.rank ? 0 : session);
  }
}

// Returns how many records to take from a source, or kNone if it is left out. The first chunk settles how
// many there will be with it: as many as the longer batch has, or one if the two have no routes in common.
EPM_INLINE uint32_t admit_source(const epm_args& a, uint32_t rank) {
  epm_peer& peer = peer_of(a, rank);
  if (a.chunk == 0) peer.chunks = 1;
  if (rank == a.rank ? a.chunk >= peer.chunks : !await_peer(a, rank, EPM_DISPATCH)) return kNone;

  const epm_header* header = at<epm_header>(peer.inbox + a.header_at);
  const epm_header_tail& tail = tail_of(a, peer.inbox);
  const epm_routes_head& head = routes_head(a);
  const epm_routes_source& kept = routes_source(a, rank);
  const uint32_t records = __ldcg(&header->records), first = __ldcg(&tail.first_record),
                 tokens = __ldcg(&tail.tokens);
  const uint32_t serial = __ldcg(&tail.serial), yours = __ldcg(&tail.your_serial);
  if (!kept.serial || !yours) return kNone;
  const uint64_t variant =
      serial == kept.serial && yours == head.serial ? __ldcg(&header->placement) : ~a.variant;
  const bool in_range =
      records <= a.most_records && uint64_t{first} + records <= kept.records && tokens <= head.most_tokens;
  if (!check_header(a, rank, __ldcg(&header->tag), variant, {0, 0, a.tag, a.variant}, in_range)) return kNone;

  if (a.chunk == 0) peer.chunks = max(1u, divide_up(max(tokens, head.tokens), a.most_records));
  if (head.rows > a.row_capacity) return kNone;
  at<uint32_t>(a.table)[rank] = kept.first_record + first;
  *at<epm_reply>(peer.their_inbox + a.reply_at) =
      a.along == EPM_COMBINE_ALONG ? epm_reply{records, 0, a.returned.stride, a.gradients} : epm_reply{};
  return records;
}

}  // namespace epm

// The arguments' routes_slots, x and weights start at the chunk's first token, and most_records is a chunk's
// tokens.
extern "C" __global__ void __launch_bounds__(1024, 1) along_send(const __grid_constant__ epm_args a) {
  using namespace epm;
  wait_for_last_kernel();
  let_next_kernel_start();
  const uint32_t all = routes_head(a).tokens,
                 tokens = min(a.tokens, all - min(all, a.chunk * a.most_records));
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    epm_group& group = *at<epm_group>(a.group);
    if (a.chunk == 0)
      group.along_step = atomicAdd(reinterpret_cast<unsigned long long*>(&group.steps), 1) + 1;
    epm_area& area = *at<epm_area>(a.state);
    area.step = group.along_step, area.tokens = tokens, area.open = 1;
  }
  for_each_piece(tokens, 1, 0, [&](uint32_t token, uint32_t) { push_token(a, token); });
  if (a.along == EPM_DISPATCH_ALONG) {
    if (a.chunk == 0) blank_delivery(a);
    pack_tokens(a, tokens, 0, false);
  }
  if (last_block(a)) push_headers(a);
}

// One block, with a thread for each rank, waits for the sources and puts their records in one line.
extern "C" __global__ void __launch_bounds__(1024, 1) along_admit(const __grid_constant__ epm_args a) {
  using namespace epm;
  wait_for_last_kernel();
  const uint32_t rank = threadIdx.x, records = rank < a.ranks ? admit_source(a, rank) : kNone;
  uint32_t total;
  const uint32_t first = scan_block(records == kNone ? 0 : records, total);
  let_next_kernel_start();
  if (rank >= a.ranks) return;
  at<uint32_t>(a.first_record)[rank] = first, at<uint64_t>(a.inboxes)[rank] = peer_of(a, rank).inbox;
  if (records == kNone) step_of(a, rank).rejected = 1;
  if (records == kNone && a.chunk == 0 && a.along == EPM_DISPATCH_ALONG && routes_source(a, rank).records) {
    note_failed_step(a);  // its rows are missing
    store_now(&status_of(a, rank).lost, 1u);
  }
  if (rank != 0) return;
  at<uint32_t>(a.first_record)[a.ranks] = at<epm_area>(a.state)->records = total;
  if (overwritten(a)) store_now(&at<epm_status>(a.status)->bad_routes, 1u);
  if (routes_head(a).rows > a.row_capacity)
    store_now(&at<epm_status>(a.status)->bad_rows, uint64_t{a.row_capacity} << 32 | routes_head(a).rows);
}

extern "C" __global__ void __launch_bounds__(1024, 1) along_scatter(const __grid_constant__ epm_args a) {
  using namespace epm;
  wait_for_last_kernel();
  let_next_kernel_start();
  a.along == EPM_DISPATCH_ALONG ? scatter_tokens<true>(a, KeptRows(a))
                                : scatter_tokens<false>(a, KeptRows(a));
}

// After the combine's wait: reports the slots that a dispatch has lost, or takes a combine's gradients.
extern "C" __global__ void __launch_bounds__(1024, 1) along_finish(const __grid_constant__ epm_args a) {
  using namespace epm;
  wait_for_last_kernel();
  let_next_kernel_start();
  const uint32_t slots = at<epm_area>(a.state)->tokens * a.topk;
#pragma unroll 1
  for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < slots; i += gridDim.x * blockDim.x) {
    const epm_slot slot = at<epm_slot>(a.slots)[i];
    const uint32_t rank = high_of(slot.route);
    bool there = false;
    if (slot.route != kNone) {
      const epm_peer_step& step = step_of(a, rank);
      there = rank == a.rank ? !step.rejected : accepted(step) && step.combine_latch == EPM_ARRIVED;
      if (!there) report_lost(a, rank, i / a.topk);
    }
    if (!a.gradients) continue;
    const uint32_t index = slot.record * a.topk + i % a.topk;
    at<float>(a.slot_gradients)[i] =
        there ? __ldcg(at<float>(peer_of(a, rank).inbox + a.gradients_at) + index) : 0.0f;
  }
}
