// Go cannot call a function pointer itself.
#include "front.h"

static __thread int depth;

int epc_in_callback(void) { return depth > 0; }

static int leave(int result) {
  depth--;
  return result;
}

// CALL calls a function that has the type of a struct's field.
#define AS(type, field) ((__typeof__(((type *)0)->field))field)
#define CALL(type, field, ...) (depth++, leave(AS(type, field)((void *)user, ##__VA_ARGS__)))

int epc_poll(uintptr_t poll, uintptr_t user) { return CALL(epmesh_wait, poll); }

int epc_get(uintptr_t get, uintptr_t user, char *key, void *value, int64_t capacity, int64_t *count) {
  return CALL(epmesh_store_config, get, key, value, capacity, count);
}

int epc_swap(uintptr_t swap, uintptr_t user, char *key, epmesh_bytes *old, epmesh_bytes *value,
             int64_t *swapped) {
  return CALL(epmesh_store_config, swap, key, old, value, swapped);
}

void epc_log(uintptr_t log, uintptr_t user, int64_t level, char *text) {
  depth++;
  AS(epmesh_mesh_config, log)((void *)user, level, text);
  depth--;
}

int epc_load(uintptr_t load, uintptr_t user, int64_t layer, int64_t expert) {
  return CALL(epmesh_join_config, load, layer, expert);
}

int epc_keep(uintptr_t keep, uintptr_t user, int64_t layer, epmesh_list *experts) {
  return CALL(epmesh_join_config, keep, layer, experts);
}

// The list's data is that of the buffers, and not of numbers.
int epc_weights(uintptr_t weights, uintptr_t user, int64_t layer, int64_t expert, epmesh_list *buffers) {
  const epmesh_buffer *first = NULL;
  const int result = CALL(epmesh_join_config, weights, layer, expert, &first, &buffers->count);
  buffers->data = (const int64_t *)first;
  return result;
}

int epc_take(uintptr_t take, uintptr_t user, epmesh_piece *piece, epmesh_buffer *tensor) {
  depth++;
  return leave(((int (*)(void *, const epmesh_piece *, epmesh_buffer *))take)((void *)user, piece, tensor));
}
