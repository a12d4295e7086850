// What the library's C gives its Go.
#ifndef EPMESH_FRONT_H
#define EPMESH_FRONT_H

#include <stddef.h>

#include "epmesh.h"

// block.c: Adds zeroed memory to a block for epmesh_free, or starts one if block is NULL. It may return NULL.
void *epc_extend(void *block, size_t bytes);

// error.c: Makes a block the calling thread's latest error. NULL stands for a lack of memory.
void epc_set_error(epmesh_error *error);
epmesh_status epc_refuse_fork(void);
extern int epc_forked;

// callback.c: Each calls a function of the caller's, and marks the thread as being in a callback meanwhile.
int epc_in_callback(void);
int epc_poll(uintptr_t poll, uintptr_t user);
int epc_get(uintptr_t get, uintptr_t user, char *key, void *value, int64_t capacity, int64_t *count);
int epc_swap(uintptr_t swap, uintptr_t user, char *key, epmesh_bytes *old, epmesh_bytes *value,
             int64_t *swapped);
void epc_log(uintptr_t log, uintptr_t user, int64_t level, char *text);
int epc_load(uintptr_t load, uintptr_t user, int64_t layer, int64_t expert);
int epc_keep(uintptr_t keep, uintptr_t user, int64_t layer, epmesh_list *experts);
int epc_weights(uintptr_t weights, uintptr_t user, int64_t layer, int64_t expert, epmesh_list *buffers);
int epc_take(uintptr_t take, uintptr_t user, epmesh_piece *piece, epmesh_buffer *tensor);

#endif
