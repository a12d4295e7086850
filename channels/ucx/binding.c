#include "binding.h"

#include <stddef.h>
#include <stdio.h>
#include <time.h>

ucs_status_t epm_open_context(ucp_config_t *config, ucp_context_h *context) {
  const ucp_params_t params = {
      .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
      .features = UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP,
      .mt_workers_shared = 1,
  };
  return ucp_init(&params, config, context);
}

int epm_has_cuda(ucp_context_h context) {
  ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
  return ucp_context_query(context, &attr) == UCS_OK && attr.memory_types >> UCS_MEMORY_TYPE_CUDA & 1;
}

ucs_status_t epm_open_worker(ucp_context_h context, epm_gate *gates, epm_worker *worker) {
  const ucp_worker_params_t params = {
      .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
      .thread_mode = UCS_THREAD_MODE_SERIALIZED,
  };
  ucs_status_t status = ucp_worker_create(context, &params, &worker->handle);
  if (status != UCS_OK) return status;

  const ucp_am_handler_param_t handler = {
      .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                    UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
      .id = EPM_MESSAGE_ID,
      .flags = UCP_AM_FLAG_WHOLE_MSG,
      .cb = epm_take_message,
      .arg = gates,
  };
  ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
  status = ucp_worker_set_am_recv_handler(worker->handle, &handler);
  if (status == UCS_OK) status = ucp_worker_get_efd(worker->handle, &worker->fd);
  if (status == UCS_OK) status = ucp_worker_query(worker->handle, &attr);
  if (status != UCS_OK) ucp_worker_destroy(worker->handle);
  worker->max_head = attr.max_am_header;
  return status;
}

unsigned epm_turn(epm_worker *worker) {
  epm_call_depth++;
  const unsigned moved = epm_progress(worker->handle);
  epm_call_depth--;
  return moved;
}

ucs_status_t epm_arm(epm_worker *worker) {
  epm_call_depth++;
  const ucs_status_t status = ucp_worker_arm(worker->handle);
  epm_call_depth--;
  return status;
}

static void note_failure(void *arg, ucp_ep_h ep, ucs_status_t status) {
  epm_channel *channel = arg;
  channel->failure = status;
  channel->worker->failures++;
}

ucs_status_t epm_open_channel(epm_worker *worker, const void *address, epm_channel *channel) {
  const ucp_ep_params_t params = {
      .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                    UCP_EP_PARAM_FIELD_ERR_HANDLER,
      .address = address,
      .err_mode = UCP_ERR_HANDLING_MODE_PEER,
      .err_handler = {note_failure, channel},
  };
  channel->worker = worker;
  channel->socket = -1;
  return epm_create_endpoint(worker->handle, &params, &channel->ep);
}

// This is ucp_ep_attr_t as UCX 1.14 has it, spelled out so that a binary built on 1.13 can ask a later
// library. A library that is older leaves the lanes as they are.
typedef struct {
  uint64_t field_mask;
  char name[UCP_ENTITY_NAME_MAX];
  struct sockaddr_storage local, remote;
  epm_lane *lanes;
  unsigned lane_count;
  size_t lane_size;
} endpoint_attributes;

int epm_query_lanes(epm_channel *channel, epm_lane lanes[EPM_MAX_LANES]) {
  enum { kTransportsField = 1 << 3 };
  union {
    endpoint_attributes ours;
    ucp_ep_attr_t theirs;
  } attr = {
      .ours = {kTransportsField, .lanes = lanes, .lane_count = EPM_MAX_LANES, .lane_size = sizeof *lanes}};
  lanes[0].transport = NULL;
  return ucp_ep_query(channel->ep, &attr.theirs) == UCS_OK && lanes[0].transport ? attr.ours.lane_count : 0;
}

// Progresses the worker until a request is done, or for two seconds, and frees it.
static int finish(epm_worker *worker, void *request) {
  if (!UCS_PTR_IS_PTR(request)) return 1;
  struct timespec start, now;
  clock_gettime(CLOCK_MONOTONIC, &start);
  int done;
  do {
    epm_progress(worker->handle);
    done = ucp_request_check_status(request) != UCS_INPROGRESS;
    clock_gettime(CLOCK_MONOTONIC, &now);
  } while (!done && now.tv_sec - start.tv_sec <= 2);
  ucp_request_free(request);
  return done;
}

