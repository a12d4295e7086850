// epmesh dispatches tokens to the experts of a mixture-of-experts layer, wherever they are in a group of
// ranks, and combines the experts' outputs. This header is for C99 and C++, on 64-bit Linux.
//
//   epmesh_store_open(&store_config, &store);                    // where the ranks find each other
//   epmesh_mesh_connect(&mesh_config, NULL, &mesh);              // their connections
//   epmesh_group_open(mesh, &group_config, NULL, &group);        // buffers, once for all layers
//
//   epmesh_dispatch(group, &batch, NULL, &step);                 // each layer
//   run_experts(step.output, step.input, step.counts, step.offsets);
//   epmesh_combine(step.handle, &result, NULL);
//
// Every active rank takes every step, with no tokens if it has none, and all make their calls in one order.
//
// These rules hold for every call:
//
// Errors. A call returns EPMESH_OK or another status, and epmesh_last_error then has the details. No call
// aborts or prints. An argument may be NULL only where that is said.
//
// Handles. A handle is a number that is checked on each use, and 0 is none. epmesh_close ends any but a
// step's. Any thread may make any call, but the calls on one group run one at a time.
//
// Structs. Zero a struct, and set its `size` to its sizeof: EPMESH_INIT does both. A field that is 0 or NULL has
// its default. Such structs only grow, at the end, so a program works with every later library. An earlier
// library refuses a field that it does not know with EPMESH_UNSUPPORTED, unless that is 0. The few structs
// without a size never change. Every number and pointer in them takes 8 bytes, and a flag is 0 or 1.
//
// Memory. The library keeps no pointer to a struct, list or text of the caller's after a call. What it returns
// through a pointer to a pointer is one block, with all its lists and texts, or NULL after most errors: give that
// to epmesh_free.
//
// Processes. The library starts threads when it is loaded, and cannot be unloaded. In a child of fork, every
// call returns EPMESH_FORKED: load it after forking, or exec. Install signal handlers with SA_ONSTACK, since they
// may run on the library's small stacks.
//
// Callbacks. One returns 0 unless it fails, and must not throw or jump out. The calls that it makes on a mesh, a
// group, a step or a placement are refused with EPMESH_OUT_OF_ORDER, as is closing an endpoint.
#ifndef EPMESH_H
#define EPMESH_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// EPMESH_VERSION goes up whenever this header gains something.
#define EPMESH_VERSION 1

// For example: epmesh_batch batch = EPMESH_INIT(epmesh_batch);
#ifdef __cplusplus
#define EPMESH_INIT(type) \
  [] {                    \
    type s = {};          \
    s.size = sizeof s;    \
    return s;             \
  }()
#else
#define EPMESH_INIT(type) \
  { .size = sizeof(type) }
#endif

// ---- Values ----

typedef uint64_t epmesh_handle;

// A CUstream or cudaStream_t of the device's primary context, which is the CUDA runtime's and PyTorch's.
// NULL is the default stream. A CPU ignores it.
typedef void *epmesh_stream;

typedef struct epmesh_list {
  const int64_t *data;
  int64_t count;
} epmesh_list;

typedef struct epmesh_bytes {
  const void *data;
  int64_t count;
} epmesh_bytes;

// A row-major matrix whose rows are lists, padded with -1. A placement's has the ranks of each expert.
typedef struct epmesh_table {
  const int64_t *data;
  int64_t rows, columns;
} epmesh_table;

enum {
  EPMESH_I16 = 1,
  EPMESH_I32 = 2,
  EPMESH_I64 = 3,
  EPMESH_U32 = 4,
  EPMESH_BF16 = 5,
  EPMESH_F16 = 6,
  EPMESH_F32 = 7,
  EPMESH_E4M3 = 8,
  EPMESH_U8 = 9
};

// A view of memory. A tensor whose dtype is 0 is left out, whatever its other fields.
typedef struct epmesh_tensor {
  void *data;
  int64_t dtype;
  int64_t on_gpu;  // a flag, which must fit the group's device
  int64_t dims;    // 1 to 3
  int64_t shape[3];
  // In elements. The library fills them in. The caller's tensors must be dense and row-major: give those
  // strides, or all 0.
  int64_t strides[3];
} epmesh_tensor;

// ---- Errors ----

// Later versions may add statuses.
typedef int epmesh_status;
enum {
  EPMESH_OK = 0,
  EPMESH_FAILED = 1,        // for a reason that has no status of its own
  EPMESH_BAD_INPUT = 2,     // refused for its arguments; nothing has changed
  EPMESH_BAD_HANDLE = 3,    // not a handle, or one of another kind
  EPMESH_OUT_OF_ORDER = 4,  // refused, because a step is not ready for the call or has ended
  EPMESH_CLOSED = 5,        // the handle, or what it belongs to, has been closed
  EPMESH_UNSUPPORTED = 6,   // this library is too old for a field, or the machine has no GPU
  EPMESH_FORKED = 7,        // this process is a fork of the one that loaded the library
  EPMESH_CALLBACK = 8,      // a callback of the caller's failed
  EPMESH_EXPIRED = 9,       // the wait's timeout has passed
  EPMESH_INTERRUPTED = 10,  // the wait's poll has ended it

