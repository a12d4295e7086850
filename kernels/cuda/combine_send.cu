// Combine send: put the experts' outputs where each source will read them, then signal.
#include "signal.cuh"
#include "sum.cuh"

namespace epm {

// Calls work(source, token, piece) for this warp's share of the received tokens.
template <typename Work>
EPM_INLINE void for_each_received(const epm_args& a, uint32_t piece_bytes, Work work) {
  const uint32_t* first = at<uint32_t>(a.first_token);
  for_each_piece(first[a.ranks], divide_up(2 * a.hidden, piece_bytes), [&](uint32_t index, uint32_t piece) {
    const uint32_t source = find_source(first, a.ranks, index);
    work(source, index - first[source], piece);
  });
}

template <bool kAligned>
EPM_INLINE void copy_rows_as(const TokenRows& rows, uint32_t piece, uint32_t size, uint64_t to,
                             uint64_t from) {
  rows.each([&](uint64_t row) {
    Piece<EPM_COPY_BYTES> values;
    values.load<kAligned>(from + row * size, piece, size);
    values.store<kAligned>(to + row * size, size);
  });
}

EPM_INLINE void copy_rows(const epm_args& a, const TokenRows& rows, uint32_t piece, uint64_t to,
                          uint64_t from) {
  a.aligned ? copy_rows_as<true>(rows, piece, 2 * a.hidden, to, from)
            : copy_rows_as<false>(rows, piece, 2 * a.hidden, to, from);
}

EPM_INLINE void mirror_slot_rows(const epm_args& a, const TokenRows& rows, uint32_t source, uint32_t token,
                                 uint64_t shift) {
  int32_t* to = at<int32_t>(a.slot_rows + shift) + (source * a.max_tokens + token) * a.topk;
  if (lane() < a.topk) to[lane()] = rows.low;
  if (lane() + 32 < a.topk) to[lane() + 32] = rows.high;
}

// The local combine: sums one token's slots on this rank into one row.
EPM_INLINE void sum_own_slots(const epm_args& a, uint32_t source, uint32_t token, uint32_t piece,
                              uint64_t shift) {
  const uint64_t outbox = peer_of(a, source).outbox[a.area];
  const uint32_t index = source * a.max_tokens + token;
  Terms terms;
#pragma unroll 1
  for (uint32_t base = 0; base < a.topk; base += 32) {
    const uint32_t slot = token * a.topk + base + lane();
    const int32_t route = base + lane() < a.topk ? __ldcg(at<int32_t>(outbox + a.routes_at) + slot) : -1;
    const bool ours = route >= 0 && route_rank(route) == a.rank && route_slot(route) < a.topk;
    const int32_t row = ours ? at<int32_t>(a.slot_rows)[index * a.topk + route_slot(route)] : -1;
    terms.append(row < 0 ? 0 : a.out + uint64_t{2 * a.hidden} * row,
                 row < 0 ? 0.0f : __ldcg(at<float>(outbox + a.weights_at) + slot));
  }
  if (!terms.empty()) terms.sum(a, piece, a.partials + shift + uint64_t{2 * a.hidden} * index);
}

}  // namespace epm

// Copies the rows in use from a buffer of the caller's to Out.
extern "C" __global__ void __launch_bounds__(1024, 1) combine_copy(const __grid_constant__ epm_args a) {
  using namespace epm;
  for_each_received(a, EPM_COPY_BYTES, [&](uint32_t source, uint32_t token, uint32_t piece) {
    copy_rows(a, TokenRows(a, source, token), piece, a.out, a.outputs);
  });
}

extern "C" __global__ void __launch_bounds__(1024, 1) combine_send(const __grid_constant__ epm_args a) {
  using namespace epm;
  const uint64_t mirror = at<epm_group>(a.group)->mirror, shift = mirror - a.window;
  if (a.abandon || (!a.local && !mirror)) {  // the outputs are already where they are read
    if (blockIdx.x == 0) signal_peers(a, EPM_COMBINE);
    return;
  }
  for_each_received(a, a.local ? a.sum_bytes : EPM_COPY_BYTES,
                    [&](uint32_t source, uint32_t token, uint32_t piece) {
                      const uint32_t reads = peer_of(a, source).reads;
                      if (reads != EPM_READS_WINDOW && piece == 0)
                        mirror_slot_rows(a, TokenRows(a, source, token), source, token, shift);
                      if (a.local) {
                        sum_own_slots(a, source, token, piece, reads == EPM_READS_MIRROR ? shift : 0);
                      } else if (reads == EPM_READS_MIRROR) {
                        copy_rows(a, TokenRows(a, source, token), piece, a.out + shift, a.out);
                      }
                    });
  if (a.ranks > 1 && last_block(a)) signal_peers(a, EPM_COMBINE);
}
