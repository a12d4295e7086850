// One rank: it takes a step for each layer, and compares the results with those of a single process.
#include "rank.h"

#include <epmesh.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LAYERS = 4, EXPERTS = 8, TOP_K = 2, HIDDEN = 256, MAX_TOKENS = 16 };

static void check(epmesh_status status) {
  if (status == EPMESH_OK) return;
  fprintf(stderr, "%s\n", epmesh_last_error()->text);
  exit(1);
}

static float from_bf16(uint16_t half) {
  const uint32_t bits = (uint32_t)half << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static uint16_t to_bf16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static epmesh_tensor matrix(void *data, int64_t dtype, int64_t rows, int64_t columns) {
  return (epmesh_tensor){.data = data, .dtype = dtype, .dims = 2, .shape = {rows, columns}};
}

// It stands in for an expert's network, one channel at a time.
static uint16_t expert_output(int64_t expert, uint16_t input) {
  return to_bf16(tanhf(from_bf16(input)) * (float)(expert + 1));
}

static void run_experts(const epmesh_step *step, epmesh_list local) {
  const int32_t *counts = step->counts.data, *offsets = step->offsets.data;
  const uint16_t *input = step->input.data;
  uint16_t *output = step->output.data;
  for (int e = 0; e < local.count; e++) {
    for (int i = offsets[e] * HIDDEN; i < (offsets[e] + counts[e]) * HIDDEN; i++)
      output[i] = expert_output(local.data[e], input[i]);
  }
}

// Takes one layer's step with random tokens, and returns how many values of the result are wrong.
static int run_layer(epmesh_handle group, epmesh_list local, int layer, int tokens) {
  uint16_t x[MAX_TOKENS][HIDDEN], y[MAX_TOKENS][HIDDEN];
  int32_t ids[MAX_TOKENS][TOP_K];
  float weights[MAX_TOKENS][TOP_K];
  for (int t = 0; t < tokens; t++) {
    for (int i = 0; i < HIDDEN; i++) x[t][i] = to_bf16((float)(rand() % 2001 - 1000) / 500);
    for (int k = 0; k < TOP_K; k++) ids[t][k] = rand() % EXPERTS, weights[t][k] = (float)(rand() % 17) / 16;
  }

  epmesh_batch batch = EPMESH_INIT(epmesh_batch);
  batch.tokens = matrix(x, EPMESH_BF16, tokens, HIDDEN);
  batch.experts = matrix(ids, EPMESH_I32, tokens, TOP_K);
  batch.weights = matrix(weights, EPMESH_F32, tokens, TOP_K);
  batch.tag = layer;
  epmesh_result result = EPMESH_INIT(epmesh_result);
  result.y = matrix(y, EPMESH_BF16, tokens, HIDDEN);
  epmesh_step step = EPMESH_INIT(epmesh_step);

  check(epmesh_dispatch(group, &batch, NULL, &step));
  run_experts(&step, local);
  check(epmesh_combine(step.handle, &result, NULL));

  int wrong = 0;
  for (int t = 0; t < tokens; t++) {
    for (int i = 0; i < HIDDEN; i++) {
      float sum = 0;
      for (int k = 0; k < TOP_K; k++) sum += from_bf16(expert_output(ids[t][k], x[t][i])) * weights[t][k];
      wrong += y[t][i] != to_bf16(sum);
    }
  }
  return wrong;
}

int serve(int rank, const char *directory) {
  epmesh_store_config store = EPMESH_INIT(epmesh_store_config);
  store.directory = directory;
  epmesh_mesh_config connections = EPMESH_INIT(epmesh_mesh_config);
  connections.rank = rank;
  connections.ranks = RANKS;
  connections.net_devices = "lo";  // leave it out for ranks on several hosts
  epmesh_group_config shape = EPMESH_INIT(epmesh_group_config);
  shape.experts = EXPERTS;
  shape.top_k = TOP_K;
  shape.hidden = HIDDEN;
  shape.max_tokens = MAX_TOKENS;

  epmesh_handle mesh, group, placement;
  epmesh_placement_info *placed;
  check(epmesh_store_open(&store, &connections.store));
  check(epmesh_mesh_connect(&connections, NULL, &mesh));
  check(epmesh_group_open(mesh, &shape, NULL, &group));
  check(epmesh_group_placement(group, 0, &placement));
  check(epmesh_placement_describe(placement, &placed));

  srand(rank + 1);
  int wrong = 0;
  for (int layer = 0; layer < LAYERS; layer++)
    wrong += run_layer(group, placed->local, layer, (5 * rank + 3 * layer) % (MAX_TOKENS + 1));
  printf("rank %d holds %d experts, and has %d wrong values\n", rank, (int)placed->local.count, wrong);

  epmesh_free(placed);
  check(epmesh_barrier(group, NULL));
  check(epmesh_close(mesh));
  check(epmesh_close(connections.store));
  return wrong != 0;
}
