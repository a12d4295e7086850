// Packing each token once into the outbox.
#pragma once

#include "quantize.cuh"
#include "ready.cuh"

namespace epm {

EPM_INLINE void pack_scales(const epm_args& a, uint32_t token, uint64_t row, uint64_t shift) {
  const uint8_t* scales = at<uint8_t>(a.x_scales) + uint64_t{token} * a.dispatched.scale_bytes;
#pragma unroll 1
  for (uint32_t i = lane(); i < a.dispatched.scale_bytes; i += 32)
    publish(row + a.dispatched.scales_at + i, shift, scales[i]);
}

// With stamps, the proxy is told of each token as soon as it is packed.
EPM_INLINE void pack_tokens(const epm_args& a, uint32_t tokens, uint32_t exempt_blocks, bool stamps) {
  const uint64_t shift = a.ranks > 1 ? at<epm_group>(a.group)->mirror_shift : 0;
  const bool opaque = a.format == EPM_OPAQUE;
  const uint32_t size = opaque ? a.dispatched.payload_bytes : a.output.payload_bytes;
  const uint32_t pieces = divide_up(size, EPM_PACK_BYTES);
  for_each_piece(tokens, pieces + opaque, exempt_blocks, [&](uint32_t token, uint32_t piece) {
    const uint64_t row = a.outbox + uint64_t{token} * a.dispatched.stride;
    if (piece == pieces) {  // the caller's own scales
      pack_scales(a, token, row, shift);
    } else {
      Piece<EPM_PACK_BYTES> values;
      const uint64_t from = a.x + uint64_t{token} * size;
      a.aligned ? values.load<true>(from, piece, size) : values.load<false>(from, piece, size);
      if (a.format == EPM_PLAIN || opaque) {
        values.store<true>(row, size);  // outbox rows are padded
        if (shift) values.store<true>(row + shift, size);
      } else {
        quantize_piece(a, a.dispatched, a.format == EPM_FP8_POW2, values, row, shift);
      }
    }
    if (stamps) count_piece(a, a.rank, token, pieces + opaque);
  });
}

}  // namespace epm
