// Dispatch receive, first part: wait for every source, and give each slot its row.
//
// For a small step dispatch_plan does it all in one block. A large one takes dispatch_admit, which is the
// only one to wait, and then dispatch_count and dispatch_place on a grid. Either way suits any step.
#include "sort.cuh"

namespace epm {

static_assert(EPM_PLAN_THREADS >= EPM_MAX_RANKS, "one thread waits for each rank");

// Waits for one source, checks its header against ours, and returns its number of tokens.
EPM_INLINE uint32_t admit(const epm_args& a, uint32_t rank) {
  const epm_header ours = *at<epm_header>(a.outbox);
  const bool arrived = rank == a.rank || await_peer(a, rank, EPM_DISPATCH);
  at<uint32_t>(a.usable)[rank] = arrived;
  if (rank == a.rank) return ours.tokens;
  if (!arrived) return 0;

  const epm_header* theirs = at<epm_header>(peer_of(a, rank).outbox[a.area]);
  const uint32_t tokens = load_fresh(&theirs->tokens);
  const uint64_t tag = load_fresh(&theirs->tag), placement = load_fresh(&theirs->placement);
  if (tag == ours.tag && placement == ours.placement && tokens <= a.max_tokens) return tokens;
  store_now(&status_of(a, rank).their_tag, tag);
  store_now(&status_of(a, rank).our_tag, ours.tag);
  reject(a, rank,
         tag != ours.tag               ? EPM_FAULT_TAG
         : placement != ours.placement ? EPM_FAULT_PLACEMENT
                                       : EPM_FAULT_CORRUPT);
  return 0;
}

// Admits all sources, and notes where each one's tokens start when all are in one line.
// Each thread gets that figure for the rank of its own number, and all get the total.
EPM_INLINE uint32_t admit_all(const epm_args& a, uint32_t& total) {
  const uint32_t rank = threadIdx.x;
  const uint32_t first = scan_block(rank < a.ranks ? admit(a, rank) : 0, total);
  if (rank < a.ranks) at<uint32_t>(a.first_token)[rank] = first;
  if (rank == 0) at<uint32_t>(a.first_token)[a.ranks] = total;
  return first;
}

// Returns where each source's slots start, in shared memory.
EPM_INLINE const uint32_t* share_first_slots(const epm_args& a, uint32_t first_token, uint32_t tokens) {
  __shared__ uint32_t first_slot[EPM_MAX_RANKS + 1];
  if (threadIdx.x < a.ranks) first_slot[threadIdx.x] = first_token * a.topk;
  if (threadIdx.x == 0) first_slot[a.ranks] = tokens * a.topk;
  __syncthreads();
  return first_slot;
}

EPM_INLINE Sort sort_in_shared(const epm_args& a, const uint32_t* first_slot) {
  __shared__ uint32_t table[EPM_SHARED_CURSORS];
  return Sort(a, first_slot, table, EPM_SHARED_CURSORS / a.max_local);
}

EPM_INLINE Sort sort_admitted(const epm_args& a) {
  const uint32_t* first = at<uint32_t>(a.first_token);
  return sort_in_shared(a, share_first_slots(a, first[min(threadIdx.x, a.ranks)], first[a.ranks]));
}

EPM_INLINE void sort_alone(const Sort& sort) { sort.count_routes(), sort.lay_out<false>(), sort.place(); }

}  // namespace epm

extern "C" __global__ void __launch_bounds__(EPM_PLAN_THREADS, 1)
    dispatch_plan(const __grid_constant__ epm_args a) {
  using namespace epm;
  uint32_t tokens;
  const uint32_t first_token = admit_all(a, tokens);
  const uint32_t* first_slot = share_first_slots(a, first_token, tokens);
  if (EPM_SHARED_CURSORS / a.max_local > EPM_PLAN_SPARE_ROWS) {
    sort_alone(sort_in_shared(a, first_slot));
  } else {
    sort_alone(Sort(a, first_slot, at<uint32_t>(a.cursors), EPM_CURSOR_ROWS));
  }
}

extern "C" __global__ void __launch_bounds__(EPM_PLAN_THREADS, 1)
    dispatch_admit(const __grid_constant__ epm_args a) {
  uint32_t tokens;
  epm::admit_all(a, tokens);
}

extern "C" __global__ void __launch_bounds__(EPM_PLAN_THREADS, 1)
    dispatch_count(const __grid_constant__ epm_args a) {
  const epm::Sort sort = epm::sort_admitted(a);
  sort.count_routes(), sort.share_counts();
}

extern "C" __global__ void __launch_bounds__(EPM_PLAN_THREADS, 1)
    dispatch_place(const __grid_constant__ epm_args a) {
  const epm::Sort sort = epm::sort_admitted(a);
  sort.count_again(), sort.lay_out<true>(), sort.place();
}