  EPMESH_PARTIAL = 11,    // the call went on without some ranks; its causes are among the next eight
  EPMESH_GONE = 12,       // a peer has died or left, or its connection broke
  EPMESH_TIMEOUT = 13,    // a peer was silent or late for the mesh's timeout
  EPMESH_DROPPED = 14,    // a peer has given up on this rank
  EPMESH_MISMATCH = 15,   // ranks disagree on a setting, a tag, a placement or the order of calls
  EPMESH_MASKED = 16,     // a slot's expert is only on ranks that are not active
  EPMESH_ABANDONED = 17,  // a slot was on a rank that abandoned the step
  EPMESH_AGREEING = 18,   // a peer is in epmesh_agree, and waits for this rank to follow
  EPMESH_NO_QUORUM = 19,  // fewer ranks are left than the group's quorum

  EPMESH_TOO_LARGE = 20,  // a message does not fit the buffer that it was matched with
  EPMESH_RELEASED = 21,   // a region has been closed
  EPMESH_CANCELED = 22    // this rank or a peer has given up a transfer
};

typedef struct epmesh_error {
  uint64_t size;
  int64_t status;
  uint64_t causes;  // has the bit 1 << s for every status s that applies
  const char *text;
  // The ranks that a call of a group found failed or could not reach, and this rank's tokens that lost a slot, in
  // order. With EPMESH_PARTIAL, the results of all other tokens are right.
  epmesh_list ranks, tokens;
} epmesh_error;

// Returns the calling thread's latest error, never NULL. It lasts until another call of that thread fails.
const epmesh_error *epmesh_last_error(void);

// ---- All objects ----

// Returns the library's EPMESH_VERSION.
int64_t epmesh_version(void);

// Frees a block that the library has returned. NULL does nothing.
void epmesh_free(void *block);

// Closes anything but a step, and ends the waits that other threads have in it. Closing 0, or closing again,
// does nothing. A mesh closes its groups and its endpoint, a group its placements and routes, and an endpoint
// its regions and requests. A store or a device lasts until nothing uses it.
epmesh_status epmesh_close(epmesh_handle handle);

// Keeps the memory of a group or a region mapped until the hold is closed, whatever else is closed first.
// It is for views whose life the caller does not control. What they show after the close has no meaning.
epmesh_status epmesh_hold(epmesh_handle group_or_region, epmesh_handle *hold);

// How the caller can end a call that waits. With NULL it does not; a wait for a failed peer ends by itself.
//
// The calls marked "resumable" may then be made again, and go on where they were, so they can wait in slices,
// of 100 ms say. The others say what ending them costs.
typedef struct epmesh_wait {
  uint64_t size;
  int64_t timeout_ns;  // after which the call returns EPMESH_EXPIRED; by default never
  // If set, it is called on the calling thread about every 20 ms of waiting. Unless it returns 0, the call
  // returns EPMESH_INTERRUPTED. It can read a flag that a signal handler or another thread sets.
  int (*poll)(void *user);
  void *user;
} epmesh_wait;

// ---- Stores ----

// A store is a small key-value store that the ranks of one job share, and no other job. With neither a
// directory nor callbacks it is in memory, for ranks that are threads of this process.
typedef struct epmesh_store_config {
  uint64_t size;
  const char *directory;  // gets a private directory for the job; several hosts need coherent locks there
  const char *job;        // goes with it

  // Keys consist of letters, digits and hyphens, and a value of no bytes stands for an absent key. The callbacks
  // come from any thread, also at once, until the meshes that use the store are closed. They must not wait
  // for a key.
  //
  // get sets *count to the length of the value, and copies it if it fits. If not, it is called again.
  int (*get)(void *user, const char *key, void *value, int64_t capacity, int64_t *count);
  // swap atomically sets a key to `value` if it now holds `old`, and sets *swapped to whether it did.
  int (*swap)(void *user, const char *key, const epmesh_bytes *old, const epmesh_bytes *value, int64_t *swapped);
  void *user;
} epmesh_store_config;

epmesh_status epmesh_store_open(const epmesh_store_config *config, epmesh_handle *store);

// ---- Meshes ----

// How bytes travel. One that is named and cannot be had is an error.
enum {
  EPMESH_TRANSPORT_AUTO = 0,  // for each peer: SHM on one host, else RMA if there is an RDMA path, else TCP
  EPMESH_TRANSPORT_SHM = 1,
  EPMESH_TRANSPORT_TCP = 2,
  EPMESH_TRANSPORT_RMA = 3,
  EPMESH_TRANSPORT_INPROC = 4  // without UCX, between threads that use the same store handle
};

enum { EPMESH_LOG_DEBUG = -4, EPMESH_LOG_INFO = 0, EPMESH_LOG_WARNING = 4, EPMESH_LOG_ERROR = 8 };

// A mesh is one rank's connections to the others. It accepts new ranks for as long as it is open.
// max_ranks, transport, workers, channels and secret must be the same on all ranks.
typedef struct epmesh_mesh_config {
  uint64_t size;
  epmesh_handle store;
  int64_t rank;
  int64_t ranks;        // says that ranks 0 to ranks - 1 start together
  epmesh_list members;  // or lists those that do, with this one; a rank that joins may list the job's ranks
  int64_t max_ranks;    // bounds the ranks that can ever join, up to 1,024; by default just above those that start

  int64_t transport;
  int64_t workers, channels;  // UCX workers, and endpoints of each to each peer: 1 by default
  // As UCX_NET_DEVICES, which is the default: "lo", "eth0", "mlx5_0:1". The channels spread over several that
  // are named here: "eth0,eth1".
  const char *net_devices;

  const char *secret;  // that a peer must know; needless if only the job can read the store
  int64_t timeout_ns;  // for a peer that is not itself waiting for another: 30 s by default

  // If set, it hears of peers that come and go, from any thread, until the mesh is closed. It must not call
  // this library.
  void (*log)(void *user, int64_t level, const char *text);
  int64_t log_level;  // the least that it hears of
  void *user;

  epmesh_handle device;  // this rank's; if it is a GPU and no net_devices are named, UCX uses the NICs nearest to it
} epmesh_mesh_config;

