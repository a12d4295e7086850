package launcher

// #include <stdlib.h>
// #include "calls.h"
import "C"

import (
	"errors"
	"fmt"
	"math"
	"unsafe"
)

// Module is a set of kernels loaded into a context.
type Module struct {
	context *Context
	handle  C.uintptr_t
	image   unsafe.Pointer
}

// LoadModule loads a fatbin, a cubin or PTX text. It may wait for running kernels.
func (c *Context) LoadModule(image []byte) (*Module, error) {
	if len(image) == 0 {
		return nil, errors.New("cuModuleLoadData: the image is empty")
	}
	// The driver wants a fatbin aligned and PTX terminated, and under lazy loading it may read either later.
	kept := C.CBytes(append(image[:len(image):len(image)], 0))
	r := C.ep_module_load(c.scope, (*C.char)(kept))
	if err := c.check(r.status); err != nil {
		C.free(kept)
		return nil, err
	}
	return &Module{context: c, handle: C.uintptr_t(r.value), image: kept}, nil
}

// Unload removes the module, after which its functions are invalid. It waits for running kernels.
func (m *Module) Unload() error {
	if m.image == nil {
		return nil
	}
	if err := m.context.check(C.ep_module_unload(m.context.scope, m.handle)); err != nil {
		return err
	}
	C.free(m.image)
	m.image = nil
	return nil
}

// Function is a kernel that takes one struct by value.
type Function struct {
	Name       string
	MaxThreads int // the largest block that it can be launched with
	ArgBytes   int // the size of its parameter; 0 if the driver is too old to tell
	// Dependent, which the caller sets, lets a launch start before the kernel ahead of it has ended.
	// The kernel must then begin with griddepcontrol.wait.
	Dependent bool

	handle C.uintptr_t
}

// Function finds a kernel and loads it fully, even under lazy loading, so that its first launch never waits
// for another kernel.
func (m *Module) Function(name string) (*Function, error) {
	cname := C.CString(name)
	defer C.free(unsafe.Pointer(cname))
	r := C.ep_module_function(m.context.scope, m.handle, cname)
	if err := m.context.check(r.status); err != nil {
		return nil, fmt.Errorf("kernel %s: %w", name, err)
	}
	return &Function{Name: name, MaxThreads: int(r.max_threads), ArgBytes: int(r.arg_bytes), handle: r.handle}, nil
}

// Occupancy returns how many blocks of the given size one multiprocessor holds at once.
func (c *Context) Occupancy(fn *Function, threads int) (int, error) {
	r := C.ep_occupancy(c.scope, fn.handle, C.int(threads))
	return int(r.value), c.check(r.status)
}

// Launch enqueues fn on stream. The size bytes at args, which must hold no Go pointers, are copied before it
// returns. It allocates nothing if args is already on the heap.
func (c *Context) Launch(fn *Function, blocks, threads int, stream uintptr, args unsafe.Pointer, size uintptr) error {
	switch {
	case blocks < 1 || blocks > math.MaxInt32:
		return fmt.Errorf("kernel %s: %d blocks is outside 1..%d", fn.Name, blocks, math.MaxInt32)
	case threads < 1 || threads > fn.MaxThreads:
		return fmt.Errorf("kernel %s: %d threads a block is outside 1..%d", fn.Name, threads, fn.MaxThreads)
	case args == nil:
		return fmt.Errorf("kernel %s: the arguments are nil", fn.Name)
	case fn.ArgBytes != 0 && size != uintptr(fn.ArgBytes):
		return fmt.Errorf("kernel %s takes %d bytes of arguments but was given %d: make the two structs agree",
			fn.Name, fn.ArgBytes, size)
	}
	var dependent C.int
	if fn.Dependent {
		dependent = 1
	}
	// As a *C.char, args may lie inside a Go object that has pointers elsewhere.
	status := C.ep_launch(c.scope, fn.handle, C.uint(blocks), C.uint(threads), C.uintptr_t(stream), (*C.char)(args), dependent)
	if err := c.check(status); err != nil {
		return fmt.Errorf("kernel %s: %w", fn.Name, err)
	}
	return nil
}
