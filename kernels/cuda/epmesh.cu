// The one translation unit of the fatbin.
#include <stddef.h>

#include "active.cu"
#include "along.cu"
#include "combine_receive.cu"
#include "combine_send.cu"
#include "dispatch_receive.cu"
#include "dispatch_send.cu"
#include "probe.cu"
