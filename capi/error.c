// Each thread's latest error, and the one error that must be given without Go.
#include <pthread.h>

#include "front.h"

#define CONSTANT_ERROR(status, text)                                                   \
  {                                                                                    \
    sizeof(epmesh_error), status, status ? (uint64_t)1 << status : 0, text, {0}, { 0 } \
  }

static const epmesh_error no_error = CONSTANT_ERROR(EPMESH_OK, "");
static const epmesh_error no_memory = CONSTANT_ERROR(EPMESH_FAILED, "epmesh: out of memory");
static const epmesh_error forked = CONSTANT_ERROR(
    EPMESH_FORKED, "epmesh: the library was loaded before this process forked: load it afterwards, or exec");

static __thread const epmesh_error *latest = &no_error;
static pthread_key_t owned;  // the thread's latest error from Go, which is freed with the thread
int epc_forked;

static void note_fork(void) { epc_forked = 1; }

static void drop(void *error) {
  latest = &no_error;
  epmesh_free(error);
}

__attribute__((constructor)) static void prepare(void) {
  pthread_key_create(&owned, drop);
  pthread_atfork(NULL, NULL, note_fork);
}

void epc_set_error(epmesh_error *error) {
  epmesh_free(pthread_getspecific(owned));
  pthread_setspecific(owned, error);
  latest = error != NULL ? error : &no_memory;
}

epmesh_status epc_refuse_fork(void) {
  latest = &forked;
  return EPMESH_FORKED;
}

const epmesh_error *epmesh_last_error(void) { return latest; }