// Returns when this rank is connected to all that start with it. If the wait is ended there is no mesh.
epmesh_status epmesh_mesh_connect(const epmesh_mesh_config *config, const epmesh_wait *wait, epmesh_handle *mesh);

// Gives the other ranks that are connected now, in order. A new one takes no steps until it is activated.
epmesh_status epmesh_mesh_peers(epmesh_handle mesh, epmesh_list **ranks);

// Closes the connections to ranks, which can connect again. Mask them first, or groups treat them as failed.
epmesh_status epmesh_mesh_disconnect(epmesh_handle mesh, const epmesh_list *ranks);

// Changes the timeout, also for waits in progress.
epmesh_status epmesh_mesh_set_timeout(epmesh_handle mesh, int64_t timeout_ns);

// ---- Devices ----

enum { EPMESH_DEVICE_CPU = 0, EPMESH_DEVICE_CUDA = 1 };

// Where a group on a GPU keeps what its peers read.
enum {
  EPMESH_WINDOW_AUTO = 0,  // on the device if the driver can share its memory
  EPMESH_WINDOW_HOST = 1,
  EPMESH_WINDOW_DEVICE = 2
};

// On a GPU, the calls of a step only enqueue kernels on the caller's stream, so the caller can capture them in a
// CUDA graph. What goes wrong later is kept for epmesh_group_status. No call changes a thread's current context.
//
// A kernel that waits for a peer holds up whatever synchronises its GPU, such as freeing memory. A stream should
// have finished some work before a step uses it. The caller orders a graph's replays with the group's other steps.
typedef struct epmesh_device_config {
  uint64_t size;
  int64_t kind;
  int64_t threads;          // CPU: the most that share a large step, with the caller's: 1 by default
  int64_t ordinal;          // CUDA: which GPU, of compute capability 8.0 or later
  int64_t window;           // CUDA
  int64_t multiprocessors;  // CUDA: the most that one of our kernels occupies; by default all
  int64_t phased;           // CUDA: a flag that promises that ranks which share the GPU take each half in turn
  int64_t host_inboxes;     // CUDA: a flag: rows from other hosts land in host memory, which saves the GPU's
} epmesh_device_config;

epmesh_status epmesh_device_open(const epmesh_device_config *config, epmesh_handle *device);

// ---- Groups ----

// The form in which rows travel and reach the experts. In one call, 0 is the group's. In a group it is PLAIN.
enum {
  EPMESH_WIRE_PLAIN = 1,     // as they are
  EPMESH_WIRE_FP8 = 2,       // E4M3, with an F32 scale for each 128 channels
  EPMESH_WIRE_FP8_POW2 = 3,  // the same, with the scales rounded up to powers of two
  EPMESH_WIRE_OPAQUE = 4     // as bytes that the caller has quantised, with their scales
};

// How received scales lie in memory. The tensor is always indexed by row and then scale.
enum {
  EPMESH_SCALES_ROW_MAJOR = 0,
  EPMESH_SCALES_COLUMN_MAJOR = 1,  // the last two dimensions swapped, each column padded to 16 bytes
  EPMESH_SCALES_UE8M0 = 2          // column-major exponents, four to an I32; it needs FP8_POW2
};

// All but scale_layout must be the same on every rank. A call whose wire is 0 has the group's whole format.
typedef struct epmesh_format {
  int64_t wire;
  int64_t scale_layout;
  int64_t row_bytes, scale_bytes;  // of one token, for OPAQUE only
} epmesh_format;

// How a rank's received rows are arranged. An expert's are sorted by source rank, then token.
enum {
  EPMESH_LAYOUT_CONTIGUOUS = 0,  // [rows, width], expert after expert
  EPMESH_LAYOUT_BATCHED = 1,     // [local experts, max_ranks * max_tokens, width]
  EPMESH_LAYOUT_PER_TOKEN = 2    // [rows, width], one for each token; the caller weights them; it needs LOCAL
};

// Where outputs are summed.
enum {
  EPMESH_COMBINE_EXACT = 0,  // on the token's rank; the bits depend on neither the ranks nor the placement
  EPMESH_COMBINE_LOCAL = 1   // first on each rank that has some of its experts, which sends fewer bytes
};

// All but device, prefer_local, members and ways must be the same on every rank.
typedef struct epmesh_group_config {
  uint64_t size;
  int64_t experts;     // in a layer, up to 32,767
  int64_t top_k;       // slots of a token, up to 64
  int64_t hidden;      // values in a token, up to 65,536
  int64_t max_tokens;  // in one rank's batch, up to 65,536

  epmesh_handle device;  // by default the CPU
  int64_t dtype;         // of tokens, outputs and results: BF16, the default, or F16
  epmesh_format format;
  int64_t layout;
  int64_t alignment;  // the multiple of rows at which each expert starts in the contiguous layout
  int64_t combine;
  int64_t combine_wire;  // PLAIN or FP8

  // The most experts that a placement may give one rank. By default it is what consecutive blocks need if the
  // group starts with max_ranks members, and otherwise all experts.
  int64_t max_local_experts;
  int64_t in_flight;     // how many steps may be open at once: 1, or by default 2
  int64_t stream_only;   // a flag: the group takes only calls along routes, in chunks of max_tokens, and is smaller
  int64_t prefer_local;  // a flag: a token goes to this rank's own replica of an expert, if it has one
  int64_t quorum;        // the fewest ranks that may go on after epmesh_agree
  epmesh_list members;   // the ranks that it starts with, this one included; by default those that the mesh did
  const char *name;      // tells apart groups that share a mesh
  // The ways to a peer that this rank accepts, spelt as in its stats: "device,rma-direct". A peer that cannot have
  // one is refused, with EPMESH_MISMATCH on both ranks. By default any will do.
  const char *ways;
  int64_t spread_over_all;  // a flag: the experts start out over all max_ranks ranks, and not only over the members
} epmesh_group_config;

