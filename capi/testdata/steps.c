// Steps, routes and placements on the CPU.
#include "harness.h"

static void step_in_halves(int rank, epmesh_handle mesh) {
  const epmesh_handle group = open_group(mesh, small_group());
  layer a, b;
  prepare(&a, rank);
  prepare(&b, rank + RANKS);
  b.result.weights = b.batch.weights, b.batch.weights.dtype = 0, b.batch.late_weights = 1;

  epmesh_step early = EPMESH_INIT(epmesh_step), first = early, second = early, third = early;
  OK(epmesh_send_dispatch(group, &a.batch, &early));
  OK(epmesh_send_dispatch(group, &b.batch, &second));
  FAILS(epmesh_send_dispatch(group, &b.batch, &third), EPMESH_OUT_OF_ORDER, "in flight");
  FAILS(epmesh_combine(early.handle, &a.result, NULL), EPMESH_OUT_OF_ORDER, "before");

  OK(epmesh_receive(early.handle, NULL, NULL, &first));
  REQUIRE(first.handle == early.handle && first.input.data == early.input.data);
  REQUIRE(first.input.shape[0] == 6 && early.input.shape[0] == RANKS * TOKENS * TOP_K);
  REQUIRE(first.input.strides[0] == HIDDEN && !first.input.on_gpu && first.scales.dtype == 0);
  const int32_t sources[6][2] = {{0, 2 * rank},     {0, 2 * rank + 1}, {1, 2 * rank},
                                 {1, 2 * rank + 1}, {0, 2 * rank + 1}, {1, 2 * rank + 1}};
  REQUIRE(memcmp(first.sources.data, sources, sizeof sources) == 0);
  uint16_t own[6][HIDDEN];
  run_experts(own, first.input.data, &first.offsets, 2 * rank);
  a.result.outputs = matrix(own, EPMESH_BF16, 6, HIDDEN);
  OK(epmesh_send_combine(first.handle, &a.result));
  memset(own, 0, sizeof own);

  OK(epmesh_receive(second.handle, NULL, NULL, NULL));
  run_experts(second.output.data, second.input.data, &second.offsets, 2 * rank);
  OK(epmesh_combine(first.handle, &a.result, NULL));
  REQUIRE(all_right(&a));

  // A refused combine leaves nothing bound for the next.
  epmesh_result refused = b.result;
  refused.outputs = a.result.outputs, refused.y.shape[0]++;
  FAILS(epmesh_combine(second.handle, &refused, NULL), EPMESH_BAD_INPUT, "y is");
  refused = b.result, refused.weights.dtype = 0;
  FAILS(epmesh_combine(second.handle, &refused, NULL), EPMESH_BAD_INPUT, "give them again");
  b.result.addend = b.batch.tokens;
  OK(epmesh_combine(second.handle, &b.result, NULL));
  for (int t = 0; t < TOKENS; t++) REQUIRE(from_bf16(b.y[t][5]) == expected(&b, t, 5) + from_bf16(b.x[t][5]));

  epmesh_stats *stats;
  OK(epmesh_group_stats(group, &stats));
  const epmesh_peer_stats *peer = stats->peers[0];
  REQUIRE(stats->peer_count == 1 && peer->rank == 1 - rank && peer->active && strcmp(peer->way, "tcp") == 0);
  REQUIRE(peer->channel_bytes.count == 1 && peer->channel_bytes.data[0] > 0);
  REQUIRE(strstr(peer->reason, "asked for") != NULL);
  epmesh_free(stats);

  epmesh_group_config demanding = small_group();
  demanding.name = "demanding", demanding.ways = "shm,rma";
  epmesh_handle refused_group;
  FAILS(epmesh_group_open(mesh, &demanding, NULL, &refused_group), EPMESH_MISMATCH, "tcp");
  REQUIRE(same_list(epmesh_last_error()->ranks, LIST(1 - rank)));
}

CASE(two_steps_overlap_with_late_weights_and_outputs_of_the_callers) {
  run_ranks(over(EPMESH_TRANSPORT_TCP), step_in_halves);
}

