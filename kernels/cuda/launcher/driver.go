package launcher

/*
#cgo LDFLAGS: -ldl
#include <stdlib.h>
#include "calls.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/epmesh/epmesh/internal/device"
)

const libraryName = "libcuda.so.1"

// The errors of [Load] wrap one of these when the machine has nothing to run on.
var (
	ErrNoDriver = errors.New("no CUDA driver")
	ErrNoDevice = errors.New("no CUDA device")
)

// Driver is a loaded and initialised CUDA driver. It stays loaded until the process ends.
type Driver struct {
	api            *C.ep_api
	version, count int
}

var (
	installed = sync.OnceValues(func() (*Driver, error) {
		path := C.CString(libraryName)
		defer C.free(unsafe.Pointer(path))
		return load(path, libraryName)
	})
	linked = sync.OnceValues(func() (*Driver, error) { return load(nil, "this program") })
)

// Load returns the machine's CUDA driver. It fails, in one line, if there is no driver or no device.
func Load(device.Key) (*Driver, error) {
	if d := substitute.Load(); d != nil {
		return d, nil
	}
	return installed()
}

var substitute atomic.Pointer[Driver]

// Substitute makes Load return d from now on.
func Substitute(d *Driver) { substitute.Store(d) }

// LoadLinked returns a driver whose entry points this program itself exports.
func LoadLinked(device.Key) (*Driver, error) { return linked() }

func load(path *C.char, name string) (*Driver, error) {
	library := C.ep_load(path)
	if library.api == nil {
		reason := C.GoString(&library.reason[0])
		switch {
		case library.missing != nil:
			return nil, fmt.Errorf("%w: %s lacks %s: a driver for CUDA 12.0 or later is needed",
				ErrNoDriver, name, C.GoString(library.missing))
		case strings.HasPrefix(reason, name+": cannot open"):
			return nil, fmt.Errorf("%w: %s was not found", ErrNoDriver, name)
		}
		return nil, fmt.Errorf("%w: %s", ErrNoDriver, reason)
	}
	d := &Driver{api: library.api}
	found := C.ep_init(d.api)
	switch code := found.status.code; {
	case code == C.EP_CUDA_ERROR_STUB_LIBRARY:
		return nil, fmt.Errorf("%w: %s is the toolkit's link-time stub", ErrNoDriver, name)
	case code == C.EP_CUDA_ERROR_NO_DEVICE, code == 0 && found.count == 0:
		return nil, fmt.Errorf("%w: the driver sees no GPU (check CUDA_VISIBLE_DEVICES)", ErrNoDevice)
	case code != 0:
		return nil, d.check(found.status)
	}
	d.version, d.count = int(found.version), int(found.count)
	return d, nil
}

// Count returns the number of devices that this process sees.
func (d *Driver) Count() int { return d.count }

// Version returns the newest CUDA version that the driver supports, as 1000*major + 10*minor.
func (d *Driver) Version() int { return d.version }

// Current returns the calling thread's current context, or 0. The answer means something only to a
// goroutine that is locked to its thread.
func (d *Driver) Current() (uintptr, error) {
	r := C.ep_current(d.api)
	return uintptr(r.value), d.check(r.status)
}

// SetCurrent replaces the calling thread's current context with a [Context.Handle], or with 0 for none. It is
// for other C code that expects a current context; the goroutine must be locked to its thread.
func (d *Driver) SetCurrent(context uintptr) error {
	return d.check(C.ep_set_current(d.api, C.uintptr_t(context)))
}

// Error is a driver call that failed.
type Error struct {
	Call string // without its version suffix: cuMemAlloc
	Code int    // the CUresult
	Name string // CUDA_ERROR_OUT_OF_MEMORY
	Text string // the driver's description; may be empty
}

func (e *Error) Error() string {
	if e.Text == "" {
		return e.Call + ": " + e.Name
	}
	return e.Call + ": " + e.Name + " (" + e.Text + ")"
}

// These match, with [errors.Is], the failures that callers tell apart.
var (
	// ErrAlreadyRegistered is from [Context.HostRegister] on pinned memory.
	ErrAlreadyRegistered = errors.New("host memory is already registered")
	// ErrOutOfReach is from an import of memory on a GPU that this process cannot see, or this GPU cannot reach.
	ErrOutOfReach = errors.New("the GPU is out of reach")
	// ErrNotPermitted is from [Context.ImportFabric] without the exporter's IMEX channel.
	ErrNotPermitted = errors.New("not permitted")
)

// Is reports whether the driver's code is one that target stands for.
func (e *Error) Is(target error) bool {
	switch e.Code {
	case C.EP_CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED:
		return target == ErrAlreadyRegistered
	case C.EP_CUDA_ERROR_INVALID_DEVICE, C.EP_CUDA_ERROR_PEER_ACCESS_UNSUPPORTED:
		return target == ErrOutOfReach
	case C.EP_CUDA_ERROR_NOT_PERMITTED:
		return target == ErrNotPermitted
	}
	return false
}

func (d *Driver) check(status C.ep_status) error {
	if status.code == 0 {
		return nil
	}
	e := &Error{
		Call: strings.TrimSuffix(C.GoString(status.call), "_v2"),
		Code: int(status.code),
		Name: C.GoString(C.ep_error_name(d.api, status.code)),
		Text: C.GoString(C.ep_error_text(d.api, status.code)),
	}
	if e.Name == "" {
		e.Name = fmt.Sprintf("CUDA error %d", e.Code)
	}
	return e
}
