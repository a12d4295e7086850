// The part of the CUDA driver's binary interface that the launcher uses, so that building needs no toolkit.
// testdata/abi_check.c holds every line of this file to cuda.h.
#ifndef EPMESH_LAUNCHER_ABI_H
#define EPMESH_LAUNCHER_ABI_H

#include <stddef.h>
#include <stdint.h>

// Handles keep the driver's struct tags, so that whole prototypes can be compared with cuda.h's.
typedef struct CUctx_st* cu_context;
typedef struct CUmod_st* cu_module;
typedef struct CUfunc_st* cu_function;
typedef struct CUstream_st* cu_stream;
typedef struct CUevent_st* cu_event;
typedef struct CUgraph_st* cu_graph;
typedef struct CUgraphExec_st* cu_graph_exec;
typedef struct CUuuid_st cu_uuid;
typedef struct CUmemAllocationProp_st cu_allocation_prop;
typedef struct CUmemAccessDesc_st cu_access_desc;
typedef struct CUlaunchConfig_st cu_launch_config;
typedef struct CUgraphNode_st* cu_graph_node;
typedef unsigned long long cu_u64;  // device addresses, allocation handles and wide flags
typedef unsigned cu_enum;

typedef struct {
  cu_enum type, handle_types, location_type;
  int device;
  void* win32_metadata;
  unsigned char compression, rdma_capable;
  unsigned short usage;
  unsigned char reserved[4];
} ep_allocation_prop;

typedef struct {
  cu_enum location_type;
  int device;
  cu_enum flags;
} ep_access_desc;

typedef struct {
  unsigned char data[64];
} ep_fabric_handle;

typedef struct {
  cu_enum id;
  union {
    int allowed;
    uint64_t room[8];
  } value;
} ep_launch_attribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  cu_stream stream;
  ep_launch_attribute* attributes;
  unsigned attribute_count;
} ep_launch_config;

// Each constant has cuda.h's name behind the prefix EP_.
#define EP_CONSTANTS(X)                                                   \
  X(CUDA_ERROR_STUB_LIBRARY, 34)                                          \
  X(CUDA_ERROR_NO_DEVICE, 100)                                            \
  X(CUDA_ERROR_INVALID_DEVICE, 101)                                       \
  X(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, 217)                              \
  X(CUDA_ERROR_NOT_READY, 600)                                            \
  X(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, 704)                          \
  X(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, 712)                       \
  X(CUDA_ERROR_NOT_PERMITTED, 800)                                        \
  X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                         \
  X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                     \
  X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                     \
  X(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 102)         \
  X(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 103) \
  X(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 110)     \
  X(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS, 117)        \
  X(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, 118)             \
  X(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, 128)                \
  X(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST, 1)                       \
  X(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX, 0)                \
  X(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER, 100)                        \
  X(CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER, 100)                        \
  X(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 0)                           \
  X(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)             \
  X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                                  \
  X(CU_POINTER_ATTRIBUTE_IS_MANAGED, 8)                                   \
  X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                               \
  X(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11)                            \
  X(CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12)                                  \
  X(CU_MEMORYTYPE_HOST, 1)                                                \
  X(CU_MEMORYTYPE_DEVICE, 2)                                              \
  X(CU_MEMHOSTALLOC_PORTABLE, 1)                                          \
  X(CU_MEMHOSTALLOC_DEVICEMAP, 2)                                         \
  X(CU_MEMHOSTREGISTER_PORTABLE, 1)                                       \
  X(CU_MEMHOSTREGISTER_DEVICEMAP, 2)                                      \
  X(CU_STREAM_NON_BLOCKING, 1)                                            \
  X(CU_EVENT_DISABLE_TIMING, 2)                                           \
  X(CU_STREAM_CAPTURE_MODE_GLOBAL, 0)                                     \
  X(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, 1)                               \
  X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                    \
  X(CU_STREAM_CAPTURE_STATUS_NONE, 0)                                     \
  X(CU_MEM_ALLOCATION_TYPE_PINNED, 1)                                     \
  X(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 1)                          \
  X(CU_MEM_HANDLE_TYPE_FABRIC, 8)                                         \
  X(CU_MEM_LOCATION_TYPE_DEVICE, 1)                                       \
  X(CU_MEM_ACCESS_FLAGS_PROT_READWRITE, 3)                                \
  X(CU_MEM_ALLOC_GRANULARITY_MINIMUM, 0)

#define EP_DEFINE_CONSTANT(name, value) EP_##name = value,
enum { EP_CONSTANTS(EP_DEFINE_CONSTANT) };

