// Stores of callbacks, masks, and groups that look after themselves.
#include <pthread.h>

#include "harness.h"

static struct {
  char key[64], value[4096];
  int64_t count;
} records[16];
static pthread_mutex_t records_lock = PTHREAD_MUTEX_INITIALIZER;
static int swaps;

static int record_of(const char *key) {
  int i = 0;
  while (records[i].key[0] != 0 && strcmp(records[i].key, key) != 0) i++;
  strcpy(records[i].key, key);
  return i;
}

static int get(void *user, const char *key, void *value, int64_t capacity, int64_t *count) {
  pthread_mutex_lock(&records_lock);
  const int i = record_of(key);
  if ((*count = records[i].count) <= capacity) memcpy(value, records[i].value, *count);
  pthread_mutex_unlock(&records_lock);
  return (intptr_t)user;
}

static int swap(void *user, const char *key, const epmesh_bytes *old, const epmesh_bytes *value,
                int64_t *swapped) {
  pthread_mutex_lock(&records_lock);
  const int i = record_of(key);
  *swapped = records[i].count == old->count && memcmp(records[i].value, old->data, old->count) == 0;
  if (*swapped) memcpy(records[i].value, value->data, records[i].count = value->count), swaps++;
  pthread_mutex_unlock(&records_lock);
  return (intptr_t)user;
}

static void mask_and_activate(int rank, epmesh_handle mesh) {
  const epmesh_handle group = open_group(mesh, small_group());
  layer l;
  prepare(&l, rank);
  OK(epmesh_barrier(group, NULL));
  OK(epmesh_mask(group, &LIST(1 - rank)));
  FAILS(take_step(group, &l, 2 * rank), EPMESH_PARTIAL, "");
  REQUIRE(epmesh_last_error()->causes >> EPMESH_MASKED & 1);
  meet();
  OK(epmesh_activate(group, &LIST(0, 1), NULL));
  OK(take_step(group, &l, 2 * rank));
  REQUIRE(all_right(&l));

  epmesh_list *peers;
  OK(epmesh_mesh_set_timeout(mesh, 60000000000));
  OK(epmesh_mesh_peers(mesh, &peers));
  REQUIRE(same_list(*peers, LIST(1 - rank)));
  meet();
  if (rank == 1) return;
  OK(epmesh_mesh_disconnect(mesh, peers));
  OK(epmesh_mesh_peers(mesh, &peers));
  REQUIRE(peers->count == 0);
}

CASE(ranks_meet_through_callbacks_and_are_masked_and_activated) {
  epmesh_store_config store = EPMESH_INIT(epmesh_store_config);
  store.get = get, store.swap = swap;
  epmesh_mesh_config config = over(EPMESH_TRANSPORT_INPROC);
  OK(epmesh_store_open(&store, &config.store));
  run_ranks(config, mask_and_activate);
  REQUIRE(swaps == 2 * RANKS);  // each has left its record, and withdrawn it

  epmesh_handle mesh;
  store.user = (void *)5;
  OK(epmesh_store_open(&store, &config.store));
  FAILS(epmesh_mesh_connect(&config, NULL, &mesh), EPMESH_CALLBACK, "returned 5");
}

// An expert's weights are its gain.
typedef struct {
  pthread_t caller;
  epmesh_handle mesh;
  float gains[EXPERTS];
  int64_t held[EXPERTS];
  int loads;
  epmesh_buffer buffer;
} model;

static int load(void *user, int64_t layer, int64_t expert) {
  model *m = user;
  REQUIRE(pthread_equal(m->caller, pthread_self()) && layer == 0);
  FAILS(epmesh_mesh_set_timeout(m->mesh, 1), EPMESH_OUT_OF_ORDER, "a callback cannot");
  m->gains[expert] = expert + 1, m->loads++;
  return 0;
}

static int keep(void *user, int64_t layer, const epmesh_list *experts) {
  memcpy(((model *)user)->held, experts->data, 8 * experts->count);
  return layer;
}

static int weights(void *user, int64_t layer, int64_t expert, const epmesh_buffer **buffers, int64_t *count) {
  model *m = user;
  m->buffer = (epmesh_buffer){&m->gains[expert], sizeof(float), 0};
  *buffers = &m->buffer, *count = 1;
  return layer;
}

static int never(void *user) { return user != NULL; }

static epmesh_sync_result *take_round(epmesh_handle group, const model *m, layer *l, int abandon, int leave) {
  epmesh_step step = EPMESH_INIT(epmesh_step);
  OK(epmesh_dispatch(group, &l->batch, NULL, &step));
  const int32_t *start = step.offsets.data;
  for (int e = 0; e < step.counts.shape[0]; e++) {
    for (int i = start[e] * HIDDEN; i < start[e + 1] * HIDDEN; i++)
      ((uint16_t *)step.output.data)[i] =
          to_bf16(from_bf16(((uint16_t *)step.input.data)[i]) * m->gains[m->held[e]]);
  }
  (void)(abandon ? epmesh_abandon(step.handle, NULL, NULL) : epmesh_combine(step.handle, &l->result, NULL));

  epmesh_sync_request request = EPMESH_INIT(epmesh_sync_request);
  request.leave = leave;
  epmesh_sync_result *at;
  OK(epmesh_sync(group, &request, &(epmesh_wait){.size = sizeof(epmesh_wait), .poll = never}, &at));
  REQUIRE(!at->committed || all_right(l));
  return at;
}

static void join_and_leave(int rank, epmesh_handle mesh) {
  model m = {.caller = pthread_self(), .mesh = mesh};
  epmesh_group_config shape = small_group();
  shape.max_local_experts = EXPERTS;
  epmesh_join_config config = EPMESH_INIT(epmesh_join_config);
  config.group = &shape, config.load = load, config.keep = keep, config.weights = weights, config.user = &m;
  OK(epmesh_endpoint_open(mesh, &(epmesh_endpoint_config)EPMESH_INIT(epmesh_endpoint_config),
                          &config.endpoint));
  epmesh_handle group;
  epmesh_sync_result *at;
  const epmesh_wait polled = {.size = sizeof polled, .poll = never};
  OK(epmesh_join(mesh, &config, rank ? &polled : NULL, &group, &at));
  REQUIRE(at->joined && at->round == 0 && m.loads == 2);
  epmesh_list *waiting;
  OK(epmesh_waiting(group, &waiting));
  REQUIRE(waiting->count == 0);

  layer l;
  prepare(&l, rank);
  at = take_round(group, &m, &l, rank == 1, 0);  // rank 0 loses slots, and says nothing of it
  REQUIRE(!at->committed && at->round == 0);
  at = take_round(group, &m, &l, 0, rank == 1);
  REQUIRE(at->committed && at->round == 1 && at->left == rank && at->moved == 2);
  if (rank == 1) return;
  at = take_round(group, &m, &l, 0, 1);
  REQUIRE(at->committed && at->left && m.loads == 2);
}

CASE(members_repeat_a_failed_round_and_hand_over_weights) {
  run_ranks(over(EPMESH_TRANSPORT_INPROC), join_and_leave);
}
