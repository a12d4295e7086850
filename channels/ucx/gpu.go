package ucx

// #include "binding.h"
import "C"

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

var (
	_ link.SplitInboxes = (*peerLink)(nil)
	_ link.GPUChecker   = (*peerLink)(nil)
)

func (l *peerLink) SendsFromGPU() bool { return l.CheckGPU() == nil }

// CheckGPU says why the link cannot send from GPU memory, if it cannot. An emulated put copies with the CUDA driver
// and waits for it, which a kernel that is itself waiting for the peer can block for good.
func (l *peerLink) CheckGPU() error {
	switch threshold := os.Getenv("UCX_ZCOPY_THRESH"); {
	case !l.path.nic:
		return errors.New("there is no RDMA NIC to read GPU memory")
	case !l.path.native:
		return errors.New("only native puts can read GPU memory")
	case !versionAtLeast(1, 19):
		return fmt.Errorf("sending from GPU memory needs UCX 1.19 or later, and this is %s", version())
	case C.epm_has_cuda(l.driver.rails[0].context) == 0:
		return errors.New("UCX has no CUDA support, or UCX_TLS leaves out cuda_copy")
	case threshold != "" && threshold != "auto" && threshold != "0":
		return fmt.Errorf("UCX_ZCOPY_THRESH is %s, below which puts from GPU memory may be emulated: unset it", threshold)
	}
	return nil
}

func (l *peerLink) RegisterGPU(gpu link.GPU, address uintptr, bytes int) (link.Region, error) {
	if err := l.CheckGPU(); err != nil {
		return nil, err
	}
	d := l.driver
	defer gpu.Leave(gpu.Enter())
	defer ourCalls()()
	r := &region{driver: d, shared: descriptor{Size: bytes}, gpu: gpu}
	var made C.epm_region
	err := loggedError(C.epm_register(d.rails[0].context, C.uint64_t(address), C.size_t(bytes), r.memoryType(), &made))
	if err == nil {
		err = r.adopt(made)
	}
	if err != nil {
		return nil, fmt.Errorf("UCX cannot register %s of GPU memory: %w: GPUDirect needs the module nvidia_peermem, or dma-buf",
			hostmem.Size(bytes), err)
	}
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
	r.unmap()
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
