// Dispatch send: some blocks number the slots and push them to their ranks, while the others pack each token
// once into the outbox. The last block to finish signals.
#include "number.cuh"

namespace epm {

// Writes to the window, and to the same place in its mirror if shift is not 0.
template <typename T>
EPM_INLINE void publish(uint64_t address, uint64_t shift, T value) {
  *at<T>(address) = value;
  if (shift) *at<T>(address + shift) = value;
}

// Quantises 8 values a lane, so one block for each half of the warp. offset is in the 16-bit row.
template <bool kF16>
EPM_INLINE void quantize(const epm_args& a, uint4 values, uint32_t offset, uint64_t row, uint64_t shift) {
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
  if (a.format == EPM_FP8_POW2) {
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
  if (lane() % 16 == 0) publish(row + a.dispatched.scales_at + offset / (2 * EPM_BLOCK) * 4, shift, scale);
}

EPM_INLINE void pack_tokens(const epm_args& a, uint32_t tokens, uint32_t exempt_blocks) {
  const uint64_t shift = a.ranks > 1 ? at<epm_group>(a.group)->mirror_shift : 0;
  const bool opaque = a.format == EPM_OPAQUE;
  const uint32_t size = opaque ? a.dispatched.payload_bytes : a.output.payload_bytes;
  const uint32_t pieces = divide_up(size, EPM_PACK_BYTES);
  for_each_piece(tokens, pieces + opaque, exempt_blocks, [&](uint32_t token, uint32_t piece) {
    const uint64_t row = a.outbox + uint64_t{token} * a.dispatched.stride;
    if (piece == pieces) {  // the caller's own scales
      const uint8_t* scales = at<uint8_t>(a.x_scales) + uint64_t{token} * a.dispatched.scale_bytes;
#pragma unroll 1
      for (uint32_t i = lane(); i < a.dispatched.scale_bytes; i += 32)
        publish(row + a.dispatched.scales_at + i, shift, scales[i]);
      return;
    }
    Piece<EPM_PACK_BYTES> values;
    const uint64_t from = a.x + uint64_t{token} * size;
    a.aligned ? values.load<true>(from, piece, size) : values.load<false>(from, piece, size);
    if (a.format == EPM_PLAIN || opaque) {
      values.store<true>(row, size);  // outbox rows are padded
      if (shift) values.store<true>(row + shift, size);
      return;
    }
#pragma unroll
    for (uint32_t i = 0; i < values.kParts; i++) {
      const uint32_t offset = values.offset + i * kWarpBytes;
      a.f16 ? quantize<true>(a, values.part[i], offset, row, shift)
            : quantize<false>(a, values.part[i], offset, row, shift);
    }
  });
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
    area.tokens = tokens, area.open = 1;
    area.step = atomicAdd(reinterpret_cast<unsigned long long*>(&at<epm_group>(a.group)->steps), 1) + 1;
  }

  // If the grid has no other blocks, those that number also pack.
  const uint32_t exempt_blocks = a.numbering_blocks < gridDim.x ? a.numbering_blocks : 0;
  if (blockIdx.x < a.numbering_blocks) number_slots(a, tokens);
  if (blockIdx.x >= exempt_blocks) pack_tokens(a, tokens, exempt_blocks);
  if (a.ranks > 1 && last_block(a)) signal_dispatch(a);
}
