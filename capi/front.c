// The functions of epmesh.h, each of which passes its arguments to Go.
#include "_cgo_export.h"
#include "forward.h"

int64_t epmesh_version(void) { return EPMESH_VERSION; }

epmesh_status epmesh_close(epmesh_handle handle) { return FORWARD(goClose(handle)); }

epmesh_status epmesh_hold(epmesh_handle group_or_region, epmesh_handle *hold) {
  return FORWARD(goHold(group_or_region, hold));
}

epmesh_status epmesh_store_open(const epmesh_store_config *config, epmesh_handle *store) {
  return FORWARD(goStoreOpen(config, store));
}

epmesh_status epmesh_mesh_connect(const epmesh_mesh_config *config, const epmesh_wait *wait,
                                  epmesh_handle *mesh) {
  return FORWARD(goMeshConnect(config, wait, mesh));
}

epmesh_status epmesh_mesh_peers(epmesh_handle mesh, epmesh_list **ranks) {
  return FORWARD(goMeshPeers(mesh, ranks));
}

epmesh_status epmesh_mesh_disconnect(epmesh_handle mesh, const epmesh_list *ranks) {
  return FORWARD(goMeshDisconnect(mesh, ranks));
}

epmesh_status epmesh_mesh_set_timeout(epmesh_handle mesh, int64_t timeout_ns) {
  return FORWARD(goMeshSetTimeout(mesh, timeout_ns));
}

epmesh_status epmesh_device_open(const epmesh_device_config *config, epmesh_handle *device) {
  return FORWARD(goDeviceOpen(config, device));
}

epmesh_status epmesh_group_open(epmesh_handle mesh, const epmesh_group_config *config,
                                const epmesh_wait *wait, epmesh_handle *group) {
  return FORWARD(goGroupOpen(mesh, config, wait, group));
}

epmesh_status epmesh_group_footprint(const epmesh_group_config *config, int64_t max_ranks,
                                     epmesh_footprint *footprint) {
  return FORWARD(goGroupFootprint(config, max_ranks, footprint));
}

epmesh_status epmesh_group_status(epmesh_handle group) { return FORWARD(goGroupStatus(group)); }

epmesh_status epmesh_group_stats(epmesh_handle group, epmesh_stats **stats) {
  return FORWARD(goGroupStats(group, stats));
}

epmesh_status epmesh_dispatch(epmesh_handle group, const epmesh_batch *batch, const epmesh_wait *wait,
                              epmesh_step *step) {
  return FORWARD(goDispatch(group, batch, wait, step));
}

epmesh_status epmesh_combine(epmesh_handle step, const epmesh_result *result, const epmesh_wait *wait) {
  return FORWARD(goCombine(step, result, wait));
}

epmesh_status epmesh_send_dispatch(epmesh_handle group, const epmesh_batch *batch, epmesh_step *step) {
  return FORWARD(goSendDispatch(group, batch, step));
}

epmesh_status epmesh_receive(epmesh_handle step, epmesh_stream stream, const epmesh_wait *wait,
                             epmesh_step *received) {
  return FORWARD(goReceive(step, (uintptr_t)stream, wait, received));
}

epmesh_status epmesh_send_combine(epmesh_handle step, const epmesh_result *result) {
  return FORWARD(goSendCombine(step, result));
}

epmesh_status epmesh_step_buffers(epmesh_handle step, epmesh_step *buffers) {
  return FORWARD(goStepBuffers(step, buffers));
}

epmesh_status epmesh_abandon(epmesh_handle step, epmesh_stream stream, const epmesh_wait *wait) {
  return FORWARD(goAbandon(step, (uintptr_t)stream, wait));
}

epmesh_status epmesh_discard(epmesh_handle step) { return FORWARD(goDiscard(step)); }

epmesh_status epmesh_routes_bytes(epmesh_handle group, int64_t tokens, int64_t *bytes) {
  return FORWARD(goRoutesBytes(group, tokens, bytes));
}

epmesh_status epmesh_route(epmesh_handle group, const epmesh_routing *routing, const epmesh_wait *wait,
                           epmesh_routes *routes) {
  return FORWARD(goRoute(group, routing, wait, routes));
}

epmesh_status epmesh_step_routes(epmesh_handle step, epmesh_routes *routes) {
  return FORWARD(goStepRoutes(step, routes));
}

epmesh_status epmesh_dispatch_along(epmesh_handle group, epmesh_handle routes,
                                    const epmesh_delivery *delivery, const epmesh_wait *wait) {
  return FORWARD(goDispatchAlong(group, routes, delivery, wait));
}

epmesh_status epmesh_combine_along(epmesh_handle group, epmesh_handle routes, const epmesh_return *back,
                                   const epmesh_wait *wait) {
  return FORWARD(goCombineAlong(group, routes, back, wait));
}

epmesh_status epmesh_group_placement(epmesh_handle group, int64_t layer, epmesh_handle *placement) {
  return FORWARD(goGroupPlacement(group, layer, placement));
}

epmesh_status epmesh_placement_open(epmesh_handle group, const epmesh_table *table,
                                    epmesh_handle *placement) {
  return FORWARD(goPlacementOpen(group, table, placement));
}

epmesh_status epmesh_placement_set(epmesh_handle placement, const epmesh_table *table, epmesh_stream stream) {
  return FORWARD(goPlacementSet(placement, table, (uintptr_t)stream));
}

