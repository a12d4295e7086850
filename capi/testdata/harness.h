// What the cases share. A case is a function that the program runs if it is given its name.
#ifndef HARNESS_H
#define HARNESS_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "epmesh_sim.h"

#define CASE(name)                                                                     \
  static void name(void);                                                              \
  __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); } \
  static void name(void)
void add_case(const char *name, void (*run)(void));

#define REQUIRE(condition) require(condition, __FILE__, __LINE__, #condition)
void require(int holds, const char *file, int line, const char *what);

// The call must return the status, with those words in its error's text.
#define FAILS(call, wanted, words) expect(call, wanted, words, __FILE__, __LINE__)
#define OK(call) expect(call, EPMESH_OK, "", __FILE__, __LINE__)
void expect(epmesh_status got, epmesh_status wanted, const char *words, const char *file, int line);

#define LIST(...) ((epmesh_list){(int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}) / 8})
int same_list(epmesh_list a, epmesh_list b);

enum { RANKS = 2, EXPERTS = 4, TOP_K = 2, HIDDEN = 128, TOKENS = 4 };

epmesh_tensor vector(void *data, int64_t dtype, int64_t length);
epmesh_tensor matrix(void *data, int64_t dtype, int64_t rows, int64_t columns);
float from_bf16(uint16_t half);
uint16_t to_bf16(float value);  // which must need no rounding

// One rank's tokens, of small whole numbers. Token t names the experts t and, if t is odd, t - 1.
typedef struct {
  uint16_t x[TOKENS][HIDDEN], y[TOKENS][HIDDEN];
  int64_t ids[TOKENS][TOP_K];
  float weights[TOKENS][TOP_K];
  epmesh_batch batch;
  epmesh_result result;
} layer;

void prepare(layer *l, int rank);
// Expert e multiplies by e + 1. The rows are contiguous, and the rank's experts are consecutive.
void run_experts(void *output, const void *input, const epmesh_tensor *offsets, int64_t first_expert);
float expected(const layer *l, int token, int channel);
int is_right(const layer *l, int token);
int all_right(const layer *l);
// Takes a whole step, and returns the combine's status.
epmesh_status take_step(epmesh_handle group, layer *l, int64_t first_expert);

epmesh_group_config small_group(void);
epmesh_handle open_group(epmesh_handle mesh, epmesh_group_config config);
epmesh_handle open_memory_store(void);
// Returns a mesh of one rank.
epmesh_handle connect_alone(int64_t transport);

// Runs RANKS threads, each with a mesh that is closed afterwards. The config needs no rank, and no store.
void run_ranks(epmesh_mesh_config config, void (*serve)(int rank, epmesh_handle mesh));
epmesh_mesh_config over(int64_t transport);
// Returns when all the threads of run_ranks have called it.
void meet(void);

extern char *program;

#endif
