package cuda

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/kernels/cuda/internal/fdpass"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

// sharedHandle tells a peer how to map device memory: on this host with a file descriptor, and on any of the
// NVLink domain with a fabric handle. Memory outlives an owner that is killed while peers of its host map it.
type sharedHandle struct {
	Host   string
	Ticket fdpass.Ticket
	Fabric []byte `json:",omitempty"`
	Size   int
}

// bootID is the same in all containers of one host. If it cannot be read, every peer counts as on this host.
var bootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
})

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
	descriptor, _ := json.Marshal(sharedHandle{bootID(), server.Ticket, memory.Fabric, memory.Size}) // it always encodes
	return &shared{imported{memory: memory}, server, descriptor}, nil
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

func (e *engine) Unshared() string {
	if !e.context.CanShare {
		return errCannotShare.Error()
	}
	return "this rank was asked to keep its window in host memory"
}

var errCannotShare = errors.New("the CUDA driver cannot share device memory")

type imported struct {
	memory *launcher.Shared
	handle string
}

func (i imported) Address() uintptr { return i.memory.Address }
func (i imported) Handle() string   { return i.handle }
func (i imported) Close()           { _ = i.memory.Close() } // fails only in a broken context

// Import leaves it to the driver to say whether this GPU can reach the other, which this process may
// not even see. It tries the descriptor first, which needs no IMEX daemon.
func (e *engine) Import(descriptor []byte, bytes int) (device.Imported, error) {
	var handle sharedHandle
	if json.Unmarshal(descriptor, &handle) != nil || handle.Size < bytes {
		return nil, errors.New("its handle cannot be read, or is for too little memory")
	}
	if !e.context.CanShare {
		return nil, errCannotShare
	}
	memory, err := e.importDescriptor(&handle)
	if err == nil {
		return imported{memory, "file descriptor"}, nil
	}
	if !e.context.HasFabric {
		return nil, fmt.Errorf("%w; the driver gives no fabric handles", err)
	}
	if handle.Fabric == nil {
		return nil, fmt.Errorf("%w; the owner has no fabric handle, which NVLink between hosts needs, and which takes an IMEX channel", err)
	}
	memory, fabricErr := e.context.ImportFabric(handle.Fabric, handle.Size)
	switch {
	case fabricErr == nil:
		return imported{memory, "fabric handle"}, nil
	case errors.Is(fabricErr, launcher.ErrNotPermitted): // no longer ErrOtherHost, since it can be mended
		return nil, fmt.Errorf("%v; the fabric handle gives %w: give both processes the same IMEX channel", err, fabricErr)
	}
	return nil, fmt.Errorf("%w; the fabric handle gives %w, as it does outside one NVLink domain", err, fabricErr)
}

func (e *engine) importDescriptor(handle *sharedHandle) (*launcher.Shared, error) {
	if ours := bootID(); ours != handle.Host && ours != "" && handle.Host != "" {
		return nil, device.ErrOtherHost
	}
	fd, err := fdpass.Fetch(handle.Ticket)
	if err != nil {
		return nil, fmt.Errorf("fetching the descriptor: %w: the ranks of one host need one network namespace, and descriptors to spare", err)
	}
	defer unix.Close(fd)
	memory, err := e.context.ImportShared(fd, handle.Size)
	if errors.Is(err, launcher.ErrOutOfReach) {
		err = fmt.Errorf("%w: if NVLink or PCIe joins the two GPUs, let every rank see all GPUs of its host, "+
			"which Slurm's --gpus-per-task and one GPU for each container do not", err)
	}
	return memory, err
}
