// The table of driver entry points, and the macros that call through it.
#ifndef EPMESH_LAUNCHER_SCOPE_H
#define EPMESH_LAUNCHER_SCOPE_H

#include "calls.h"

#define EP_DECLARE_CALL(name, parameters) cu_enum(*name) parameters;
struct ep_api {
  EP_REQUIRED_CALLS(EP_DECLARE_CALL)
  EP_OPTIONAL_CALLS(EP_DECLARE_CALL)
};

static inline int ep_note(ep_status* status, const char* call, unsigned code) {
  if (code != 0 && status->code == 0) *status = (ep_status){code, call};
  return code == 0;
}

// Makes a driver call, keeps the first failure in status, and is true on success.
#define CALL(api, status, name, ...) ep_note(&(status), #name, (api)->name(__VA_ARGS__))

// Runs the statements with the scope's context current, then puts the thread back as it was.
#define WITHIN(scope, status, ...)                                                                  \
  do {                                                                                              \
    cu_context popped_;                                                                             \
    cu_enum mode_ = EP_CU_STREAM_CAPTURE_MODE_RELAXED;                                              \
    if (!CALL((scope).api, status, cuCtxPushCurrent_v2, (cu_context)(scope).context)) break;        \
    if (!(scope).relaxed || CALL((scope).api, status, cuThreadExchangeStreamCaptureMode, &mode_)) { \
      __VA_ARGS__;                                                                                  \
      if ((scope).relaxed) CALL((scope).api, status, cuThreadExchangeStreamCaptureMode, &mode_);    \
    }                                                                                               \
    CALL((scope).api, status, cuCtxPopCurrent_v2, &popped_);                                        \
  } while (0)

// One driver call within the scope.
#define SCOPED(scope, status, name, ...) WITHIN(scope, status, CALL((scope).api, status, name, __VA_ARGS__))

// The body of a function that is one scoped driver call with no result.
#define FORWARD(scope, name, ...)            \
  ep_status status_ = {0};                   \
  SCOPED(scope, status_, name, __VA_ARGS__); \
  return status_

#endif
