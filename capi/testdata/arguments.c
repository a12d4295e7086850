// Handles, structs and tensors that are wrong.
#include <pthread.h>
#include <stddef.h>
#include <sys/mman.h>

#include "harness.h"

CASE(a_wrong_or_stale_handle_is_an_error) {
  const epmesh_handle mesh = connect_alone(EPMESH_TRANSPORT_INPROC), group = open_group(mesh, small_group());
  FAILS(epmesh_barrier(0, NULL), EPMESH_BAD_HANDLE, "not a handle");
  FAILS(epmesh_barrier((uintptr_t)&mesh, NULL), EPMESH_BAD_HANDLE, "not a handle");
  FAILS(epmesh_barrier(mesh, NULL), EPMESH_BAD_HANDLE, "of the kind mesh");
  FAILS(epmesh_barrier(group + 1000, NULL), EPMESH_CLOSED, "group");
  FAILS(epmesh_close(7), EPMESH_BAD_HANDLE, "not a handle");

  layer l;
  prepare(&l, 0);
  epmesh_step first = EPMESH_INIT(epmesh_step), second = first;
  OK(epmesh_dispatch(group, &l.batch, NULL, &first));
  FAILS(epmesh_close(first.handle), EPMESH_BAD_HANDLE, "abandon");
  OK(epmesh_combine(first.handle, &l.result, NULL));
  OK(epmesh_dispatch(group, &l.batch, NULL, &second));  // it has the first's place in the table
  FAILS(epmesh_combine(first.handle, &l.result, NULL), EPMESH_OUT_OF_ORDER, "has ended");
  OK(epmesh_abandon(second.handle, NULL, NULL));

  epmesh_handle placement;
  epmesh_placement_info *info;
  OK(epmesh_group_placement(group, 0, &placement));
  OK(epmesh_close(mesh));
  OK(epmesh_close(mesh));
  OK(epmesh_close(group));
  OK(epmesh_close(0));
  FAILS(epmesh_barrier(group, NULL), EPMESH_CLOSED, "group");
  FAILS(epmesh_placement_describe(placement, &info), EPMESH_CLOSED, "placement");
  REQUIRE(info == NULL);
}

CASE(a_struct_may_be_of_an_earlier_or_a_later_header) {
  const epmesh_handle mesh = connect_alone(EPMESH_TRANSPORT_INPROC);
  epmesh_handle group;
  struct {
    epmesh_group_config config;
    int64_t later[2];
  } longer = {small_group(), {0, 1}};
  longer.config.size = sizeof longer;
  FAILS(epmesh_group_open(mesh, &longer.config, NULL, &group), EPMESH_UNSUPPORTED, "use a later one");
  longer.later[1] = 0;
  OK(epmesh_group_open(mesh, &longer.config, NULL, &group));

  // What lies beyond a short struct is neither read nor written.
  layer l;
  prepare(&l, 0);
  l.batch.size = offsetof(epmesh_batch, stream);
  memset(&l.batch.stream, 0xff, sizeof l.batch - l.batch.size);
  epmesh_step step;
  memset(&step, 0xff, sizeof step);
  step.size = offsetof(epmesh_step, sources);
  OK(epmesh_dispatch(group, &l.batch, NULL, &step));
  REQUIRE(step.size == offsetof(epmesh_step, sources) && step.sources.dtype == -1);
  run_experts(step.output.data, step.input.data, &step.offsets, 0);
  OK(epmesh_combine(step.handle, &l.result, NULL));
  REQUIRE(all_right(&l));

  struct {
    epmesh_footprint footprint;
    int64_t later;
  } filled = {{.size = sizeof filled}, -1};
  OK(epmesh_group_footprint(&longer.config, 2, &filled.footprint));
  REQUIRE(filled.footprint.window_bytes > 0 && filled.later == 0);

  const uint64_t sizes[] = {0, sizeof(void *), sizeof l.batch - 1, 1 << 20};
  for (int i = 0; i < 4; i++) {
    l.batch.size = sizes[i];
    FAILS(epmesh_dispatch(group, &l.batch, NULL, &step), EPMESH_BAD_INPUT, "EPMESH_INIT");
  }
}

