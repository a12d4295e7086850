// Signalling peers, waiting for them, and telling the host what went wrong.
#pragma once

#include "abi.h"
#include "ptx.cuh"

namespace epm {

EPM_INLINE epm_peer& peer_of(const epm_args& a, uint32_t rank) { return at<epm_peer>(a.peers)[rank]; }
EPM_INLINE epm_peer_step& step_of(const epm_args& a, uint32_t rank) { return peer_of(a, rank).step[a.area]; }
EPM_INLINE epm_peer_status& status_of(const epm_args& a, uint32_t rank) {
  return at<epm_peer_status>(a.peer_status)[rank];
}

EPM_INLINE uint64_t signal_value(uint32_t session, uint32_t count) {
  return uint64_t{session} << 32 | static_cast<uint32_t>(count << 1);
}

// Returns true, to all its threads, in the last of so many blocks to get here.
// What the other blocks did before is then ordered before what that block does next.
EPM_INLINE bool last_of(uint64_t counter, uint32_t blocks) {
  __shared__ uint32_t last;
  __syncthreads();
  if (threadIdx.x == 0) last = count_arrival(counter, blocks - 1) == blocks - 1;
  __syncthreads();
  return last;
}

EPM_INLINE bool last_block(const epm_args& a) {
  return last_of(a.state + offsetof(epm_area, blocks_done), gridDim.x);
}

// Whether a peer's rows were taken in this step's dispatch.
EPM_INLINE bool accepted(const epm_peer_step& step) {
  return step.dispatch_latch == EPM_ARRIVED && !step.rejected;
}

EPM_INLINE epm_header_tail& tail_of(const epm_args& a, uint64_t inbox) {
  return *at<epm_header_tail>(inbox + a.header_at + sizeof(epm_header));
}

// The number by which peers know the routes that this step keeps. It is never 0.
EPM_INLINE uint32_t routes_serial(const epm_args& a) { return at<epm_area>(a.state)->step | 1u << 31; }

// Starts the step with one peer. It is signalled and waited for unless session is 0.
EPM_INLINE void signal_dispatch(const epm_args& a, epm_peer& peer, uint32_t session) {
  epm_peer_step& step = peer.step[a.area];
  const uint32_t count = step.count + (session != 0);
  if (session) store_release(peer.their_inbox + 8 * (EPM_DISPATCH + a.area), signal_value(session, count));
  step.count = count, step.rejected = 0;
  step.dispatch_latch = step.combine_latch = session ? EPM_UNDECIDED : EPM_ABSENT;
}

// One block tells every peer of the step that its outputs are ready, or that there will be none.
EPM_INLINE void signal_combine(const epm_args& a) {
  const bool open = at<epm_area>(a.state)->open;
#pragma unroll 1
  for (uint32_t rank = threadIdx.x; rank < a.ranks; rank += blockDim.x) {
    epm_peer& peer = peer_of(a, rank);
    const epm_peer_step step = peer.step[a.area];
    const uint64_t inbox = peer.their_inbox;
    const uint32_t session = load_fresh(&peer.session), withheld = a.abandon || !accepted(step);
    if (rank == a.rank || !session || !open || step.combine_latch != EPM_UNDECIDED) continue;
    store_release(inbox + 8 * (EPM_COMBINE + a.area), signal_value(session, step.count) | withheld);
    peer.step[a.area].combine_count = step.count;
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
  fence_system();  // the host looks at the tokens only when it finds the next word set
  store_now(&at<epm_status>(a.status)->any_lost, 1u);
  store_now(&status_of(a, rank).lost, 1u);
}

// Leaves a source out of the step's combine.
EPM_INLINE void reject(const epm_args& a, uint32_t rank, uint32_t fault) {
  store_now(&step_of(a, rank).rejected, 1u);
  report_fault(a, rank, fault);
}

// Rejects a source whose header is not like ours. Returns whether it is.
EPM_INLINE bool check_header(const epm_args& a, uint32_t rank, uint64_t tag, uint64_t placement,
                             const epm_header& ours, bool in_range) {
  if (tag == ours.tag && placement == ours.placement && in_range) return true;
  if (blockIdx.x != 0) return false;
  store_now(&status_of(a, rank).their_tag, tag);
  store_now(&status_of(a, rank).our_tag, ours.tag);
  reject(a, rank,
         tag != ours.tag               ? EPM_FAULT_TAG
         : placement != ours.placement ? EPM_FAULT_PLACEMENT
                                       : EPM_FAULT_CORRUPT);
  return false;
}

// Whether the owner of an inbox's session may have overwritten the rows that it has shown us.
EPM_INLINE bool revoked(uint64_t inbox) { return load_fresh(at<uint64_t>(inbox) + EPM_REVOKED) != 0; }

// Ends the session. The lease goes first, so that the peer can tell if we overwrite what it reads.
EPM_INLINE void mask(const epm_args& a, uint32_t rank, uint32_t session) {
  epm_peer& peer = peer_of(a, rank);
  store_release(peer.their_inbox + 8 * EPM_REVOKED, 1);
  fence_system();
  store_now(&peer.session, 0u);
  store_now(&status_of(a, rank).masked, session);
  report_fault(a, rank, EPM_FAULT_GONE);
}

// Shows the host how far we have signalled a peer that keeps us waiting, so that it can tell if their calls
// differ.
EPM_INLINE void report_stall(const epm_args& a, uint32_t rank, uint32_t half) {
  epm_peer_status& status = status_of(a, rank);
#pragma unroll 1
  for (uint32_t area = 0; area < EPM_AREAS; ++area) {
    const epm_peer_step& step = peer_of(a, rank).step[area];
    store_now(&status.sent[area], load_fresh(&step.count) << 1);
    store_now(&status.sent[EPM_AREAS + area], load_fresh(&step.combine_count) << 1);
  }
  fence_system();
  store_now(&status.stalled[a.area], half);
}

// One thread of each block waits for one peer's signal, and returns whether there are rows to use.
//
// Blocks may see different things, since a signal can arrive just as the host gives up on the peer. The first
// to see anything sets the latch, and all obey that.
//
// The host judges a peer that is late, since only it can ask why. The deadline here is for a host that is
// stuck itself. It does not apply to a peer that is sent copies: only the host can stop those before we
// overwrite them.
EPM_INLINE bool await_peer(const epm_args& a, uint32_t rank, uint32_t half) {
  // The status block is across PCIe, so the first look at it is put off, and only one block looks often.
  constexpr uint64_t kQuietNs = 100000, kRareNs = 1000000, kStalledNs = 10000000;
  epm_peer& peer = peer_of(a, rank);
  epm_peer_step& step = peer.step[a.area];
  epm_peer_status& status = status_of(a, rank);
  uint32_t* latch = half == EPM_DISPATCH ? &step.dispatch_latch : &step.combine_latch;
  const uint64_t inbox = peer.inbox, word = inbox + peer.signals_at + 8 * (half + a.area), start = now_ns();
  const uint32_t session = load_fresh(&peer.session), count = step.count;
  uint32_t decided = load_fresh(latch), seen = session ? EPM_UNDECIDED : EPM_ABSENT;

  uint64_t next_look = blockIdx.x == 0 ? kQuietNs : kRareNs;
  bool announced = false, stalled = false, give_up = false;
  while (decided == EPM_UNDECIDED && seen == EPM_UNDECIDED) {
    const bool leased = !revoked(inbox);  // if not, the host will hear why
    const uint64_t got = load_acquire(word);
    if ((got | 1) == (signal_value(session, count) | 1) && leased) {
      seen = got & 1 ? EPM_ABSENT : EPM_ARRIVED;
      break;
    }
    if (give_up) {  // only after one more look: a peer may signal and then leave
      seen = EPM_GIVEN_UP;
      break;
    }
    const uint64_t waited = now_ns() - start;
    if (waited < kQuietNs) continue;
    __nanosleep(500);
    decided = load_fresh(latch);
    if (waited < next_look) continue;
    if (!announced) store_now(&status.waiting[a.area], count << 2 | half);
    announced = true, next_look = blockIdx.x == 0 ? 0 : waited + kRareNs;
    if (!stalled && blockIdx.x == 0 && waited > kStalledNs) {
      report_stall(a, rank, half);
      stalled = true;
    }
    give_up = load_fresh(&status.verdict) == session ||
              (!peer.sent && waited > load_fresh(&at<epm_status>(a.status)->timeout_ns));
  }
  if (stalled) store_now(&status.stalled[a.area], 0u);
  if (announced) store_now(&status.waiting[a.area], 0u);

  if (decided == EPM_UNDECIDED) decided = atomicCAS(latch, EPM_UNDECIDED, seen);
  if (decided == EPM_UNDECIDED) {
    decided = seen;
    if (seen == EPM_GIVEN_UP) mask(a, rank, session);
    atomicAdd(at<unsigned long long>(a.waited_ns) + rank, now_ns() - start);
  }
  if (decided == EPM_ARRIVED && seen != EPM_ARRIVED) load_acquire(word);  // this block must acquire too
  return decided == EPM_ARRIVED;
}

}  // namespace epm