// Returns when the group is active with all of its members. They must be opening it too, or be activating this
// rank. The experts are placed over them in consecutive blocks. If the wait is ended there is no group.
//
// Closing a group frees its memory, but not while a step is open: that keeps its tensors until its next call,
// which returns EPMESH_CLOSED and ends it.
epmesh_status epmesh_group_open(epmesh_handle mesh, const epmesh_group_config *config, const epmesh_wait *wait,
                                epmesh_handle *group);

// The bytes that one rank of a group takes.
typedef struct epmesh_footprint {
  uint64_t size;
  int64_t window_bytes;   // what peers read; it is registered with the transport
  int64_t inbox_bytes;    // registered once for each peer whose window cannot be mapped
  int64_t private_bytes;  // on the group's device
} epmesh_footprint;

// Gives the memory that a group would take on a mesh with that max_ranks, and allocates none of it.
epmesh_status epmesh_group_footprint(const epmesh_group_config *config, int64_t max_ranks, epmesh_footprint *footprint);

// Returns what has gone wrong in the steps that a GPU has run since the last such call: EPMESH_PARTIAL, or
// EPMESH_BAD_INPUT for an id or a count that a kernel refused. It waits for nothing, so synchronise the stream
// first. On a CPU the calls themselves report.
epmesh_status epmesh_group_status(epmesh_handle group);

typedef struct epmesh_peer_stats {
  uint64_t size;
  int64_t rank;
  int64_t active;
  const char *way;            // how rows get to it, such as "shm", "tcp", "rma", "device" or "rma-staged"
  int64_t waited_ns;          // for it; a slow rank has the most on all others
  int64_t failures;           // how often it has been masked for failing
  epmesh_list channel_bytes;  // the payload that each channel of its present connection has sent it
  const char *reason;         // why that is the way, with the remedy if a faster one failed; for people to read
} epmesh_peer_stats;

typedef struct epmesh_stats {
  uint64_t size;
  int64_t steps;
  int64_t registered_bytes;
  epmesh_list expert_rows;                // that each expert has received on this rank
  const epmesh_peer_stats *const *peers;  // the ranks that are or have been active, in order
  int64_t peer_count;
} epmesh_stats;

// Gives the counters, and does not wait for the group's other calls.
epmesh_status epmesh_group_stats(epmesh_handle group, epmesh_stats **stats);

// ---- Steps ----

// One rank's tokens for one step. A rank without any leaves the tensors out, and still gives the rest.
// The tensors may be reused once the dispatch has been sent; on a GPU, in the stream's order.
typedef struct epmesh_batch {
  uint64_t size;
  epmesh_tensor tokens;   // [tokens, hidden] of the group's dtype; with OPAQUE, U8 or E4M3 [tokens, row_bytes]
  epmesh_tensor experts;  // [tokens, top_k] of I16, I32, I64 or U32; -1 leaves a slot empty
  epmesh_tensor weights;  // F32 [tokens, top_k]
  epmesh_stream stream;
  uint64_t tag;             // must be the same on all ranks; the layer's number is a good one
  epmesh_handle placement;  // by default the group's

  epmesh_tensor scales;        // OPAQUE only: [tokens, n] of any type that makes a row scale_bytes long
  epmesh_tensor valid_tokens;  // if set, I32 [1]: how many rows are tokens, read when the step runs
  epmesh_tensor keep;          // if set, memory for the step's routes, as in epmesh_routing; all ranks or none
  epmesh_format format;        // no wider than the group's: a PLAIN group takes FP8, but not the reverse
  int64_t slab_rows;           // batched layout: a smaller slab, of at least the tokens that this rank receives
  int64_t late_weights;        // a flag: the weights come with the combine, which must be EXACT
} epmesh_batch;

// A step is one dispatch and its combine. The library fills this in. The tensors are the group's memory, and are
// valid until the step ends. They are at the same addresses whenever the same steps are in flight.
// counts, offsets and sources are read-only, since the library reads them again.
//
// On a CPU they have the rows and experts that the step uses. On a GPU they have as many as any step could, and
// the spare counts are 0. In the batched layout, [rows] stands for [local experts, slab rows].
typedef struct epmesh_step {
  uint64_t size;
  epmesh_handle handle;
  epmesh_tensor input;    // [rows, width]: the group's dtype, E4M3 with FP8, or U8 with OPAQUE
  epmesh_tensor scales;   // [rows, scales]: F32, or I32 if packed; with OPAQUE U8, or I32 if column-major
  epmesh_tensor output;   // [rows, hidden], for the experts to write until the combine is sent
  epmesh_tensor counts;   // I32 [local experts]: the tokens of each
  epmesh_tensor offsets;  // I32 [local experts + 1]: each one's first row; PER_TOKEN: [max_ranks + 1], each source's
  epmesh_tensor sources;  // I32 [rows, 2]: the source rank and the token's position there, or -1 for padding
  epmesh_tensor experts;  // PER_TOKEN: I32 [rows, top_k], the local expert of each slot that is here, or -1
  epmesh_tensor weights;  // PER_TOKEN: F32 [rows, top_k], the weights of those slots, or 0
} epmesh_step;

