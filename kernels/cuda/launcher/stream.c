// Streams, events, stream capture and graphs.
#include "scope.h"

ep_result ep_stream_create(ep_scope s) {
  ep_status status = {0};
  cu_stream stream = NULL;
  SCOPED(s, status, cuStreamCreate, &stream, EP_CU_STREAM_NON_BLOCKING);
  return (ep_result){status, (uintptr_t)stream};
}

ep_status ep_stream_destroy(ep_scope s, uintptr_t stream) {
  FORWARD(s, cuStreamDestroy_v2, (cu_stream)stream);
}

ep_status ep_stream_synchronize(ep_scope s, uintptr_t stream) {
  FORWARD(s, cuStreamSynchronize, (cu_stream)stream);
}

ep_status ep_stream_query(ep_scope s, uintptr_t stream) { FORWARD(s, cuStreamQuery, (cu_stream)stream); }

ep_status ep_stream_wait(ep_scope s, uintptr_t stream, uintptr_t event) {
  FORWARD(s, cuStreamWaitEvent, (cu_stream)stream, (cu_event)event, 0);
}

ep_result ep_event_create(ep_scope s, unsigned flags) {
  ep_status status = {0};
  cu_event event = NULL;
  SCOPED(s, status, cuEventCreate, &event, flags);
  return (ep_result){status, (uintptr_t)event};
}

ep_status ep_event_destroy(ep_scope s, uintptr_t event) { FORWARD(s, cuEventDestroy_v2, (cu_event)event); }

ep_status ep_event_record(ep_scope s, uintptr_t event, uintptr_t stream) {
  FORWARD(s, cuEventRecord, (cu_event)event, (cu_stream)stream);
}

ep_status ep_event_synchronize(ep_scope s, uintptr_t event) {
  FORWARD(s, cuEventSynchronize, (cu_event)event);
}

ep_status ep_event_query(ep_scope s, uintptr_t event) { FORWARD(s, cuEventQuery, (cu_event)event); }

ep_elapsed ep_event_elapsed(ep_scope s, uintptr_t start, uintptr_t end) {
  ep_elapsed out = {0};
  SCOPED(s, out.status, cuEventElapsedTime, &out.milliseconds, (cu_event)start, (cu_event)end);
  return out;
}

ep_result ep_exchange_capture_mode(const ep_api* api, unsigned mode) {
  ep_status status = {0};
  CALL(api, status, cuThreadExchangeStreamCaptureMode, &mode);
  return (ep_result){status, mode};
}

ep_status ep_capture_begin(ep_scope s, uintptr_t stream, unsigned mode) {
  FORWARD(s, cuStreamBeginCapture_v2, (cu_stream)stream, mode);
}

static void instantiate_capture(const ep_api* api, cu_stream stream, ep_result* out) {
  cu_graph graph = NULL;
  cu_graph_exec executable = NULL;
  if (!CALL(api, out->status, cuStreamEndCapture, stream, &graph)) return;
  CALL(api, out->status, cuGraphInstantiateWithFlags, &executable, graph, 0);
  CALL(api, out->status, cuGraphDestroy, graph);
  out->value = (uintptr_t)executable;
}

ep_result ep_capture_end(ep_scope s, uintptr_t stream) {
  ep_result out = {0};
  WITHIN(s, out.status, instantiate_capture(s.api, (cu_stream)stream, &out));
  return out;
}

// The driver gives no id for a capture that has been invalidated, so that one gets all ones.
ep_result ep_capture_id(ep_scope s, uintptr_t stream) {
  ep_status status = {0};
  cu_enum capture = EP_CU_STREAM_CAPTURE_STATUS_NONE;
  uint64_t id = UINT64_MAX - 1;
  SCOPED(s, status, cuStreamGetCaptureInfo_v2, (cu_stream)stream, &capture, &id, NULL, NULL, NULL);
  return (ep_result){status, capture == EP_CU_STREAM_CAPTURE_STATUS_NONE ? 0 : id + 1};
}

ep_status ep_graph_launch(ep_scope s, uintptr_t graph, uintptr_t stream) {
  FORWARD(s, cuGraphLaunch, (cu_graph_exec)graph, (cu_stream)stream);
}

ep_status ep_graph_destroy(ep_scope s, uintptr_t graph) {
  FORWARD(s, cuGraphExecDestroy, (cu_graph_exec)graph);
}
