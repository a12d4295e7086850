package harness

import (
	"fmt"
	"slices"
	"unsafe"

	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/kernels"
	"github.com/epmesh/epmesh/kernels/cpu"
	"github.com/epmesh/epmesh/kernels/cuda"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

// Device is the CPU, or a GPU and one stream on it, behind one set of calls. It owns what it allocates.
// Ranks that share a process and a GPU must allocate and capture before their first step, since a kernel
// that waits for a peer can block those calls.
type Device struct {
	Kernels kernels.Device // for ep.Config
	Stream  kernels.Stream

	// GPU and Context are nil on the CPU.
	GPU     *cuda.Device
	Context *launcher.Context

	owned []func()
}

// OpenDevice opens the setup's kind of device. The CPU ignores the ordinal.
func OpenDevice(setup Setup, ordinal int) (*Device, error) {
	if setup.Device == CPU {
		return &Device{Kernels: cpu.Device{Threads: setup.Threads}}, nil
	}
	d := &Device{}
	if err := d.openGPU(setup, ordinal); err != nil {
		d.Close()
		return nil, err
	}
	return d, nil
}

func (d *Device) openGPU(setup Setup, ordinal int) (err error) {
	if _, err := CountGPUs(setup.Device); err != nil {
		return err
	}
	driver, err := launcher.Load(device.Key{})
	if err != nil {
		return err
	}
	primary, err := driver.Open(ordinal)
	if err != nil {
		return err
	}
	d.Context = primary.Relaxed() // another rank of this process may be capturing
	d.own(func() { primary.Close() })

	if setup.Multiprocessors > primary.Multiprocessors {
		return usage.Errorf("--multiprocessors is %d but GPU %d has %d", setup.Multiprocessors, ordinal, primary.Multiprocessors)
	}
	config := cuda.Config{Multiprocessors: setup.Multiprocessors, Phased: setup.Phased}
	switch setup.Window {
	case "host":
		config.Window = cuda.HostWindow
	case "device":
		config.Window = cuda.DeviceWindow
	}
	if d.GPU, err = cuda.Open(ordinal, config); err != nil {
		return err
	}
	d.Kernels = d.GPU
	d.own(func() { d.GPU.Close() })

	if d.Stream, err = d.GPU.NewStream(); err != nil {
		return err
	}
	d.own(func() { _ = d.GPU.DestroyStream(d.Stream) })
	return nil
}

// share returns the same GPU and stream for another rank, which owns only what it allocates itself.
func (d *Device) share() *Device {
	return &Device{Kernels: d.Kernels, Stream: d.Stream, GPU: d.GPU, Context: d.Context}
}

// own adds to what Close releases. By then the results are in, and a failure to release changes nothing.
func (d *Device) own(release func()) { d.owned = append(d.owned, release) }

// Close releases the device and all that came from it.
func (d *Device) Close() {
	for _, release := range slices.Backward(d.owned) {
		release()
	}
	d.owned = nil
}

// Window says where a group on this device keeps its window: "host" or "device".
func (d *Device) Window() string {
	if d.GPU != nil && d.GPU.Window() == cuda.DeviceWindow {
		return "device"
	}
	return "host"
}

// Buffer is a span of host memory, or if Address is set, of device memory.
type Buffer struct {
	Host    []byte
	Address uintptr
	Size    int
}

// BufferOf returns the memory of a tensor.
func BufferOf(t ep.Tensor) Buffer { return Buffer{ep.Data[byte](t), t.Address(), t.ByteSize()} }

// Slice returns size bytes of b from an offset.
func (b Buffer) Slice(offset, size int) Buffer {
	if b.Address != 0 {
		return Buffer{Address: b.Address + uintptr(offset), Size: size}
	}
	return Buffer{Host: b.Host[offset : offset+size], Size: size}
}

// Tensor views the start of b as a dense tensor.
func (b Buffer) Tensor(dtype ep.DType, shape ...int) ep.Tensor {
	if b.Address != 0 {
		return ep.OnDevice(dtype, b.Address, shape...)
	}
	size := dtype.Size()
	for _, n := range shape {
		size *= n
	}
	return ep.Host(dtype, b.Host[:size], shape...)
}

// Alloc returns uninitialised memory that lasts until Close.
func (d *Device) Alloc(size int) (Buffer, error) {
	if d.GPU == nil {
		host, err := hostmem.Alloc(max(size, 1))
		if err != nil {
			return Buffer{}, err
		}
		d.own(func() { hostmem.Free(host) })
		return Buffer{Host: host[:size], Size: size}, nil
	}
	address, err := d.GPU.Alloc(max(size, 1))
	if err != nil {
		return Buffer{}, fmt.Errorf("allocating %s on %v: %w", hostmem.Size(size), d.GPU, err)
	}
	d.own(func() { _ = d.GPU.Free(address) })
	return Buffer{Address: address, Size: size}, nil
}

// Allocator returns an Alloc that puts its error in *err, and does nothing once there is one.
func (d *Device) Allocator(err *error) func(size int) Buffer {
	return func(size int) (b Buffer) {
		if *err == nil {
			b, *err = d.Alloc(size)
		}
		return b
	}
}

// Write copies data to the start of dst, after the work on the stream, and waits for that.
func (d *Device) Write(dst Buffer, data []byte) error {
	switch {
	case len(data) > dst.Size:
		return fmt.Errorf("%d bytes do not fit a buffer of %d", len(data), dst.Size)
	case dst.Address == 0 || len(data) == 0:
		copy(dst.Host, data)
		return nil
	}
	return d.GPU.Upload(dst.Address, data, d.Stream)
}

// Read returns the bytes of src after the work on the stream: host memory itself, or else a copy in
// *scratch, which it grows as needed.
func (d *Device) Read(src Buffer, scratch *[]byte) ([]byte, error) {
	if src.Address == 0 || src.Size == 0 {
		return src.Host, nil
	}
	if cap(*scratch) < src.Size {
		*scratch = Bytes(make([]uint64, (src.Size+7)/8)) // aligned for any element
	}
	data := (*scratch)[:src.Size]
	return data, d.GPU.Download(data, src.Address, d.Stream)
}

// Copy enqueues a copy of src to the start of dst. Both are this device's.
func (d *Device) Copy(dst, src Buffer) error {
	if d.GPU == nil || src.Size == 0 {
		copy(dst.Host, src.Host)
		return nil
	}
	return d.Context.Copy(dst.Address, src.Address, src.Size, uintptr(d.Stream))
}

// Fill enqueues the setting of every byte of dst.
func (d *Device) Fill(dst Buffer, value byte) error {
	if d.GPU == nil || dst.Size == 0 {
		for i := range dst.Host {
			dst.Host[i] = value
		}
		return nil
	}
	return d.Context.Memset(dst.Address, value, dst.Size, uintptr(d.Stream))
}

// Synchronize waits for the work on the stream.
func (d *Device) Synchronize() error {
	if d.GPU == nil {
		return nil
	}
	return d.GPU.Synchronize(d.Stream)
}

// Capture records what enqueue puts on a GPU's stream, and returns a function that enqueues it again.
func (d *Device) Capture(enqueue func() error) (replay func() error, err error) {
	graph, err := d.GPU.Capture(d.Stream, enqueue)
	if err != nil {
		return nil, err
	}
	d.own(func() { graph.Close() })
	return func() error { return graph.Launch(d.Stream) }, nil
}

// Number is an element that any bits are a value of.
type Number interface {
	ep.Scalar | ~uint64 | ~float64
}

// Bytes views values as their bytes.
func Bytes[T Number](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(T(0))))
}

// As views bytes, which must be aligned for T, as values.
func As[T Number](data []byte) []T {
	if len(data) == 0 {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&data[0])), len(data)/int(unsafe.Sizeof(T(0))))
}
