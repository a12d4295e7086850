// Package nvtx marks ranges of time for a profiler such as Nsight Systems. It speaks NVTX v3's injection protocol
// itself, so building it needs no CUDA toolkit.
//
// A profiler attaches by naming its library in NVTX_INJECTION64_PATH, which the first [Push] loads. If the variable
// is unset, or the library fails to load or to initialise, there is no profiler, and each call only tests a flag.
// No call allocates after the first.
package nvtx

/*
#cgo LDFLAGS: -ldl
#cgo noescape ep_nvtx_push
#cgo nocallback ep_nvtx_push
#include <stdlib.h>
#include "inject.h"
*/
import "C"

import (
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"
)

// The values of profiler.
const (
	unknown = iota
	absent
	attached
)

var (
	profiler atomic.Int32
	loading  sync.Once
)

// Push opens a range inside those that the goroutine has open, and the same goroutine must close it with [Pop].
// A profiler keeps a stack of ranges for each thread, so under one the goroutine stays on its thread until then.
// It is given the first 255 bytes of name.
func Push(name string) {
	if profiler.Load() != absent {
		push(name)
	}
}

// Pop closes the goroutine's innermost range.
func Pop() {
	if profiler.Load() == attached {
		pop()
	}
}

func push(name string) {
	loading.Do(load)
	if profiler.Load() == attached {
		runtime.LockOSThread()
		C.ep_nvtx_push((*C.char)(unsafe.Pointer(unsafe.StringData(name))), C.size_t(len(name)))
	}
}

func pop() {
	C.ep_nvtx_pop()
	runtime.UnlockOSThread()
}

func load() {
	if path := os.Getenv("NVTX_INJECTION64_PATH"); path != "" && attach(path) {
		profiler.Store(attached)
		return
	}
	profiler.Store(absent)
}

func attach(path string) bool {
	text := C.CString(path)
	defer C.free(unsafe.Pointer(text))
	return bool(C.ep_nvtx_attach(text))
}