// The tensors of a combine.
typedef struct epmesh_result {
  uint64_t size;
  epmesh_tensor y;  // [tokens, hidden] of the group's dtype, outside its memory; only valid tokens are written
  epmesh_stream stream;
  // If set, the experts' outputs are here and not in the step's output, whose type and shape they have. They must
  // stay as they are until epmesh_send_combine has been called, or without that call until the step has ended:
  // a combine that is resumed still reads those of its first call.
  epmesh_tensor outputs;
  epmesh_tensor weights;  // if set, F32 [tokens, top_k] in place of the batch's; EXACT only
  epmesh_tensor addend;   // if set, the last term of each sum before rounding; it is like y, and may be y
} epmesh_result;

// Sends a batch and receives this rank's rows. A peer's failure is no error here: the combine reports it.
// A batch that is refused sends nothing, and the step's handle is 0: dispatch again, with no tokens if need be.
// If the wait is ended there is a handle, and epmesh_receive or epmesh_abandon goes on with it.
epmesh_status epmesh_dispatch(epmesh_handle group, const epmesh_batch *batch, const epmesh_wait *wait,
                              epmesh_step *step);

// Returns the outputs to their tokens, writes each token's weighted sum to y, and ends the step. After a peer's
// failure it still does, and returns EPMESH_PARTIAL. If it is refused the step is still open. It is resumable.
epmesh_status epmesh_combine(epmesh_handle step, const epmesh_result *result, const epmesh_wait *wait);

// The half of epmesh_dispatch that waits for nobody. It fills in the step as epmesh_step_buffers does.
epmesh_status epmesh_send_dispatch(epmesh_handle group, const epmesh_batch *batch, epmesh_step *step);

// The other half, which is resumable. `received` may be NULL. The calls of a step may have different streams,
// if the caller orders each after the last.
epmesh_status epmesh_receive(epmesh_handle step, epmesh_stream stream, const epmesh_wait *wait, epmesh_step *received);

// The half of epmesh_combine that waits for nobody. It reads only the result's stream and outputs.
// epmesh_combine then does the other half, and ignores the outputs.
epmesh_status epmesh_send_combine(epmesh_handle step, const epmesh_result *result);

// Gives where a step's tensors are or will be, each as large as any step could need. They must be neither read
// nor written until the rows have been received.
epmesh_status epmesh_step_buffers(epmesh_handle step, epmesh_step *buffers);

// Ends a step at any stage, without a result, and keeps the group in line. Unless the outputs have been sent,
// peers lose their slots on this rank. It is resumable.
epmesh_status epmesh_abandon(epmesh_handle step, epmesh_stream stream, const epmesh_wait *wait);

// Ends a step that was dispatched in a capture whose graph will never be launched. Peers never hear of it.
epmesh_status epmesh_discard(epmesh_handle step);

// ---- Routes: prefill, and backward passes ----
//
// A batch of up to 65,536 tokens goes through the group's buffers in chunks, to tensors of the caller's. Each of
// the three calls counts as a step, and reports a failed peer as a combine does. Ending the wait of one midway
// masks all peers.

// Says where one rank's tokens go. The first six fields are as in a batch.
typedef struct epmesh_routing {
  uint64_t size;
  epmesh_tensor experts;
  epmesh_tensor weights;  // may be left out; the routes keep them for the calls that are given none
  epmesh_tensor valid_tokens;
  epmesh_stream stream;
  uint64_t tag;
  epmesh_handle placement;

  // U8 [at least epmesh_routes_bytes], at a multiple of 16 bytes. It must stay as it is while the routes are used.
  epmesh_tensor memory;
  // If set, the most tokens that any rank has, the same on all. A GPU then does not wait for its stream, so the
  // call can be captured.
  int64_t most_tokens;
  int64_t slab_rows;  // batched layout: by default max_ranks times most_tokens, or else times max_tokens
} epmesh_routing;

// Routes are where one batch's slots went. Any number can be kept for any time, until their handles are closed.
// Later changes of placement or membership do not change them. The library fills this in.
typedef struct epmesh_routes {
  uint64_t size;
  epmesh_handle handle;
  int64_t rows;                   // that this rank gets, with padding, or -1 if only the GPU knows
  epmesh_tensor counts, offsets;  // as a step's; they lie in the routes' memory
} epmesh_routes;

epmesh_status epmesh_routes_bytes(epmesh_handle group, int64_t tokens, int64_t *bytes);

// Exchanges counts, and moves no rows. With EPMESH_PARTIAL there are still routes.
epmesh_status epmesh_route(epmesh_handle group, const epmesh_routing *routing, const epmesh_wait *wait,
                           epmesh_routes *routes);

// Gives the routes of a step whose batch had `keep`, once it has received its rows. They outlast it.
epmesh_status epmesh_step_routes(epmesh_handle step, epmesh_routes *routes);

