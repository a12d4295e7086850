// Combine send: put the experts' outputs where each source will read them, then signal.
#include "signal.cuh"
#include "sum.cuh"

namespace epm {

// Calls work(record, piece) for this warp's share of all the records that the dispatch received.
template <typename Work>
EPM_INLINE void for_each_received(const epm_args& a, uint32_t piece_bytes, Work work) {
  for_each_piece(at<epm_area>(a.state)->records, divide_up(a.output.payload_bytes, piece_bytes), 0, work);
}

template <bool kAligned>
EPM_INLINE void copy_outputs_as(const epm_args& a, const TokenRows& rows, uint32_t piece, uint64_t to) {
  rows.each([&](uint64_t row) {
    Piece<EPM_COPY_BYTES> values;
    values.load<kAligned>(a.outputs + row * a.output.stride, piece, a.output.payload_bytes);
    values.store<kAligned>(to + row * a.output.stride, a.output.payload_bytes);
  });
}

EPM_INLINE void copy_outputs(const epm_args& a, const TokenRows& rows, uint32_t piece, uint64_t to) {
  a.aligned ? copy_outputs_as<true>(a, rows, piece, to) : copy_outputs_as<false>(a, rows, piece, to);
}

// The local combine: sums one token's slots on this rank into one row. origin is its source and record
// number.
EPM_INLINE void sum_slots(const epm_args& a, const TokenRows& rows, uint2 origin, uint32_t piece,
                          uint64_t shift) {
  const float* weights =
      at<float>(peer_of(a, origin.x).inbox + a.records_at) + origin.y * a.record_words + 1 + a.topk;
  Terms terms;
#pragma unroll 1
  for (uint32_t base = 0; base < a.topk; base += 32) {
    const int32_t row = base ? rows.high : rows.low;
    terms.append(row < 0 ? 0 : a.outputs + uint64_t{a.output.stride} * row,
                 row < 0 ? 0.0f : __ldcg(weights + base + lane()));
  }
  terms.sum(a, piece,
            a.partials + shift + uint64_t{a.returned.stride} * (origin.x * a.max_tokens + origin.y));
}

}  // namespace epm

// Copies the rows in use from a buffer of the caller's to Out.
extern "C" __global__ void __launch_bounds__(1024, 1) combine_copy(const __grid_constant__ epm_args a) {
  using namespace epm;
  wait_for_last_kernel();
  let_next_kernel_start();
  for_each_received(a, EPM_COPY_BYTES, [&](uint32_t record, uint32_t piece) {
    copy_outputs(a, TokenRows::load(a, record), piece, a.out);
  });
}

extern "C" __global__ void __launch_bounds__(1024, 1) combine_send(const __grid_constant__ epm_args a) {
  using namespace epm;
  wait_for_last_kernel();
  let_next_kernel_start();
  const uint64_t mirror_shift = at<epm_group>(a.group)->mirror_shift;
  if (a.abandon || (!a.local && a.outputs == a.out && !mirror_shift)) {  // no row has to move
    if (blockIdx.x == 0) signal_combine(a);
    return;
  }
  for_each_received(a, a.local ? a.sum_bytes : EPM_COPY_BYTES, [&](uint32_t record, uint32_t piece) {
    const TokenRows rows = TokenRows::load(a, record);
    const uint2 origin = at<uint2>(a.origins)[record];
    const uint64_t shift = mirror_shift && peer_of(a, origin.x).mirrored ? mirror_shift : 0;
    if (a.local) {
      sum_slots(a, rows, origin, piece, shift);
    } else if (a.out + shift != a.outputs && !(origin.x == a.rank && a.outputs_stay)) {
      copy_outputs(a, rows, piece, a.out + shift);
    }
  });
  if (a.ranks > 1 && last_block(a)) signal_combine(a);
}
