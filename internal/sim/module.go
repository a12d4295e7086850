//go:build cudasim

package sim

import "C"

import (
	"errors"
	"fmt"
	"math"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/epmesh/epmesh/internal/sim/ptx"
)

type module struct {
	owner
	*ptx.Module
	functions map[string]uintptr
	unloaded  bool
}

type function struct {
	owner
	*ptx.Kernel
	module *module
	params []byte // where a launch gathers its parameters
}

// decoded maps a PTX text to the function that parses it once, since every rank loads the same text.
var decoded sync.Map

func decode(image *byte, arch int) (*ptx.Module, result) {
	text := unix.BytePtrToString(image)
	if ptx.IsFatbin([]byte(text)) {
		size := ptx.FatbinSize(*(*[ptx.FatbinHeaderBytes]byte)(unsafe.Pointer(image)))
		var err error
		if text, err = ptx.Select(unsafe.Slice(image, size), arch); errors.Is(err, ptx.ErrNoText) {
			return nil, errNoBinaryForGPU.because(err)
		} else if err != nil {
			return nil, errInvalidImage.because(err)
		}
	}
	parse, _ := decoded.LoadOrStore(text, sync.OnceValues(func() (*ptx.Module, error) { return ptx.Parse(text) }))
	m, err := parse.(func() (*ptx.Module, error))()
	switch {
	case err != nil:
		return nil, errInvalidPTX.because(err)
	case m.Arch > arch:
		return nil, errInvalidPTX.because(fmt.Errorf("the PTX is for sm_%d but the device is sm_%d", m.Arch, arch))
	}
	return m, success
}

//export cuModuleLoadData
func cuModuleLoadData(handle *uintptr, image *byte) result {
	return outsideCapture(func(c *context) result {
		mu.Unlock()
		m, r := decode(image, config.arch)
		mu.Lock()
		if r == success {
			r = c.synchronize()
		}
		if r == success {
			*handle = newHandle(&module{owner: owner{c}, Module: m, functions: map[string]uintptr{}})
		}
		return r
	})
}

//export cuModuleUnload
func cuModuleUnload(handle uintptr) result {
	return outsideCapture(func(c *context) result {
		m := lookup[module](handle)
		if m == nil || !m.belongsTo(c) {
			return errInvalidHandle
		}
		r := c.synchronize()
		for _, f := range m.functions {
			delete(handles, f)
		}
		delete(handles, handle)
		m.unloaded = true
		return r
	})
}

//export cuModuleGetFunction
func cuModuleGetFunction(functionHandle *uintptr, handle uintptr, cname *byte) result {
	return inContext(func(c *context) result {
		m, name := lookup[module](handle), unix.BytePtrToString(cname)
		if m == nil || !m.belongsTo(c) {
			return errInvalidHandle
		}
		k := m.Kernel(name)
		if k == nil {
			return errNotFound
		}
		if m.functions[name] == 0 {
			m.functions[name] = newHandle(&function{m.owner, k, m, make([]byte, k.ParamBytes)})
		}
		*functionHandle = m.functions[name]
		return success
	})
}

func onFunction(handle uintptr, body func(*function) result) result {
	return inContext(func(c *context) result {
		if f := lookup[function](handle); f != nil && f.belongsTo(c) {
			return body(f)
		}
		return errInvalidHandle
	})
}

//export cuFuncLoad
func cuFuncLoad(handle uintptr) result {
	return onFunction(handle, func(*function) result { return success })
}

//export cuFuncGetAttribute
func cuFuncGetAttribute(value *int32, attribute uint32, handle uintptr) result {
	const maxThreadsPerBlock = 0
	return onFunction(handle, func(f *function) result {
		if attribute != maxThreadsPerBlock {
			return errNotSupported
		}
		*value = int32(f.MaxThreads)
		return success
	})
}

//export cuFuncGetParamInfo
func cuFuncGetParamInfo(handle uintptr, index uint64, offset, size *uint64) result {
	return onFunction(handle, func(f *function) result {
		if index >= uint64(len(f.Params)) {
			return errInvalidValue
		}
		*offset, *size = uint64(f.Params[index].Offset), uint64(f.Params[index].Size)
		return success
	})
}

//export cuOccupancyMaxActiveBlocksPerMultiprocessor
func cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks *int32, handle uintptr, threads int32, shared uint64) result {
	return onFunction(handle, func(f *function) result {
		switch {
		case threads < 1:
			return errInvalidValue
		case shared != 0:
			return errNotSupported
		}
		*blocks = int32(f.Occupancy(int(threads)))
		return success
	})
}

// launchConfig is CUlaunchConfig, and launchAttribute is CUlaunchAttribute with an int for its value.
type launchConfig struct {
	grid, block    [3]uint32
	sharedBytes    uint32
	stream         uintptr
	attributes     *launchAttribute
	attributeCount uint32
}

type launchAttribute struct {
	id, _ uint32
	value int32
	_     [60]byte
}

// checkAttributes knows only programmatic dependent launch. Kernels still run one after the other, which
// shows the same as a GPU only if they wait for the one ahead before they touch memory. So that is demanded.
func (l *launchConfig) checkAttributes(f *function) result {
	const programmaticSerialization = 6
	for _, attribute := range unsafe.Slice(l.attributes, l.attributeCount) {
		switch {
		case attribute.id != programmaticSerialization || config.arch < 90:
			return errNotSupported
		case attribute.value != 0 && !f.WaitsFirst():
			return errInvalidValue.because(fmt.Errorf("kernel %s may start early, but does not begin with griddepcontrol.wait", f.Name))
		}
	}
	return success
}

//export cuLaunchKernelEx
func cuLaunchKernelEx(configPointer unsafe.Pointer, handle uintptr, params, extra *unsafe.Pointer) result {
	l := (*launchConfig)(configPointer)
	return onStream(l.stream, func(s *stream) result {
		f, blocks, threads := lookup[function](handle), l.grid[0], l.block[0]
		switch {
		case f == nil || !f.belongsTo(s.context):
			return errInvalidHandle
		case l.grid != [3]uint32{blocks, 1, 1} || l.block != [3]uint32{threads, 1, 1} || l.sharedBytes != 0 || extra != nil:
			return errNotSupported
		case blocks == 0 || blocks > math.MaxInt32 || threads == 0 || int(threads) > f.MaxThreads:
			return errInvalidValue
		case params == nil && len(f.Params) > 0:
			return errInvalidValue
		}
		if r := l.checkAttributes(f); r != success {
			return r
		}
		for i, value := range unsafe.Slice(params, len(f.Params)) {
			copy(f.params[f.Params[i].Offset:], unsafe.Slice((*byte)(value), f.Params[i].Size))
		}
		return s.submit(op{kind: opKernel, function: f, blocks: int(blocks), threads: int(threads), bytes: f.params})
	})
}
