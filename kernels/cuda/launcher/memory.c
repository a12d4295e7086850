// Device memory, pinned host memory, and device memory shared through file descriptors or fabric handles.
#include <fcntl.h>

#include "scope.h"

ep_memory ep_memory_info(ep_scope s) {
  ep_memory out = {0};
  SCOPED(s, out.status, cuMemGetInfo_v2, &out.free_bytes, &out.total_bytes);
  return out;
}

ep_result ep_alloc(ep_scope s, size_t size) {
  ep_result out = {0};
  SCOPED(s, out.status, cuMemAlloc_v2, &out.value, size);
  return out;
}

ep_status ep_free(ep_scope s, cu_u64 address) { FORWARD(s, cuMemFree_v2, address); }

ep_status ep_memset(ep_scope s, cu_u64 dst, unsigned char value, size_t size, uintptr_t stream) {
  FORWARD(s, cuMemsetD8Async, dst, value, size, (cu_stream)stream);
}

ep_status ep_copy_to_device(ep_scope s, cu_u64 dst, const char* src, size_t size, uintptr_t stream) {
  FORWARD(s, cuMemcpyHtoDAsync_v2, dst, src, size, (cu_stream)stream);
}

ep_status ep_copy_to_host(ep_scope s, char* dst, cu_u64 src, size_t size, uintptr_t stream) {
  FORWARD(s, cuMemcpyDtoHAsync_v2, dst, src, size, (cu_stream)stream);
}

ep_status ep_copy(ep_scope s, cu_u64 dst, cu_u64 src, size_t size, uintptr_t stream) {
  FORWARD(s, cuMemcpyDtoDAsync_v2, dst, src, size, (cu_stream)stream);
}

ep_host ep_host_alloc(ep_scope s, size_t size) {
  ep_host out = {0};
  SCOPED(s, out.status, cuMemHostAlloc, &out.pointer, size,
         EP_CU_MEMHOSTALLOC_PORTABLE | EP_CU_MEMHOSTALLOC_DEVICEMAP);
  return out;
}

ep_status ep_host_free(ep_scope s, char* host) { FORWARD(s, cuMemFreeHost, host); }

ep_status ep_host_register(ep_scope s, char* host, size_t size) {
  FORWARD(s, cuMemHostRegister_v2, host, size,
          EP_CU_MEMHOSTREGISTER_PORTABLE | EP_CU_MEMHOSTREGISTER_DEVICEMAP);
}

ep_status ep_host_unregister(ep_scope s, char* host) { FORWARD(s, cuMemHostUnregister, host); }

ep_result ep_host_address(ep_scope s, char* host) {
  ep_result out = {0};
  SCOPED(s, out.status, cuMemHostGetDevicePointer_v2, &out.value, host, 0);
  return out;
}

