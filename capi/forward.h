// For the public functions.
#include "front.h"

// Go's threads do not exist in a child of fork, so a call into Go would hang there.
#define FORWARD(call) (epc_forked ? epc_refuse_fork() : (call))

// Go cannot declare a pointer to const.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wincompatible-pointer-types-discards-qualifiers"
#else
#pragma GCC diagnostic ignored "-Wdiscarded-qualifiers"
#endif
