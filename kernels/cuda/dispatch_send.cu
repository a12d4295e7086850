// Dispatch send: route and pack each token once into the outbox, then signal.
#include "rows.cuh"
#include "signal.cuh"

namespace epm {

// Writes to the window, and to the same place in its mirror if shift is not 0.
template <typename T>
EPM_INLINE void publish(uint64_t address, uint64_t shift, T value) {
  *at<T>(address) = value;
  if (shift) *at<T>(address + shift) = value;
}

// Returns a slot's expert, or -1 if it is empty. A bad id counts as empty, and the first is reported.
EPM_INLINE int32_t read_expert(const epm_args& a, uint32_t token, uint32_t slot) {
  if (slot >= a.topk) return -1;
  const uint32_t index = token * a.topk + slot;
  int64_t id;
  if (a.id_type == EPM_I64) {
    id = at<int64_t>(a.ids)[index];
  } else if (a.id_type == EPM_I16) {
    id = at<int16_t>(a.ids)[index];
  } else {
    const int32_t bits = at<int32_t>(a.ids)[index];
    id = a.id_type == EPM_U32 && bits != -1 ? int64_t{static_cast<uint32_t>(bits)} : int64_t{bits};
  }
  if (id >= -1 && id < a.experts) return id;
  if (!atomicExch(&at<epm_area>(a.state)->refusal_claimed, 1u)) {
    store_now(&at<epm_status>(a.status)->bad_id, static_cast<uint64_t>(id));
    store_release(a.status + offsetof(epm_status, bad_slot), 1 + token * EPM_MAX_TOPK + slot);
  }
  return -1;
}

// Chooses among the expert's replicas on active ranks, as wire.PickReplica does.
EPM_INLINE int32_t choose_replica(const epm_args& a, uint32_t token, uint32_t expert) {
  const uint32_t* starts = at<uint32_t>(a.placement + sizeof(epm_placement));
  const uint32_t* replicas = starts + a.experts + 1 + a.max_local + starts[expert];
  const uint32_t count = starts[expert + 1] - starts[expert];
  if (count == 1) return replicas[0];
  uint32_t live = 0;
#pragma unroll 1
  for (uint32_t i = 0; i < count; i++) live += peer_of(a, route_rank(replicas[i])).session != 0;
  uint32_t skip = __umulhi(token * 0x9e3779b1u + a.rank * 0x85ebca6bu + expert * 0xc2b2ae35u, live);
#pragma unroll 1
  for (uint32_t i = 0; i < count; i++) {
    if (peer_of(a, route_rank(replicas[i])).session && skip-- == 0) return replicas[i];
  }
  return replicas[0];
}

// A warp writes one token's routes and weights. Slots that repeat an expert point at its first slot,
// and take that slot's replica: the other step in flight may mask a rank between two choices.
EPM_INLINE void route_token(const epm_args& a, uint32_t token, uint64_t shift) {
  const int32_t expert[2] = {read_expert(a, token, lane()), read_expert(a, token, lane() + 32)};
  int32_t own[2], route[2] = {-1, -1};
#pragma unroll
  for (uint32_t i = 0; i < 2; i++) {
    const int32_t slot = lane() + 32 * i;
    own[i] = expert[i] < 0 ? -1 : choose_replica(a, token, expert[i]) | slot << EPM_ROUTE_SLOT_SHIFT;
  }
#pragma unroll 1
  for (uint32_t slot = a.topk; slot-- > 0;) {
    const int32_t its_expert = __shfl_sync(kAllLanes, slot < 32 ? expert[0] : expert[1], slot % 32);
    const int32_t its_route = __shfl_sync(kAllLanes, slot < 32 ? own[0] : own[1], slot % 32);
    if (its_expert == expert[0]) route[0] = its_route;
    if (its_expert == expert[1]) route[1] = its_route;
  }
#pragma unroll
  for (uint32_t i = 0; i < 2; i++) {
    if (lane() + 32 * i >= a.topk) continue;
    const uint32_t index = token * a.topk + lane() + 32 * i;
    publish(a.outbox + a.routes_at + 4 * index, shift, route[i]);
    publish(a.outbox + a.weights_at + 4 * index, shift, route[i] < 0 ? 0.0f : at<float>(a.weights)[index]);
  }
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
  if (offset >= 2 * a.hidden) return;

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
  if (lane() % 16 == 0) publish(row + a.scales_at + offset / (2 * EPM_BLOCK) * 4, shift, scale);
}

EPM_INLINE void pack_tokens(const epm_args& a, uint32_t tokens, uint64_t route_shift, uint64_t row_shift) {
  const uint32_t size = a.format == EPM_OPAQUE ? a.payload_bytes : 2 * a.hidden;
  for_each_piece(tokens, 1 + divide_up(size, EPM_PACK_BYTES), [&](uint32_t token, uint32_t piece) {
    const uint64_t row = a.outbox + a.rows_at + uint64_t{token} * a.row_stride;
    if (piece == 0) {
      route_token(a, token, route_shift);
      if (a.format != EPM_OPAQUE) return;
      const uint8_t* scales = at<uint8_t>(a.x_scales) + uint64_t{token} * a.scale_bytes;
#pragma unroll 1
      for (uint32_t i = lane(); i < a.scale_bytes; i += 32)
        publish(row + a.scales_at + i, row_shift, scales[i]);
      return;
    }
    Piece<EPM_PACK_BYTES> values;
    const uint64_t from = a.x + uint64_t{token} * size;
    a.aligned ? values.load<true>(from, piece - 1, size) : values.load<false>(from, piece - 1, size);
    if (a.format == EPM_PLAIN || a.format == EPM_OPAQUE) {
      values.store<true>(row, size);  // outbox rows are padded
      if (row_shift) values.store<true>(row + row_shift, size);
      return;
    }
#pragma unroll
    for (uint32_t i = 0; i < values.kParts; i++) {
      const uint32_t offset = values.offset + i * kWarpBytes;
      a.f16 ? quantize<true>(a, values.part[i], offset, row, row_shift)
            : quantize<false>(a, values.part[i], offset, row, row_shift);
    }
  });
}

}  // namespace epm

extern "C" __global__ void __launch_bounds__(1024, 1) dispatch_send(const __grid_constant__ epm_args a) {
  using namespace epm;
  epm_group& group = *at<epm_group>(a.group);
  const uint64_t route_shift = a.ranks > 1 && group.mirror ? group.mirror - a.window : 0;
  const uint64_t row_shift = route_shift && group.mirror_rows ? route_shift : 0;

  // A count outside the batch is reported, and the step goes on with no tokens.
  const uint32_t asked = a.valid_tokens ? *at<uint32_t>(a.valid_tokens) : a.tokens;
  const uint32_t tokens = asked <= a.tokens ? asked : 0;
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == blockDim.x - 1) {
    if (asked != tokens)
      store_now(&at<epm_status>(a.status)->bad_count, uint64_t{1u << 31 | a.tokens} << 32 | asked);
    publish(a.outbox, route_shift, epm_header{tokens, 0, a.tag, at<epm_placement>(a.placement)->hash});
    at<epm_area>(a.state)->step = atomicAdd(reinterpret_cast<unsigned long long*>(&group.steps), 1) + 1;
  }

  pack_tokens(a, tokens, route_shift, row_shift);
  if (a.ranks > 1 && last_block(a)) signal_peers(a, EPM_DISPATCH);
}
