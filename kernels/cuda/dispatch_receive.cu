// Dispatch receive: make the plan, then read each token once from its source and write it to its rows.
#include "plan.cuh"
#include "scatter.cuh"

namespace epm {

// A warp marks rows that hold nothing.
EPM_INLINE void blank(const epm_args& a, uint32_t first, uint32_t end) {
#pragma unroll 1
  for (uint32_t row = first + lane(); row < end; row += 32) at<int2>(a.sources)[row] = {-1, -1};
  if (!a.per_token) return;
#pragma unroll 1
  for (uint32_t slot = first * a.topk + lane(); slot < end * a.topk; slot += 32)
    at<uint32_t>(a.in_experts)[slot] = kNone;
}

// Writes an entry of Counts or Offsets for the step, for its routes, or both.
EPM_INLINE void show(const epm_args& a, uint64_t own, uint64_t kept, uint32_t index, uint32_t value) {
  if (!a.count_only) at<uint32_t>(own)[index] = value;
  if (a.routes) at<uint32_t>(kept)[index] = value;
}

// One warp publishes an expert's count and offset, and marks the rows that the last step may have left there.
EPM_INLINE void publish_expert(const epm_args& a, const Plan& plan, uint32_t expert) {
  const uint32_t count = plan.count(expert), start = plan.start(expert);
  const uint32_t id = Placement(a).local_ids[expert];
  uint32_t stale = plan.padded(count);
  if (a.batched)
    stale = at<epm_area>(a.state)->slab_rows == a.slab_rows ? at<uint32_t>(a.counts)[expert] : a.slab_rows;
  if (!a.count_only && !a.per_token) blank(a, start + count, start + stale);
  __syncwarp();
  if (lane() != 0) return;
  show(a, a.counts, a.routes_counts, expert, count);
  if (!a.per_token) show(a, a.offsets, a.routes_offsets, expert, start);
  if (count) atomicAdd(at<unsigned long long>(a.expert_rows) + id, count);
}

EPM_INLINE void keep_head(const epm_args& a, const Plan& plan) {
  const uint32_t tokens = at<epm_area>(a.state)->tokens;
  uint32_t most = tokens;
#pragma unroll 1
  for (uint32_t source = lane(); source < a.ranks; source += 32) {
    if (source != a.rank && plan.inboxes[source])
      most = max(most, min(__ldcg(&tail_of(a, plan.inboxes[source]).tokens), a.most_records));
  }
  most = __reduce_max_sync(kAllLanes, most);
  if (lane() == 0)
    *at<epm_routes_head>(a.routes) = {routes_serial(a), tokens, plan.experts,
                                      plan.rows_used(), most,   a.routes_id};
}

// One warp does for what follows the last expert what publish_expert does for each.
EPM_INLINE void publish_end(const epm_args& a, const Plan& plan) {
  epm_area& area = *at<epm_area>(a.state);
  if (!a.count_only && !a.batched) blank(a, plan.rows_used(), area.rows_used);
  if (a.routes) keep_head(a, plan);
  __syncwarp();
  if (lane() != 0) return;
  show(a, a.offsets, a.routes_offsets, a.per_token ? a.ranks : a.max_local, plan.rows_used());
  if (!a.count_only) area.rows_used = plan.rows_used();
  area.records = plan.first_record[a.ranks], area.refusal_claimed = 0;
}

// One warp tells a source where its outputs will be, so that its combine reads nothing here but rows.
EPM_INLINE void reply(const epm_args& a, const Plan& plan, uint32_t source) {
  const uint32_t first = plan.first_record[source], records = plan.first_record[source + 1] - first;
  if (lane() == 0 && a.per_token) show(a, a.offsets, a.routes_offsets, source, first);
  if (!plan.inboxes[source] || a.count_only) return;
  const epm_peer& peer = peer_of(a, source);
  const uint64_t inbox = peer.their_inbox;
  const uint32_t runs = a.per_token ? 1 : a.local ? 0 : plan.experts;
  if (lane() == 0) *at<uint2>(inbox + a.reply_at) = {records, runs};
  if (lane() == 0 && peer.sent) at<epm_reply>(inbox + a.reply_at)->row_stride = 0;
#pragma unroll 1
  for (uint32_t expert = lane(); expert < runs; expert += 32)
    at<epm_run>(inbox + a.runs_at)[expert] = a.per_token ? epm_run{first, records} : plan.run(source, expert);
}

// One warp writes a source's part of the routes.
EPM_INLINE void keep_source(const epm_args& a, const Plan& plan, uint32_t source) {
  const uint64_t inbox = plan.inboxes[source];
  const uint32_t first = plan.first_record[source];
  const uint32_t serial = !inbox             ? 0
                          : source == a.rank ? routes_serial(a)
                                             : __ldcg(&tail_of(a, inbox).serial);
  if (lane() == 0)
    at<epm_routes_source>(a.routes_sources)[source] = {serial, first, plan.first_record[source + 1] - first};
#pragma unroll 1
  for (uint32_t expert = lane(); expert < plan.experts; expert += 32)
    at<epm_run>(a.routes_runs)[source * plan.experts + expert] = plan.run(source, expert);
}

EPM_INLINE void carry_out(const epm_args& a, const Plan& plan) {
  // The last warps do the bookkeeping, as they are the likeliest to have no token.
#pragma unroll 1
  for (uint32_t job = grid_warps() - 1 - grid_warp(); job <= a.ranks + a.max_local; job += grid_warps()) {
    if (job < a.ranks) {
      reply(a, plan, job);
      if (a.routes) keep_source(a, plan, job);
    } else if (job < a.ranks + a.max_local) {
      publish_expert(a, plan, job - a.ranks);
    } else {
      publish_end(a, plan);
    }
  }
  if (!a.count_only) scatter_tokens<true>(a, plan);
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
