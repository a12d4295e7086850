// Driver calls as Go makes them: handles are integers and results come back by value, so that no call
// allocates, and a call that needs a context sets and restores it before it returns.
#ifndef EPMESH_LAUNCHER_CALLS_H
#define EPMESH_LAUNCHER_CALLS_H

#include "abi.h"

typedef struct ep_api ep_api;

typedef struct {
  const ep_api* api;
  uintptr_t context;
  int relaxed;  // exempt the call from other threads' stream captures
} ep_scope;

// The first driver call that failed; code 0 if none did.
typedef struct {
  unsigned code;
  const char* call;
} ep_status;

typedef struct {
  ep_status status;
  cu_u64 value;
} ep_result;

typedef struct {
  const ep_api* api;    // NULL on failure
  const char* missing;  // the symbol that the library lacks
  char reason[256];     // why the library did not open
} ep_library;

typedef struct {
  ep_status status;
  int version, count;
} ep_driver;

typedef struct {
  ep_status status;
  int device, multiprocessors, major, minor, vmm, posix_fd, fabric, rdma, write_ordering, flush_options;
  char name[256], bus_id[32];
  unsigned char uuid[16];
} ep_device;

typedef struct {
  ep_status status;
  size_t free_bytes, total_bytes;
} ep_memory;

typedef struct {
  ep_status status;
  uintptr_t handle;
  size_t arg_bytes;  // 0 where the driver cannot tell
  int max_threads;
} ep_function;

typedef struct {
  ep_status status;
  void* pointer;
} ep_host;

typedef struct {
  ep_status status;
  unsigned type, managed;
  int ordinal;
  cu_u64 start;
  size_t size;
} ep_pointer;

typedef struct {
  ep_status status;
  float milliseconds;
} ep_elapsed;

typedef struct {
  ep_status status;
  cu_u64 handle, address;
  size_t size;
  int fd, rdma, has_fabric;
  ep_fabric_handle fabric;
} ep_shared;

ep_library ep_load(const char* path);
ep_driver ep_init(const ep_api* api);
const char* ep_error_name(const ep_api* api, unsigned code);
const char* ep_error_text(const ep_api* api, unsigned code);
ep_device ep_describe(const ep_api* api, int ordinal);
ep_result ep_can_access_peer(const ep_api* api, int device, int peer_ordinal);
ep_result ep_retain(const ep_api* api, int device);
ep_status ep_release(const ep_api* api, int device);
ep_result ep_current(const ep_api* api);
ep_status ep_set_current(const ep_api* api, uintptr_t context);
ep_result ep_exchange_capture_mode(const ep_api* api, unsigned mode);

ep_status ep_synchronize(ep_scope s);
ep_status ep_enable_peer(ep_scope s, uintptr_t peer);
ep_status ep_flush_remote_writes(ep_scope s);

ep_result ep_module_load(ep_scope s, const char* image);
ep_status ep_module_unload(ep_scope s, uintptr_t module);
ep_function ep_module_function(ep_scope s, uintptr_t module, const char* name);
ep_result ep_occupancy(ep_scope s, uintptr_t function, int threads);
ep_status ep_launch(ep_scope s, uintptr_t function, unsigned blocks, unsigned threads, uintptr_t stream,
                    char* args, int dependent);

ep_memory ep_memory_info(ep_scope s);
ep_result ep_alloc(ep_scope s, size_t size);
ep_status ep_free(ep_scope s, cu_u64 address);
ep_status ep_memset(ep_scope s, cu_u64 dst, unsigned char value, size_t size, uintptr_t stream);
ep_status ep_copy_to_device(ep_scope s, cu_u64 dst, const char* src, size_t size, uintptr_t stream);
ep_status ep_copy_to_host(ep_scope s, char* dst, cu_u64 src, size_t size, uintptr_t stream);
ep_status ep_copy(ep_scope s, cu_u64 dst, cu_u64 src, size_t size, uintptr_t stream);
ep_host ep_host_alloc(ep_scope s, size_t size);
ep_status ep_host_free(ep_scope s, char* host);
ep_status ep_host_register(ep_scope s, char* host, size_t size);
ep_status ep_host_unregister(ep_scope s, char* host);
ep_result ep_host_address(ep_scope s, char* host);
ep_pointer ep_pointer_info(ep_scope s, cu_u64 address);

ep_result ep_stream_create(ep_scope s);
ep_status ep_stream_destroy(ep_scope s, uintptr_t stream);
ep_status ep_stream_synchronize(ep_scope s, uintptr_t stream);
ep_status ep_stream_query(ep_scope s, uintptr_t stream);
ep_status ep_stream_wait(ep_scope s, uintptr_t stream, uintptr_t event);
ep_result ep_event_create(ep_scope s, unsigned flags);
ep_status ep_event_destroy(ep_scope s, uintptr_t event);
ep_status ep_event_record(ep_scope s, uintptr_t event, uintptr_t stream);
ep_status ep_event_synchronize(ep_scope s, uintptr_t event);
ep_status ep_event_query(ep_scope s, uintptr_t event);
ep_elapsed ep_event_elapsed(ep_scope s, uintptr_t start, uintptr_t end);

ep_status ep_capture_begin(ep_scope s, uintptr_t stream, unsigned mode);
ep_result ep_capture_end(ep_scope s, uintptr_t stream);
ep_result ep_capture_id(ep_scope s, uintptr_t stream);
ep_status ep_graph_launch(ep_scope s, uintptr_t graph, uintptr_t stream);
ep_status ep_graph_destroy(ep_scope s, uintptr_t graph);

ep_shared ep_shared_create(ep_scope s, int device, size_t size, unsigned handle_types, int rdma);
ep_shared ep_shared_import(ep_scope s, int device, size_t size, int fd);
ep_shared ep_fabric_import(ep_scope s, int device, size_t size, ep_fabric_handle fabric);
ep_status ep_shared_close(ep_scope s, cu_u64 handle, cu_u64 address, size_t size);

#endif
