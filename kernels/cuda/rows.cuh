// Moving rows 16 bytes a lane, and sharing them out among the warps of a grid.
#pragma once

#include "abi.h"
#include "ptx.cuh"

namespace epm {

constexpr uint32_t kWarpBytes = 32 * 16;

EPM_INLINE uint32_t lane() { return threadIdx.x % 32; }
EPM_INLINE uint32_t lanes_below() { return (1u << lane()) - 1; }
EPM_INLINE uint32_t grid_warp() { return blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32; }
EPM_INLINE uint32_t grid_warps() { return gridDim.x * (blockDim.x / 32); }
EPM_INLINE uint32_t divide_up(uint32_t n, uint32_t by) { return (n + by - 1) / by; }

// Calls work(token, piece) for this warp's share of all pieces of all tokens. The first blocks may be exempt.
template <typename Work>
EPM_INLINE void for_each_piece(uint32_t tokens, uint32_t pieces, uint32_t exempt_blocks, Work work) {
  const uint32_t exempt = exempt_blocks * (blockDim.x / 32), warps = grid_warps() - exempt;
  const uint32_t token_step = warps / pieces, piece_step = warps % pieces;
  uint32_t token = (grid_warp() - exempt) / pieces, piece = (grid_warp() - exempt) % pieces;
  while (token < tokens) {
    work(token, piece);
    token += token_step, piece += piece_step;
    if (piece >= pieces) piece -= pieces, token++;
  }
}

// Returns the rank whose range holds index, given where each rank's range starts.
EPM_INLINE uint32_t find_source(const uint32_t* first, uint32_t ranks, uint32_t index) {
  uint32_t low = 0, high = ranks;
  while (high - low > 1) {
    const uint32_t middle = (low + high) / 2;
    (first[middle] <= index ? low : high) = middle;
  }
  return low;
}

// Reads 16 bytes at offset of a row of the given size; bytes past its end read as zero.
// kAligned promises that the row's address and size are multiples of 16.
template <bool kAligned>
EPM_INLINE uint4 load16(uint64_t row, uint32_t offset, uint32_t size) {
  uint32_t word[4] = {};
  if (kAligned && offset < size) load_once(row + offset, word);
#pragma unroll 1
  for (uint32_t i = min(size, offset + 16); !kAligned && i > offset; i--) {
#pragma unroll
    for (uint32_t j = 3; j > 0; j--) word[j] = __funnelshift_l(word[j - 1], word[j], 8);
    word[0] = word[0] << 8 | at<uint8_t>(row)[i - 1];
  }
  return {word[0], word[1], word[2], word[3]};
}

template <bool kAligned>
EPM_INLINE void store16(uint64_t row, uint32_t offset, uint32_t size, uint4 value) {
  if (kAligned && offset < size) *at<uint4>(row + offset) = value;
#pragma unroll 1
  for (uint32_t i = offset; !kAligned && i < min(size, offset + 16); i++) {
    at<uint8_t>(row)[i] = value.x;
    value = {__funnelshift_r(value.x, value.y, 8), __funnelshift_r(value.y, value.z, 8),
             __funnelshift_r(value.z, value.w, 8), value.w >> 8};
  }
}

// A warp's piece of a row, held in registers so that all its loads are in flight together.
template <uint32_t kBytes>
struct Piece {
  static constexpr uint32_t kParts = kBytes / kWarpBytes;
  uint4 part[kParts];
  uint32_t offset;

  template <bool kAligned>
  EPM_INLINE void load(uint64_t row, uint32_t piece, uint32_t size) {
    offset = piece * kBytes + lane() * 16;
#pragma unroll
    for (uint32_t i = 0; i < kParts; i++) part[i] = load16<kAligned>(row, offset + i * kWarpBytes, size);
  }

  template <bool kAligned>
  EPM_INLINE void store(uint64_t row, uint32_t size) const {
#pragma unroll
    for (uint32_t i = 0; i < kParts; i++) store16<kAligned>(row, offset + i * kWarpBytes, size, part[i]);
  }
};

// The rows that one received token became here, spread over a warp: two slots a lane, -1 for none.
struct TokenRows {
  int32_t low, high;

  // The dispatch keeps them for the combine, under the record's number among all that it received.
  static EPM_INLINE TokenRows load(const epm_args& a, uint32_t record) {
    const int32_t* rows = at<int32_t>(a.slot_rows) + record * a.topk;
    return {lane() < a.topk ? rows[lane()] : -1, lane() + 32 < a.topk ? rows[lane() + 32] : -1};
  }

  EPM_INLINE void keep(const epm_args& a, uint32_t record) const {
    int32_t* rows = at<int32_t>(a.slot_rows) + record * a.topk;
    if (lane() < a.topk) rows[lane()] = low;
    if (lane() + 32 < a.topk) rows[lane() + 32] = high;
  }

  EPM_INLINE bool any() const { return __any_sync(kAllLanes, low >= 0 || high >= 0); }

  // The whole warp calls work(row) once for each row, though slots may repeat one.
  template <typename Work>
  EPM_INLINE void each(Work work) const {
    int32_t left_low = low, left_high = high;
#pragma unroll 1
    for (int32_t row; (row = __reduce_max_sync(kAllLanes, max(left_low, left_high))) >= 0;) {
      work(static_cast<uint64_t>(row));
      if (left_low == row) left_low = -1;
      if (left_high == row) left_high = -1;
    }
  }
};

}  // namespace epm
