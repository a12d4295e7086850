package cuda

import (
	"errors"
	"fmt"
	"sync"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

// The driver registers a range once in a process, and ranks that are goroutines see each other's windows
// at the same addresses. So registrations are counted here.
var (
	pinMu sync.Mutex
	pins  = map[*byte]*registration{}
)

type registration struct {
	context *launcher.Context // a reference of its own, since the first holder may close before the others
	holders int
}

type pinned struct {
	host    []byte
	address uintptr
}

func (e *engine) Pin(host []byte) (device.Attachment, error) {
	if err := register(e.context, host); err != nil {
		return nil, fmt.Errorf("pinning %s of host memory: %w", hostmem.Size(len(host)), err)
	}
	address, err := e.context.DevicePointer(host)
	p := &pinned{host, address}
	if err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

// allocPinned returns zeroed host memory, and the address by which kernels know it.
func allocPinned(context *launcher.Context, bytes int) (memory []byte, address uintptr, err error) {
	if memory, err = context.HostAlloc(bytes); err != nil {
		return nil, 0, err
	}
	if address, err = context.DevicePointer(memory); err != nil {
		return nil, 0, errors.Join(err, context.FreeHost(memory))
	}
	clear(memory)
	return memory, address, nil
}

func register(on *launcher.Context, host []byte) error {
	pinMu.Lock()
	defer pinMu.Unlock()
	if pins[&host[0]] == nil {
		context, err := on.Driver().Open(on.Ordinal)
		if err != nil {
			return err
		}
		if err := context.Relaxed().HostRegister(host); err != nil {
			context.Close()
			return err
		}
		pins[&host[0]] = &registration{context: context.Relaxed()}
	}
	pins[&host[0]].holders++
	return nil
}

func (p *pinned) Address() uintptr { return p.address }

func (p *pinned) Close() {
	pinMu.Lock()
	defer pinMu.Unlock()
	r := pins[&p.host[0]]
	if r.holders--; r.holders == 0 {
		delete(pins, &p.host[0])
		_ = r.context.HostUnregister(p.host) // fails only in a broken context, which has let go already
		r.context.Close()
	}
}
