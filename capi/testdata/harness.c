#include "harness.h"

#include <pthread.h>
#include <unistd.h>

static struct {
  const char *name;
  void (*run)(void);
} cases[64];
static int case_count;
char *program;

void add_case(const char *name, void (*run)(void)) {
  cases[case_count].name = name;
  cases[case_count++].run = run;
}

// Without an argument it lists the cases.
int main(int argc, char **argv) {
  program = argv[0];
  for (int i = 0; i < case_count; i++) {
    if (argc == 1) {
      puts(cases[i].name);
    } else if (strcmp(argv[1], cases[i].name) == 0) {
      cases[i].run();
      return 0;
    }
  }
  return argc > 1;
}

void require(int holds, const char *file, int line, const char *what) {
  if (holds) return;
  fprintf(stderr, "%s:%d: not so: %s\n", file, line, what);
  _exit(1);
}

void expect(epmesh_status got, epmesh_status wanted, const char *words, const char *file, int line) {
  const epmesh_error *error = epmesh_last_error();
  if (got == wanted && (got == EPMESH_OK || (error->status == got && strstr(error->text, words)))) return;
  fprintf(stderr, "%s:%d: status %d, not %d with '%s': %s\n", file, line, got, wanted, words, error->text);
  _exit(1);
}

int same_list(epmesh_list a, epmesh_list b) {
  return a.count == b.count && memcmp(a.data, b.data, 8 * a.count) == 0;
}

epmesh_tensor vector(void *data, int64_t dtype, int64_t length) {
  return (epmesh_tensor){.data = data, .dtype = dtype, .dims = 1, .shape = {length}};
}

epmesh_tensor matrix(void *data, int64_t dtype, int64_t rows, int64_t columns) {
  return (epmesh_tensor){.data = data, .dtype = dtype, .dims = 2, .shape = {rows, columns}};
}

typedef union {
  float value;
  uint32_t bits;
} number;

float from_bf16(uint16_t half) { return (number){.bits = (uint32_t)half << 16}.value; }
uint16_t to_bf16(float value) { return (number){.value = value}.bits >> 16; }

void prepare(layer *l, int rank) {
  for (int t = 0; t < TOKENS; t++) {
    for (int i = 0; i < HIDDEN; i++) l->x[t][i] = to_bf16(1 + (3 * rank + t + i) % 7), l->y[t][i] = 0xffff;
    l->ids[t][0] = t, l->ids[t][1] = t % 2 ? t - 1 : -1;
    l->weights[t][0] = 2, l->weights[t][1] = 1;
  }
  l->batch = (epmesh_batch)EPMESH_INIT(epmesh_batch);
  l->batch.tokens = matrix(l->x, EPMESH_BF16, TOKENS, HIDDEN);
  l->batch.experts = matrix(l->ids, EPMESH_I64, TOKENS, TOP_K);
  l->batch.weights = matrix(l->weights, EPMESH_F32, TOKENS, TOP_K);
  l->result = (epmesh_result)EPMESH_INIT(epmesh_result);
  l->result.y = matrix(l->y, EPMESH_BF16, TOKENS, HIDDEN);
}

void run_experts(void *output, const void *input, const epmesh_tensor *offsets, int64_t first_expert) {
  const int32_t *start = offsets->data;
  for (int e = 0; e + 1 < offsets->shape[0]; e++) {
    for (int i = start[e] * HIDDEN; i < start[e + 1] * HIDDEN; i++)
      ((uint16_t *)output)[i] = to_bf16(from_bf16(((const uint16_t *)input)[i]) * (first_expert + e + 1));
  }
}

float expected(const layer *l, int token, int channel) {
  float gain = 0;
  for (int k = 0; k < TOP_K; k++) gain += (l->ids[token][k] + 1) * l->weights[token][k];
  return gain * from_bf16(l->x[token][channel]);
}

int is_right(const layer *l, int token) {
  for (int i = 0; i < HIDDEN; i++) {
    if (from_bf16(l->y[token][i]) != expected(l, token, i)) return 0;
  }
  return 1;
}

int all_right(const layer *l) { return is_right(l, 0) && is_right(l, 1) && is_right(l, 2) && is_right(l, 3); }

epmesh_status take_step(epmesh_handle group, layer *l, int64_t first_expert) {
  epmesh_step step = EPMESH_INIT(epmesh_step);
  memset(l->y, 0xff, sizeof l->y);
  OK(epmesh_dispatch(group, &l->batch, NULL, &step));
  run_experts(step.output.data, step.input.data, &step.offsets, first_expert);
  return epmesh_combine(step.handle, &l->result, NULL);
}

epmesh_group_config small_group(void) {
  epmesh_group_config config = EPMESH_INIT(epmesh_group_config);
  config.experts = EXPERTS, config.top_k = TOP_K, config.hidden = HIDDEN, config.max_tokens = TOKENS;
  return config;
}

epmesh_handle open_group(epmesh_handle mesh, epmesh_group_config config) {
  epmesh_handle group;
  OK(epmesh_group_open(mesh, &config, NULL, &group));
  return group;
}

epmesh_handle open_memory_store(void) {
  epmesh_handle store;
  OK(epmesh_store_open(&(epmesh_store_config)EPMESH_INIT(epmesh_store_config), &store));
  return store;
}

epmesh_mesh_config over(int64_t transport) {
  epmesh_mesh_config config = EPMESH_INIT(epmesh_mesh_config);
  config.ranks = RANKS, config.transport = transport, config.net_devices = "lo";
  return config;
}

epmesh_handle connect_alone(int64_t transport) {
  epmesh_mesh_config config = over(transport);
  config.ranks = 1, config.store = open_memory_store();
  epmesh_handle mesh;
  OK(epmesh_mesh_connect(&config, NULL, &mesh));
  OK(epmesh_close(config.store));
  return mesh;
}

typedef struct {
  pthread_t thread;
  epmesh_mesh_config config;
  void (*serve)(int, epmesh_handle);
} rank_thread;

static pthread_barrier_t meeting;

void meet(void) { pthread_barrier_wait(&meeting); }

static void *run_rank(void *argument) {
  const rank_thread *r = argument;
  epmesh_handle mesh;
  OK(epmesh_mesh_connect(&r->config, NULL, &mesh));
  r->serve(r->config.rank, mesh);
  meet();
  OK(epmesh_close(mesh));
  return NULL;
}

void run_ranks(epmesh_mesh_config config, void (*serve)(int, epmesh_handle)) {
  if (config.store == 0) config.store = open_memory_store();
  pthread_barrier_init(&meeting, NULL, RANKS);
  rank_thread ranks[RANKS];
  for (int rank = 0; rank < RANKS; rank++) {
    config.rank = rank;
    ranks[rank] = (rank_thread){.config = config, .serve = serve};
    REQUIRE(pthread_create(&ranks[rank].thread, NULL, run_rank, &ranks[rank]) == 0);
  }
  for (int rank = 0; rank < RANKS; rank++) pthread_join(ranks[rank].thread, NULL);
  pthread_barrier_destroy(&meeting);
  OK(epmesh_close(config.store));
}
