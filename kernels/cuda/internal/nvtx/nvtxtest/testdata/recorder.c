// An NVTX injection library that appends "THREAD push NAME" and "THREAD pop" lines to the file RECORD.
// It shares no declaration with the code under test, so a wrong number there does not cancel out.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { CALLBACKS_TABLE = 1, VERSIONS_TABLE = 3, CORE_MODULE = 1, LAST_MODULE = 6, PUSH_ID = 9, POP_ID = 11 };

typedef struct {
  size_t size;
  int (*module_table)(int module, void**** table, unsigned* ids);
} callbacks_table;

typedef struct {
  size_t size;
  uint32_t version, reserved;
  void (*set_version)(uint32_t version);
} versions_table;

static int record;

static int push(const char* name) { return dprintf(record, "%ld push %s\n", syscall(SYS_gettid), name); }
static int pop(void) { return dprintf(record, "%ld pop\n", syscall(SYS_gettid)); }
static int other(void) { return dprintf(record, "%ld other\n", syscall(SYS_gettid)); }

int InitializeInjectionNvtx2(const void* (*export_table)(uint32_t id)) {
  const callbacks_table* callbacks = export_table(CALLBACKS_TABLE);
  const versions_table* versions = export_table(VERSIONS_TABLE);
  if (callbacks->size < sizeof *callbacks || versions->size < sizeof *versions || versions->version != 3)
    return 0;
  versions->set_version(3);

  // Like a real profiler, it fills every slot of every module.
  for (int module = CORE_MODULE; module <= LAST_MODULE; module++) {
    void*** table;
    unsigned ids;
    if (!callbacks->module_table(module, &table, &ids)) return 0;
    for (unsigned id = 1; id < ids; id++) *table[id] = other;
    if (module == CORE_MODULE) {
      *table[PUSH_ID] = push;
      *table[POP_ID] = pop;
    }
  }
  record = open(RECORD, O_WRONLY | O_APPEND | O_CLOEXEC);
  return record >= 0;
}
