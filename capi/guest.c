// What UCX does to a process on being loaded, and that its host has not asked for, is undone here.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stddef.h>
#include <ucm/api/ucm.h>
#include <ucs/type/status.h>

void ucs_debug_disable_signals(void);  // UCX installs no header for it

static const struct link_map *library_of(void *address) {
  Dl_info info;
  struct link_map *library = NULL;
  return dladdr1(address, &info, (void **)&library, RTLD_DL_LINKMAP) ? library : NULL;
}

// It runs before Go's runtime starts, which passes signals on to the handlers that it finds.
__attribute__((constructor(101))) static void be_a_guest(void) {
  const struct link_map *library = library_of((void *)be_a_guest);
  const struct link_map *const ucs = library_of((void *)ucs_status_string);
  while (library != NULL && library != ucs) library = library->l_next;
  if (library == NULL) return;  // UCX was here first, so its settings are somebody else's

  ucs_debug_disable_signals();  // SIGHUP, SIGILL, SIGSEGV, SIGBUS and SIGFPE

  // UCX's registration cache patches mmap and its kin in the C library. A second copy of UCX would overwrite
  // the first's patches, whose cache would then go stale. So the wheel's copy, which has a prefix on its
  // symbols, does without. Our windows are registered once anyway.
  ucm_global_config_t *const private_hooks = dlsym(RTLD_DEFAULT, "epmucx_ucm_global_opts");
  if (private_hooks != NULL) private_hooks->enable_events = 0;
}
