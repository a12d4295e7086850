// The calls into UCX. Field masks and three-way status pointers stop here.
// Whatever takes a worker or a channel needs that worker's lock.
#ifndef EPMESH_UCX_BINDING_H
#define EPMESH_UCX_BINDING_H

#include <stdint.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>

enum {
  EPM_SIGNALS = 8,
  EPM_MAX_SPANS = 14,   // UCX 1.13 can abort on a gather of more than 16 parts, its own included
  EPM_SPAN_SHIFT = 20,  // a span is its offset in the inbox, then this many bits of length
  EPM_GATES = 1 << 16,
  EPM_MESSAGE_ID = 1,
  EPM_MAX_LANES = 64,
};

// The head of an active message. Only the spans in use are sent.
typedef struct {
  uint64_t token;
  uint64_t value, total;  // in a transfer's last message: the signal, and the bytes of all its messages
  uint32_t gate;
  uint16_t signal, spans;
  uint64_t span[EPM_MAX_SPANS];
} epm_head;

// One peer's permission to write to one inbox.
typedef struct {
  uint64_t token;  // 0: closed
  uint8_t *base;
  uint64_t size;
  uint64_t balance[EPM_SIGNALS], value[EPM_SIGNALS];
} epm_gate;

typedef enum { EPM_SEND, EPM_PUT, EPM_FLUSH, EPM_READ_BACK, EPM_PUT_SIGNAL, EPM_WIRE_UP } epm_kind;

// A peer's region, as one channel reaches it.
typedef struct {
  uint64_t address;
  ucp_rkey_h key;
} epm_target;

typedef struct {
  epm_kind kind;
  epm_head head;
  uint64_t from[EPM_MAX_SPANS];

  // For puts. The inbox's bytes from tail_at on are in the tail, if it has one, and no span is in both.
  epm_target inbox, tail;
  uint64_t tail_at;
  ucp_mem_h source;
} epm_message;

typedef struct {
  ucp_worker_h handle;
  int fd;
  int failures;  // counts the channels that UCX has reported
  size_t max_head;
} epm_worker;

// An endpoint, and the one message that it has in flight.
typedef struct {
  epm_worker *worker;
  ucp_ep_h ep;
  ucs_status_t failure;
  void *request;                 // the message's last
  void *earlier[EPM_MAX_SPANS];  // and its others
  int earlier_count;
  uint8_t read_back[2];
  int socket;  // that it last sent on, or -1
  epm_message message;
  ucp_dt_iov_t iov[EPM_MAX_SPANS];
} epm_channel;

typedef struct {
  ucp_mem_h handle;
  void *address;
  void *key;
  size_t key_size;
} epm_region;

typedef struct {
  const char *transport, *device;
} epm_lane;

// What UCX logs on a thread between epm_begin_calls and epm_end_calls is ours. They nest.
void epm_catch_log(void);
void epm_begin_calls(void);
void epm_end_calls(void);
extern __thread int epm_call_depth;
// Returns the first error that was logged on this thread since the outermost epm_begin_calls, or "".
const char *epm_complaint(void);
// Keeps count of our contexts, by which the log tells whether the process has others.
void epm_count_context(int change);

ucs_status_t epm_open_context(ucp_config_t *config, ucp_context_h *context);
int epm_has_cuda(ucp_context_h context);

ucs_status_t epm_open_worker(ucp_context_h context, epm_gate *gates, epm_worker *worker);

// These two are ucp_worker_progress and ucp_worker_arm, with what they log marked as ours.
unsigned epm_turn(epm_worker *worker);
ucs_status_t epm_arm(epm_worker *worker);

ucs_status_t epm_open_channel(epm_worker *worker, const void *address, epm_channel *channel);
// Returns whether UCX is done with the channel's memory.
int epm_close_channel(epm_channel *channel);

// Returns the number of the channel's lanes, or 0 if this UCX does not tell.
int epm_query_lanes(epm_channel *channel, epm_lane lanes[EPM_MAX_LANES]);

// Unpacks a key through an endpoint that sends nothing, and is closed again at once.
ucs_status_t epm_unpack_key(epm_worker *worker, const void *address, const void *packed, ucp_rkey_h *key);

// Makes the next four work, and returns whether it could. Call it once.
int epm_watch_sockets(void);
// These are ucp_ep_create and ucp_worker_progress, but survive a peer that dies while it is greeted.
ucs_status_t epm_create_endpoint(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep);
unsigned epm_progress(ucp_worker_h worker);
// Until it is called with NULL, what this thread sends on a socket is the channel's.
void epm_note_socket(epm_channel *channel);
// Breaks the channel's socket if it takes no more, and returns whether it did.
int epm_break_if_stuck(epm_channel *channel);

// These two return UCS_INPROGRESS while the channel's message is in flight.
ucs_status_t epm_post(epm_channel *channel);
ucs_status_t epm_check(epm_channel *channel);

// These two also pack the region's key, which the caller releases.
ucs_status_t epm_register(ucp_context_h context, uint64_t address, size_t size, ucs_memory_type_t type,
                          epm_region *region);
ucs_status_t epm_alloc(ucp_context_h context, size_t size, epm_region *region);

// These return text that the caller frees.
char *epm_print_context(ucp_context_h context);
char *epm_print_channel(epm_channel *channel);

ucs_status_t epm_take_message(void *gates, const void *head, size_t head_size, void *data, size_t size,
                              const ucp_am_recv_param_t *param);

#endif
