// Combine send: put the experts' outputs where each source will read them, then signal.
#include "ready.cuh"
#include "sum.cuh"

namespace epm {

// Calls work(record, piece) for this warp's share of all the records that the dispatch received.
template <typename Work>
EPM_INLINE void for_each_received(const epm_args& a, uint32_t piece_bytes, Work work) {
  for_each_piece(at<epm_area>(a.state)->records, divide_up(a.output.payload_bytes, piece_bytes), 0, work);
}

template <bool kFP8, bool kAligned>
EPM_INLINE void copy_output_as(const epm_args& a, uint64_t row, uint32_t piece, uint64_t to) {
  Piece<EPM_COPY_BYTES> values;
  values.load<kAligned>(a.outputs + row * a.output.stride, piece, a.output.payload_bytes);
  kFP8 ? quantize_piece(a, a.returned, false, values, to, 0)
       : values.store<kAligned>(to, a.output.payload_bytes);
}

template <bool kFP8>
EPM_INLINE void copy_output(const epm_args& a, uint64_t row, uint32_t piece, uint64_t to) {
  a.aligned ? copy_output_as<kFP8, true>(a, row, piece, to) : copy_output_as<kFP8, false>(a, row, piece, to);
}

// Where the rows of a source's record go if they are numbered by record. origin is the source and that
// number.
EPM_INLINE uint64_t record_returns(const epm_args& a, uint2 origin) {
  const uint64_t share =
      origin.x == a.rank ? peer_of(a, a.rank).share[a.area]
                         : a.returns + a.share_bytes * (origin.x - (a.skips_own_share && origin.x > a.rank));
  return share + uint64_t{a.returned.stride} * origin.y * a.record_rows;
}

// The local combine: sums one token's slots on this rank into one row.
template <bool kFP8>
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
  terms.sum<false, kFP8>(a, piece, record_returns(a, origin) + shift);
}

// A step returns each row under its own number. A chunk returns a record's rows together, the last row first.
template <bool kFP8>
EPM_INLINE void return_rows(const epm_args& a, const TokenRows& rows, uint2 origin, uint32_t piece,
                            uint64_t shift) {
  const uint64_t first = (a.along ? record_returns(a, origin) : a.returns) + shift;
  if (first == a.outputs || (origin.x == a.rank && a.own_in_place)) return;
  uint32_t taken = 0;
  rows.each([&](uint64_t row) {
    if (!a.along || taken < a.record_rows)
      copy_output<kFP8>(a, row, piece, first + (a.along ? taken : row) * a.returned.stride);
    taken++;
  });
}

EPM_INLINE void push_gradients(const epm_args& a, const TokenRows& rows, uint2 origin) {
  float* to = at<float>(peer_of(a, origin.x).their_inbox + a.gradients_at) + origin.y * a.topk;
#pragma unroll 1
  for (uint32_t slot = lane(); slot < a.topk; slot += 32) {
    const int64_t row = slot < 32 ? rows.low : rows.high;
    if (row >= 0) to[slot] = at<float>(a.row_gradients)[a.per_token ? row * a.topk + slot : row];
  }
}

// One block tells the proxy which peers will have outputs, so it can send each record's once they are in
// place.
EPM_INLINE void announce_outputs(const epm_args& a) {
  if (!at<epm_area>(a.state)->open) return;
#pragma unroll 1
  for (uint32_t rank = threadIdx.x; rank < a.ranks; rank += blockDim.x) {
    const epm_peer& peer = peer_of(a, rank);
    const epm_peer_step& step = peer.step[a.area];
    if (peer.sent && load_fresh(&peer.session) && accepted(step) && step.combine_latch == EPM_UNDECIDED)
      announce(a, peer, EPM_COMBINE);
  }
}

template <bool kFP8>
EPM_INLINE void send_outputs(const epm_args& a) {
  wait_for_last_kernel();
  let_next_kernel_start();
  const uint64_t mirror_shift = at<epm_group>(a.group)->mirror_shift;
  const bool sums = a.local && !a.per_token;
  if (a.abandon || a.along == EPM_DISPATCH_ALONG ||
      (!sums && !a.along && a.outputs == a.returns && !mirror_shift)) {
    if (blockIdx.x == 0) signal_combine(a);  // no row has to move
    return;
  }
  const bool stamps = has_proxy(a) && !a.along;
  const uint32_t piece_bytes = sums ? a.sum_bytes : EPM_COPY_BYTES;
  if (stamps && blockIdx.x == 0) announce_outputs(a);
  for_each_received(a, piece_bytes, [&](uint32_t record, uint32_t piece) {
    const TokenRows rows = TokenRows::load(a, record);
    const uint2 origin = at<uint2>(a.origins)[record];
    const uint64_t shift = mirror_shift && peer_of(a, origin.x).mirrored ? mirror_shift : 0;
    if (a.gradients && piece == 0) push_gradients(a, rows, origin);
    sums ? sum_slots<kFP8>(a, rows, origin, piece, shift) : return_rows<kFP8>(a, rows, origin, piece, shift);
    if (!stamps) return;
    const uint2 again = __ldcg(at<uint2>(a.origins) + record);  // to keep it would take two more registers
    if (peer_of(a, again.x).sent)
      count_piece(a, again.x, again.y, divide_up(a.output.payload_bytes, piece_bytes));
  });
  if (a.ranks > 1 && last_block(a)) {
    signal_combine(a);
    retire_stamp(a);
  }
}

}  // namespace epm

// Copies the rows in use from a buffer of the caller's to Out.
extern "C" __global__ void __launch_bounds__(1024, 1) combine_copy(const __grid_constant__ epm_args a) {
  using namespace epm;
  wait_for_last_kernel();
  let_next_kernel_start();
  for_each_received(a, EPM_COPY_BYTES, [&](uint32_t record, uint32_t piece) {
    TokenRows::load(a, record).each(
        [&](uint64_t row) { copy_output<false>(a, row, piece, a.out + row * a.output.stride); });
  });
}

extern "C" __global__ void __launch_bounds__(1024, 1) combine_send(const __grid_constant__ epm_args a) {
  epm::send_outputs<false>(a);
}

extern "C" __global__ void __launch_bounds__(1024, 1) combine_send_fp8(const __grid_constant__ epm_args a) {
  epm::send_outputs<true>(a);
}