CASE(a_bad_setting_is_bad_input) {
  const epmesh_handle mesh = connect_alone(EPMESH_TRANSPORT_INPROC);
  const epmesh_group_config shape = small_group();
  epmesh_handle none;
  open_group(mesh, shape);
  FAILS(epmesh_group_open(mesh, &shape, NULL, &none), EPMESH_BAD_INPUT, "already open");
  epmesh_store_config store = {.size = sizeof store, .directory = ""};
  FAILS(epmesh_store_open(&store, &none), EPMESH_BAD_INPUT, "empty");

  const epmesh_mesh_config wrong[] = {{.ranks = 1025},
                                      {.ranks = 2, .rank = 2},
                                      {.ranks = 1, .timeout_ns = -1},
                                      {.ranks = 1, .workers = -1},
                                      {.ranks = 1, .channels = 1 << 20}};
  for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++) {
    epmesh_mesh_config config = wrong[i];
    config.size = sizeof config, config.store = open_memory_store(), config.net_devices = "lo";
    FAILS(epmesh_mesh_connect(&config, NULL, &none), EPMESH_BAD_INPUT, "");
  }
}

// The batch must be refused after the change, and is then put right again.
#define REFUSED(change, words)                                                     \
  do {                                                                             \
    step.handle = 1, change;                                                       \
    FAILS(epmesh_dispatch(group, &l.batch, NULL, &step), EPMESH_BAD_INPUT, words); \
    REQUIRE(step.handle == 0);                                                     \
    prepare(&l, 0);                                                                \
  } while (0)

CASE(a_bad_batch_is_refused_and_uses_up_no_step) {
  const epmesh_handle group = open_group(connect_alone(EPMESH_TRANSPORT_INPROC), small_group());
  layer l;
  prepare(&l, 0);
  epmesh_step step = EPMESH_INIT(epmesh_step);
  epmesh_tensor *x = &l.batch.tokens;
  REFUSED(x->data = NULL, "its data is NULL");
  REFUSED(x->dtype = 256 + EPMESH_BF16, "dtype 261");
  REFUSED(x->dtype = EPMESH_F32, "F32");
  REFUSED(x->dims = 4, "4 dimensions");
  REFUSED(x->shape[0] = -1, "no tensor can have");
  REFUSED(x->shape[0] = INT64_MAX / 2, "no tensor can have");
  REFUSED(x->strides[0] = 2 * HIDDEN, "dense");
  REFUSED(x->on_gpu = 1, "GPU");
  REFUSED(l.ids[2][1] = (int64_t)1 << 32, "token 2, slot 1");
  REFUSED(l.batch.format.wire = 257, "outside 0..4");
  REFUSED(l.batch.format.scale_layout = 1, "has no wire");
  REFUSED(l.batch.late_weights = 2, "outside 0..1");
  FAILS(epmesh_dispatch(group, NULL, NULL, &step), EPMESH_BAD_INPUT, "batch is NULL");
  FAILS(epmesh_dispatch(group, &l.batch, NULL, NULL), EPMESH_BAD_INPUT, "step is NULL");
  void *nowhere = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  FAILS(epmesh_dispatch(group, nowhere, NULL, &step), EPMESH_FAILED, "cannot be used");

  x->strides[0] = HIDDEN, x->strides[1] = 1;
  OK(take_step(group, &l, 0));
  REQUIRE(all_right(&l));
  epmesh_stats *stats;
  OK(epmesh_group_stats(group, &stats));
  REQUIRE(stats->steps == 1 && same_list(stats->expert_rows, LIST(2, 1, 2, 1)));
  epmesh_free(stats);

  // An empty tensor may have any address, as Rust's and PyTorch's do.
  l.batch.tokens = matrix((void *)2, EPMESH_BF16, 0, HIDDEN);
  l.batch.experts = matrix(NULL, EPMESH_I64, 0, TOP_K);
  l.batch.weights.dtype = 0;
  l.result.y = matrix(NULL, EPMESH_BF16, 0, HIDDEN);
  OK(take_step(group, &l, 0));
}

static void *fail_otherwise(void *unused) {
  REQUIRE(epmesh_last_error()->status == EPMESH_OK);
  FAILS(epmesh_store_open(NULL, NULL), EPMESH_BAD_INPUT, "config is NULL");
  return unused;
}

CASE(each_thread_has_its_own_error_until_its_next) {
  FAILS(epmesh_barrier(1, NULL), EPMESH_BAD_HANDLE, "");
  const epmesh_error *error = epmesh_last_error();
  pthread_t other;
  pthread_create(&other, NULL, fail_otherwise, NULL);
  pthread_join(other, NULL);
  OK(epmesh_close(open_memory_store()));
  REQUIRE(epmesh_last_error() == error && error->causes == 1 << EPMESH_BAD_HANDLE);
}