epmesh_status epmesh_placement_describe(epmesh_handle placement, epmesh_placement_info **info) {
  return FORWARD(goPlacementDescribe(placement, info));
}

epmesh_status epmesh_spread(int64_t experts, const epmesh_list *ranks, int64_t replicas,
                            epmesh_table **table) {
  return FORWARD(goSpread(experts, ranks, replicas, table));
}

epmesh_status epmesh_plan(const epmesh_plan_request *request, epmesh_table **table) {
  return FORWARD(goPlan(request, table));
}

epmesh_status epmesh_active(epmesh_handle group, epmesh_list **ranks) {
  return FORWARD(goActive(group, ranks));
}

epmesh_status epmesh_write_active(epmesh_handle group, const epmesh_tensor *to, epmesh_stream stream) {
  return FORWARD(goWriteActive(group, to, (uintptr_t)stream));
}

epmesh_status epmesh_mask(epmesh_handle group, const epmesh_list *ranks) {
  return FORWARD(goMask(group, ranks));
}

epmesh_status epmesh_activate(epmesh_handle group, const epmesh_list *ranks, const epmesh_wait *wait) {
  return FORWARD(goActivate(group, ranks, wait));
}

epmesh_status epmesh_barrier(epmesh_handle group, const epmesh_wait *wait) {
  return FORWARD(goBarrier(group, wait));
}

epmesh_status epmesh_all_gather(epmesh_handle group, const epmesh_bytes *value, const epmesh_wait *wait,
                                epmesh_gathered **gathered) {
  return FORWARD(goAllGather(group, value, wait, gathered));
}

epmesh_status epmesh_agree(epmesh_handle group, const epmesh_wait *wait, epmesh_agreement **agreement) {
  return FORWARD(goAgree(group, wait, agreement));
}

epmesh_status epmesh_endpoint_open(epmesh_handle mesh, const epmesh_endpoint_config *config,
                                   epmesh_handle *endpoint) {
  return FORWARD(goEndpointOpen(mesh, config, endpoint));
}

epmesh_status epmesh_region_alloc(epmesh_handle endpoint, int64_t bytes, epmesh_region *region) {
  return FORWARD(goRegionAlloc(endpoint, bytes, region));
}

epmesh_status epmesh_region_register(epmesh_handle endpoint, const epmesh_buffer *buffer,
                                     epmesh_region *region) {
  return FORWARD(goRegionRegister(endpoint, buffer, region));
}

epmesh_status epmesh_isend(epmesh_handle endpoint, int64_t rank, uint64_t tag, const epmesh_buffer *message,
                           epmesh_handle *request) {
  return FORWARD(goIsend(endpoint, rank, tag, message, request));
}

epmesh_status epmesh_irecv(epmesh_handle endpoint, int64_t rank, uint64_t tag, const epmesh_buffer *buffer,
                           epmesh_handle *request) {
  return FORWARD(goIrecv(endpoint, rank, tag, buffer, request));
}

epmesh_status epmesh_write(epmesh_handle endpoint, const epmesh_transfer *transfer, epmesh_handle *request) {
  return FORWARD(goWrite(endpoint, transfer, request));
}

epmesh_status epmesh_read(epmesh_handle endpoint, const epmesh_transfer *transfer, epmesh_handle *request) {
  return FORWARD(goRead(endpoint, transfer, request));
}

epmesh_status epmesh_request_wait(epmesh_handle request, const epmesh_wait *wait, int64_t *bytes) {
  return FORWARD(goRequestWait(request, wait, bytes));
}

epmesh_status epmesh_request_done(epmesh_handle request, int64_t *done) {
  return FORWARD(goRequestDone(request, done));
}

epmesh_status epmesh_request_cancel(epmesh_handle request) { return FORWARD(goRequestCancel(request)); }

epmesh_status epmesh_await_notification(epmesh_handle endpoint, int64_t rank, const epmesh_wait *wait,
                                        epmesh_notification **notification) {
  return FORWARD(goAwaitNotification(endpoint, rank, wait, notification));
}

epmesh_status epmesh_broadcast(epmesh_handle endpoint, const epmesh_ring *ring,
                               const epmesh_named_tensor *tensors, int64_t count, const epmesh_wait *wait) {
  return FORWARD(goBroadcast(endpoint, ring, (uintptr_t)tensors, count, wait));
}

epmesh_status epmesh_receive_broadcast(epmesh_handle endpoint, const epmesh_ring *ring,
                                       int (*take)(void *user, const epmesh_piece *piece,
                                                   epmesh_buffer *tensor),
                                       void *user, const epmesh_wait *wait) {
  return FORWARD(goReceiveBroadcast(endpoint, ring, (uintptr_t)take, (uintptr_t)user, wait));
}

epmesh_status epmesh_join(epmesh_handle mesh, const epmesh_join_config *config, const epmesh_wait *wait,
                          epmesh_handle *group, epmesh_sync_result **result) {
  return FORWARD(goJoin(mesh, config, wait, group, result));
}

epmesh_status epmesh_sync(epmesh_handle group, const epmesh_sync_request *request, const epmesh_wait *wait,
                          epmesh_sync_result **result) {
  return FORWARD(goSync(group, request, wait, result));
}

epmesh_status epmesh_waiting(epmesh_handle group, epmesh_list **ranks) {
  return FORWARD(goWaiting(group, ranks));
}