ep_pointer ep_pointer_info(ep_scope s, cu_u64 address) {
  ep_pointer out = {0};
  cu_enum attributes[] = {EP_CU_POINTER_ATTRIBUTE_MEMORY_TYPE, EP_CU_POINTER_ATTRIBUTE_IS_MANAGED,
                          EP_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, EP_CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                          EP_CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  void* values[] = {&out.type, &out.managed, &out.ordinal, &out.start, &out.size};
  SCOPED(s, out.status, cuPointerGetAttributes, sizeof values / sizeof *values, attributes, values, address);
  return out;
}

static ep_allocation_prop shareable(int device) {
  return (ep_allocation_prop){.type = EP_CU_MEM_ALLOCATION_TYPE_PINNED,
                              .handle_types = EP_CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                              .location_type = EP_CU_MEM_LOCATION_TYPE_DEVICE,
                              .device = device};
}

// Rounds out->size up to whole granules and returns the granule, or 0 on failure.
static size_t round_size(const ep_api* api, int device, ep_shared* out) {
  ep_allocation_prop prop = shareable(device);
  size_t granule = 0;
  if (CALL(api, out->status, cuMemGetAllocationGranularity, &granule, (cu_allocation_prop*)&prop,
           EP_CU_MEM_ALLOC_GRANULARITY_MINIMUM)) {
    out->size = (out->size + granule - 1) / granule * granule;
  }
  return granule;
}

// Maps out->handle for the device to read and write. On failure it releases the handle.
static int map_shared(const ep_api* api, int device, size_t granule, ep_shared* out) {
  ep_access_desc access = {EP_CU_MEM_LOCATION_TYPE_DEVICE, device, EP_CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  if (CALL(api, out->status, cuMemAddressReserve, &out->address, out->size, granule, 0, 0)) {
    if (CALL(api, out->status, cuMemMap, out->address, out->size, 0, out->handle, 0)) {
      if (CALL(api, out->status, cuMemSetAccess, out->address, out->size, (cu_access_desc*)&access, 1))
        return 1;
      api->cuMemUnmap(out->address, out->size);
    }
    api->cuMemAddressFree(out->address, out->size);
  }
  api->cuMemRelease(out->handle);
  return 0;
}

static void close_shared(const ep_api* api, ep_shared* shared) {
  CALL(api, shared->status, cuMemUnmap, shared->address, shared->size);
  CALL(api, shared->status, cuMemAddressFree, shared->address, shared->size);
  CALL(api, shared->status, cuMemRelease, shared->handle);
}

// A NIC can reach the memory, and a handle of each type be had, only if that is asked for now. Some systems
// advertise either and then refuse it: fabric handles need an IMEX channel. So this asks for less and less.
// It returns the types of handle that it got.
static unsigned create_physical(const ep_api* api, int device, unsigned handle_types, int rdma,
                                ep_shared* out) {
  const unsigned local_types = handle_types & ~EP_CU_MEM_HANDLE_TYPE_FABRIC;
  ep_allocation_prop prop = shareable(device);
  for (prop.handle_types = handle_types;; prop.handle_types = local_types) {
    for (out->rdma = rdma != 0; out->rdma >= 0; out->rdma--) {
      prop.rdma_capable = out->rdma;
      out->status = (ep_status){0};
      if (CALL(api, out->status, cuMemCreate, &out->handle, out->size, (cu_allocation_prop*)&prop, 0))
        return prop.handle_types;
    }
    if (prop.handle_types == local_types) return 0;
  }
}

static void create_shared(const ep_api* api, int device, unsigned handle_types, int rdma, ep_shared* out) {
  size_t granule = round_size(api, device, out);
  if (granule == 0) return;
  handle_types = create_physical(api, device, handle_types, rdma, out);
  if (out->status.code != 0 || !map_shared(api, device, granule, out) || handle_types == 0) return;
  out->has_fabric =
      (handle_types & EP_CU_MEM_HANDLE_TYPE_FABRIC) &&
      api->cuMemExportToShareableHandle(&out->fabric, out->handle, EP_CU_MEM_HANDLE_TYPE_FABRIC, 0) == 0;
  if (CALL(api, out->status, cuMemExportToShareableHandle, &out->fd, out->handle,
           EP_CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0)) {
    fcntl(out->fd, F_SETFD, FD_CLOEXEC);
  } else {
    close_shared(api, out);
  }
}

static void import_shared(const ep_api* api, int device, void* exported, unsigned type, ep_shared* out) {
  size_t granule = round_size(api, device, out);
  if (granule != 0 && CALL(api, out->status, cuMemImportFromShareableHandle, &out->handle, exported, type)) {
    map_shared(api, device, granule, out);
  }
}

ep_shared ep_shared_create(ep_scope s, int device, size_t size, unsigned handle_types, int rdma) {
  ep_shared out = {.size = size, .fd = -1};
  WITHIN(s, out.status, create_shared(s.api, device, handle_types, rdma, &out));
  return out;
}

// A descriptor is passed as the pointer's value, not through it.
ep_shared ep_shared_import(ep_scope s, int device, size_t size, int fd) {
  ep_shared out = {.size = size, .fd = -1};
  WITHIN(
      s, out.status,
      import_shared(s.api, device, (void*)(intptr_t)fd, EP_CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, &out));
  return out;
}

ep_shared ep_fabric_import(ep_scope s, int device, size_t size, ep_fabric_handle fabric) {
  ep_shared out = {.size = size, .fd = -1};
  WITHIN(s, out.status, import_shared(s.api, device, &fabric, EP_CU_MEM_HANDLE_TYPE_FABRIC, &out));
  return out;
}

ep_status ep_shared_close(ep_scope s, cu_u64 handle, cu_u64 address, size_t size) {
  ep_shared shared = {.handle = handle, .address = address, .size = size};
  WITHIN(s, shared.status, close_shared(s.api, &shared));
  return shared.status;
}