CASE(a_step_chooses_its_format_and_slab) {
  epmesh_group_config config = small_group();
  config.layout = EPMESH_LAYOUT_BATCHED, config.max_tokens = 16;
  const epmesh_handle group = open_group(connect_alone(EPMESH_TRANSPORT_INPROC), config);
  layer l;
  prepare(&l, 0);
  l.batch.format = (epmesh_format){.wire = EPMESH_WIRE_FP8_POW2, .scale_layout = EPMESH_SCALES_COLUMN_MAJOR};
  l.batch.slab_rows = 6;
  epmesh_step step = EPMESH_INIT(epmesh_step);
  OK(epmesh_dispatch(group, &l.batch, NULL, &step));
  REQUIRE(step.input.dtype == EPMESH_E4M3 &&
          same_list((epmesh_list){step.input.shape, 3}, LIST(4, 6, HIDDEN)));
  REQUIRE(step.scales.dtype == EPMESH_F32 && same_list((epmesh_list){step.scales.strides, 3}, LIST(8, 1, 8)));
  REQUIRE(*(float *)step.scales.data == 7.0f / 448 && *(uint8_t *)step.input.data == 0x68);  // 1 is 64 * 2^-6
  OK(epmesh_abandon(step.handle, NULL, NULL));
}

static void stream_and_return_gradients(int rank, epmesh_handle mesh) {
  epmesh_group_config config = small_group();
  config.max_tokens = 3, config.stream_only = 1;
  const epmesh_handle group = open_group(mesh, config);
  layer l;
  prepare(&l, rank);
  int64_t bytes;
  OK(epmesh_routes_bytes(group, TOKENS, &bytes));
  epmesh_routing routing = EPMESH_INIT(epmesh_routing);
  routing.experts = l.batch.experts, routing.weights = l.batch.weights;
  epmesh_routes routes = EPMESH_INIT(epmesh_routes);
  FAILS(epmesh_route(group, &routing, NULL, &routes), EPMESH_BAD_INPUT, "no memory");
  routing.memory = vector(malloc(bytes), EPMESH_U8, bytes);
  OK(epmesh_route(group, &routing, NULL, &routes));
  REQUIRE(routes.rows == 6 && ((int32_t *)routes.counts.data)[0] == 4);

  uint16_t input[6][HIDDEN], output[6][HIDDEN];
  float factors[6], slots[TOKENS][TOP_K];
  epmesh_delivery delivery = EPMESH_INIT(epmesh_delivery);
  delivery.tokens = l.batch.tokens, delivery.input = matrix(input, EPMESH_BF16, 6, HIDDEN);
  delivery.input_weights = matrix(factors, EPMESH_F32, 6, 1);
  OK(epmesh_dispatch_along(group, routes.handle, &delivery, NULL));
  run_experts(output, input, &routes.offsets, 2 * rank);
  epmesh_return back = EPMESH_INIT(epmesh_return);
  back.outputs = matrix(output, EPMESH_BF16, 6, HIDDEN), back.y = l.result.y, back.wire = EPMESH_WIRE_PLAIN;
  OK(epmesh_combine_along(group, routes.handle, &back, NULL));
  REQUIRE(all_right(&l));

  // Each row's factor goes home to the slot that it came from.
  back.outputs = delivery.input, back.unweighted = back.gradients = 1;
  back.row_gradients = delivery.input_weights, back.slot_gradients = matrix(slots, EPMESH_F32, TOKENS, TOP_K);
  OK(epmesh_combine_along(group, routes.handle, &back, NULL));
  for (int t = 0; t < TOKENS; t++) {
    REQUIRE(slots[t][0] == 2 && slots[t][1] == t % 2);
    REQUIRE(from_bf16(l.y[t][9]) == (1 + t % 2) * from_bf16(l.x[t][9]));
  }
  OK(epmesh_close(routes.handle));
  FAILS(epmesh_combine_along(group, routes.handle, &back, NULL), EPMESH_CLOSED, "routes");
}

CASE(routes_stream_a_batch_and_carry_gradients) {
  run_ranks(over(EPMESH_TRANSPORT_INPROC), stream_and_return_gradients);
}

