// Calls that are ended early, and memory that outlives them.
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "harness.h"

static const epmesh_wait brief = {.size = sizeof brief, .timeout_ns = 5000000};

typedef struct {
  pthread_t caller;
  epmesh_handle mesh;
  int polls;
} poller;

static int end_at_second_poll(void *user) {
  poller *p = user;
  REQUIRE(pthread_equal(p->caller, pthread_self()));
  if (p->mesh != 0) FAILS(epmesh_close(p->mesh), EPMESH_OUT_OF_ORDER, "a callback cannot");
  return ++p->polls % 2 == 0;
}

static void outwait(int rank, epmesh_handle mesh) {
  poller p = {pthread_self(), mesh, 0};
  const epmesh_wait polled = {.size = sizeof polled, .poll = end_at_second_poll, .user = &p};
  const epmesh_handle group = open_group(mesh, small_group());
  layer l;
  prepare(&l, rank);
  epmesh_step step = EPMESH_INIT(epmesh_step);
  epmesh_gathered *gathered;
  const epmesh_bytes value = {"ab" + rank, 1};

  if (rank == 0) {
    FAILS(epmesh_dispatch(group, &l.batch, &brief, &step), EPMESH_EXPIRED, "timeout");
    FAILS(epmesh_receive(step.handle, NULL, &polled, &step), EPMESH_INTERRUPTED, "poll");
  }
  meet();
  OK(rank ? epmesh_dispatch(group, &l.batch, NULL, &step) : epmesh_receive(step.handle, NULL, NULL, &step));
  uint16_t own[6][HIDDEN];
  run_experts(own, step.input.data, &step.offsets, 2 * rank);
  l.result.outputs = matrix(own, EPMESH_BF16, 6, HIDDEN);
  if (rank == 0) FAILS(epmesh_combine(step.handle, &l.result, &brief), EPMESH_EXPIRED, "");
  meet();
  OK(epmesh_combine(step.handle, &l.result, NULL));
  REQUIRE(all_right(&l));

  if (rank == 0) FAILS(epmesh_barrier(group, &polled), EPMESH_INTERRUPTED, "");
  meet();
  OK(epmesh_barrier(group, NULL));
  if (rank == 0) FAILS(epmesh_all_gather(group, &value, &brief, &gathered), EPMESH_EXPIRED, "");
  if (rank == 0) FAILS(epmesh_all_gather(group, &value, &polled, &gathered), EPMESH_INTERRUPTED, "");
  meet();
  OK(epmesh_all_gather(group, &value, NULL, &gathered));
  REQUIRE(same_list(gathered->ranks, LIST(0, 1)) && *(char *)gathered->values[1].data == 'b');
  epmesh_free(gathered);
  if (rank == 1) return;

  // These cannot be resumed.
  epmesh_group_config config = small_group();
  config.name = "second";
  epmesh_handle second;
  FAILS(epmesh_group_open(mesh, &config, &polled, &second), EPMESH_INTERRUPTED, "");
  epmesh_routing routing = EPMESH_INIT(epmesh_routing);
  routing.memory = vector(malloc(4096), EPMESH_U8, 4096);
  FAILS(epmesh_route(group, &routing, &polled, &(epmesh_routes)EPMESH_INIT(epmesh_routes)),
        EPMESH_INTERRUPTED, "");
  epmesh_list *active;
  OK(epmesh_active(group, &active));
  REQUIRE(second == 0 && same_list(*active, LIST(0)) && p.polls == 10);
}

CASE(a_wait_ends_by_its_timeout_or_its_poll_and_goes_on) {
  run_ranks(over(EPMESH_TRANSPORT_INPROC), outwait);
}

