// The weighted sum of rows, in the order of the contract: from +0, term by term, never fused.
#pragma once

#include "quantize.cuh"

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

  // Writes one piece of the sum to the row at to. The terms, or else that row, may be FP8 as a.returned says.
  // FP8 terms can have a 16-bit row after them, the addend.
  template <bool kFromFP8, bool kToFP8>
  EPM_INLINE void sum(const epm_args& a, uint32_t piece, uint64_t to, uint64_t addend = 0) const {
    __syncwarp();
    if (a.aligned) {
      a.f16 ? sum_as<kFromFP8, kToFP8, true, true>(a, piece, to, addend)
            : sum_as<kFromFP8, kToFP8, true, false>(a, piece, to, addend);
    } else {
      a.f16 ? sum_as<kFromFP8, kToFP8, false, true>(a, piece, to, addend)
            : sum_as<kFromFP8, kToFP8, false, false>(a, piece, to, addend);
    }
  }

 private:
  template <bool kFromFP8, bool kToFP8, bool kAligned, bool kF16>
  EPM_INLINE void sum_as(const epm_args& a, uint32_t piece, uint64_t to, uint64_t addend) const {
    const uint32_t size = a.output.payload_bytes, end = min(size, (piece + 1) * a.sum_bytes);
    // Quantising takes all lanes, those past the end of the row too.
#pragma unroll 1
    for (uint32_t offset = piece * a.sum_bytes + lane() * 16; offset - (kToFP8 ? lane() * 16 : 0) < end;
         offset += kWarpBytes) {
      float2 sum[4] = {};
      if (kFromFP8) {
        add_fp8_terms(a, offset, sum);
        add<kF16>(load16<kAligned>(addend, offset, addend ? size : 0), 1.0f, sum);
      } else {
        add_terms<kAligned, kF16, !kAligned ? 1 : kToFP8 ? 4 : 8>(offset, size, sum);
      }
      const uint4 rounded = {narrow<kF16>(sum[0]), narrow<kF16>(sum[1]), narrow<kF16>(sum[2]),
                             narrow<kF16>(sum[3])};
      kToFP8 ? quantize<kF16>(a, a.returned, false, rounded, offset, to, 0)
             : store16<kAligned>(to, offset, size, rounded);
    }
  }

  // A sum that starts at +0 is never -0, so adding +0 for a missing term changes nothing.
  EPM_INLINE float weight(uint32_t term) const { return term < count_ ? weights_[term] : 0.0f; }

  template <bool kF16>
  static EPM_INLINE void add(uint4 values, float weight, float2 (&sum)[4]) {
    const uint32_t pair[4] = {values.x, values.y, values.z, values.w};
#pragma unroll
    for (uint32_t j = 0; j < 4; j++) {
      const float2 wide = widen<kF16>(pair[j]);
      sum[j].x = __fadd_rn(sum[j].x, __fmul_rn(wide.x, weight));
      sum[j].y = __fadd_rn(sum[j].y, __fmul_rn(wide.y, weight));
    }
  }

  template <bool kAligned, bool kF16, uint32_t kInFlight>
  EPM_INLINE void add_terms(uint32_t offset, uint32_t size, float2 (&sum)[4]) const {
#pragma unroll 1
    for (uint32_t base = 0; base < count_; base += kInFlight) {
      uint4 values[kInFlight];
#pragma unroll
      for (uint32_t i = 0; i < kInFlight; i++) {
        const bool real = base + i < count_;
        values[i] = load16<kAligned>(real ? rows_[base + i] : 0, offset, real ? size : 0);
      }
#pragma unroll
      for (uint32_t i = 0; i < kInFlight; i++) add<kF16>(values[i], weight(base + i), sum);
    }
  }

  // FP8 rows are padded, so a lane's eight codes are there even at the end of one.
  EPM_INLINE void add_fp8_terms(const epm_args& a, uint32_t offset, float2 (&sum)[4]) const {
    constexpr uint32_t kInFlight = 8;
    const uint32_t scale_at = a.returned.scales_at + offset / (2 * EPM_BLOCK) * 4;
#pragma unroll 1
    for (uint32_t base = 0; base < count_; base += kInFlight) {
      uint2 codes[kInFlight];
      float scale[kInFlight];
#pragma unroll
      for (uint32_t i = 0; i < kInFlight; i++) {
        // Written with ?: instead, this sends nvcc 12.9 into an endless loop.
        codes[i] = {}, scale[i] = 0.0f;
        if (base + i >= count_) continue;
        codes[i] = __ldcg(at<uint2>(rows_[base + i] + offset / 2));
        scale[i] = __ldcg(at<float>(rows_[base + i] + scale_at));
      }
#pragma unroll
      for (uint32_t i = 0; i < kInFlight; i++) {
        const float by = weight(base + i);
#pragma unroll
        for (uint32_t j = 0; j < 4; j++) {
          const float2 wide = from_e4m3_pair((j < 2 ? codes[i].x : codes[i].y) >> j % 2 * 16);
          sum[j].x = __fadd_rn(sum[j].x, __fmul_rn(__fmul_rn(wide.x, scale[i]), by));
          sum[j].y = __fadd_rn(sum[j].y, __fmul_rn(__fmul_rn(wide.y, scale[i]), by));
        }
      }
    }
  }

  uint64_t* rows_;
  float* weights_;
  uint32_t count_ = 0;
};

}  // namespace epm
