// UCX takes some signals on being loaded. The host has not asked for that, so it is undone here.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stddef.h>
#include <ucs/type/status.h>

void ucs_debug_disable_signals(void);  // UCX installs no header for it

static const struct link_map *library_of(void *address) {
  Dl_info info;
  struct link_map *library = NULL;
  return dladdr1(address, &info, (void **)&library, RTLD_DL_LINKMAP) ? library : NULL;
}

// It runs before Go's runtime starts, which passes signals on to the handlers that it finds.
__attribute__((constructor(101))) static void give_signals_back(void) {
  const struct link_map *library = library_of((void *)give_signals_back);
  const struct link_map *const ucs = library_of((void *)ucs_status_string);
  while (library != NULL && library != ucs) library = library->l_next;
  if (library == NULL) return;  // UCX was here first, so its settings are somebody else's

  ucs_debug_disable_signals();  // SIGHUP, SIGILL, SIGSEGV, SIGBUS and SIGFPE
}
