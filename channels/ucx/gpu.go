package ucx

// #include "binding.h"
import "C"

import (
	"fmt"
	"slices"
	"unsafe"

	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

// SendsFromGPU needs puts, which a NIC can take from device memory, and a UCX that has CUDA support
// for several GPUs in one process.
func (l *peerLink) SendsFromGPU() bool {
	var major, minor, release C.uint
	C.ucp_get_version(&major, &minor, &release)
	return l.puts && (major > 1 || minor >= 19) && C.epm_has_cuda(l.driver.context) != 0
}

func (l *peerLink) RegisterGPU(gpu link.GPU, address uintptr, bytes int) (link.Region, error) {
	d := l.driver
	defer gpu.Leave(gpu.Enter())
	var made C.epm_region
	if err := statusError(C.epm_register_gpu(d.context, C.uint64_t(address), C.size_t(bytes), &made)); err != nil {
		return nil, fmt.Errorf("UCX cannot register %s of GPU memory: %w", hostmem.Size(bytes), err)
	}
	r := &region{driver: d, bytes: unsafe.Slice((*byte)(made.address), bytes), handle: made.handle, gpu: gpu}
	for _, w := range d.workers {
		w.mu.Lock()
		w.onGPU = append(w.onGPU, r)
		w.mu.Unlock()
	}
	return r, nil
}

func (r *region) closeGPU() {
	for _, w := range r.driver.workers {
		w.mu.Lock()
		w.onGPU = slices.DeleteFunc(w.onGPU, func(other *region) bool { return other == r })
		w.mu.Unlock()
	}
	defer r.gpu.Leave(r.gpu.Enter())
	C.ucp_mem_unmap(r.driver.context, r.handle)
}

// lock takes the worker. While it has GPU memory to send from, UCX wants a context on whichever thread
// progresses or arms it.
func (w *worker) lock() {
	w.mu.Lock()
	w.enter()
}

func (w *worker) enter() {
	if len(w.onGPU) > 0 {
		w.saved = w.onGPU[0].gpu.Enter()
	}
}

func (w *worker) unlock() {
	if len(w.onGPU) > 0 {
		w.onGPU[0].gpu.Leave(w.saved)
	}
	w.mu.Unlock()
}

// post hands the channel's message to UCX, in the context of the GPU that holds its source.
func (ch *channel) post() C.ucs_status_t {
	if gpu := ch.current.gpu; gpu != nil {
		defer gpu.Leave(gpu.Enter())
	}
	return C.epm_post(ch.c)
}