// hidden, format and tag must be the same on all ranks. The tensors that receive are the caller's, and have the
// types of a step's. They share their [rows], which is at least the routes', or [local experts, slab rows].
// A rank that gets no rows may leave them out.
typedef struct epmesh_delivery {
  uint64_t size;
  epmesh_tensor tokens, scales;  // as in a batch
  epmesh_tensor weights;         // if set, in place of the routes' own
  epmesh_stream stream;
  uint64_t tag;
  int64_t hidden;        // by default the group's
  epmesh_format format;  // it may be wider than the group's

  epmesh_tensor input;
  // [rows, scales] if row-major. Otherwise as it lies in memory: [scales, rows rounded up to 4], or
  // [local experts, scales, slab rows rounded up to 4].
  epmesh_tensor input_scales;
  epmesh_tensor input_sources;  // may be left out, as may the next two
  epmesh_tensor input_experts;
  // PER_TOKEN: as a step's. Otherwise F32 [rows, 1]: the sum of the weights of the slots that a row serves.
  epmesh_tensor input_weights;
} epmesh_delivery;

// Sends rows along routes. With the gradient of y, it is the combine's backward pass. A rank that joined after
// the routes were made takes part with 0 for them.
epmesh_status epmesh_dispatch_along(epmesh_handle group, epmesh_handle routes, const epmesh_delivery *delivery,
                                    const epmesh_wait *wait);

// hidden, wire, tag and gradients must be the same on all ranks.
typedef struct epmesh_return {
  uint64_t size;
  epmesh_tensor outputs;    // row for row like the delivery's input
  epmesh_tensor y, addend;  // as in a result
  epmesh_tensor weights;    // if set, in place of the routes' own
  epmesh_stream stream;
  uint64_t tag;
  int64_t hidden;      // by default the group's
  int64_t wire;        // PLAIN or FP8; by default the group's combine_wire
  int64_t unweighted;  // a flag: each row counts once, as it always does with PER_TOKEN

  int64_t gradients;             // a flag: a number goes home with each slot
  epmesh_tensor row_gradients;   // shaped like the delivery's input_weights
  epmesh_tensor slot_gradients;  // F32 [tokens, top_k]; an empty or lost slot gets 0
} epmesh_return;

// Returns outputs along routes and sums them. Unweighted, it is the dispatch's backward pass.
epmesh_status epmesh_combine_along(epmesh_handle group, epmesh_handle routes, const epmesh_return *back,
                                   const epmesh_wait *wait);

// ---- Placements ----
//
// A placement is a table in a group's memory, and lasts as long as the group. Tokens are spread evenly over the
// replicas of an expert that are on active ranks. Ranks whose tables differ get EPMESH_MISMATCH in a step.

// Gives the placement of a layer of a group from epmesh_join. That of layer 0 is any group's own.
epmesh_status epmesh_group_placement(epmesh_handle group, int64_t layer, epmesh_handle *placement);

// Adds a placement. On a GPU it allocates, so call it before serving.
epmesh_status epmesh_placement_open(epmesh_handle group, const epmesh_table *table, epmesh_handle *placement);

// Replaces the table, between steps. A GPU first waits for the stream, and captured graphs follow the change.
epmesh_status epmesh_placement_set(epmesh_handle placement, const epmesh_table *table, epmesh_stream stream);

typedef struct epmesh_placement_info {
  uint64_t size;
  epmesh_table table;
  epmesh_list local;        // this rank's experts, in the order of a step's rows
  epmesh_list expert_rows;  // that each expert has received on this rank with this placement
  epmesh_list load;         // the same since the table was last set
} epmesh_placement_info;

epmesh_status epmesh_placement_describe(epmesh_handle placement, epmesh_placement_info **info);

// Places experts on ranks in consecutive blocks. Further replicas of an expert go to the ranks that follow.
epmesh_status epmesh_spread(int64_t experts, const epmesh_list *ranks, int64_t replicas, epmesh_table **table);

// It needs ranks, and one of current, experts and load.
typedef struct epmesh_plan_request {
  uint64_t size;
  epmesh_list ranks;     // that the table may use
  epmesh_table current;  // the table in use, if any, less the ranks that have restarted without their weights
  int64_t experts;
  epmesh_list load;   // the tokens of each expert on all ranks together; by default even
  epmesh_list hosts;  // a number for the host of each rank, indexed by rank; by default all share one

  int64_t min_replicas;       // of each expert: 1 by default
  int64_t spare;              // further replicas, for the busiest experts
  int64_t max_local_experts;  // by default no bound
  int64_t rebalance;          // a flag: experts may move to even out the load, and not only as ranks come and go
} epmesh_plan_request;

// Makes a table that keeps an expert's replicas on different hosts, and differs little from the current one.
// The same request gives the same table on every rank.
epmesh_status epmesh_plan(const epmesh_plan_request *request, epmesh_table **table);

// ---- Membership ----
//
// A rank that fails is masked: steps neither wait for it nor send to it. The calls that change or wait for the
// members go between steps; on a GPU, synchronise the streams first. Addresses and captured graphs stay valid.

// Gives the ranks that steps now wait for, in order and with this one. It does not wait for other calls.
epmesh_status epmesh_active(epmesh_handle group, epmesh_list **ranks);

// Writes 1 for each active rank and 0 for the others to an I32 [max_ranks], in the stream's order.
epmesh_status epmesh_write_active(epmesh_handle group, const epmesh_tensor *to, epmesh_stream stream);

// Masks ranks, here alone and at once. To drain a rank without failing its last step, pass a barrier first.
epmesh_status epmesh_mask(epmesh_handle group, const epmesh_list *ranks);

// Lets new, masked or restarted ranks take part. Each must name this rank in the same call, or be opening the
// group. With EPMESH_PARTIAL the others are still activated. Ending the wait fails only this call, on both sides.
epmesh_status epmesh_activate(epmesh_handle group, const epmesh_list *ranks, const epmesh_wait *wait);

