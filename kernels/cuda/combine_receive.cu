// Combine receive: one block waits for every peer, then a grid reads each output once and sums.
#include "signal.cuh"
#include "sum.cuh"

namespace epm {

EPM_INLINE int32_t own_route(const epm_args& a, uint32_t token, uint32_t slot) {
  return slot < a.topk ? at<int32_t>(a.outbox + a.routes_at)[token * a.topk + slot] : -1;
}

// Returns where the output for a route lies, or 0 if it is empty or lost.
EPM_INLINE uint64_t find_output(const epm_args& a, uint32_t token, int32_t route, bool report) {
  if (route < 0) return 0;
  const uint32_t rank = route_rank(route);
  const epm_peer& peer = peer_of(a, rank);
  const uint64_t slot_rows = peer.slot_rows[a.area], returns = peer.returns[a.area];
  const uint32_t return_rows = peer.return_rows;
  if (at<uint32_t>(a.usable)[rank]) {
    uint32_t row = a.local ? token : token * a.topk + route_slot(route);
    if (slot_rows) row = __ldcg(at<uint32_t>(slot_rows) + row);
    if (row < return_rows) return returns + uint64_t{2 * a.hidden} * row;
  }
  if (report) report_lost(a, rank, token);
  return 0;
}

EPM_INLINE void list_slots(const epm_args& a, uint32_t token, bool report, Terms& terms) {
  const float* weights = at<float>(a.outbox + a.weights_at) + token * a.topk;
#pragma unroll 1
  for (uint32_t base = 0; base < a.topk; base += 32) {
    const uint32_t slot = base + lane();
    const float weight = slot < a.topk ? weights[slot] : 0.0f;
    terms.append(find_output(a, token, own_route(a, token, slot), report), weight);
  }
}

// The local combine has one row from each rank that the token went to, in rank order.
EPM_INLINE void list_ranks(const epm_args& a, uint32_t token, bool report, Terms& terms) {
  uint32_t low = route_rank(own_route(a, token, lane())), high = route_rank(own_route(a, token, lane() + 32));
  for (bool more = true; more;) {
    int32_t route = -1;
#pragma unroll 1
    for (uint32_t taker = 0; taker < 32; taker++) {
      const uint32_t least = __reduce_min_sync(kAllLanes, min(low, high));
      more = least < EPM_MAX_RANKS;  // an empty route's rank is all ones
      if (!more) break;
      if (lane() == taker) route = least << EPM_ROUTE_RANK_SHIFT;
      if (low == least) low = ~0u;
      if (high == least) high = ~0u;
    }
    terms.append(find_output(a, token, route, report), 1.0f);
  }
}

// A peer that gave up on us may have overwritten its outputs while we read them.
EPM_INLINE void check_leases(const epm_args& a, uint32_t tokens) {
  uint32_t* usable = at<uint32_t>(a.usable);
  bool revoked = false;
#pragma unroll 1
  for (uint32_t rank = threadIdx.x; rank < a.ranks; rank += blockDim.x) {
    if (rank == a.rank || !usable[rank] || leased(peer_of(a, rank), usable[rank])) continue;
    usable[rank] = 0, revoked = true;
    report_fault(a, rank, EPM_FAULT_REVOKED);
  }
  if (!__syncthreads_or(revoked)) return;
#pragma unroll 1
  for (uint32_t slot = threadIdx.x; slot < tokens * a.topk; slot += blockDim.x) {
    const int32_t route = at<int32_t>(a.outbox + a.routes_at)[slot];
    if (route >= 0 && !usable[route_rank(route)]) report_lost(a, route_rank(route), slot / a.topk);
  }
}

}  // namespace epm

// Leaves in usable the session of each peer whose outputs may be read, or 0.
extern "C" __global__ void __launch_bounds__(EPM_MAX_RANKS) combine_wait(const __grid_constant__ epm_args a) {
  using namespace epm;
  const uint32_t rank = threadIdx.x;
  if (rank >= a.ranks || rank == a.rank) return;
  const uint32_t session = load_fresh(&peer_of(a, rank).session);
  uint32_t& usable = at<uint32_t>(a.usable)[rank];
  usable = await_peer(a, rank, EPM_COMBINE) && usable ? session : 0;
}

extern "C" __global__ void __launch_bounds__(1024, 1) combine_receive(const __grid_constant__ epm_args a) {
  using namespace epm;
  const uint32_t tokens = at<epm_header>(a.outbox)->tokens, size = 2 * a.hidden;
  for_each_piece(tokens, divide_up(size, a.sum_bytes), [&](uint32_t token, uint32_t piece) {
    Terms terms;
    a.local ? list_ranks(a, token, piece == 0, terms) : list_slots(a, token, piece == 0, terms);
    if (a.addend) terms.append(lane() == 0 ? a.addend + uint64_t{token} * size : 0, 1.0f);
    terms.sum(a, piece, a.y + uint64_t{token} * size);
  });
  if (a.ranks > 1 && last_block(a)) check_leases(a, tokens);
}
