// Compiles only if abi.h agrees with cuda.h: symbol names, prototypes, constants and struct layouts.
#include <cuda.h>

#include "../abi.h"

// cuda.h renames a call that has a newer version, so a stale symbol changes its spelling when expanded.
#define SPELLING(name) #name
#define CHECK_CALL(name, parameters)                                                     \
  _Static_assert(sizeof(#name) == sizeof(SPELLING(name)), #name " has a newer version"); \
  _Static_assert(__builtin_types_compatible_p(__typeof__(&name), cu_enum(*) parameters), \
                 #name " has another prototype");
EP_REQUIRED_CALLS(CHECK_CALL)
EP_OPTIONAL_CALLS(CHECK_CALL)

#define CHECK_CONSTANT(name, value) _Static_assert(name == value, #name " has another value");
EP_CONSTANTS(CHECK_CONSTANT)

#define CHECK_FIELD(ours, our_field, theirs, their_field)                                \
  _Static_assert(offsetof(ours, our_field) == offsetof(theirs, their_field) &&           \
                     sizeof(((ours*)0)->our_field) == sizeof(((theirs*)0)->their_field), \
                 #theirs "." #their_field " lies elsewhere")

_Static_assert(sizeof(CUuuid) == 16, "CUuuid has another size");
_Static_assert(sizeof(ep_fabric_handle) == sizeof(CUmemFabricHandle), "the size differs");

_Static_assert(sizeof(ep_allocation_prop) == sizeof(CUmemAllocationProp), "the size differs");
CHECK_FIELD(ep_allocation_prop, type, CUmemAllocationProp, type);
CHECK_FIELD(ep_allocation_prop, handle_types, CUmemAllocationProp, requestedHandleTypes);
CHECK_FIELD(ep_allocation_prop, location_type, CUmemAllocationProp, location.type);
CHECK_FIELD(ep_allocation_prop, device, CUmemAllocationProp, location.id);
CHECK_FIELD(ep_allocation_prop, win32_metadata, CUmemAllocationProp, win32HandleMetaData);
CHECK_FIELD(ep_allocation_prop, rdma_capable, CUmemAllocationProp, allocFlags.gpuDirectRDMACapable);

_Static_assert(sizeof(ep_access_desc) == sizeof(CUmemAccessDesc), "the size differs");
CHECK_FIELD(ep_access_desc, location_type, CUmemAccessDesc, location.type);
CHECK_FIELD(ep_access_desc, device, CUmemAccessDesc, location.id);
CHECK_FIELD(ep_access_desc, flags, CUmemAccessDesc, flags);

_Static_assert(sizeof(ep_launch_attribute) == sizeof(CUlaunchAttribute), "the size differs");
CHECK_FIELD(ep_launch_attribute, id, CUlaunchAttribute, id);
CHECK_FIELD(ep_launch_attribute, value.allowed, CUlaunchAttribute,
            value.programmaticStreamSerializationAllowed);

_Static_assert(sizeof(ep_launch_config) == sizeof(CUlaunchConfig), "the size differs");
CHECK_FIELD(ep_launch_config, grid[0], CUlaunchConfig, gridDimX);
CHECK_FIELD(ep_launch_config, block[0], CUlaunchConfig, blockDimX);
CHECK_FIELD(ep_launch_config, shared_bytes, CUlaunchConfig, sharedMemBytes);
CHECK_FIELD(ep_launch_config, stream, CUlaunchConfig, hStream);
CHECK_FIELD(ep_launch_config, attributes, CUlaunchConfig, attrs);
CHECK_FIELD(ep_launch_config, attribute_count, CUlaunchConfig, numAttrs);
