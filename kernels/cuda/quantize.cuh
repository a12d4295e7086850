// FP8 rows: E4M3 codes, and a scale for each block of channels.
#pragma once

#include "rows.cuh"

namespace epm {

// Writes to the window, and to the same place in its mirror if shift is not 0.
template <typename T>
EPM_INLINE void publish(uint64_t address, uint64_t shift, T value) {
  *at<T>(address) = value;
  if (shift) *at<T>(address + shift) = value;
}

// Quantises 8 values a lane, so one block for each half of the warp. offset is in the 16-bit row.
template <bool kF16>
EPM_INLINE void quantize(const epm_args& a, const epm_row& format, bool pow2, uint4 values, uint32_t offset,
                         uint64_t row, uint64_t shift) {
  // Magnitudes order as their bits do, with NaN on top.
  const uint32_t pair[4] = {values.x, values.y, values.z, values.w};
  uint32_t top = 0;
#pragma unroll
  for (uint32_t i = 0; i < 4; i++) top = max(top, max(pair[i] & 0x7fff, pair[i] >> 16 & 0x7fff));
#pragma unroll
  for (uint32_t step = 8; step; step /= 2) top = max(top, __shfl_xor_sync(kAllLanes, top, step));
  if (offset >= a.output.payload_bytes) return;

  const float amax = fmaxf(widen<kF16>(top).x, 1e-4f);
  float scale = amax * (1.0f / 448.0f), factor;
  if (pow2) {
    const uint32_t bits = (__float_as_uint(scale) + 0x7fffff) & 0x7f800000;
    scale = __uint_as_float(bits), factor = __uint_as_float(0x7f000000 - bits);
  } else {
    factor = __fdiv_rn(448.0f, amax);
  }
  uint32_t code[4];
#pragma unroll
  for (uint32_t i = 0; i < 4; i++) {
    const float2 wide = widen<kF16>(pair[i]);
    code[i] = to_e4m3_pair(wide.x * factor, wide.y * factor);
  }
  uint2 codes = {code[0] | code[1] << 16, code[2] | code[3] << 16};
  if (top >= (kF16 ? 0x7c00 : 0x7f80)) scale = __uint_as_float(0x7f800000), codes = {0x7f7f7f7f, 0x7f7f7f7f};

  publish(row + offset / 2, shift, codes);
  if (lane() % 16 == 0) publish(row + format.scales_at + offset / (2 * EPM_BLOCK) * 4, shift, scale);
}

// Quantises a warp's piece of a 16-bit row.
template <uint32_t kBytes>
EPM_INLINE void quantize_piece(const epm_args& a, const epm_row& format, bool pow2,
                               const Piece<kBytes>& values, uint64_t row, uint64_t shift) {
#pragma unroll
  for (uint32_t i = 0; i < values.kParts; i++) {
    const uint32_t offset = values.offset + i * kWarpBytes;
    a.f16 ? quantize<true>(a, format, pow2, values.part[i], offset, row, shift)
          : quantize<false>(a, format, pow2, values.part[i], offset, row, shift);
  }
}

}  // namespace epm
