// Package cuda runs a group's kernels on an NVIDIA GPU of compute capability 8.0 or later.
//
// The kernels are compiled ahead of time and embedded, and the driver is loaded when it is first needed,
// so building takes no CUDA toolkit and a program starts on a machine without a GPU. Everything runs in
// the device's primary context, the one that PyTorch and the CUDA runtime use, whichever thread calls,
// and leaves that thread's current context as it was.
//
// A kernel that waits for a peer holds up whatever synchronises its GPU, such as freeing memory. So ranks
// that share both a process and a GPU need a stream each, and must not allocate or free while others step.
package cuda

import (
	"errors"
	"fmt"
	"sync"

	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

// ErrUnavailable is for a machine without a CUDA driver, or without a GPU.
var ErrUnavailable = errors.New("CUDA is not available")

// Window is where a group keeps what its peers read.
type Window uint8

const (
	// AutoWindow is DeviceWindow if the driver can share device memory, and else HostWindow.
	AutoWindow Window = iota
	// HostWindow is in pinned host memory, which kernels reach over the bus.
	HostWindow
	// DeviceWindow is in device memory. GPUs of one host that can reach each other read it in place;
	// for other peers the kernels also copy their rows to pinned host memory.
	DeviceWindow
)

func (w Window) String() string {
	if names := [...]string{"auto", "host", "device"}; int(w) < len(names) {
		return names[w]
	}
	return fmt.Sprintf("window %d", w)
}

// Config says how groups use a GPU.
type Config struct {
	Window Window
	// Multiprocessors is the most that any one of our kernels occupies, so that the caller's own can run
	// beside it. 0 means all. Whatever the budget, a kernel that waits for peers occupies one.
	Multiprocessors int
}

// Device is one GPU. It is safe for concurrent use, and several groups may share it.
type Device struct {
	config  Config
	context *launcher.Context
	module  *launcher.Module
	kernels [kernelCount]kernel

	mu     sync.Mutex
	groups int
	closed bool
}

func loadDriver() (*launcher.Driver, error) {
	driver, err := launcher.Load()
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	return driver, nil
}

// Count returns the number of GPUs that this process sees, or [ErrUnavailable] with the reason.
func Count() (int, error) {
	driver, err := loadDriver()
	if err != nil {
		return 0, err
	}
	return driver.Count(), nil
}

// Open loads the kernels on the GPU with the given CUDA ordinal.
func Open(ordinal int, config Config) (*Device, error) {
	driver, err := loadDriver()
	if err != nil {
		return nil, err
	}
	context, err := driver.Open(ordinal)
	if err != nil {
		return nil, wrap(err)
	}
	d := &Device{config: config, context: context.Relaxed()}
	if err = d.checkConfig(); err == nil {
		err = d.loadKernels()
	}
	if err != nil {
		d.Close()
		return nil, wrap(err)
	}
	return d, nil
}

func (d *Device) checkConfig() error {
	gpu := &d.context.Device
	switch budget := d.config.Multiprocessors; {
	case gpu.Major < 8:
		return fmt.Errorf("%v has compute capability %d.%d but 8.0 is needed", d, gpu.Major, gpu.Minor)
	case d.config.Window > DeviceWindow:
		return fmt.Errorf("%v is unknown", d.config.Window)
	case budget < 0 || budget > gpu.Multiprocessors:
		return fmt.Errorf("the budget is %d multiprocessors but %v has %d", budget, d, gpu.Multiprocessors)
	case d.config.Window == AutoWindow && gpu.CanShare:
		d.config.Window = DeviceWindow
	case d.config.Window == AutoWindow:
		d.config.Window = HostWindow
	}
	return nil
}

func wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("cuda: %w", err)
}

// String gives the GPU's ordinal and name.
func (d *Device) String() string {
	return fmt.Sprintf("GPU %d (%s)", d.context.Ordinal, d.context.Name)
}

// Ordinal returns the GPU's number in this process.
func (d *Device) Ordinal() int { return d.context.Ordinal }

// Window returns where windows are: HostWindow or DeviceWindow.
func (d *Device) Window() Window { return d.config.Window }

// Close unloads the kernels, and is refused while a group or an endpoint is open on the device.
// Calling it again does nothing.
func (d *Device) Close() (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.groups > 0 {
		return fmt.Errorf("cuda: %v still has %d groups or endpoints open: close them first", d, d.groups)
	}
	if d.module != nil && !d.closed {
		err = d.module.Unload()
	}
	d.closed = true
	return wrap(errors.Join(err, d.context.Close()))
}

func (d *Device) countGroup(delta int) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return fmt.Errorf("%v is closed", d)
	}
	d.groups += delta
	return nil
}
