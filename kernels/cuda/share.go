package cuda

import (
	"encoding/json"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/kernels/cuda/internal/fdpass"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

// sharedHandle tells a peer on this host how to map device memory. The handle is a file descriptor,
// and reference-counted, so the memory outlives an owner that is killed while peers use it.
type sharedHandle struct {
	Ticket fdpass.Ticket
	Size   int
}

type shared struct {
	imported
	server     *fdpass.Server
	descriptor []byte
}

func (e *engine) share(bytes int) (*shared, error) {
	memory, err := e.context.CreateShared(bytes)
	if err != nil {
		return nil, err
	}
	server, err := fdpass.Serve(memory.FD)
	if err != nil {
		return nil, errors.Join(err, memory.Close())
	}
	descriptor, _ := json.Marshal(sharedHandle{server.Ticket, memory.Size}) // it always encodes
	return &shared{imported{memory}, server, descriptor}, nil
}

func (s *shared) Descriptor() []byte { return s.descriptor }

func (s *shared) Close() {
	s.server.Close()
	s.imported.Close()
}

func (e *engine) AllocShared(bytes int) (device.Shared, error) {
	s, err := e.share(bytes)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(e.context.Memset(s.Address(), 0, bytes, e.stream), e.context.SynchronizeStream(e.stream)); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (e *engine) ID() string { return e.context.UUID }

func (e *engine) Share() []byte { return e.shared }

type imported struct{ memory *launcher.Shared }

func (i imported) Address() uintptr { return i.memory.Address }
func (i imported) Close()           { _ = i.memory.Close() } // fails only in a broken context

// Import leaves it to the driver to say whether this GPU can reach the other, which this process may
// not even see. If it cannot, the peer mirrors its rows in host memory.
func (e *engine) Import(descriptor []byte, bytes int) device.Attachment {
	var handle sharedHandle
	if !e.context.CanShare || json.Unmarshal(descriptor, &handle) != nil || handle.Size < bytes {
		return nil
	}
	fd, err := fdpass.Fetch(handle.Ticket)
	if err != nil {
		return nil
	}
	defer unix.Close(fd)
	memory, err := e.context.ImportShared(fd, handle.Size)
	if err != nil {
		return nil
	}
	return imported{memory}
}
