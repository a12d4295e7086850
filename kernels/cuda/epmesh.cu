// The one translation unit of the fatbin.
#include <stddef.h>

#include "combine_receive.cu"
#include "combine_send.cu"
#include "dispatch_receive.cu"
#include "dispatch_send.cu"
