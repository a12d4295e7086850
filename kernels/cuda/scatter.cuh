// Reading each received token once from its source, and writing it to its rows. The rows come from a step's
// Plan, or from kept routes.
#pragma once

#include "placement.cuh"
#include "rows.cuh"

namespace epm {

// Returns one 32-bit word of a row's scales as the experts want it.
EPM_INLINE uint32_t scale_word(const epm_args& a, const uint32_t* scales, uint32_t word) {
  if (a.scale_order != EPM_SCALES_UE8M0) return __ldcg(scales + word);
  uint32_t packed = 0;
#pragma unroll
  for (uint32_t i = 0; i < 4; i++) {
    if (4 * (4 * word + i) < a.dispatched.scale_bytes)
      packed |= (__ldcg(scales + 4 * word + i) >> 23 & 0xff) << 8 * i;
  }
  return packed;
}

EPM_INLINE void scatter_scales(const epm_args& a, const TokenRows& rows, uint64_t scales) {
  if (!a.scale_words) {  // bytes that make no whole words
#pragma unroll 1
    for (uint32_t base = 0; base < a.dispatched.scale_bytes; base += 32) {
      const uint32_t i = base + lane();
      const uint8_t value = i < a.dispatched.scale_bytes ? at<uint8_t>(scales)[i] : 0;
      rows.each([&](uint64_t row) {
        if (i < a.dispatched.scale_bytes)
          at<uint8_t>(a.in_scales)[row * a.dispatched.scale_bytes + i] = value;
      });
    }
  }
#pragma unroll 1
  for (uint32_t base = 0; base < a.scale_words; base += 64) {
    const uint32_t low = base + lane(), high = low + 32;
    const uint32_t low_value = low < a.scale_words ? scale_word(a, at<uint32_t>(scales), low) : 0;
    const uint32_t high_value = high < a.scale_words ? scale_word(a, at<uint32_t>(scales), high) : 0;
    rows.each([&](uint32_t row) {
      const uint32_t slab = a.batched ? row / a.slab_rows : 0;
      const uint64_t to =
          a.in_scales + slab * a.scale_slab_stride + uint64_t{row - slab * a.slab_rows} * a.scale_row_stride;
      if (low < a.scale_words) *at<uint32_t>(to + low * a.scale_column_stride) = low_value;
      if (high < a.scale_words) *at<uint32_t>(to + high * a.scale_column_stride) = high_value;
    });
  }
}

// Returns the row for a target of a source's record, or -1. Sets corrupt if the source's counts have no room
// for it.
template <typename Rows>
EPM_INLINE int32_t row_of(const epm_args& a, const Rows& plan, uint32_t source, uint32_t number,
                          uint32_t target, bool& corrupt) {
  if (target == kNone) return -1;
  const epm_run run = high_of(target) < plan.experts ? plan.run(source, high_of(target)) : epm_run{};
  const uint32_t row = a.per_token ? plan.token_row(source, number) : run.first + low_of(target);
  if (low_of(target) < run.rows && row < plan.row_bound()) return row;
  corrupt = true;
  return -1;
}

// The per-token layout shows a row's slots. A record that is corrupt leaves a row without any.
EPM_INLINE void describe_token(const epm_args& a, const TokenRows& rows, uint32_t row, const uint32_t* record,
                               uint32_t low, uint32_t high) {
#pragma unroll 1
  for (uint32_t slot = lane(); slot < a.topk; slot += 32) {
    const bool here = (slot < 32 ? rows.low : rows.high) >= 0;
    const uint64_t index = uint64_t{row} * a.topk + slot;
    if (a.in_experts) at<uint32_t>(a.in_experts)[index] = here ? high_of(slot < 32 ? low : high) : kNone;
    if (a.in_weights) at<uint32_t>(a.in_weights)[index] = here ? __ldcg(record + 1 + a.topk + slot) : 0;
  }
  if (!rows.any() && a.sources && lane() == 0) at<int2>(a.sources)[row] = {-1, -1};
}

// In the other layouts a row's weight is the sum over the slots that it serves.
EPM_INLINE void sum_weights(const epm_args& a, const TokenRows& rows, const uint32_t* record) {
  const float* weights = reinterpret_cast<const float*>(record + 1 + a.topk);
  float low = 0.0f, high = 0.0f;
#pragma unroll 1
  for (uint32_t slot = 0; slot < a.topk; slot++) {
    const int32_t row = __shfl_sync(kAllLanes, slot < 32 ? rows.low : rows.high, slot % 32);
    if (row >= 0 && row == rows.low) low = __fadd_rn(low, __ldcg(weights + slot));
    if (row >= 0 && row == rows.high) high = __fadd_rn(high, __ldcg(weights + slot));
  }
  if (rows.low >= 0) at<float>(a.in_weights)[rows.low] = low;
  if (rows.high >= 0) at<float>(a.in_weights)[rows.high] = high;
}

// A record's first piece is its scales and bookkeeping, and the others are its payload. Without kRows, there
// is only the bookkeeping that a combine needs.
template <bool kRows, typename Rows>
EPM_INLINE void scatter_tokens(const epm_args& a, const Rows& plan) {
  const uint32_t size = a.dispatched.payload_bytes, pieces = kRows ? 1 + divide_up(size, EPM_COPY_BYTES) : 1;
  for_each_piece(plan.first_record[a.ranks], pieces, 0, [&](uint32_t index, uint32_t piece) {
    const uint32_t source = find_source(plan.first_record, a.ranks, index);
    const uint32_t number = index - plan.first_record[source];
    const uint32_t* record = at<uint32_t>(plan.inboxes[source] + a.records_at) + number * a.record_words;
    const uint64_t outbox = peer_of(a, source).outbox[a.area];
    const uint32_t token = __ldcg(record), low = lane() < a.topk ? __ldcg(record + 1 + lane()) : kNone,
                   high = lane() + 32 < a.topk ? __ldcg(record + 33 + lane()) : kNone;

    bool corrupt = token >= a.most_records;
    TokenRows rows = {-1, -1};
    if (!corrupt)
      rows = {row_of(a, plan, source, number, low, corrupt), row_of(a, plan, source, number, high, corrupt)};
    if (piece == 0) {
      if (corrupt) reject(a, source, EPM_FAULT_CORRUPT);
      if (lane() == 0) at<uint2>(a.origins)[index] = {source, number};
      rows.keep(a, index);
    }
    if (!kRows) return;
    if (piece == 0 && a.per_token && plan.token_row(source, number) < plan.row_bound())
      describe_token(a, rows, plan.token_row(source, number), record, low, high);
    if (!rows.any()) return;

    const uint64_t from = outbox + uint64_t{token} * a.dispatched.stride;
    if (piece == 0) {
      const uint2 origin = {source, plan.token_in_batch(token)};
      if (a.sources && rows.low >= 0) at<uint2>(a.sources)[rows.low] = origin;
      if (a.sources && rows.high >= 0) at<uint2>(a.sources)[rows.high] = origin;
      if (a.in_weights && !a.per_token) sum_weights(a, rows, record);
      return scatter_scales(a, rows, from + a.dispatched.scales_at);
    }
    Piece<EPM_COPY_BYTES> values;
    values.load<true>(from, piece - 1, size);  // outbox rows are padded
    rows.each([&](uint64_t row) {
      a.aligned ? values.store<true>(a.in + row * size, size) : values.store<false>(a.in + row * size, size);
    });
  });
}

}  // namespace epm
