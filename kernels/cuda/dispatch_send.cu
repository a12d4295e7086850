// Dispatch send: some blocks number the slots and push them to their ranks, while the others pack each token
// once into the outbox. The last block to finish signals.
#include "number.cuh"
#include "pack.cuh"

namespace epm {

// One block tells the proxy that the headers and records are there, so it can send each token once it is
// packed.
EPM_INLINE void announce_records(const epm_args& a) {
#pragma unroll 1
  for (uint32_t rank = threadIdx.x; rank < a.ranks; rank += blockDim.x) {
    const epm_peer& peer = peer_of(a, rank);
    if (!peer.sent || !load_fresh(&peer.session)) continue;
    epm_header_tail& tail = tail_of(a, peer.their_inbox);
    tail.row_stride = a.dispatched.stride, tail.record_words = a.record_words;
    announce(a, peer, EPM_DISPATCH);
  }
}

// One block signals every active peer. Only a proxy and a step that keeps its routes need the header's tail.
EPM_INLINE void signal_peers(const epm_args& a, uint32_t tokens) {
#pragma unroll 1
  for (uint32_t rank = threadIdx.x; rank < a.ranks; rank += blockDim.x) {
    if (rank == a.rank) continue;
    epm_peer& peer = peer_of(a, rank);
    const uint32_t session = load_fresh(&peer.session);
    if (session && (peer.sent || a.routes)) {
      tail_of(a, peer.their_inbox) = {a.count_only ? 0 : a.dispatched.stride,
                                      a.count_only ? 0 : a.record_words, tokens, routes_serial(a)};
    }
    signal_dispatch(a, peer, session);
  }
}

}  // namespace epm

extern "C" __global__ void __launch_bounds__(1024, 1) dispatch_send(const __grid_constant__ epm_args a) {
  using namespace epm;
  wait_for_last_kernel();
  let_next_kernel_start();

  // A count outside the batch is reported, and the step goes on with no tokens.
  const uint32_t asked = a.valid_tokens ? *at<uint32_t>(a.valid_tokens) : a.tokens;
  const uint32_t tokens = asked <= a.tokens ? asked : 0;
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == blockDim.x - 1) {
    if (asked != tokens)
      store_now(&at<epm_status>(a.status)->bad_count, uint64_t{1u << 31 | a.tokens} << 32 | asked);
    epm_area& area = *at<epm_area>(a.state);
    area.tokens = tokens, area.open = 1, step_of(a, a.rank).rejected = 0;
    area.step = atomicAdd(reinterpret_cast<unsigned long long*>(&at<epm_group>(a.group)->steps), 1) + 1;
  }

  // If the grid has no other blocks, those that number also pack.
  const uint32_t exempt_blocks = a.numbering_blocks < gridDim.x ? a.numbering_blocks : 0;
  if (blockIdx.x < a.numbering_blocks) {
    number_slots(a, tokens);
    if (has_proxy(a) && !a.count_only) {
      if (last_of(a.state + offsetof(epm_area, numberers_done), a.numbering_blocks)) announce_records(a);
    }
  }
  if (blockIdx.x >= exempt_blocks && !a.count_only) pack_tokens(a, tokens, exempt_blocks, has_proxy(a));
  if (a.ranks > 1 && last_block(a)) {
    signal_peers(a, tokens);
    retire_stamp(a);
  }
}