CASE(connecting_can_be_interrupted) {
  poller p = {pthread_self(), 0, 0};
  const epmesh_wait polled = {.size = sizeof polled, .poll = end_at_second_poll, .user = &p};
  epmesh_mesh_config config = over(EPMESH_TRANSPORT_INPROC);
  config.store = open_memory_store();
  epmesh_handle mesh;
  FAILS(epmesh_mesh_connect(&config, &polled, &mesh), EPMESH_INTERRUPTED, "");
  FAILS(epmesh_mesh_connect(&config, &brief, &mesh), EPMESH_EXPIRED, "");

  // The mesh's own timeout may pass before this rank has written to the store.
  for (config.timeout_ns = 1;; config.timeout_ns *= 10) {
    FAILS(epmesh_mesh_connect(&config, NULL, &mesh), EPMESH_TIMEOUT, "within");
    if (strstr(epmesh_last_error()->text, "rank 1 did not connect")) break;
    REQUIRE(strstr(epmesh_last_error()->text, "the store did not answer") != NULL);
  }
}

static int is_mapped(void *address) {
  return msync((void *)((uintptr_t)address & -getpagesize()), 1, MS_ASYNC) == 0;
}

static epmesh_handle waiting_group;

static int let_the_other_close(void *polls) {
  if (++*(int *)polls == 1) meet();
  return 0;
}

static void close_the_others_group(int rank, epmesh_handle mesh) {
  const epmesh_handle group = open_group(mesh, small_group());
  if (rank == 1) {
    meet();
    OK(epmesh_close(waiting_group));
    meet();
    return;
  }
  waiting_group = group;
  int polls = 0;
  const epmesh_wait polled = {.size = sizeof polled, .poll = let_the_other_close, .user = &polls};
  epmesh_step step = EPMESH_INIT(epmesh_step);
  OK(epmesh_send_dispatch(group, &(epmesh_batch)EPMESH_INIT(epmesh_batch), &step));
  FAILS(epmesh_receive(step.handle, NULL, &polled, NULL), EPMESH_CLOSED, "");
  meet();
  REQUIRE(!is_mapped(step.input.data));
}

CASE(closing_ends_another_threads_wait_and_frees_the_memory) {
  run_ranks(over(EPMESH_TRANSPORT_INPROC), close_the_others_group);
}

CASE(a_hold_or_an_open_step_keeps_memory_past_the_mesh) {
  for (int held = 0; held < 2; held++) {
    const epmesh_handle mesh = connect_alone(EPMESH_TRANSPORT_SHM), group = open_group(mesh, small_group());
    layer l;
    prepare(&l, 0);
    epmesh_step step = EPMESH_INIT(epmesh_step);
    epmesh_handle hold;
    OK(epmesh_dispatch(group, &l.batch, NULL, &step));
    if (held) OK(epmesh_hold(group, &hold));
    if (held) OK(epmesh_abandon(step.handle, NULL, NULL));
    OK(epmesh_close(mesh));
    run_experts(step.output.data, step.input.data, &step.offsets, 0);
    if (held) OK(epmesh_close(hold));
    if (!held) FAILS(epmesh_combine(step.handle, &l.result, NULL), EPMESH_CLOSED, "");
    REQUIRE(!is_mapped(step.input.data) && !is_mapped(step.output.data));
  }
}

CASE(a_hold_keeps_a_region_past_the_mesh) {
  const epmesh_handle mesh = connect_alone(EPMESH_TRANSPORT_SHM);
  epmesh_handle endpoint, hold;
  epmesh_region region = EPMESH_INIT(epmesh_region);
  OK(epmesh_endpoint_open(mesh, &(epmesh_endpoint_config)EPMESH_INIT(epmesh_endpoint_config), &endpoint));
  OK(epmesh_region_alloc(endpoint, 1 << 20, &region));
  OK(epmesh_hold(region.handle, &hold));
  OK(epmesh_close(mesh));
  memset(region.buffer.data, 1, region.buffer.bytes);
  OK(epmesh_close(hold));
  REQUIRE(!is_mapped(region.buffer.data));
  FAILS(epmesh_hold(region.handle, &hold), EPMESH_CLOSED, "region");
}
