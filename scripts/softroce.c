// A library that the guest of scripts/softroce preloads. A NIC says once that a failed queue pair has reached
// its last receive. Linux's software NIC says so whenever it looks at the pair, and UCX then destroys the
// pair twice.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>

enum { kRemembered = 4096 };

// UCX reads events on one thread only.
static int is_repeated(const struct ibv_qp *pair) {
  static struct {
    const struct ibv_context *device;
    uint32_t number;
  } seen[kRemembered];
  static unsigned next;
  for (int i = 0; i < kRemembered; i++) {
    if (seen[i].device == pair->context && seen[i].number == pair->qp_num) return 1;
  }
  seen[next].device = pair->context;
  seen[next].number = pair->qp_num;
  next = (next + 1) % kRemembered;
  return 0;
}

int ibv_get_async_event(struct ibv_context *device, struct ibv_async_event *event) {
  void *verbs = dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD);
  __typeof__(ibv_get_async_event) *get = dlsym(verbs, "ibv_get_async_event");
  __typeof__(ibv_ack_async_event) *acknowledge = dlsym(verbs, "ibv_ack_async_event");
  const int failed = get(device, event);
  if (failed || event->event_type != IBV_EVENT_QP_LAST_WQE_REACHED || !is_repeated(event->element.qp))
    return failed;
  acknowledge(event);
  errno = EAGAIN;
  return -1;
}
