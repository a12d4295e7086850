package cuda

import (
	"errors"

	"github.com/epmesh/epmesh/kernels"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

// What follows is for programs that have no other way to CUDA. Memory, streams and captures from
// any other library serve as well.

// Alloc returns the address of uninitialised device memory.
func (d *Device) Alloc(bytes int) (uintptr, error) {
	address, err := d.context.Alloc(max(bytes, 1))
	return address, wrap(err)
}

// Free releases memory from Alloc. It waits for the GPU's running kernels.
func (d *Device) Free(address uintptr) error { return wrap(d.context.Free(address)) }

// Upload copies host memory to the device after the stream's earlier work, and waits for the stream.
func (d *Device) Upload(to uintptr, from []byte, stream kernels.Stream) error {
	return wrap(upload(d.context, to, from, uintptr(stream)))
}

// Download copies device memory to the host after the stream's earlier work, and waits for the stream.
func (d *Device) Download(to []byte, from uintptr, stream kernels.Stream) error {
	return wrap(download(d.context, to, from, uintptr(stream)))
}

// A copy of pageable memory waits for its stream inside the driver, where it can hold up other threads'
// calls, and with them the peer that the stream is waiting for. So these two wait for the stream first.

func upload(context *launcher.Context, to uintptr, from []byte, stream uintptr) error {
	if err := context.SynchronizeStream(stream); err != nil || len(from) == 0 {
		return err
	}
	return errors.Join(context.CopyToDevice(to, from, stream), context.SynchronizeStream(stream))
}

func download(context *launcher.Context, to []byte, from, stream uintptr) error {
	if err := context.SynchronizeStream(stream); err != nil || len(to) == 0 {
		return err
	}
	return errors.Join(context.CopyToHost(to, from, stream), context.SynchronizeStream(stream))
}

// NewStream returns a stream that does not synchronise with the default one.
func (d *Device) NewStream() (kernels.Stream, error) {
	stream, err := d.context.CreateStream()
	return kernels.Stream(stream), wrap(err)
}

// DestroyStream releases a stream from NewStream. Work already on it still runs.
func (d *Device) DestroyStream(stream kernels.Stream) error {
	return wrap(d.context.DestroyStream(uintptr(stream)))
}

// Synchronize waits for everything enqueued on a stream.
func (d *Device) Synchronize(stream kernels.Stream) error {
	return wrap(d.context.SynchronizeStream(uintptr(stream)))
}

// Graph is captured work that can be run again and again.
type Graph struct {
	context *launcher.Context
	handle  launcher.Graph
}

// Capture records what enqueue puts on a stream, and runs none of it.
// Every step that enqueue starts, it must also end.
func (d *Device) Capture(stream kernels.Stream, enqueue func() error) (*Graph, error) {
	if err := d.context.BeginCapture(uintptr(stream), launcher.CaptureRelaxed); err != nil {
		return nil, wrap(err)
	}
	returned := false
	defer func() {
		if returned {
			return
		}
		if handle, err := d.context.EndCapture(uintptr(stream)); err == nil { // enqueue has panicked
			_ = d.context.DestroyGraph(handle)
		}
	}()
	failed := enqueue()
	returned = true
	handle, err := d.context.EndCapture(uintptr(stream))
	if err != nil {
		return nil, errors.Join(failed, wrap(err))
	}
	graph := &Graph{d.context, handle}
	if failed != nil {
		return nil, errors.Join(failed, graph.Close())
	}
	return graph, nil
}

// Launch enqueues one replay. The groups and the memory that it uses must still be there.
func (g *Graph) Launch(stream kernels.Stream) error {
	if g.handle == 0 {
		return errors.New("cuda: the graph is closed")
	}
	return wrap(g.context.LaunchGraph(g.handle, uintptr(stream)))
}

// Close releases the graph. Replays already enqueued still run. Calling it again does nothing.
func (g *Graph) Close() (err error) {
	if g.handle != 0 {
		err, g.handle = g.context.DestroyGraph(g.handle), 0
	}
	return wrap(err)
}
