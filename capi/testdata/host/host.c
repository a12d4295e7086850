// A program that loads the library as Python does, and checks that it is a good guest.
// usage: host LIBRARY [UCX]    If it is given UCX's library, it loads that first.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "epmesh.h"

static void fail(const char *what, int number) {
  fprintf(stderr, "%s %d\n", what, number);
  exit(1);
}

static void exit_well(int number) { _Exit(number != SIGSEGV); }

static void print_warning(void *user, int64_t level, const char *text) {
  (void)user, (void)level;
  puts(text);
}

#define CALL(name) ((__typeof__(name) *)dlsym(library, #name))

int main(int argc, char **argv) {
  if (argc > 2 && dlopen(argv[2], RTLD_LAZY | RTLD_GLOBAL) == NULL) fail(dlerror(), 0);
  if (argc == 2) sigaction(SIGSEGV, &(struct sigaction){.sa_handler = exit_well}, NULL);
  struct sigaction before[NSIG], after;
  for (int number = 1; number < SIGSYS; number++) sigaction(number, NULL, &before[number]);

  void *library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
  if (library == NULL) fail(dlerror(), 0);
  epmesh_mesh_config config = EPMESH_INIT(epmesh_mesh_config);
  config.ranks = 1, config.net_devices = "lo", config.log = print_warning,
  config.log_level = EPMESH_LOG_WARNING;
  epmesh_handle mesh;
  if (CALL(epmesh_store_open)(&(epmesh_store_config)EPMESH_INIT(epmesh_store_config), &config.store) ||
      CALL(epmesh_mesh_connect)(&config, NULL, &mesh) || CALL(epmesh_close)(mesh))
    fail(CALL(epmesh_last_error)()->text, 0);

  for (int number = 1; number < SIGSYS; number++) {
    const int is_gos =
        number == SIGSEGV || number == SIGBUS || number == SIGFPE || number == SIGPIPE || number == SIGURG;
    sigaction(number, NULL, &after);
    if (!is_gos && after.sa_handler != before[number].sa_handler)
      fail("another handler has the signal", number);
  }
  if (argc > 2) return 0;
  fflush(stdout);
  *(volatile int *)(uintptr_t)argc = 0;
  return 1;
}
