// clang-format off
//go:build cudasim

// clang-format on
// The functions of epmesh_sim.h, each of which passes its arguments to Go.
#include "_cgo_export.h"
#include "epmesh_sim.h"
#include "forward.h"

int64_t epmesh_sim_allocations(void) { return epc_forked ? 0 : goSimAllocations(); }

epmesh_status epmesh_sim_alloc(epmesh_handle device, int64_t bytes, void **address) {
  return FORWARD(goSimAlloc(device, bytes, (GoUintptr *)address));
}

epmesh_status epmesh_sim_free(epmesh_handle device, void *address) {
  return FORWARD(goSimFree(device, (uintptr_t)address));
}

epmesh_status epmesh_sim_upload(epmesh_handle device, void *to, const void *from, int64_t bytes,
                                epmesh_stream stream) {
  return FORWARD(goSimUpload(device, (uintptr_t)to, (uintptr_t)from, bytes, (uintptr_t)stream));
}

epmesh_status epmesh_sim_download(epmesh_handle device, void *to, const void *from, int64_t bytes,
                                  epmesh_stream stream) {
  return FORWARD(goSimDownload(device, (uintptr_t)to, (uintptr_t)from, bytes, (uintptr_t)stream));
}

epmesh_status epmesh_sim_stream_create(epmesh_handle device, epmesh_stream *stream) {
  return FORWARD(goSimStreamCreate(device, (GoUintptr *)stream));
}

epmesh_status epmesh_sim_stream_destroy(epmesh_handle device, epmesh_stream stream) {
  return FORWARD(goSimStreamDestroy(device, (uintptr_t)stream));
}

epmesh_status epmesh_sim_synchronize(epmesh_handle device, epmesh_stream stream) {
  return FORWARD(goSimSynchronize(device, (uintptr_t)stream));
}

epmesh_status epmesh_sim_begin_capture(epmesh_handle device, epmesh_stream stream) {
  return FORWARD(goSimBeginCapture(device, (uintptr_t)stream));
}

epmesh_status epmesh_sim_end_capture(epmesh_handle device, epmesh_stream stream, void **graph) {
  return FORWARD(goSimEndCapture(device, (uintptr_t)stream, (GoUintptr *)graph));
}

epmesh_status epmesh_sim_graph_launch(epmesh_handle device, void *graph, epmesh_stream stream) {
  return FORWARD(goSimGraphLaunch(device, (uintptr_t)graph, (uintptr_t)stream));
}

epmesh_status epmesh_sim_graph_destroy(epmesh_handle device, void *graph) {
  return FORWARD(goSimGraphDestroy(device, (uintptr_t)graph));
}