// The close is always forced: a graceful one hangs on a stopped peer, and aborts if the worker goes first.
int epm_close_channel(epm_channel *channel) {
  if (epm_break_if_stuck(channel)) {
    for (int round = 0; round < 10000 && channel->failure == UCS_OK; round++)
      epm_progress(channel->worker->handle);
  }
  const ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                     .flags = UCP_EP_CLOSE_FLAG_FORCE};
  int closed = finish(channel->worker, ucp_ep_close_nbx(channel->ep, &param));
  while (channel->earlier_count > 0) {
    void *request = channel->earlier[--channel->earlier_count];
    if (closed) {
      closed = finish(channel->worker, request);
    } else {
      ucp_request_free(request);
    }
  }
  return finish(channel->worker, channel->request) && closed;
}

ucs_status_t epm_unpack_key(epm_worker *worker, const void *address, const void *packed, ucp_rkey_h *key) {
  const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
  ucp_ep_h ep;
  ucs_status_t status = epm_create_endpoint(worker->handle, &params, &ep);
  if (status != UCS_OK) return status;
  status = ucp_ep_rkey_unpack(ep, packed, key);
  const ucp_request_param_t nothing = {0};
  finish(worker, ucp_ep_close_nbx(ep, &nothing));
  return status;
}

static ucs_status_t track(epm_channel *channel, ucs_status_ptr_t result) {
  if (!UCS_PTR_IS_PTR(result)) return UCS_PTR_STATUS(result);
  if (channel->request) channel->earlier[channel->earlier_count++] = channel->request;
  channel->request = result;
  return UCS_INPROGRESS;
}

static size_t span_size(uint64_t span) { return span & ((1 << EPM_SPAN_SHIFT) - 1); }

static ucs_status_t post_send(epm_channel *channel) {
  const epm_message *m = &channel->message;
  for (int i = 0; i < m->head.spans; i++) {
    channel->iov[i] = (ucp_dt_iov_t){(void *)m->from[i], span_size(m->head.span[i])};
  }
  const int gathered = m->head.spans > 1;
  const ucp_request_param_t param = {
      .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
      .flags = UCP_AM_SEND_FLAG_EAGER,
      .datatype = gathered ? ucp_dt_make_iov() : ucp_dt_make_contig(1),
      .memory_type = UCS_MEMORY_TYPE_HOST,
  };
  const size_t head_size = offsetof(epm_head, span) + m->head.spans * sizeof *m->head.span;
  const size_t count = m->head.spans == 1 ? channel->iov[0].length : m->head.spans;
  epm_note_socket(channel);
  const ucs_status_ptr_t result =
      ucp_am_send_nbx(channel->ep, EPM_MESSAGE_ID, &m->head, head_size,
                      gathered ? (void *)channel->iov : (void *)m->from[0], count, &param);
  epm_note_socket(NULL);
  return track(channel, result);
}

// One put for each span: a put with the iov datatype writes the wrong bytes in UCX 1.13.
static ucs_status_t post_puts(epm_channel *channel) {
  const epm_message *m = &channel->message;
  const ucp_request_param_t param = {.op_attr_mask = m->source ? UCP_OP_ATTR_FIELD_MEMH : 0,
                                     .memh = m->source};
  for (int i = 0; i < m->head.spans; i++) {
    const uint64_t span = m->head.span[i], to = span >> EPM_SPAN_SHIFT;
    const int in_tail = m->tail.key && to >= m->tail_at;
    const ucs_status_t status =
        track(channel, ucp_put_nbx(channel->ep, (void *)m->from[i], span_size(span),
                                   in_tail ? m->tail.address + (to - m->tail_at) : m->inbox.address + to,
                                   in_tail ? m->tail.key : m->inbox.key, &param));
    if (status < 0) return status;
  }
  return UCS_OK;
}

static const ucp_request_param_t kPlain = {0};

