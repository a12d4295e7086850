// Closing a TCP endpoint is safe only while its socket takes bytes. UCX says goodbye with a send that spins
// until there is room, which holds the worker for as long as the peer is stopped or cut off, and UCX 1.13
// may later crash on a message that was half sent. So such a socket is broken first, and UCX closes the
// endpoint as it would a killed peer's.
//
// UCX does not tell an endpoint's socket. So its transport library's imports of three sending routines are
// pointed here, which works in whatever order the libraries were loaded, and leaves any other copy of UCX
// alone. A call from another user of this copy is passed on as it is.
#define _GNU_SOURCE
#include <link.h>
#include <poll.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <ucs/sys/sock.h>
#include <uct/api/uct.h>
#include <unistd.h>

#include "binding.h"

static __thread epm_channel *posting;
static __thread int connecting;  // in a call of ours in which UCX may greet a peer

static __typeof__(ucs_socket_send) *real_greet;
static __typeof__(ucs_socket_send_nb) *real_send;
static __typeof__(ucs_socket_sendv_nb) *real_sendv;

// UCX greets a peer with this, and 1.13 aborts if that fails while it makes an endpoint. So a broken socket
// is left for the next receive to find, as if the peer had died a moment later.
static ucs_status_t greet(int fd, const void *data, size_t length) {
  const ucs_status_t status = real_greet(fd, data, length);
  if (status == UCS_OK || !(connecting || posting)) return status;
  shutdown(fd, SHUT_RDWR);
  return UCS_OK;
}

static ucs_status_t send_one(int fd, const void *data, size_t *length) {
  if (posting) posting->socket = fd;
  return real_send(fd, data, length);
}

static ucs_status_t send_many(int fd, struct iovec *iov, size_t count, size_t *length) {
  if (posting) posting->socket = fd;
  return real_sendv(fd, iov, count, length);
}

// A loaded library, found by an address in it.
typedef struct {
  uintptr_t inside;
  uintptr_t base, start, end;
  uintptr_t sealed_start, sealed_end;  // the pages that were made read-only after relocation
  const ElfW(Dyn) * dynamic;
} library;

static uintptr_t page_of(uintptr_t address) { return address & -(uintptr_t)sysconf(_SC_PAGESIZE); }

static int find_library(struct dl_phdr_info *info, size_t size, void *wanted) {
  library found = {.inside = ((library *)wanted)->inside, .base = info->dlpi_addr, .start = UINTPTR_MAX};
  for (const ElfW(Phdr) *p = info->dlpi_phdr; p < info->dlpi_phdr + info->dlpi_phnum; p++) {
    const uintptr_t start = found.base + p->p_vaddr, end = start + p->p_memsz;
    if (p->p_type == PT_LOAD && start < found.start) found.start = start;
    if (p->p_type == PT_LOAD && end > found.end) found.end = end;
    if (p->p_type == PT_DYNAMIC) found.dynamic = (const ElfW(Dyn) *)start;
    if (p->p_type == PT_GNU_RELRO) found.sealed_start = page_of(start), found.sealed_end = page_of(end);
  }
  if (found.inside < found.start || found.inside >= found.end || found.dynamic == NULL) return 0;
  *(library *)wanted = found;
  return 1;
}

static uintptr_t dynamic_value(const library *l, long tag) {
  for (const ElfW(Dyn) *d = l->dynamic; d->d_tag != DT_NULL; d++) {
    if (d->d_tag == tag) return d->d_un.d_val;
  }
  return 0;
}

// Some dynamic linkers have added the base already.
static const void *dynamic_table(const library *l, long tag) {
  const uintptr_t value = dynamic_value(l, tag);
  return (const void *)(value < l->base ? l->base + value : value);
}

// A private copy of UCX has a prefix on its symbols.
static int is_named(const char *symbol, const char *name) {
  return strlen(symbol) >= strlen(name) && strcmp(symbol + strlen(symbol) - strlen(name), name) == 0;
}

// Returns where a library keeps the address of a routine that it imports, or NULL.
static uintptr_t *find_import(const library *l, const char *name) {
  const ElfW(Sym) *symbols = dynamic_table(l, DT_SYMTAB);
  const char *names = dynamic_table(l, DT_STRTAB);
  const long tables[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
  for (int t = 0; t < 2; t++) {
    const ElfW(Rela) *relocations = dynamic_table(l, tables[t][0]);
    for (size_t i = 0; i < dynamic_value(l, tables[t][1]) / sizeof *relocations; i++) {
      if (is_named(names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name, name))
        return (uintptr_t *)(l->base + relocations[i].r_offset);
    }
  }
  return NULL;
}

// Points an import at ours, and sets *real to what that must call. It returns whether it could.
static int redirect(const library *l, const char *name, void *ours, void *linked, void *real) {
  uintptr_t *const import = find_import(l, name);
  if (import == NULL) return 0;
  const uintptr_t before = __atomic_load_n(import, __ATOMIC_ACQUIRE);
  const int unbound = before >= l->start && before < l->end;  // calling that would bind it, and undo this
  const uintptr_t next = unbound ? (uintptr_t)linked : before;
  memcpy(real, &next, sizeof next);

  const uintptr_t page = page_of((uintptr_t)import);
  const int sealed = page >= l->sealed_start && page < l->sealed_end;
  if (sealed && mprotect((void *)page, 1, PROT_READ | PROT_WRITE) != 0) return 0;
  __atomic_store_n(import, (uintptr_t)ours, __ATOMIC_RELEASE);
  if (sealed) mprotect((void *)page, 1, PROT_READ);
  return 1;
}

int epm_watch_sockets(void) {
  library transports = {.inside = (uintptr_t)uct_query_components};
  return dl_iterate_phdr(find_library, &transports) &&
         redirect(&transports, "ucs_socket_send", greet, ucs_socket_send, &real_greet) &&
         redirect(&transports, "ucs_socket_send_nb", send_one, ucs_socket_send_nb, &real_send) &&
         redirect(&transports, "ucs_socket_sendv_nb", send_many, ucs_socket_sendv_nb, &real_sendv);
}

ucs_status_t epm_create_endpoint(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep) {
  connecting++;
  const ucs_status_t status = ucp_ep_create(worker, params, ep);
  connecting--;
  return status;
}

unsigned epm_progress(ucp_worker_h worker) {
  connecting++;
  const unsigned events = ucp_worker_progress(worker);
  connecting--;
  return events;
}

void epm_note_socket(epm_channel *channel) { posting = channel; }

int epm_break_if_stuck(epm_channel *channel) {
  if (channel->socket < 0 || channel->failure != UCS_OK) return 0;  // after a failure, UCX has closed it
  const int half_sent = channel->request && ucp_request_check_status(channel->request) == UCS_INPROGRESS;
  const int full = poll(&(struct pollfd){.fd = channel->socket, .events = POLLOUT}, 1, 0) == 0;
  return (half_sent || full) && shutdown(channel->socket, SHUT_RDWR) == 0;
}
