package ucx

// #include "binding.h"
import "C"

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
)

// UCX has one log for the process, which goes to standard output unless it is caught. What is ours in it is
// passed to the logger of the mesh that opened last.
var logger atomic.Pointer[slog.Logger]

var catchLog = sync.OnceFunc(func() {
	if os.Getenv("UCX_LOG_FILE") == "" {
		C.epm_catch_log()
	}
})

// ourCalls claims what UCX logs during this goroutine's calls, until the function returned is called.
func ourCalls() (end func()) {
	runtime.LockOSThread()
	C.epm_begin_calls()
	return func() {
		C.epm_end_calls()
		runtime.UnlockOSThread()
	}
}

// loggedError is statusError with the cause that UCX has logged, if any. It needs ourCalls.
func loggedError(status C.ucs_status_t) error {
	err := statusError(status)
	if complaint := C.GoString(C.epm_complaint()); err != nil && complaint != "" {
		return fmt.Errorf("%w: %s", err, complaint)
	}
	return err
}

// expected are complaints about our own settings, which are spelled for more than one version and
// leave out transports that a build may not have.
var expected = []string{"invalid configuration", "cuda_ipc", "gdr_copy", "'cma'"}

//export epmeshUCXLog
func epmeshUCXLog(serious C.int, text *C.char) {
	to := logger.Load()
	if to == nil {
		return
	}
	message, level := C.GoString(text), slog.LevelInfo
	if serious != 0 {
		level = slog.LevelWarn
	}
	for _, words := range expected {
		if strings.Contains(message, words) {
			level = slog.LevelDebug
		}
	}
	to.Log(context.Background(), level, "UCX: "+message)
}
