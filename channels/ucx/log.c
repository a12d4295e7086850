// UCX has one log for the process, which may have other users of UCX. This takes the messages that are ours.
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <ucs/debug/log_def.h>
#include <ucs/vfs/base/vfs_obj.h>

#include "_cgo_export.h"
#include "binding.h"

__thread int epm_call_depth;
static __thread char complaint[256];
static int our_contexts;

void epm_begin_calls(void) {
  if (epm_call_depth++ == 0) complaint[0] = 0;
}
void epm_end_calls(void) { epm_call_depth--; }
const char *epm_complaint(void) { return complaint; }

void epm_count_context(int change) { __atomic_add_fetch(&our_contexts, change, __ATOMIC_RELAXED); }

static void count(const char *name, void *total) { ++*(int *)total; }

// UCX's own thread works for every context, and does not say for which. It is ours if they all are.
static int on_our_async_thread(void) {
  char name[16] = "";
  const int ours = __atomic_load_n(&our_contexts, __ATOMIC_RELAXED);
  if (ours == 0 || prctl(PR_GET_NAME, name) != 0 || strcmp(name, "async") != 0) return 0;
  int all = 0;
  ucs_vfs_path_list_dir("/ucp/context", count, &all);
  return all <= ours;
}

static ucs_log_func_rc_t take_log(const char *file, unsigned line, const char *function,
                                  ucs_log_level_t level, const ucs_log_component_config_t *component,
                                  const char *format, va_list args) {
  if (level == UCS_LOG_LEVEL_FATAL || !(epm_call_depth || on_our_async_thread()))
    return UCS_LOG_FUNC_RC_CONTINUE;
  if (level > component->log_level) return UCS_LOG_FUNC_RC_STOP;
  char text[1024];
  vsnprintf(text, sizeof text, format, args);
  if (level == UCS_LOG_LEVEL_ERROR && !complaint[0]) strncat(complaint, text, sizeof complaint - 1);
  epmeshUCXLog(level <= UCS_LOG_LEVEL_WARN, text);
  return UCS_LOG_FUNC_RC_STOP;
}

void epm_catch_log(void) { ucs_log_push_handler(take_log); }