// Returns when every active rank has called it. Ranks that fail meanwhile are masked. It is resumable.
epmesh_status epmesh_barrier(epmesh_handle group, const epmesh_wait *wait);

typedef struct epmesh_gathered {
  uint64_t size;
  epmesh_list ranks;           // in order, with this one
  const epmesh_bytes *values;  // one for each of them
} epmesh_gathered;

// A barrier that gives every rank the value of each, of up to 1 MiB. With EPMESH_PARTIAL there is still a block,
// without the ranks that failed. It is resumable, with the same value.
epmesh_status epmesh_all_gather(epmesh_handle group, const epmesh_bytes *value, const epmesh_wait *wait,
                                epmesh_gathered **gathered);

typedef struct epmesh_agreement {
  uint64_t size;
  epmesh_list ranks;    // that are left, and are now exactly the active ranks of each of them
  int64_t failed_step;  // the earliest that any of them saw fail, counting from 1, or 0 for none
  int64_t repeat;       // how many of this rank's latest steps are that one or later
} epmesh_agreement;

// Settles with the other survivors who is left, and which steps to repeat. Call it after any EPMESH_PARTIAL.
// With EPMESH_DROPPED or EPMESH_NO_QUORUM there is still a block. If the wait is ended, the others go on without
// this rank, which can come back through epmesh_activate.
epmesh_status epmesh_agree(epmesh_handle group, const epmesh_wait *wait, epmesh_agreement **agreement);

// ---- Transfers ----
//
// An endpoint moves bulk data, such as weights and KV cache, in the background. A buffer belongs to its request
// until that is done. Copies of GPU memory are not ordered with streams: finish the work on a buffer first.

// Host memory that lies in a region from epmesh_region_alloc is reached directly. All other memory passes through
// the endpoint's staging pool.
typedef struct epmesh_buffer {
  void *data;
  int64_t bytes;
  epmesh_handle device;  // one of the endpoint's, or 0 for host memory
} epmesh_buffer;

typedef struct epmesh_endpoint_config {
  uint64_t size;
  const epmesh_handle *devices;  // the GPUs whose memory this rank sends or receives
  int64_t device_count;
  int64_t staging_bytes;  // at least 4 MiB, and 32 MiB by default
} epmesh_endpoint_config;

// A mesh has one endpoint in its life. With devices, opening and closing it wait for their running kernels.
epmesh_status epmesh_endpoint_open(epmesh_handle mesh, const epmesh_endpoint_config *config, epmesh_handle *endpoint);

// Names a region to other ranks. It can travel by any means.
typedef struct epmesh_descriptor {
  uint8_t bytes[32];
} epmesh_descriptor;

// A region is memory that peers may read and write once they have its descriptor. The library fills this in.
typedef struct epmesh_region {
  uint64_t size;
  epmesh_handle handle;
  epmesh_buffer buffer;
  epmesh_descriptor descriptor;
} epmesh_region;

// Makes a region of zeroed host memory, which is freed when the region is closed.
epmesh_status epmesh_region_alloc(epmesh_handle endpoint, int64_t bytes, epmesh_region *region);

// Makes a region of the caller's memory, which must stay valid until the region is closed.
epmesh_status epmesh_region_register(epmesh_handle endpoint, const epmesh_buffer *buffer, epmesh_region *region);

// The nth send to a rank with a tag matches that rank's nth receive from here with that tag. Nothing is buffered,
// so a send is done only when it has been received. A shorter message fills the start of the buffer.
epmesh_status epmesh_isend(epmesh_handle endpoint, int64_t rank, uint64_t tag, const epmesh_buffer *message,
                           epmesh_handle *request);
epmesh_status epmesh_irecv(epmesh_handle endpoint, int64_t rank, uint64_t tag, const epmesh_buffer *buffer,
                           epmesh_handle *request);

// A run of bytes on this rank, and one of the same length in a peer's region.
typedef struct epmesh_block {
  epmesh_buffer local;
  const epmesh_descriptor *remote;
  int64_t offset;  // in that region
} epmesh_block;

typedef struct epmesh_transfer {
  uint64_t size;
  int64_t rank;                // that owns the regions; it may be this one
  const epmesh_block *blocks;  // up to 262,144, which move in no particular order
  int64_t block_count;
  epmesh_bytes notification;  // unless its data is NULL, up to 64 KiB that the rank gets once all have moved
} epmesh_transfer;

epmesh_status epmesh_write(epmesh_handle endpoint, const epmesh_transfer *transfer, epmesh_handle *request);
epmesh_status epmesh_read(epmesh_handle endpoint, const epmesh_transfer *transfer, epmesh_handle *request);

// Returns how a request ended, which may be that it was refused, and gives the bytes that it moved. `bytes` may be
// NULL. It is resumable. Close every request: if it is not done, that cancels it and waits until it is.
epmesh_status epmesh_request_wait(epmesh_handle request, const epmesh_wait *wait, int64_t *bytes);

// Gives whether a request is done, with or without an error.
epmesh_status epmesh_request_done(epmesh_handle request, int64_t *done);

// Asks for a request to end early. It then ends with EPMESH_CANCELED, unless it was too late.
epmesh_status epmesh_request_cancel(epmesh_handle request);

typedef struct epmesh_notification {
  uint64_t size;
  int64_t rank;
  epmesh_bytes message;
} epmesh_notification;

// Gives the oldest notification from a rank, or from any with -1. It is resumable.
epmesh_status epmesh_await_notification(epmesh_handle endpoint, int64_t rank, const epmesh_wait *wait,
                                        epmesh_notification **notification);

