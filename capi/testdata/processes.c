// Forks, and a peer that is killed.
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"

extern char **environ;

CASE(a_fork_is_refused_and_leaves_its_parent_working) {
  const epmesh_handle group = open_group(connect_alone(EPMESH_TRANSPORT_INPROC), small_group());
  if (fork() == 0) {
    FAILS(epmesh_barrier(group, NULL), EPMESH_FORKED, "forked");
    FAILS(epmesh_close(group), EPMESH_FORKED, "forked");
    _exit(0);
  }
  int status;
  REQUIRE(wait(&status) > 0 && status == 0);
  OK(epmesh_barrier(group, NULL));
}

static void count_masks(void *count, int64_t level, const char *text) {
  REQUIRE(level >= EPMESH_LOG_INFO);
  if (strstr(text, "masked a rank peer=1")) ++*(int *)count;
}

// The program runs again as the victim.
CASE(a_killed_peer_is_reported_with_the_lost_tokens_and_the_survivor_recovers) {
  const int rank = getenv("VICTIM") != NULL;
  pid_t victim;
  if (rank == 0) {
    setenv("VICTIM", "1", 1);
    char *arguments[] = {program, (char *)__func__, NULL};
    REQUIRE(posix_spawn(&victim, program, NULL, NULL, arguments, environ) == 0);
  }
  int masks = 0;
  epmesh_store_config store = EPMESH_INIT(epmesh_store_config);
  store.directory = ".", store.job = "killed";
  epmesh_mesh_config connections = over(EPMESH_TRANSPORT_SHM);
  connections.rank = rank, connections.log = count_masks, connections.user = &masks;
  epmesh_group_config config = small_group();
  config.max_local_experts = EXPERTS;
  epmesh_handle mesh, placement;
  OK(epmesh_store_open(&store, &connections.store));
  OK(epmesh_mesh_connect(&connections, NULL, &mesh));
  const epmesh_handle group = open_group(mesh, config);

  layer l;
  prepare(&l, rank);
  OK(take_step(group, &l, 2 * rank));
  REQUIRE(all_right(&l));
  if (rank == 1) {
    OK(epmesh_dispatch(group, &l.batch, NULL, &(epmesh_step)EPMESH_INIT(epmesh_step)));
    raise(SIGKILL);
  }
  FAILS(take_step(group, &l, 0), EPMESH_PARTIAL, "rank 1");
  const epmesh_error *error = epmesh_last_error();
  REQUIRE(error->causes == (1 << EPMESH_PARTIAL | 1 << EPMESH_GONE));
  REQUIRE(same_list(error->ranks, LIST(1)) && same_list(error->tokens, LIST(2, 3)));
  REQUIRE(is_right(&l, 0) && is_right(&l, 1) && masks == 1);

  epmesh_agreement *agreed;
  epmesh_table *table;
  int32_t active[RANKS];
  const epmesh_tensor mask = vector(active, EPMESH_I32, RANKS);
  OK(epmesh_agree(group, NULL, &agreed));
  REQUIRE(same_list(agreed->ranks, LIST(0)) && agreed->failed_step == 2 && agreed->repeat == 1);
  OK(epmesh_write_active(group, &mask, NULL));
  REQUIRE(active[0] == 1 && active[1] == 0);
  OK(epmesh_spread(EXPERTS, &agreed->ranks, 1, &table));
  OK(epmesh_group_placement(group, 0, &placement));
  OK(epmesh_placement_set(placement, table, NULL));
  OK(take_step(group, &l, 0));
  REQUIRE(all_right(&l));
  REQUIRE(waitpid(victim, NULL, 0) == victim);
  OK(epmesh_close(mesh));
}
