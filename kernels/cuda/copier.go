package cuda

import (
	"errors"
	"fmt"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

type copier struct {
	device  *Device
	stream  uintptr
	staging pinned
}

// NewCopier is called by package p2p.
func (d *Device) NewCopier(staging []byte) (device.Copier, error) {
	if d == nil {
		return nil, errors.New("the GPU is nil")
	}
	if err := d.countGroup(1); err != nil {
		return nil, err
	}
	stream, err := d.newStream()
	if err != nil {
		return nil, errors.Join(err, d.countGroup(-1))
	}
	if err := register(d.context, staging); err != nil {
		err = fmt.Errorf("pinning %s of host memory: %w", hostmem.Size(len(staging)), err)
		return nil, errors.Join(err, d.context.DestroyStream(stream), d.countGroup(-1))
	}
	return &copier{device: d, stream: stream, staging: pinned{host: staging}}, nil
}

func (c *copier) Check(address uintptr, bytes int) error {
	found, err := c.device.context.Pointer(address)
	left := int(found.Start + uintptr(found.Size) - address)
	switch {
	case err != nil:
		return fmt.Errorf("address %#x cannot be looked up: %w", address, err)
	case found.Type != launcher.DeviceMemory:
		return fmt.Errorf("address %#x is not memory of %v", address, c.device)
	case !found.Managed && found.Ordinal != c.device.Ordinal():
		return fmt.Errorf("address %#x is on GPU %d, not on %v", address, found.Ordinal, c.device)
	case found.Size > 0 && bytes > left:
		return fmt.Errorf("the buffer at %#x has %d bytes but its allocation ends after %d", address, bytes, left)
	}
	return nil
}

func (c *copier) Upload(to uintptr, from []byte) error {
	return c.device.context.CopyToDevice(to, from, c.stream)
}

func (c *copier) Download(to []byte, from uintptr) error {
	return c.device.context.CopyToHost(to, from, c.stream)
}

func (c *copier) Wait() error { return c.device.context.SynchronizeStream(c.stream) }

func (c *copier) Close() error {
	c.staging.Close()
	return errors.Join(c.device.context.DestroyStream(c.stream), c.device.countGroup(-1))
}
