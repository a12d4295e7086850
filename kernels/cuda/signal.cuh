// Signalling peers, waiting for them, and telling the host what went wrong.
#pragma once

#include "abi.h"
#include "ptx.cuh"

namespace epm {

EPM_INLINE epm_peer& peer_of(const epm_args& a, uint32_t rank) { return at<epm_peer>(a.peers)[rank]; }
EPM_INLINE epm_peer_status& status_of(const epm_args& a, uint32_t rank) {
  return at<epm_peer_status>(a.peer_status)[rank];
}

EPM_INLINE uint64_t signal_value(uint32_t session, uint32_t count) {
  return uint64_t{session} << 32 | static_cast<uint32_t>(count << 1);
}

// Returns true, to all its threads, in the last block of the grid to get here.
// What the other blocks did before is then ordered before what that block does next.
EPM_INLINE bool last_block(const epm_args& a) {
  __shared__ uint32_t last;
  __syncthreads();
  if (threadIdx.x == 0) {
    fence_device();
    last = atomicInc(&at<epm_area>(a.state)->blocks_done, gridDim.x - 1) == gridDim.x - 1;
    fence_device();
  }
  __syncthreads();
  return last;
}

// One block signals every active peer. A dispatch signal starts the pair's next count.
EPM_INLINE void signal_peers(const epm_args& a, uint32_t half) {
#pragma unroll 1
  for (uint32_t rank = threadIdx.x; rank < a.ranks; rank += blockDim.x) {
    epm_peer& peer = peer_of(a, rank);
    const uint32_t session = load_fresh(&peer.session);
    if (rank == a.rank || !session) continue;
    if (half == EPM_DISPATCH) peer.count[a.area]++;
    const bool withheld = half == EPM_COMBINE && (a.abandon || !at<uint32_t>(a.usable)[rank]);
    store_release(peer.our_line + 8 * (half + a.area), signal_value(session, peer.count[a.area]) | withheld);
  }
}

EPM_INLINE void note_failed_step(const epm_args& a) {
  atomicMin(reinterpret_cast<unsigned long long*>(&at<epm_group>(a.group)->failed_step),
            static_cast<unsigned long long>(at<epm_area>(a.state)->step));
}

EPM_INLINE void report_fault(const epm_args& a, uint32_t rank, uint32_t fault) {
  note_failed_step(a);
  fence_system();
  store_now(&status_of(a, rank).fault, fault);
}

EPM_INLINE void report_lost(const epm_args& a, uint32_t rank, uint32_t token) {
  note_failed_step(a);
  store_now(at<uint32_t>(a.lost_tokens) + token, 1u);
  store_now(&status_of(a, rank).lost, 1u);
}

// Whether the peer still promises not to overwrite what it has shown us.
EPM_INLINE bool leased(const epm_peer& peer, uint32_t session) {
  return load_acquire(peer.line + 8 * EPM_LEASE) == session;
}

// Ends the session. The lease goes first, so that the peer can tell if we overwrite what it reads.
EPM_INLINE void mask(const epm_args& a, uint32_t rank, uint32_t session) {
  epm_peer& peer = peer_of(a, rank);
  store_release(peer.our_line + 8 * EPM_LEASE, 0);
  fence_system();
  store_now(&peer.session, 0u);
  store_now(&status_of(a, rank).masked, session);
  report_fault(a, rank, EPM_FAULT_GONE);
}

// One thread waits for one peer's signal, and returns whether there are rows to use. The host judges a
// peer that is late, since only it can ask why; the deadline here is for a host that is stuck itself.
// It does not apply to a peer that is sent copies: only the host can stop those before we overwrite them.
EPM_INLINE bool await_peer(const epm_args& a, uint32_t rank, uint32_t half) {
  constexpr uint64_t kQuietNs = 100000;  // before the first look at the status, which crosses PCIe
  const epm_peer& peer = peer_of(a, rank);
  const uint32_t session = load_fresh(&peer.session);
  if (!session) return false;

  epm_peer_status& status = status_of(a, rank);
  const uint32_t count = peer.count[a.area];
  const uint64_t word = peer.line + 8 * (half + a.area), want = signal_value(session, count);
  const uint64_t start = now_ns();
  bool announced = false, give_up = false, usable = false;
  for (;;) {
    const uint64_t got = load_acquire(word);
    if ((got | 1) == (want | 1) && leased(peer, session)) {
      usable = !(got & 1);
      break;
    }
    if (give_up) {  // only after one more look: a peer may signal and then leave
      mask(a, rank, session);
      break;
    }
    const uint64_t waited = now_ns() - start;
    if (waited < kQuietNs) continue;
    if (!announced) store_now(&status.waiting[a.area], count << 2 | half);
    announced = true;
    give_up = load_fresh(&status.verdict) == session ||
              (!peer.sent && waited > load_fresh(&at<epm_status>(a.status)->timeout_ns));
    __nanosleep(500);
  }
  if (announced) store_now(&status.waiting[a.area], 0u);
  atomicAdd(at<unsigned long long>(a.waited_ns) + rank, now_ns() - start);
  return usable;
}

}  // namespace epm
