// The GPU's path, and what only the library for tests can tell.
#include "harness.h"

static epmesh_handle open_gpu(int ordinal) {
  epmesh_device_config config = EPMESH_INIT(epmesh_device_config);
  config.kind = EPMESH_DEVICE_CUDA, config.ordinal = ordinal;
  epmesh_handle gpu;
  OK(epmesh_device_open(&config, &gpu));
  return gpu;
}

static void move_to_gpu(epmesh_handle gpu, epmesh_tensor *t, int64_t bytes) {
  const void *from = t->data;
  OK(epmesh_sim_alloc(gpu, bytes, &t->data));
  OK(epmesh_sim_upload(gpu, t->data, from, bytes, NULL));
  t->on_gpu = 1;
}

static void replay(int rank, epmesh_handle mesh) {
  epmesh_group_config config = small_group();
  const epmesh_handle gpu = config.device = open_gpu(rank), group = open_group(mesh, config);
  layer l;
  prepare(&l, rank);
  move_to_gpu(gpu, &l.batch.tokens, sizeof l.x);
  move_to_gpu(gpu, &l.batch.experts, sizeof l.ids);
  move_to_gpu(gpu, &l.batch.weights, sizeof l.weights);
  move_to_gpu(gpu, &l.result.y, sizeof l.y);
  epmesh_stream stream;
  OK(epmesh_sim_stream_create(gpu, &stream));
  l.batch.stream = l.result.stream = stream;

  void *graph;
  epmesh_step step = EPMESH_INIT(epmesh_step);
  OK(epmesh_sim_begin_capture(gpu, stream));
  OK(epmesh_dispatch(group, &l.batch, NULL, &step));
  OK(epmesh_sim_end_capture(gpu, stream, &graph));
  OK(epmesh_sim_graph_destroy(gpu, graph));
  OK(epmesh_discard(step.handle));

  OK(epmesh_sim_begin_capture(gpu, stream));
  OK(epmesh_dispatch(group, &l.batch, NULL, &step));
  l.result.outputs = step.input;  // every expert gives back what it got
  OK(epmesh_combine(step.handle, &l.result, NULL));
  OK(epmesh_sim_end_capture(gpu, stream, &graph));
  REQUIRE(step.input.on_gpu);

  for (int bad = 0; bad < 2; bad++) {
    l.ids[1][1] = bad ? EXPERTS : 0;
    OK(epmesh_sim_upload(gpu, l.batch.experts.data, l.ids, sizeof l.ids, stream));
    OK(epmesh_sim_graph_launch(gpu, graph, stream));
    OK(epmesh_sim_download(gpu, l.y, l.result.y.data, sizeof l.y, stream));
    FAILS(epmesh_group_status(group), bad ? EPMESH_BAD_INPUT : EPMESH_OK, "token 1, slot 1");
    for (int i = 0; i < HIDDEN; i++) REQUIRE(from_bf16(l.y[1][i]) == (3 - bad) * from_bf16(l.x[1][i]));
  }
  meet();
}

CASE(the_caller_captures_a_step_on_the_simulator) { run_ranks(over(EPMESH_TRANSPORT_SHM), replay); }

CASE(a_hold_keeps_device_memory_past_its_device) {
  epmesh_group_config config = small_group();
  config.device = open_gpu(0);
  const epmesh_handle mesh = connect_alone(EPMESH_TRANSPORT_INPROC), group = open_group(mesh, config);
  const epmesh_handle reader = open_gpu(0);
  epmesh_handle hold;
  epmesh_step step = EPMESH_INIT(epmesh_step);
  OK(epmesh_close(config.device));
  OK(epmesh_dispatch(group, &(epmesh_batch)EPMESH_INIT(epmesh_batch), NULL, &step));
  OK(epmesh_combine(step.handle, &(epmesh_result)EPMESH_INIT(epmesh_result), NULL));
  OK(epmesh_hold(group, &hold));
  OK(epmesh_close(mesh));
  int32_t count = -1;
  OK(epmesh_sim_download(reader, &count, step.counts.data, sizeof count, NULL));
  OK(epmesh_close(hold));
  REQUIRE(count == 0 &&
          epmesh_sim_download(reader, &count, step.counts.data, sizeof count, NULL) != EPMESH_OK);
}

CASE(an_endpoint_moves_device_memory) {
  const epmesh_handle gpu = open_gpu(0);
  const epmesh_endpoint_config config = {.size = sizeof config, .devices = &gpu, .device_count = 1};
  epmesh_mesh_config connections = over(EPMESH_TRANSPORT_AUTO);
  connections.ranks = 1, connections.store = open_memory_store(), connections.device = gpu;
  epmesh_handle mesh, endpoint, sent, received;
  OK(epmesh_mesh_connect(&connections, NULL, &mesh));
  OK(epmesh_endpoint_open(mesh, &config, &endpoint));
  epmesh_tensor message = vector("weights", EPMESH_U8, 8);
  move_to_gpu(gpu, &message, 8);
  char got[8];
  OK(epmesh_isend(endpoint, 0, 0, &(epmesh_buffer){message.data, 8, gpu}, &sent));
  OK(epmesh_irecv(endpoint, 0, 0, &(epmesh_buffer){got, 8, 0}, &received));
  OK(epmesh_request_wait(received, NULL, NULL));
  REQUIRE(strcmp(got, "weights") == 0);
}

static int never(void *user) { return user != NULL; }

CASE(a_steady_step_allocates_nothing) {
  const epmesh_handle group = open_group(connect_alone(EPMESH_TRANSPORT_INPROC), small_group());
  const epmesh_wait wait = {.size = sizeof wait, .timeout_ns = 60000000000, .poll = never};
  layer l;
  prepare(&l, 0);
  l.batch.format.wire = EPMESH_WIRE_FP8, l.result.weights = l.batch.weights, l.result.addend = l.batch.tokens;
  epmesh_step step = EPMESH_INIT(epmesh_step);
  enum { STEPS = 2000 };
  const int64_t before = epmesh_sim_allocations();
  for (int i = 0; i < STEPS; i++) {
    OK(i % 2 ? epmesh_dispatch(group, &l.batch, &wait, &step) : epmesh_send_dispatch(group, &l.batch, &step));
    if (i % 2 == 0) OK(epmesh_receive(step.handle, NULL, &wait, &step));
    l.result.outputs = step.output;
    if (i % 2 == 0) OK(epmesh_send_combine(step.handle, &l.result));
    OK(epmesh_combine(step.handle, &l.result, &wait));
  }
  REQUIRE(epmesh_sim_allocations() - before <
          STEPS / 10);  // the first steps do, and the mesh's own goroutines
}
