// UCX takes SIGHUP as it loads, and in some versions the signals of crashes too. That undoes nohup, and the
// handlers of a host such as Python. If it was loaded for our sake and nobody asked for them, they are given
// back.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <signal.h>
#include <stdlib.h>
#include <ucs/debug/debug.h>

static struct link_map *object_of(const void *address) {
  Dl_info info;
  struct link_map *object;
  return dladdr1(address, &info, (void **)&object, RTLD_DL_LINKMAP) ? object : NULL;
}

static void give_back(int number, const struct link_map *ucs) {
  struct sigaction now;
  if (sigaction(number, NULL, &now) == 0 && object_of(now.sa_handler) == ucs)
    ucs_debug_disable_signal(number);
}

// This runs after UCX's constructors and, by its priority, before Go's runtime notes the handlers that it
// finds.
__attribute__((constructor(101))) static void give_signals_back(void) {
  const struct link_map *ucs = object_of(ucs_debug_disable_signal);  // a private copy has other names
  const struct link_map *later = object_of(give_signals_back);
  if (!ucs || !later) return;
  do later = later->l_next;
  while (later && later != ucs);
  if (!later) return;  // another user has loaded it

  if (!getenv("UCX_DEBUG_SIGNO")) give_back(SIGHUP, ucs);
  if (getenv("UCX_HANDLE_ERRORS") || getenv("UCX_ERROR_SIGNALS")) return;
  const int crashes[] = {SIGILL, SIGSEGV, SIGBUS, SIGFPE};
  for (size_t i = 0; i < sizeof crashes / sizeof *crashes; i++) give_back(crashes[i], ucs);
}
