// A receiver waits for its sources and adds up their counts. That gives every slot its row with no sorting:
// the expert's start, plus the earlier sources' counts, plus the slot's position.
#pragma once

#include "placement.cuh"
#include "rows.cuh"

namespace epm {

// Returns the sum of value over the threads before this one, and sets total.
EPM_INLINE uint32_t scan_block(uint32_t value, uint32_t& total) {
  __shared__ uint32_t warp_sums[32];
  uint32_t sum = value;
#pragma unroll
  for (uint32_t step = 1; step < 32; step *= 2) {
    const uint32_t before = __shfl_up_sync(kAllLanes, sum, step);
    if (lane() >= step) sum += before;
  }
  if (lane() == 31) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  const uint32_t warp_sum = lane() < blockDim.x / 32 ? warp_sums[lane()] : 0;
  __syncthreads();
  total = __reduce_add_sync(kAllLanes, warp_sum);
  return sum - value + __reduce_add_sync(kAllLanes, lane() < threadIdx.x / 32 ? warp_sum : 0);
}

// The plan of one step. Each block of a grid may make its own, in shared memory: all read the same latches
// and inboxes, and a source writes no more to its inbox once it has signalled.
class Plan {
 public:
  // table is wire.Layout.TableWords long, first_record has ranks + 1 entries and inboxes has ranks.
  EPM_INLINE Plan(const epm_args& a, uint32_t* table, uint32_t* first_record, uint64_t* inboxes)
      : a(a),
        experts(at<epm_placement>(a.placement)->local_experts),
        first_record(first_record),
        inboxes(inboxes),
        table_(table) {}

  // The block must have a thread for each rank.
  EPM_INLINE void make() const {
    __shared__ int32_t room[EPM_MAX_RANKS];  // rows that a source's records can still account for

    // Wait for each source, and put all records in one line.
    const uint32_t rank = threadIdx.x;
    uint32_t records = rank < a.ranks ? admit(rank) : 0, total, first = scan_block(records, total);
    let_next_kernel_start();
    if (a.batched && total > a.slab_rows) {  // the caller has chosen too small a slab
      if (records && first + records > a.slab_rows) {
        if (blockIdx.x == 0) reject(a, rank, EPM_FAULT_OVERFLOW);
        records = 0, inboxes[rank] = 0;
      }
      first = scan_block(records, total);
    }
    if (rank < a.ranks) first_record[rank] = first, room[rank] = records * min(a.topk, experts);
    if (rank == 0) first_record[a.ranks] = total;
    __syncthreads();

    // Fetch the counts. A source that claims more rows than it can have gets none, so In cannot overflow.
#pragma unroll 2
    for (uint32_t i = threadIdx.x; i < a.ranks * experts; i += blockDim.x) {
      const uint32_t source = i / experts;
      const uint64_t inbox = inboxes[source];
      const uint32_t count = table_[i] = inbox ? __ldcg(at<uint32_t>(inbox + a.counts_at) + i % experts) : 0;
      if (count > first_record[source + 1] - first_record[source]) {
        atomicMin(&room[source], -1);
      } else if (count) {
        atomicSub(&room[source], static_cast<int32_t>(count));
      }
    }
    __syncthreads();
    if (rank < a.ranks && room[rank] < 0 && blockIdx.x == 0) reject(a, rank, EPM_FAULT_CORRUPT);

    // Add them up, and find where each expert's rows start.
    uint32_t used = 0;
#pragma unroll 1
    for (uint32_t base = 0; base < experts; base += blockDim.x) {
      const uint32_t expert = base + threadIdx.x, count = expert < experts ? accumulate(expert, room) : 0;
      uint32_t start = expert * a.slab_rows;
      if (!a.batched) start = used + scan_block(padded(count), total), used += total;
      if (expert < experts) cell(a.ranks + 1, expert) = start;
    }
    if (threadIdx.x == 0) cell(a.ranks + 2, 0) = a.batched ? a.capacity : used;
    __syncthreads();
  }

  EPM_INLINE uint32_t padded(uint32_t count) const { return divide_up(count, a.alignment) * a.alignment; }
  EPM_INLINE uint32_t rows_used() const { return a.per_token ? first_record[a.ranks] : cell(a.ranks + 2, 0); }

  // These two take any expert below max_local.
  EPM_INLINE uint32_t count(uint32_t expert) const { return expert < experts ? cell(a.ranks, expert) : 0; }
  EPM_INLINE uint32_t start(uint32_t expert) const {
    return expert < experts ? cell(a.ranks + 1, expert) : a.batched ? expert * a.slab_rows : rows_used();
  }

  EPM_INLINE epm_run run(uint32_t source, uint32_t expert) const {
    const uint32_t before = cell(source, expert);
    return {cell(a.ranks + 1, expert) + before, cell(source + 1, expert) - before};
  }

  // The row of a source's record in the per-token layout, and the position in its batch of a record's token.
  EPM_INLINE uint32_t token_row(uint32_t source, uint32_t number) const {
    return first_record[source] + number;
  }
  EPM_INLINE uint32_t token_in_batch(uint32_t token) const { return token; }
  EPM_INLINE uint32_t row_bound() const { return kNone; }

  const epm_args& a;
  const uint32_t experts;  // on this rank
  uint32_t* const first_record;
  uint64_t* const inboxes;  // 0 for a source that is left out

 private:
  // The table has a column for each expert. Its rows are the count before each source, the whole count, and
  // the expert's start. The rows in use follow.
  EPM_INLINE uint32_t& cell(uint32_t row, uint32_t expert) const { return table_[row * experts + expert]; }

  // Waits for one source, checks its header against our own, and returns its number of records.
  EPM_INLINE uint32_t admit(uint32_t rank) const {
    const uint64_t inbox = peer_of(a, rank).inbox;
    const epm_header ours = *at<epm_header>(peer_of(a, a.rank).inbox + a.header_at);
    inboxes[rank] = 0;
    if (!at<epm_area>(a.state)->open || (rank != a.rank && !await_peer(a, rank, EPM_DISPATCH))) return 0;

    const epm_header* theirs = at<epm_header>(inbox + a.header_at);
    const uint32_t records = __ldcg(&theirs->records);
    const uint64_t tag = __ldcg(&theirs->tag), placement = __ldcg(&theirs->placement);
    if (!check_header(a, rank, tag, placement, ours, records <= a.most_records)) return 0;
    inboxes[rank] = inbox;
    return records;
  }

  // Turns each source's count of an expert into the count of the sources before it, and returns the sum.
  EPM_INLINE uint32_t accumulate(uint32_t expert, const int32_t* room) const {
    constexpr uint32_t kInFlight = 8;
    uint32_t sum = 0;
#pragma unroll 1
    for (uint32_t base = 0; base < a.ranks; base += kInFlight) {
      uint32_t count[kInFlight];
#pragma unroll
      for (uint32_t i = 0; i < kInFlight; i++)
        count[i] = base + i < a.ranks && room[base + i] >= 0 ? cell(base + i, expert) : 0;
#pragma unroll
      for (uint32_t i = 0; i < kInFlight; i++) {
        if (base + i < a.ranks) cell(base + i, expert) = sum;
        sum += count[i];
      }
    }
    return cell(a.ranks, expert) = sum;
  }

  uint32_t* const table_;
};

}  // namespace epm
