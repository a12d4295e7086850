package cuda

import (
	"encoding/json"

	"golang.org/x/sys/unix"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/kernels/cuda/internal/fdpass"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

// sharedWindow tells a peer on this host how to map a device window. Its handle is a file descriptor,
// and reference-counted, so the memory outlives an owner that is killed while peers read it.
type sharedWindow struct {
	Ticket fdpass.Ticket
	Size   int
}

func (e *engine) shareWindow() error {
	memory, err := e.context.CreateShared(e.WindowBytes)
	if err != nil {
		return err
	}
	e.window = memory.Address
	e.onClose(memory.Close)
	server, err := fdpass.Serve(memory.FD)
	if err != nil {
		return err
	}
	e.onClose(server.Close)
	e.shared, err = json.Marshal(sharedWindow{server.Ticket, memory.Size})
	return err
}

func (e *engine) Share() []byte { return e.shared }

type imported struct{ memory *launcher.Shared }

func (i imported) Address() uintptr { return i.memory.Address }
func (i imported) Close()           { _ = i.memory.Close() } // fails only in a broken context

// Import leaves it to the driver to say whether this GPU can reach the other, which this process may
// not even see. If it cannot, the peer mirrors its rows in host memory.
func (e *engine) Import(descriptor []byte, bytes int) device.Attachment {
	var window sharedWindow
	if !e.context.CanShare || json.Unmarshal(descriptor, &window) != nil || window.Size < bytes {
		return nil
	}
	fd, err := fdpass.Fetch(window.Ticket)
	if err != nil {
		return nil
	}
	defer unix.Close(fd)
	memory, err := e.context.ImportShared(fd, window.Size)
	if err != nil {
		return nil
	}
	return imported{memory}
}
