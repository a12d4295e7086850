// Telling the proxy which rows are in place while a send half still runs, so that it can send them ahead of
// the signal. None of this runs unless some peer is sent copies.
//
// A send half has a stamp, which no other in its area has. It announces the stamp to each such peer's staging
// inbox, once all that says where the rows go is there, and stamps each row in host memory when that is
// whole.
#pragma once

#include "rows.cuh"
#include "signal.cuh"

namespace epm {

EPM_INLINE bool has_proxy(const epm_args& a) { return a.ranks > 1 && at<epm_group>(a.group)->stamps != 0; }

EPM_INLINE uint64_t stamp(const epm_args& a) { return at<epm_area>(a.state)->last_stamp + 1; }

EPM_INLINE void announce(const epm_args& a, const epm_peer& peer, uint32_t half) {
  store_release(peer.their_inbox + EPM_ANNOUNCED_AT + 8 * (half + a.area), stamp(a));
}

// A warp has written one of so many pieces: of this rank's token, or of the rows for a source's record.
EPM_INLINE void count_piece(const epm_args& a, uint32_t source, uint32_t number, uint32_t pieces) {
  __syncwarp();
  if (lane() != 0) return;
  const uint64_t index = (a.area * a.ranks + source) * a.max_tokens + number;
  if (count_arrival(a.pieces_done + 4 * index, pieces - 1) == pieces - 1)
    store_release(at<epm_group>(a.group)->stamps + 8 * index, stamp(a));
}

// The last block of the grid calls this.
EPM_INLINE void retire_stamp(const epm_args& a) {
  if (threadIdx.x == 0 && has_proxy(a)) at<epm_area>(a.state)->last_stamp++;
}

}  // namespace epm