CASE(a_step_keeps_its_routes_and_gives_a_row_for_each_token) {
  epmesh_group_config config = small_group();
  config.layout = EPMESH_LAYOUT_PER_TOKEN, config.combine = EPMESH_COMBINE_LOCAL;
  const epmesh_handle group = open_group(connect_alone(EPMESH_TRANSPORT_INPROC), config);
  layer l;
  prepare(&l, 0);
  int64_t bytes;
  OK(epmesh_routes_bytes(group, TOKENS, &bytes));
  l.batch.keep = vector(malloc(bytes), EPMESH_U8, bytes);
  epmesh_step step = EPMESH_INIT(epmesh_step);
  epmesh_routes routes = EPMESH_INIT(epmesh_routes);
  OK(epmesh_send_dispatch(group, &l.batch, &step));
  FAILS(epmesh_step_routes(step.handle, &routes), EPMESH_OUT_OF_ORDER, "receive");
  OK(epmesh_receive(step.handle, NULL, NULL, &step));
  REQUIRE(((int32_t *)step.experts.data)[7] == 2 && ((float *)step.weights.data)[7] == 1);
  OK(epmesh_step_routes(step.handle, &routes));
  OK(epmesh_abandon(step.handle, NULL, NULL));

  epmesh_delivery delivery = EPMESH_INIT(epmesh_delivery);
  delivery.tokens = l.batch.tokens, delivery.input = l.result.y;
  OK(epmesh_dispatch_along(group, routes.handle, &delivery, NULL));
  REQUIRE(memcmp(l.x, l.y, sizeof l.x) == 0);
}

static void swap_experts(int rank, epmesh_handle mesh) {
  const epmesh_handle group = open_group(mesh, small_group());
  layer l;
  prepare(&l, rank);
  const epmesh_table swapped = {(int64_t[]){1, -1, -1, 1, 0, -1, 0, -1}, EXPERTS, 2};
  OK(epmesh_placement_open(group, &swapped, &l.batch.placement));
  OK(take_step(group, &l, 2 - 2 * rank));
  REQUIRE(all_right(&l));
  epmesh_placement_info *info;
  OK(epmesh_placement_describe(l.batch.placement, &info));
  REQUIRE(info->table.columns == 1 && same_list((epmesh_list){info->table.data, 4}, LIST(1, 1, 0, 0)));
  REQUIRE(same_list(info->local, rank ? LIST(0, 1) : LIST(2, 3)));
  REQUIRE(same_list(info->load, rank ? LIST(4, 2, 0, 0) : LIST(0, 0, 4, 2)));
  epmesh_free(info);

  epmesh_table *blocks;
  OK(epmesh_spread(EXPERTS, &LIST(0, 1), 1, &blocks));
  if (rank == 0) OK(epmesh_placement_set(l.batch.placement, blocks, NULL));
  FAILS(take_step(group, &l, 0), EPMESH_PARTIAL, "placement");
  REQUIRE(epmesh_last_error()->causes >> EPMESH_MISMATCH & 1);
  epmesh_free(blocks);
}

CASE(a_batch_follows_its_placement) { run_ranks(over(EPMESH_TRANSPORT_INPROC), swap_experts); }

CASE(a_plan_replicates_the_busiest_expert_across_hosts) {
  epmesh_plan_request request = EPMESH_INIT(epmesh_plan_request);
  request.ranks = LIST(0, 1, 2), request.hosts = LIST(7, 7, 9), request.load = LIST(1, 50, 1, 1, 1);
  request.spare = 1;
  epmesh_table *table, *next;
  OK(epmesh_plan(&request, &table));
  REQUIRE(table->rows == 5 && table->columns == 2 && table->data[1] == -1 && table->data[3] == 2);

  request.current = *table, request.ranks = LIST(0, 1), request.max_local_experts = 2;
  FAILS(epmesh_plan(&request, &next), EPMESH_BAD_INPUT, "");
  request.max_local_experts = 3;
  OK(epmesh_plan(&request, &next));
  REQUIRE(next->columns == 1 && next->data[1] == table->data[2]);
  FAILS(epmesh_spread(INT64_MAX, &request.ranks, 1, &next), EPMESH_BAD_INPUT, "outside 1..32767");
}