// Describes a broadcast, and must be the same on all of its ranks.
typedef struct epmesh_ring {
  uint64_t size;
  epmesh_list ranks;     // in the order in which buckets pass; the first has the tensors
  int64_t bucket_bytes;  // of each rank's two buckets: at least 4 KiB, and 16 MiB by default
  uint64_t tag;
} epmesh_ring;

typedef struct epmesh_named_tensor {
  const char *name;
  const char *dtype;  // as in a safetensors file: "BF16", "F32", "F8_E4M3"
  epmesh_list shape;
  epmesh_buffer buffer;
} epmesh_named_tensor;

// Sends tensors from the ring's first rank, and returns when all others have taken everything. A failure or an
// ended wait on one rank fails the call on all that are still in it.
epmesh_status epmesh_broadcast(epmesh_handle endpoint, const epmesh_ring *ring, const epmesh_named_tensor *tensors,
                               int64_t count, const epmesh_wait *wait);

// A tensor as it arrives, or a part of one that a bucket's end has cut. It lasts until the callback returns.
typedef struct epmesh_piece {
  uint64_t size;
  const char *name, *dtype;
  epmesh_list shape;
  int64_t tensor_bytes;  // of the whole tensor
  int64_t offset;        // of the data in the tensor
  epmesh_bytes data;
} epmesh_piece;

// Takes part in a broadcast. `take` gets each piece in order, on the calling thread.
// It may read the data itself, or set *tensor to a buffer for the whole tensor, which the piece is then copied into.
epmesh_status epmesh_receive_broadcast(epmesh_handle endpoint, const epmesh_ring *ring,
                                       int (*take)(void *user, const epmesh_piece *piece, epmesh_buffer *tensor),
                                       void *user, const epmesh_wait *wait);

// ---- A group that looks after itself ----
//
// It survives failures, admits ranks and rebalances. The caller takes steps in rounds, such as the layers of one
// token, and calls epmesh_sync after each, in place of masking, activating, agreeing and setting placements.

typedef struct epmesh_join_config {
  uint64_t size;
  // It needs max_local_experts. Its members must all be ready for the group to start when nobody serves yet,
  // and need not include this rank.
  const epmesh_group_config *group;
  int64_t layers;               // the number of placements: 1 by default
  int64_t min_replicas, spare;  // as in a plan; these three must be the same on every rank
  const char *host;             // keeps an expert's replicas apart; by default the machine's name
  epmesh_stream stream;         // for setting placements
  epmesh_handle endpoint;       // carries weights between ranks; without one, every replica is loaded

  // The callbacks run on the thread that called epmesh_join or epmesh_sync, and may take as long as they need.
  //
  // load makes room for an expert's weights and reads them, when no peer can send them.
  int (*load)(void *user, int64_t layer, int64_t expert);
  // keep gives the experts that this rank holds from now on, in the order of a step's rows. Forget all others.
  int (*keep)(void *user, int64_t layer, const epmesh_list *experts);
  // weights goes with an endpoint. It gives an expert's memory, to be sent or filled, and makes room if there is
  // none. The number and sizes are the same on all ranks. The array need last only until the next callback.
  int (*weights)(void *user, int64_t layer, int64_t expert, const epmesh_buffer **buffers, int64_t *count);
  void *user;
} epmesh_join_config;

// Says how a rank goes on.
typedef struct epmesh_sync_result {
  uint64_t size;
  int64_t round;      // the number of the one to take next, from 0
  int64_t committed;  // a flag: the round stood; otherwise discard its results and, unless joined, take it again
  int64_t joined;     // a flag: this rank is new, or was dropped and is back; go on from round and value
  epmesh_bytes value;
  int64_t left;       // a flag: this rank has left as it asked to, and has only to close its group
  int64_t moved;      // how many replicas ranks hold now and did not before
  epmesh_table lost;  // if the tables were planned again, the experts of each layer that no rank held any more
} epmesh_sync_result;

// Makes this rank a member of the group that serves on a mesh, or starts that group. It is the same call for a
// first start, a new rank and a restart, and the mesh need only have this rank as its members. It returns once
// this rank has been admitted and has its weights. If the wait is ended there is no group.
epmesh_status epmesh_join(epmesh_handle mesh, const epmesh_join_config *config, const epmesh_wait *wait,
                          epmesh_handle *group, epmesh_sync_result **result);

// What this rank wants if the round stands.
typedef struct epmesh_sync_request {
  uint64_t size;
  epmesh_bytes value;  // its state after the round, of up to 64 KiB, for ranks that join
  int64_t rebalance;   // a flag: experts move to even out the load; it is enough that one rank asks
  int64_t leave;       // a flag: it hands over its experts and leaves; a job ends with all ranks leaving
} epmesh_sync_request;

// Ends a round. All ranks call it after the same step, or as soon as a call has returned EPMESH_PARTIAL and the
// other steps in flight are combined. The group remembers such failures itself. If nothing has happened it costs
// a barrier.
//
// If the call is refused, nothing has changed. After any other error, an ended wait included, the group takes no
// more steps, and the others go on without this rank.
epmesh_status epmesh_sync(epmesh_handle group, const epmesh_sync_request *request, const epmesh_wait *wait,
                          epmesh_sync_result **result);

// Gives the ranks that are ready to join in the next epmesh_sync, in order.
epmesh_status epmesh_waiting(epmesh_handle group, epmesh_list **ranks);

#ifdef __cplusplus
}
#endif

#endif
