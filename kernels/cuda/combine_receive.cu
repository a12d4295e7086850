// Combine receive: each block waits for every peer, then reads each output of its tokens once and sums.
#include "placement.cuh"
#include "sum.cuh"

namespace epm {

// Where each rank's outputs are read, in shared memory.
struct Returns {
  uint64_t rows[EPM_MAX_RANKS];  // 0: its slots are lost
  uint64_t inboxes[EPM_MAX_RANKS];

  // One thread calls this for each rank. Unless this launch waits, an earlier one has decided the latch.
  EPM_INLINE void await(const epm_args& a, uint32_t rank) {
    const epm_peer& peer = peer_of(a, rank);
    const epm_peer_step step = peer.step[a.area];
    const uint64_t from = a.along ? peer.share[a.area] : peer.returns[a.area];
    inboxes[rank] = peer.inbox;
    if (rank == a.rank) {
      const uint64_t first =
          a.along && a.per_token ? at<epm_routes_source>(a.routes_sources)[rank].first_record : 0;
      rows[rank] = step.rejected ? 0 : a.own_in_place ? a.outputs + first * a.output.stride : from;
      return;
    }
    const bool arrived = a.waits ? await_peer(a, rank, EPM_COMBINE) : step.combine_latch == EPM_ARRIVED;
    rows[rank] = arrived && accepted(step) ? from : 0;
  }

  // Returns where the output for a slot's route and index lies, or 0 if the slot is empty or lost.
  EPM_INLINE uint64_t find(const epm_args& a, uint32_t token, uint32_t route, uint32_t index,
                           bool report) const {
    if (route == kNone) return 0;
    const uint32_t rank = high_of(route);
    if (rows[rank]) {
      if (a.along) return rows[rank] + uint64_t{index} * a.returned.stride;  // we chose the index ourselves
      const uint32_t most = peer_of(a, rank).return_rows;
      const uint2* runs = at<uint2>(inboxes[rank] + a.runs_at);
      const uint2 run =
          a.local && !a.per_token ? uint2{0, most} : __ldcg(runs + (a.per_token ? 0 : low_of(route)));
      const uint64_t row = uint64_t{run.x} + index;
      if (index < run.y && row < most) return rows[rank] + row * a.returned.stride;
    }
    if (report) report_lost(a, rank, token);
    return 0;
  }
};

EPM_INLINE epm_slot own_slot(const epm_args& a, uint32_t token, uint32_t slot) {
  return slot < a.topk ? at<epm_slot>(a.slots)[token * a.topk + slot] : epm_slot{kNone};
}

EPM_INLINE void list_slots(const epm_args& a, const Returns& returns, uint32_t token, bool report,
                           Terms& terms) {
#pragma unroll 1
  for (uint32_t base = 0; base < a.topk; base += 32) {
    epm_slot slot = own_slot(a, token, base + lane());
    if (a.late_weights && slot.route != kNone)
      slot.weight = at<float>(a.late_weights)[token * a.topk + base + lane()];
    terms.append(returns.find(a, token, slot.route, slot.index, report), slot.weight);
  }
}

// Returns a slot's rank and record number as a pair, which orders by rank.
EPM_INLINE uint32_t own_record(const epm_args& a, uint32_t token, uint32_t number) {
  const epm_slot slot = own_slot(a, token, number);
  return slot.route == kNone ? kNone : pair_of(high_of(slot.route), a.along ? slot.index : slot.record);
}

// The local combine has one row from each rank that the token went to, in rank order.
EPM_INLINE void list_ranks(const epm_args& a, const Returns& returns, uint32_t token, bool report,
                           Terms& terms) {
  uint32_t low = own_record(a, token, lane()), high = own_record(a, token, lane() + 32);
  for (bool more = true; more;) {
    uint32_t record = kNone;
#pragma unroll 1
    for (uint32_t taker = 0; taker < 32; taker++) {
      const uint32_t least = __reduce_min_sync(kAllLanes, min(low, high));
      more = least != kNone;
      if (!more) break;
      if (lane() == taker) record = least;
      if (low == least) low = kNone;
      if (high == least) high = kNone;
    }
    terms.append(returns.find(a, token, record, low_of(record), report), 1.0f);
  }
}

// A peer that gave up on us may have overwritten its outputs while this block read them. Copies are safe.
EPM_INLINE void check_leases(const epm_args& a, Returns& returns, uint32_t tokens, bool read_in_place) {
  __syncthreads();
  bool lost = false;
  if (read_in_place) {
    fence_device();
    lost = revoked(returns.inboxes[threadIdx.x]);
  }
  if (lost) {
    returns.rows[threadIdx.x] = 0;
    report_fault(a, threadIdx.x, EPM_FAULT_REVOKED);
  }
  if (!__syncthreads_or(lost)) return;
#pragma unroll 1
  for (uint32_t slot = threadIdx.x; slot < tokens * a.topk; slot += blockDim.x) {
    const uint32_t route = at<epm_slot>(a.slots)[slot].route;
    if (route != kNone && !returns.rows[high_of(route)]) report_lost(a, high_of(route), slot / a.topk);
  }
}

// A block must have a thread for each rank.
template <bool kFP8>
EPM_INLINE void receive_outputs(const epm_args& a) {
  __shared__ Returns returns;
  wait_for_last_kernel();
  const uint32_t rank = threadIdx.x, tokens = at<epm_area>(a.state)->tokens, size = a.output.payload_bytes;
  bool read_in_place = false;
  if (rank < a.ranks) {
    read_in_place = rank != a.rank && !peer_of(a, rank).sent;
    returns.await(a, rank);
    read_in_place = read_in_place && returns.rows[rank];
  }
  __syncthreads();
  let_next_kernel_start();
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    at<epm_area>(a.state)->open = 0;
    if (!a.along && !a.count_only) at<epm_area>(a.state)->slab_rows = a.slab_rows;
  }
  if (!a.sums) return;

  for_each_piece(tokens, divide_up(size, a.sum_bytes), 0, [&](uint32_t token, uint32_t piece) {
    Terms terms;
    a.local ? list_ranks(a, returns, token, piece == 0, terms)
            : list_slots(a, returns, token, piece == 0, terms);
    const uint64_t addend = a.addend ? a.addend + uint64_t{token} * size : 0;
    if (!kFP8 && addend) terms.append(lane() == 0 ? addend : 0, 1.0f);
    terms.sum<kFP8, false>(a, piece, a.y + uint64_t{token} * size, addend);
  });
  if (a.ranks > 1) check_leases(a, returns, tokens, read_in_place);
}

}  // namespace epm

extern "C" __global__ void __launch_bounds__(1024, 1) combine_receive(const __grid_constant__ epm_args a) {
  epm::receive_outputs<false>(a);
}

extern "C" __global__ void __launch_bounds__(1024, 1)
    combine_receive_fp8(const __grid_constant__ epm_args a) {
  epm::receive_outputs<true>(a);
}
