// The weighted sum of rows, in the order of the contract: from +0, term by term, never fused.
#pragma once

#include "rows.cuh"

namespace epm {

// One warp's list of rows to add, in shared memory. All lanes make every call.
class Terms {
 public:
  EPM_INLINE Terms() {
    __shared__ uint64_t all_rows[32][EPM_MAX_TOPK + 1];
    __shared__ float all_weights[32][EPM_MAX_TOPK + 1];
    rows_ = all_rows[threadIdx.x / 32], weights_ = all_weights[threadIdx.x / 32];
    __syncwarp();  // the last list is no longer being read
  }

  // Appends, in lane order, the rows that are not 0.
  EPM_INLINE void append(uint64_t row, float weight) {
    const uint32_t given = __ballot_sync(kAllLanes, row != 0);
    const uint32_t index = count_ + __popc(given & lanes_below());
    if (row) rows_[index] = row, weights_[index] = weight;
    count_ += __popc(given);
  }

  // Writes one piece of the sum to the row at to.
  EPM_INLINE void sum(const epm_args& a, uint32_t piece, uint64_t to) const {
    __syncwarp();
    if (a.aligned) {
      a.f16 ? sum_as<true, true>(a, piece, to) : sum_as<true, false>(a, piece, to);
    } else {
      a.f16 ? sum_as<false, true>(a, piece, to) : sum_as<false, false>(a, piece, to);
    }
  }

 private:
  template <bool kAligned, bool kF16>
  EPM_INLINE void sum_as(const epm_args& a, uint32_t piece, uint64_t to) const {
    constexpr uint32_t kInFlight = kAligned ? 8 : 1;
    const uint32_t size = a.output.payload_bytes, end = min(size, (piece + 1) * a.sum_bytes);
#pragma unroll 1
    for (uint32_t offset = piece * a.sum_bytes + lane() * 16; offset < end; offset += kWarpBytes) {
      float2 sum[4] = {};
#pragma unroll 1
      for (uint32_t base = 0; base < count_; base += kInFlight) {
        uint4 values[kInFlight];
#pragma unroll
        for (uint32_t i = 0; i < kInFlight; i++) {
          const bool real = base + i < count_;
          values[i] = load16<kAligned>(real ? rows_[base + i] : 0, offset, real ? size : 0);
        }
#pragma unroll
        for (uint32_t i = 0; i < kInFlight; i++) {
          // A sum that starts at +0 is never -0, so adding +0 for a missing term changes nothing.
          const float weight = base + i < count_ ? weights_[base + i] : 0.0f;
          const uint32_t pair[4] = {values[i].x, values[i].y, values[i].z, values[i].w};
#pragma unroll
          for (uint32_t j = 0; j < 4; j++) {
            const float2 wide = widen<kF16>(pair[j]);
            sum[j].x = __fadd_rn(sum[j].x, __fmul_rn(wide.x, weight));
            sum[j].y = __fadd_rn(sum[j].y, __fmul_rn(wide.y, weight));
          }
        }
      }
      store16<kAligned>(
          to, offset, size,
          {narrow<kF16>(sum[0]), narrow<kF16>(sum[1]), narrow<kF16>(sum[2]), narrow<kF16>(sum[3])});
    }
  }

  uint64_t* rows_;
  float* weights_;
  uint32_t count_ = 0;
};

}  // namespace epm
