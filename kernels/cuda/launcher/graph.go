package launcher

// #include "calls.h"
import "C"

// CaptureMode says whose allocations and waits the driver refuses during a stream capture.
type CaptureMode uint32

// The capture modes. PyTorch captures in the global mode unless told otherwise.
const (
	CaptureGlobal      CaptureMode = C.EP_CU_STREAM_CAPTURE_MODE_GLOBAL       // every thread's
	CaptureThreadLocal CaptureMode = C.EP_CU_STREAM_CAPTURE_MODE_THREAD_LOCAL // the capturing thread's
	CaptureRelaxed     CaptureMode = C.EP_CU_STREAM_CAPTURE_MODE_RELAXED      // nobody's
)

// ExchangeCaptureMode sets which captures restrict the calling thread, and returns the previous setting. The
// goroutine must be locked to its thread; [Context.Relaxed] serves those that are not.
func (d *Driver) ExchangeCaptureMode(mode CaptureMode) (CaptureMode, error) {
	r := C.ep_exchange_capture_mode(d.api, C.uint(mode))
	return CaptureMode(r.value), d.check(r.status)
}

// Graph is captured work, instantiated and ready to launch.
type Graph uintptr

// BeginCapture makes stream record work instead of running it. Unless the mode is CaptureRelaxed, the
// goroutine must stay locked to its thread until EndCapture.
func (c *Context) BeginCapture(stream uintptr, mode CaptureMode) error {
	return c.check(C.ep_capture_begin(c.scope, C.uintptr_t(stream), C.uint(mode)))
}

// EndCapture ends the capture on stream and instantiates what it recorded.
func (c *Context) EndCapture(stream uintptr) (Graph, error) {
	r := C.ep_capture_end(c.scope, C.uintptr_t(stream))
	return Graph(r.value), c.check(r.status)
}

// CaptureID names the capture that stream is in, even one that has been invalidated, or is 0 if it is in none.
func (c *Context) CaptureID(stream uintptr) (uint64, error) {
	r := C.ep_capture_id(c.scope, C.uintptr_t(stream))
	return uint64(r.value), c.check(r.status)
}

// LaunchGraph enqueues one replay of graph.
func (c *Context) LaunchGraph(graph Graph, stream uintptr) error {
	return c.check(C.ep_graph_launch(c.scope, C.uintptr_t(graph), C.uintptr_t(stream)))
}

// DestroyGraph releases a graph. Replays already enqueued still run.
func (c *Context) DestroyGraph(graph Graph) error {
	return c.check(C.ep_graph_destroy(c.scope, C.uintptr_t(graph)))
}
