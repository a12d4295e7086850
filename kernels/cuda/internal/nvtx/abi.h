// What a program and a profiler's injection library agree on in NVTX v3, declared here so that building needs
// no CUDA toolkit. testdata/abi_check.c holds it to NVIDIA's headers.
#pragma once
#include <stddef.h>
#include <stdint.h>

// NVIDIA's name and the value of each constant. Ours have the prefix EP_.
#define EP_NVTX_CONSTANTS(X)      \
  X(NVTX_VERSION, 3)              \
  X(NVTX_ETID_CALLBACKS, 1)       \
  X(NVTX_ETID_VERSIONINFO, 3)     \
  X(NVTX_CB_MODULE_CORE, 1)       \
  X(NVTX_CB_MODULE_SIZE, 7)       \
  X(NVTX_CBID_CORE_RangePushA, 9) \
  X(NVTX_CBID_CORE_RangePop, 11)

// NVIDIA's name, the number and the count of callback ids of each module. Id 0 is never used.
#define EP_NVTX_MODULES(X) \
  X(CORE, 1, 16) X(CUDA, 2, 9) X(OPENCL, 3, 15) X(CUDART, 4, 7) X(CORE2, 5, 16) X(SYNC, 6, 7)
#define EP_NVTX_MAX_IDS 16

#define EP_NVTX_DECLARE(name, value) EP_##name = value,
enum { EP_NVTX_CONSTANTS(EP_NVTX_DECLARE) };

typedef void (*ep_nvtx_callback)(void);
typedef int (*ep_nvtx_push_callback)(const char* name);
typedef int (*ep_nvtx_pop_callback)(void);

// The library's InitializeInjectionNvtx2, which returns 0 if it fails.
typedef int (*ep_nvtx_initialize)(const void* (*export_table)(uint32_t id));

// The export table through which the library learns where to store its callbacks.
typedef struct {
  size_t size;
  int (*module_table)(unsigned module, ep_nvtx_callback*** table, unsigned* ids);
} ep_nvtx_callbacks;

// The export table through which the two sides tell each other their versions.
typedef struct {
  size_t size;
  uint32_t version;
  uint32_t reserved;
  void (*set_library_version)(uint32_t version);
} ep_nvtx_versions;
