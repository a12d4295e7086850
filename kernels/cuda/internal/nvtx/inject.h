#pragma once
#include <stdbool.h>
#include <stddef.h>

// Loads and initialises the injection library at path, and says whether that worked. Call it once.
bool ep_nvtx_attach(const char* path);

// Open and close a range on the calling thread. The name need not end in a zero byte.
void ep_nvtx_push(const char* name, size_t length);
void ep_nvtx_pop(void);
