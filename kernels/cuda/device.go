// Package cuda runs a group's kernels on an NVIDIA GPU of compute capability 8.0 or later.
//
// The kernels are compiled ahead of time and embedded, and the driver is loaded when it is first needed,
// so building takes no CUDA toolkit and a program starts on a machine without a GPU. Everything runs in
// the device's primary context, the one that PyTorch and the CUDA runtime use, whichever thread calls,
// and leaves that thread's current context as it was.
//
// A kernel that waits for a peer holds up whatever synchronises its GPU, such as freeing memory. So ranks
// that share both a process and a GPU need a stream each, and must not allocate or free while others step.
// A stream that comes from elsewhere should have finished some work before a step uses it: see [Device.NewStream].
package cuda

import (
	"errors"
	"fmt"
	"sync"

	"github.com/epmesh/epmesh/internal/device"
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
	// beside it. 0 means all. With a budget, a kernel that waits for peers occupies one. Without, it leaves
	// an eighth of them free.
	Multiprocessors int
	// Phased promises that ranks which share this GPU take each half of a step in turn, so that no kernel ever
	// waits. They then run the kernels of ranks that have a GPU each, which is how one GPU can time those.
	Phased bool
	// HostInboxes has rows from other hosts land in pinned host memory, even where a NIC could put them in the
	// GPU's. It saves the GPU ep.Size.Inbox for each such peer.
	HostInboxes bool
}

// Device is one GPU. It is safe for concurrent use, and several groups may share it.
type Device struct {
	config   Config
	context  *launcher.Context
	module   *launcher.Module
	kernels  [device.KernelCount]*launcher.Function
	geometry device.Geometry
	scratch  uintptr // a word that new streams write to

	mu       sync.Mutex
	groups   int
	closed   bool
	*tracked // behind a pointer, so that a Device can be compared
}

// tracked is what a device remembers from one call to the next, under its lock.
type tracked struct {
	retired  map[*engine]bool // closed groups whose memory is kept for an open step
	captures []*capture       // that Capture has begun and not ended
	spent    []*replays       // of closed graphs, which a next step may still wait for
}

func loadDriver() (*launcher.Driver, error) {
	driver, err := launcher.Load(device.Key{})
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
	d := &Device{config: config, context: context.Relaxed(), tracked: &tracked{retired: map[*engine]bool{}}}
	if err = d.checkConfig(); err == nil {
		err = d.loadKernels()
	}
	if err == nil {
		d.scratch, err = d.context.Alloc(scratchBytes)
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
// It frees the memory of any step that was still open when its group closed. Calling it again does nothing.
func (d *Device) Close() (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.groups > 0 {
		return fmt.Errorf("cuda: %v still has %d groups or endpoints open: close them first", d, d.groups)
	}
	if d.closed {
		return nil
	}
	d.closed = true
	for e := range d.retired {
		err = errors.Join(err, e.Finish(), e.release())
	}
	clear(d.retired)
	for _, r := range d.spent {
		err = errors.Join(err, d.context.DestroyEvent(r.done))
	}
	d.spent = nil
	if d.scratch != 0 {
		err = errors.Join(err, d.context.Free(d.scratch))
	}
	if d.module != nil {
		err = errors.Join(err, d.module.Unload())
	}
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
