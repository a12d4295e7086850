// The program's side of NVTX's injection protocol: a library stores its callbacks in our tables.
#include "inject.h"

#include <dlfcn.h>
#include <string.h>

#include "abi.h"

// A library may fill any slot of any module, so all of them exist although we call only two.
static ep_nvtx_callback slots[EP_NVTX_CB_MODULE_SIZE][EP_NVTX_MAX_IDS];
// The address of each slot. As in NVIDIA's tables, the first entry and the one after the last are null.
static ep_nvtx_callback* tables[EP_NVTX_CB_MODULE_SIZE][EP_NVTX_MAX_IDS + 1];

#define COUNT_IDS(name, module, ids) [module] = ids,
static const unsigned module_ids[EP_NVTX_CB_MODULE_SIZE] = {EP_NVTX_MODULES(COUNT_IDS)};

static int module_table(unsigned module, ep_nvtx_callback*** table, unsigned* ids) {
  if (module == 0 || module >= EP_NVTX_CB_MODULE_SIZE) return 0;
  if (table != NULL) *table = tables[module];
  if (ids != NULL) *ids = module_ids[module];
  return 1;
}

static void ignore_version(uint32_t version) { (void)version; }

static const void* export_table(uint32_t id) {
  static const ep_nvtx_callbacks callbacks = {sizeof callbacks, module_table};
  static const ep_nvtx_versions versions = {sizeof versions, EP_NVTX_VERSION, 0, ignore_version};
  if (id == EP_NVTX_ETID_CALLBACKS) return &callbacks;
  if (id == EP_NVTX_ETID_VERSIONINFO) return &versions;
  return NULL;
}

bool ep_nvtx_attach(const char* path) {
  for (unsigned module = 1; module < EP_NVTX_CB_MODULE_SIZE; module++) {
    for (unsigned id = 1; id < module_ids[module]; id++) tables[module][id] = &slots[module][id];
  }
  // With RTLD_NOW a missing symbol fails here, and does not end the process at its first use. The library
  // stays loaded even if it declines, since it may have started a thread by then.
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (library == NULL) return false;
  ep_nvtx_initialize initialize = (ep_nvtx_initialize)dlsym(library, "InitializeInjectionNvtx2");
  return initialize != NULL && initialize(export_table) != 0;
}

// A library may leave a slot empty, or fill it later from a thread of its own.
static ep_nvtx_callback core_callback(unsigned id) {
  return __atomic_load_n(&slots[EP_NVTX_CB_MODULE_CORE][id], __ATOMIC_ACQUIRE);
}

void ep_nvtx_push(const char* name, size_t length) {
  ep_nvtx_push_callback push = (ep_nvtx_push_callback)core_callback(EP_NVTX_CBID_CORE_RangePushA);
  if (push == NULL) return;
  // A profiler copies the name before it returns.
  char text[256];
  if (length >= sizeof text) length = sizeof text - 1;
  if (length > 0) memcpy(text, name, length);
  text[length] = '\0';
  push(text);
}

void ep_nvtx_pop(void) {
  ep_nvtx_pop_callback pop = (ep_nvtx_pop_callback)core_callback(EP_NVTX_CBID_CORE_RangePop);
  if (pop != NULL) pop();
}