// Every driver from CUDA 12.0 on exports these symbols.
// clang-format off
#define EP_REQUIRED_CALLS(X) \
  X(cuInit, (unsigned)) \
  X(cuDriverGetVersion, (int*)) \
  X(cuGetErrorName, (cu_enum, const char**)) \
  X(cuGetErrorString, (cu_enum, const char**)) \
  X(cuDeviceGetCount, (int*)) \
  X(cuDeviceGet, (int*, int)) \
  X(cuDeviceGetName, (char*, int, int)) \
  X(cuDeviceGetUuid_v2, (cu_uuid*, int)) \
  X(cuDeviceGetPCIBusId, (char*, int, int)) \
  X(cuDeviceGetAttribute, (int*, cu_enum, int)) \
  X(cuDeviceCanAccessPeer, (int*, int, int)) \
  X(cuDevicePrimaryCtxRetain, (cu_context*, int)) \
  X(cuDevicePrimaryCtxRelease_v2, (int)) \
  X(cuCtxPushCurrent_v2, (cu_context)) \
  X(cuCtxPopCurrent_v2, (cu_context*)) \
  X(cuCtxGetCurrent, (cu_context*)) \
  X(cuCtxSetCurrent, (cu_context)) \
  X(cuCtxSynchronize, (void)) \
  X(cuCtxEnablePeerAccess, (cu_context, unsigned)) \
  X(cuFlushGPUDirectRDMAWrites, (cu_enum, cu_enum)) \
  X(cuModuleLoadData, (cu_module*, const void*)) \
  X(cuModuleUnload, (cu_module)) \
  X(cuModuleGetFunction, (cu_function*, cu_module, const char*)) \
  X(cuFuncGetAttribute, (int*, cu_enum, cu_function)) \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor, (int*, cu_function, int, size_t)) \
  X(cuLaunchKernelEx, (const cu_launch_config*, cu_function, void**, void**)) \
  X(cuMemGetInfo_v2, (size_t*, size_t*)) \
  X(cuMemAlloc_v2, (cu_u64*, size_t)) \
  X(cuMemFree_v2, (cu_u64)) \
  X(cuMemsetD8Async, (cu_u64, unsigned char, size_t, cu_stream)) \
  X(cuMemcpyHtoDAsync_v2, (cu_u64, const void*, size_t, cu_stream)) \
  X(cuMemcpyDtoHAsync_v2, (void*, cu_u64, size_t, cu_stream)) \
  X(cuMemcpyDtoDAsync_v2, (cu_u64, cu_u64, size_t, cu_stream)) \
  X(cuMemHostAlloc, (void**, size_t, unsigned)) \
  X(cuMemFreeHost, (void*)) \
  X(cuMemHostRegister_v2, (void*, size_t, unsigned)) \
  X(cuMemHostUnregister, (void*)) \
  X(cuMemHostGetDevicePointer_v2, (cu_u64*, void*, unsigned)) \
  X(cuPointerGetAttributes, (unsigned, cu_enum*, void**, cu_u64)) \
  X(cuStreamCreate, (cu_stream*, unsigned)) \
  X(cuStreamDestroy_v2, (cu_stream)) \
  X(cuStreamSynchronize, (cu_stream)) \
  X(cuStreamQuery, (cu_stream)) \
  X(cuStreamWaitEvent, (cu_stream, cu_event, unsigned)) \
  X(cuEventCreate, (cu_event*, unsigned)) \
  X(cuEventDestroy_v2, (cu_event)) \
  X(cuEventRecord, (cu_event, cu_stream)) \
  X(cuEventSynchronize, (cu_event)) \
  X(cuEventQuery, (cu_event)) \
  X(cuEventElapsedTime, (float*, cu_event, cu_event)) \
  X(cuStreamBeginCapture_v2, (cu_stream, cu_enum)) \
  X(cuStreamEndCapture, (cu_stream, cu_graph*)) \
  X(cuStreamGetCaptureInfo_v2, (cu_stream, cu_enum*, uint64_t*, cu_graph*, const cu_graph_node**, size_t*)) \
  X(cuThreadExchangeStreamCaptureMode, (cu_enum*)) \
  X(cuGraphInstantiateWithFlags, (cu_graph_exec*, cu_graph, cu_u64)) \
  X(cuGraphLaunch, (cu_graph_exec, cu_stream)) \
  X(cuGraphDestroy, (cu_graph)) \
  X(cuGraphExecDestroy, (cu_graph_exec)) \
  X(cuMemGetAllocationGranularity, (size_t*, const cu_allocation_prop*, cu_enum)) \
  X(cuMemCreate, (cu_u64*, size_t, const cu_allocation_prop*, cu_u64)) \
  X(cuMemRelease, (cu_u64)) \
  X(cuMemAddressReserve, (cu_u64*, size_t, size_t, cu_u64, cu_u64)) \
  X(cuMemAddressFree, (cu_u64, size_t)) \
  X(cuMemMap, (cu_u64, size_t, size_t, cu_u64, cu_u64)) \
  X(cuMemUnmap, (cu_u64, size_t)) \
  X(cuMemSetAccess, (cu_u64, size_t, const cu_access_desc*, size_t)) \
  X(cuMemExportToShareableHandle, (void*, cu_u64, cu_enum, cu_u64)) \
  X(cuMemImportFromShareableHandle, (cu_u64*, void*, cu_enum))

// These came with CUDA 12.4.
#define EP_OPTIONAL_CALLS(X) \
  X(cuFuncLoad, (cu_function)) \
  X(cuFuncGetParamInfo, (cu_function, size_t, size_t*, size_t*))
// clang-format on

#endif
