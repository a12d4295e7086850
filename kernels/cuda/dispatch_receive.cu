// Dispatch receive: make the plan, then read each token once from its source and write it to its rows.
#include "plan.cuh"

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

// Returns the row for a target, or -1. Sets corrupt if the source's counts leave no room for it.
EPM_INLINE int32_t row_of(const Plan& plan, uint32_t source, uint32_t target, bool& corrupt) {
  if (target == kNone) return -1;
  const epm_run run = high_of(target) < plan.experts ? plan.run(source, high_of(target)) : epm_run{};
  if (low_of(target) < run.rows) return run.first + low_of(target);
  corrupt = true;
  return -1;
}

// A record's first piece is its scales and bookkeeping, and the others are its payload.
EPM_INLINE void scatter_tokens(const epm_args& a, const Plan& plan) {
  const uint32_t size = a.dispatched.payload_bytes, pieces = 1 + divide_up(size, EPM_COPY_BYTES);
  for_each_piece(plan.first_record[a.ranks], pieces, 0, [&](uint32_t index, uint32_t piece) {
    const uint32_t source = find_source(plan.first_record, a.ranks, index);
    const uint32_t number = index - plan.first_record[source];
    const uint32_t* record = at<uint32_t>(plan.inboxes[source] + a.records_at) + number * a.record_words;
    const uint64_t outbox = peer_of(a, source).outbox[a.area];
    const uint32_t token = __ldcg(record), low = lane() < a.topk ? __ldcg(record + 1 + lane()) : kNone,
                   high = lane() + 32 < a.topk ? __ldcg(record + 33 + lane()) : kNone;

    bool corrupt = token >= a.max_tokens;
    TokenRows rows = {-1, -1};
    if (!corrupt) rows = {row_of(plan, source, low, corrupt), row_of(plan, source, high, corrupt)};
    if (piece == 0) {
      if (corrupt) reject(a, source, EPM_FAULT_CORRUPT);
      if (lane() == 0) at<uint2>(a.origins)[index] = {source, number};
      if (rows.low >= 0) at<uint2>(a.sources)[rows.low] = {source, token};
      if (rows.high >= 0) at<uint2>(a.sources)[rows.high] = {source, token};
      rows.keep(a, index);
    }
    if (!rows.any()) return;
    const uint64_t from = outbox + uint64_t{token} * a.dispatched.stride;
    if (piece == 0) return scatter_scales(a, rows, from + a.dispatched.scales_at);
    Piece<EPM_COPY_BYTES> values;
    values.load<true>(from, piece - 1, size);  // outbox rows are padded
    rows.each([&](uint64_t row) {
      size % 16 ? values.store<false>(a.in + row * size, size) : values.store<true>(a.in + row * size, size);
    });
  });
}

// A warp marks rows that hold nothing.
EPM_INLINE void blank(const epm_args& a, uint32_t first, uint32_t end) {
#pragma unroll 1
  for (uint32_t row = first + lane(); row < end; row += 32) at<int2>(a.sources)[row] = {-1, -1};
}

// One warp publishes an expert's count and offset, and marks the rows that the last step may have left there.
EPM_INLINE void publish_expert(const epm_args& a, const Plan& plan, uint32_t expert) {
  const uint32_t count = plan.count(expert), start = plan.start(expert);
  const uint32_t id = Placement(a).local_ids[expert];
  blank(a, start + count, start + (a.batched ? at<uint32_t>(a.counts)[expert] : plan.padded(count)));
  __syncwarp();
  if (lane() != 0) return;
  at<uint32_t>(a.counts)[expert] = count, at<uint32_t>(a.offsets)[expert] = start;
  if (count) atomicAdd(at<unsigned long long>(a.expert_rows) + id, count);
}

// One warp does the same for what follows the last expert.
EPM_INLINE void publish_end(const epm_args& a, const Plan& plan) {
  epm_area& area = *at<epm_area>(a.state);
  blank(a, plan.rows_used(), area.rows_used);
  __syncwarp();
  if (lane() != 0) return;
  at<uint32_t>(a.offsets)[a.max_local] = area.rows_used = plan.rows_used();
  area.records = plan.first_record[a.ranks], area.refusal_claimed = 0;
}

// One warp tells a source where its outputs will be, so that its combine reads nothing here but rows.
EPM_INLINE void reply(const epm_args& a, const Plan& plan, uint32_t source) {
  if (!plan.inboxes[source]) return;
  const uint64_t inbox = peer_of(a, source).their_inbox;
  const uint32_t runs = a.local ? 0 : plan.experts;
  if (lane() == 0)
    *at<uint2>(inbox + a.reply_at) = {plan.first_record[source + 1] - plan.first_record[source], runs};
#pragma unroll 1
  for (uint32_t expert = lane(); expert < runs; expert += 32)
    at<epm_run>(inbox + a.runs_at)[expert] = plan.run(source, expert);
}

EPM_INLINE void carry_out(const epm_args& a, const Plan& plan) {
  // The last warps do the bookkeeping, as they are the likeliest to have no token.
#pragma unroll 1
  for (uint32_t job = grid_warps() - 1 - grid_warp(); job <= a.ranks + a.max_local; job += grid_warps()) {
    if (job < a.ranks) {
      reply(a, plan, job);
    } else if (job < a.ranks + a.max_local) {
      publish_expert(a, plan, job - a.ranks);
    } else {
      publish_end(a, plan);
    }
  }
  scatter_tokens(a, plan);
}

EPM_INLINE Plan plan_in_global_memory(const epm_args& a) {
  return Plan(a, at<uint32_t>(a.table), at<uint32_t>(a.first_record), at<uint64_t>(a.inboxes));
}

}  // namespace epm

extern "C" __global__ void __launch_bounds__(1024, 1) dispatch_receive(const __grid_constant__ epm_args a) {
  using namespace epm;
  __shared__ uint32_t table[EPM_SHARED_TABLE_WORDS], first_record[EPM_SHARED_RANKS + 1];
  __shared__ uint64_t inboxes[EPM_SHARED_RANKS];
  wait_for_last_kernel();
  const Plan plan(a, table, first_record, inboxes);
  plan.make();
  carry_out(a, plan);
}

// The same in two launches, of which the first is one block and the second waits for nobody.

extern "C" __global__ void __launch_bounds__(1024, 1) dispatch_plan(const __grid_constant__ epm_args a) {
  epm::wait_for_last_kernel();
  epm::plan_in_global_memory(a).make();
}

extern "C" __global__ void __launch_bounds__(1024, 1) dispatch_scatter(const __grid_constant__ epm_args a) {
  epm::wait_for_last_kernel();
  epm::let_next_kernel_start();
  epm::carry_out(a, epm::plan_in_global_memory(a));
}
