// Messages, blocks and broadcasts.
#include "harness.h"

static epmesh_handle open_endpoint(epmesh_handle mesh) {
  epmesh_handle endpoint;
  OK(epmesh_endpoint_open(mesh, &(epmesh_endpoint_config)EPMESH_INIT(epmesh_endpoint_config), &endpoint));
  return endpoint;
}

static int64_t finish(epmesh_handle request) {
  int64_t bytes;
  OK(epmesh_request_wait(request, NULL, &bytes));
  OK(epmesh_close(request));
  return bytes;
}

static void trade_blocks(int rank, epmesh_handle mesh) {
  const epmesh_handle endpoint = open_endpoint(mesh);
  char own[16] = "rank zero";
  epmesh_region region = EPMESH_INIT(epmesh_region);
  OK(rank ? epmesh_region_alloc(endpoint, 16, &region)
          : epmesh_region_register(endpoint, &(epmesh_buffer){own, sizeof own, 0}, &region));
  if (rank) strcpy(region.buffer.data, "rank one");

  epmesh_descriptor theirs[2];
  epmesh_handle sent, received;
  OK(epmesh_isend(endpoint, 1 - rank, 7, &(epmesh_buffer){&region.descriptor, sizeof *theirs, 0}, &sent));
  OK(epmesh_irecv(endpoint, 1 - rank, 7, &(epmesh_buffer){theirs, sizeof theirs, 0}, &received));
  REQUIRE(finish(sent) == sizeof *theirs && finish(received) == sizeof *theirs);

  char word[4];
  epmesh_block block = {{word, sizeof word, 0}, theirs, 5};
  epmesh_transfer transfer = EPMESH_INIT(epmesh_transfer);
  transfer.rank = 1 - rank, transfer.blocks = &block, transfer.block_count = 1;
  OK(epmesh_read(endpoint, &transfer, &received));
  REQUIRE(finish(received) == 4 && memcmp(word, rank ? "zero" : "one", 4) == 0);
  block.offset = 12, transfer.notification = (epmesh_bytes){"done", rank ? 4 : 0};
  OK(epmesh_write(endpoint, &transfer, &sent));
  epmesh_notification *heard;
  OK(epmesh_await_notification(endpoint, -1, NULL, &heard));
  REQUIRE(heard->rank == 1 - rank && heard->message.count == (rank ? 0 : 4));
  REQUIRE(finish(sent) == 4 && memcmp((char *)region.buffer.data + 12, rank ? "one" : "zero", 4) == 0);
  epmesh_free(heard);

  block.offset = 13;
  OK(epmesh_write(endpoint, &transfer, &sent));
  FAILS(epmesh_request_wait(sent, NULL, NULL), EPMESH_BAD_INPUT, "offset 13");
  int64_t done;
  const epmesh_wait brief = {.size = sizeof brief, .timeout_ns = 1000000};
  OK(epmesh_irecv(endpoint, 1 - rank, 8, &block.local, &received));
  FAILS(epmesh_request_wait(received, &brief, NULL), EPMESH_EXPIRED, "");
  OK(epmesh_request_done(received, &done));
  OK(epmesh_request_cancel(received));
  FAILS(epmesh_request_wait(received, NULL, NULL), EPMESH_CANCELED, "");
  REQUIRE(!done);
  meet();
}

CASE(ranks_pass_messages_and_blocks) { run_ranks(over(EPMESH_TRANSPORT_SHM), trade_blocks); }

enum { ELEMENTS = 3000 };

static int take(void *user, const epmesh_piece *piece, epmesh_buffer *tensor) {
  REQUIRE(strcmp(piece->name, "w") == 0 && strcmp(piece->dtype, "I32") == 0);
  REQUIRE(same_list(piece->shape, LIST(3, 1000)) && *(int32_t *)piece->data.data == piece->offset / 4);
  *tensor = (epmesh_buffer){user, piece->tensor_bytes, 0};
  return user == NULL;
}

static void broadcast(int rank, epmesh_handle mesh) {
  const epmesh_handle endpoint = open_endpoint(mesh);
  int32_t values[ELEMENTS];
  for (int i = 0; i < ELEMENTS; i++) values[i] = rank ? -1 : i;
  const epmesh_ring ring = {.size = sizeof ring, .ranks = LIST(0, 1), .bucket_bytes = 4096};
  const epmesh_named_tensor tensor = {"w", "I32", LIST(3, 1000), {values, sizeof values, 0}};
  if (rank == 0) {
    OK(epmesh_broadcast(endpoint, &ring, &tensor, 1, NULL));
    FAILS(epmesh_broadcast(endpoint, &ring, &tensor, 1, NULL), EPMESH_CANCELED, "rank 1");
    return;
  }
  OK(epmesh_receive_broadcast(endpoint, &ring, take, values, NULL));
  for (int i = 0; i < ELEMENTS; i++) REQUIRE(values[i] == i);
  FAILS(epmesh_receive_broadcast(endpoint, &ring, take, NULL, NULL), EPMESH_CALLBACK, "take");
}

CASE(a_broadcast_arrives_in_pieces) { run_ranks(over(EPMESH_TRANSPORT_INPROC), broadcast); }
