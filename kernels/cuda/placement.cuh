// Reading a placement, and choosing the replica for a slot.
#pragma once

#include "signal.cuh"

namespace epm {

constexpr uint32_t kNone = 0xffffffffu;  // as a route, a target or a key

EPM_INLINE uint32_t pair_of(uint32_t high, uint32_t low) { return high << EPM_PAIR_SHIFT | low; }
EPM_INLINE uint32_t high_of(uint32_t pair) { return pair >> EPM_PAIR_SHIFT; }
EPM_INLINE uint32_t low_of(uint32_t pair) { return pair & ((1 << EPM_PAIR_SHIFT) - 1); }

struct Placement {
  const epm_placement* head;
  const uint32_t *starts, *local_ids, *held, *routes;

  EPM_INLINE explicit Placement(const epm_args& a)
      : head(at<epm_placement>(a.placement)),
        starts(at<uint32_t>(a.placement + sizeof(epm_placement))),
        local_ids(starts + a.experts + 1),
        held(local_ids + a.max_local),
        routes(held + a.ranks) {}

  // Returns the index in routes of one of the expert's replicas on active ranks, as wire.PickReplica chooses.
  // If there is none, the slot will be lost.
  EPM_INLINE uint32_t choose(const epm_args& a, uint32_t token, uint32_t expert) const {
    const uint32_t first = starts[expert], end = starts[expert + 1];
    if (end - first == 1) return first;
    uint32_t live = 0;
#pragma unroll 1
    for (uint32_t i = first; i < end; i++) {
      if (a.prefer_local && high_of(routes[i]) == a.rank) return i;
      live += peer_of(a, high_of(routes[i])).session != 0;
    }
    uint32_t skip = __umulhi(token * 0x9e3779b1u + a.rank * 0x85ebca6bu + expert * 0xc2b2ae35u, live);
    uint32_t chosen = first;  // the other step in flight may mask a rank meanwhile, and leave too few
#pragma unroll 1
    for (uint32_t i = first; i < end; i++) {
      if (!peer_of(a, high_of(routes[i])).session) continue;
      chosen = i;
      if (skip-- == 0) break;
    }
    return chosen;
  }
};

}  // namespace epm
