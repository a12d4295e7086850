// Compiles only if abi.h agrees with NVIDIA's headers: constants, prototypes and struct layouts.
// Run, it makes two ranges through NVIDIA's own side of the protocol.
#include <nvtx3/nvToolsExt.h>

#include "../abi.h"

#define CHECK_CONSTANT(name, value) _Static_assert(name == value, #name " has another value");
EP_NVTX_CONSTANTS(CHECK_CONSTANT)

#define CHECK_MODULE(name, module, ids)                                                            \
  _Static_assert(                                                                                  \
      NVTX_CB_MODULE_##name == module && NVTX_CBID_##name##_SIZE == ids && ids <= EP_NVTX_MAX_IDS, \
      #name " has another number or size");
EP_NVTX_MODULES(CHECK_MODULE)

#define CHECK_TYPE(ours, theirs) \
  _Static_assert(__builtin_types_compatible_p(ours, theirs), #theirs " is another type")
CHECK_TYPE(ep_nvtx_callback**, NvtxFunctionTable);
CHECK_TYPE(ep_nvtx_push_callback, nvtxRangePushA_impl_fntype);
CHECK_TYPE(ep_nvtx_pop_callback, nvtxRangePop_impl_fntype);
CHECK_TYPE(ep_nvtx_initialize, NvtxInitializeInjectionNvtxFunc_t);

#define CHECK_MEMBER(ours, our_member, theirs, their_member)                                          \
  CHECK_TYPE(__typeof__(((ours*)0)->our_member), __typeof__(((theirs*)0)->their_member));             \
  _Static_assert(                                                                                     \
      sizeof(ours) == sizeof(theirs) && offsetof(ours, our_member) == offsetof(theirs, their_member), \
      #theirs "." #their_member " lies elsewhere")
CHECK_MEMBER(ep_nvtx_callbacks, size, NvtxExportTableCallbacks, struct_size);
CHECK_MEMBER(ep_nvtx_callbacks, module_table, NvtxExportTableCallbacks, GetModuleFunctionTable);
CHECK_MEMBER(ep_nvtx_versions, size, NvtxExportTableVersionInfo, struct_size);
CHECK_MEMBER(ep_nvtx_versions, version, NvtxExportTableVersionInfo, version);
CHECK_MEMBER(ep_nvtx_versions, set_library_version, NvtxExportTableVersionInfo, SetInjectionNvtxVersion);

int main(void) {
  nvtxRangePushA("outer");
  nvtxRangePushA("inner");
  nvtxRangePop();
  nvtxRangePop();
  return 0;
}
