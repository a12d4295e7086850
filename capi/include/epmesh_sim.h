// These calls are only in the library that `scripts/libepmesh DIR sim` builds for tests. Its CUDA devices are those
// of the PTX simulator, and the calls stand in for the CUDA runtime. They are not installed, and may change.
#ifndef EPMESH_SIM_H
#define EPMESH_SIM_H

#include "epmesh.h"

#ifdef __cplusplus
extern "C" {
#endif

// The host cannot read this memory, and it starts out poisoned.
epmesh_status epmesh_sim_alloc(epmesh_handle device, int64_t bytes, void **address);
epmesh_status epmesh_sim_free(epmesh_handle device, void *address);

// Each copies after the stream's earlier work, and waits for the stream.
epmesh_status epmesh_sim_upload(epmesh_handle device, void *to, const void *from, int64_t bytes, epmesh_stream stream);
epmesh_status epmesh_sim_download(epmesh_handle device, void *to, const void *from, int64_t bytes,
                                  epmesh_stream stream);

epmesh_status epmesh_sim_stream_create(epmesh_handle device, epmesh_stream *stream);
epmesh_status epmesh_sim_stream_destroy(epmesh_handle device, epmesh_stream stream);
epmesh_status epmesh_sim_synchronize(epmesh_handle device, epmesh_stream stream);

// These go straight to the driver, as a capture of the caller's does.
epmesh_status epmesh_sim_begin_capture(epmesh_handle device, epmesh_stream stream);
epmesh_status epmesh_sim_end_capture(epmesh_handle device, epmesh_stream stream, void **graph);
epmesh_status epmesh_sim_graph_launch(epmesh_handle device, void *graph, epmesh_stream stream);
epmesh_status epmesh_sim_graph_destroy(epmesh_handle device, void *graph);

// Returns how many objects Go's heap has had so far.
int64_t epmesh_sim_allocations(void);

#ifdef __cplusplus
}
#endif

#endif