// Reads a byte of each of the inbox's regions. A read does not pass the writes that went before it to the
// same memory, neither in the NIC nor on PCIe, so when it is back they have landed.
static ucs_status_t post_reads(epm_channel *channel) {
  const epm_target *targets[] = {&channel->message.inbox, &channel->message.tail};
  for (int i = 0; i < 2 && targets[i]->key; i++) {
    const ucs_status_t status = track(channel, ucp_get_nbx(channel->ep, &channel->read_back[i], 1,
                                                           targets[i]->address, targets[i]->key, &kPlain));
    if (status < 0) return status;
  }
  return UCS_OK;
}

static ucs_status_t post(epm_channel *channel) {
  const epm_message *m = &channel->message;
  ucs_status_t status = UCS_OK;
  switch (m->kind) {
    case EPM_SEND:
      return post_send(channel);
    case EPM_PUT:
      return post_puts(channel);
    case EPM_READ_BACK:
      return post_reads(channel);
    case EPM_WIRE_UP: {  // asking for a reply endpoint makes UCX introduce the two ends now
      const ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                         .flags = UCP_AM_SEND_FLAG_REPLY};
      status = track(channel, ucp_am_send_nbx(channel->ep, EPM_MESSAGE_ID, NULL, 0, NULL, 0, &param));
      break;
    }
    case EPM_PUT_SIGNAL:
      status = track(channel, ucp_put_nbx(channel->ep, &m->head.value, sizeof m->head.value,
                                          m->inbox.address + 8 * m->head.signal, m->inbox.key, &kPlain));
      break;
    case EPM_FLUSH:
      break;
  }
  return status < 0 ? status : track(channel, ucp_ep_flush_nbx(channel->ep, &kPlain));
}

ucs_status_t epm_post(epm_channel *channel) {
  if (channel->failure != UCS_OK) return channel->failure;
  epm_call_depth++;
  const ucs_status_t status = post(channel);
  epm_call_depth--;
  return status == UCS_OK && channel->request ? UCS_INPROGRESS : status;
}

// Every request is looked at: a flush succeeds even if a put before it has failed without breaking the
// endpoint.
ucs_status_t epm_check(epm_channel *channel) {
  ucs_status_t status = ucp_request_check_status(channel->request);
  for (int i = 0; i < channel->earlier_count && status != UCS_INPROGRESS; i++) {
    const ucs_status_t other = ucp_request_check_status(channel->earlier[i]);
    if (other != UCS_OK) status = other;
  }
  if (status == UCS_INPROGRESS) return status;
  while (channel->earlier_count > 0) ucp_request_free(channel->earlier[--channel->earlier_count]);
  ucp_request_free(channel->request);
  channel->request = NULL;
  return status;
}

static ucs_status_t map(ucp_context_h context, const ucp_mem_map_params_t *params, epm_region *region) {
  ucs_status_t status = ucp_mem_map(context, params, &region->handle);
  if (status != UCS_OK) return status;
  ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
  status = ucp_mem_query(region->handle, &attr);
  if (status == UCS_OK) status = ucp_rkey_pack(context, region->handle, &region->key, &region->key_size);
  if (status != UCS_OK) ucp_mem_unmap(context, region->handle);
  region->address =
      params->address ? params->address : attr.address;  // UCX may register more than it was given
  return status;
}

ucs_status_t epm_register(ucp_context_h context, uint64_t address, size_t size, ucs_memory_type_t type,
                          epm_region *region) {
  const ucp_mem_map_params_t params = {
      .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
      .address = (void *)address,
      .length = size,
      .memory_type = type,
  };
  return map(context, &params, region);
}

ucs_status_t epm_alloc(ucp_context_h context, size_t size, epm_region *region) {
  const ucp_mem_map_params_t params = {
      .field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
      .length = size,
      .flags = UCP_MEM_MAP_ALLOCATE,
  };
  return map(context, &params, region);
}

static char *print(ucp_context_h context, ucp_ep_h ep) {
  char *text = NULL;
  size_t size;
  FILE *stream = open_memstream(&text, &size);
  if (!stream) return NULL;
  context ? ucp_context_print_info(context, stream) : ucp_ep_print_info(ep, stream);
  fclose(stream);
  return text;
}

char *epm_print_context(ucp_context_h context) { return print(context, NULL); }
char *epm_print_channel(epm_channel *channel) { return print(NULL, channel->ep); }
