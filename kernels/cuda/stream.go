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

const scratchBytes = 4

// NewStream returns a stream that does not synchronise with the default one, and that has finished one upload.
// On an H100, a stream's first work ever has been seen not to start while another stream's kernel waited for
// it. So make streams before serving, and give any that come from elsewhere some work and synchronise them.
func (d *Device) NewStream() (kernels.Stream, error) {
	stream, err := d.newStream()
	return kernels.Stream(stream), wrap(err)
}

func (d *Device) newStream() (uintptr, error) {
	stream, err := d.context.CreateStream()
	if err != nil {
		return 0, err
	}
	if err := upload(d.context, d.scratch, make([]byte, scratchBytes), stream); err != nil {
		return 0, errors.Join(err, d.context.DestroyStream(stream))
	}
	return stream, nil
}

// DestroyStream releases a stream from NewStream. Work already on it still runs.
func (d *Device) DestroyStream(stream kernels.Stream) error {
	return wrap(d.context.DestroyStream(uintptr(stream)))
}

// Synchronize waits for everything enqueued on a stream.
func (d *Device) Synchronize(stream kernels.Stream) error {
	return wrap(d.context.SynchronizeStream(uintptr(stream)))
}
