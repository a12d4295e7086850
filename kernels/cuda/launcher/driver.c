// Loading the driver, devices, contexts and kernels.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "scope.h"

// Opens the shared library that this code is in, or else the program.
static void* open_self(void) {
  Dl_info self;
  void* library = dladdr((void*)open_self, &self) ? dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
  return library != NULL ? library : dlopen(NULL, RTLD_NOW);
}

ep_library ep_load(const char* path) {
  ep_library out = {0};
  void* library = path != NULL ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : open_self();
  if (library == NULL) {
    snprintf(out.reason, sizeof out.reason, "%s", dlerror());
    return out;
  }
  ep_api api;
#define RESOLVE(name, parameters) api.name = dlsym(library, #name);
#define REQUIRE(name, parameters) \
  if (api.name == NULL && out.missing == NULL) out.missing = #name;
  EP_REQUIRED_CALLS(RESOLVE)
  EP_OPTIONAL_CALLS(RESOLVE)
  EP_REQUIRED_CALLS(REQUIRE)
  ep_api* kept = out.missing == NULL ? malloc(sizeof api) : NULL;
  if (kept == NULL) {
    snprintf(out.reason, sizeof out.reason, "out of memory");
    dlclose(library);
    return out;
  }
  *kept = api;
  out.api = kept;
  return out;
}

ep_driver ep_init(const ep_api* api) {
  ep_driver out = {0};
  if (CALL(api, out.status, cuInit, 0)) {
    CALL(api, out.status, cuDriverGetVersion, &out.version);
    CALL(api, out.status, cuDeviceGetCount, &out.count);
  }
  return out;
}

const char* ep_error_name(const ep_api* api, unsigned code) {
  const char* name = NULL;
  return api->cuGetErrorName(code, &name) == 0 ? name : NULL;
}

const char* ep_error_text(const ep_api* api, unsigned code) {
  const char* text = NULL;
  return api->cuGetErrorString(code, &text) == 0 ? text : NULL;
}

ep_device ep_describe(const ep_api* api, int ordinal) {
  ep_device out = {0};
  if (!CALL(api, out.status, cuDeviceGet, &out.device, ordinal)) return out;
  CALL(api, out.status, cuDeviceGetName, out.name, sizeof out.name - 1, out.device);
  CALL(api, out.status, cuDeviceGetUuid_v2, (cu_uuid*)out.uuid, out.device);
  CALL(api, out.status, cuDeviceGetPCIBusId, out.bus_id, sizeof out.bus_id - 1, out.device);
#define ATTRIBUTE(field, name) \
  CALL(api, out.status, cuDeviceGetAttribute, &out.field, EP_CU_DEVICE_ATTRIBUTE_##name, out.device)
  ATTRIBUTE(multiprocessors, MULTIPROCESSOR_COUNT);
  ATTRIBUTE(major, COMPUTE_CAPABILITY_MAJOR);
  ATTRIBUTE(minor, COMPUTE_CAPABILITY_MINOR);
  ATTRIBUTE(vmm, VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
  ATTRIBUTE(posix_fd, HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
  ATTRIBUTE(rdma, GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
  ATTRIBUTE(write_ordering, GPU_DIRECT_RDMA_WRITES_ORDERING);
  ATTRIBUTE(flush_options, GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
  // Drivers before CUDA 12.3 do not know of this one.
  if (api->cuDeviceGetAttribute(&out.fabric, EP_CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED,
                                out.device) != 0) {
    out.fabric = 0;
  }
  return out;
}

ep_result ep_can_access_peer(const ep_api* api, int device, int peer_ordinal) {
  ep_result out = {0};
  int peer, can = 0;
  if (CALL(api, out.status, cuDeviceGet, &peer, peer_ordinal)) {
    CALL(api, out.status, cuDeviceCanAccessPeer, &can, device, peer);
  }
  out.value = can;
  return out;
}

ep_result ep_retain(const ep_api* api, int device) {
  ep_status status = {0};
  cu_context context = NULL;
  CALL(api, status, cuDevicePrimaryCtxRetain, &context, device);
  return (ep_result){status, (uintptr_t)context};
}

ep_status ep_release(const ep_api* api, int device) {
  ep_status status = {0};
  CALL(api, status, cuDevicePrimaryCtxRelease_v2, device);
  return status;
}

ep_result ep_current(const ep_api* api) {
  ep_status status = {0};
  cu_context context = NULL;
  CALL(api, status, cuCtxGetCurrent, &context);
  return (ep_result){status, (uintptr_t)context};
}

ep_status ep_set_current(const ep_api* api, uintptr_t context) {
  ep_status status = {0};
  CALL(api, status, cuCtxSetCurrent, (cu_context)context);
  return status;
}

ep_status ep_synchronize(ep_scope s) { FORWARD(s, cuCtxSynchronize, ); }

ep_status ep_enable_peer(ep_scope s, uintptr_t peer) {
  FORWARD(s, cuCtxEnablePeerAccess, (cu_context)peer, 0);
}

ep_status ep_flush_remote_writes(ep_scope s) {
  FORWARD(s, cuFlushGPUDirectRDMAWrites, EP_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
          EP_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
}

ep_result ep_module_load(ep_scope s, const char* image) {
  ep_status status = {0};
  cu_module module = NULL;
  SCOPED(s, status, cuModuleLoadData, &module, image);
  return (ep_result){status, (uintptr_t)module};
}

ep_status ep_module_unload(ep_scope s, uintptr_t module) { FORWARD(s, cuModuleUnload, (cu_module)module); }

static void find_function(const ep_api* api, cu_module module, const char* name, ep_function* out) {
  cu_function function;
  if (!CALL(api, out->status, cuModuleGetFunction, &function, module, name)) return;
  out->handle = (uintptr_t)function;
  // Drivers without cuFuncLoad finish loading a kernel when its attributes are read.
  if (api->cuFuncLoad != NULL) CALL(api, out->status, cuFuncLoad, function);
  CALL(api, out->status, cuFuncGetAttribute, &out->max_threads, EP_CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
       function);
  size_t offset, size;
  if (api->cuFuncGetParamInfo != NULL && api->cuFuncGetParamInfo(function, 0, &offset, &size) == 0) {
    out->arg_bytes = size;
  }
}

ep_function ep_module_function(ep_scope s, uintptr_t module, const char* name) {
  ep_function out = {0};
  WITHIN(s, out.status, find_function(s.api, (cu_module)module, name, &out));
  return out;
}

ep_result ep_occupancy(ep_scope s, uintptr_t function, int threads) {
  ep_status status = {0};
  int blocks = 0;
  SCOPED(s, status, cuOccupancyMaxActiveBlocksPerMultiprocessor, &blocks, (cu_function)function, threads, 0);
  return (ep_result){status, blocks};
}

ep_status ep_launch(ep_scope s, uintptr_t function, unsigned blocks, unsigned threads, uintptr_t stream,
                    char* args, int dependent) {
  void* parameters[] = {args};
  ep_launch_attribute early = {EP_CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, {.allowed = 1}};
  const ep_launch_config config = {{blocks, 1, 1},    {threads, 1, 1}, 0,
                                   (cu_stream)stream, &early,          dependent != 0};
  FORWARD(s, cuLaunchKernelEx, (const cu_launch_config*)&config, (cu_function)function, parameters, NULL);
}
