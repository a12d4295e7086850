// A block is a chain of allocations, of which the caller sees the first.
#include <stdlib.h>

#include "front.h"

typedef struct part {
  struct part *next;
  max_align_t data[];
} part;

static part *part_of(void *block) { return (part *)((char *)block - offsetof(part, data)); }

void *epc_extend(void *block, size_t bytes) {
  part *added = calloc(1, sizeof(part) + bytes);
  if (added == NULL) return NULL;
  if (block != NULL) {
    added->next = part_of(block)->next;
    part_of(block)->next = added;
  }
  return added->data;
}

void epmesh_free(void *block) {
  for (part *p = block != NULL ? part_of(block) : NULL, *next; p != NULL; p = next) {
    next = p->next;
    free(p);
  }
}
