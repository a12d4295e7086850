// Package cpu runs a group's kernels on the calling goroutine, and on more threads if asked. It is the default device.
//
// The routines that touch rows are plain Go, with AVX2 and AVX-512 twins that are chosen when the program
// starts. All give the same bits. Setting EPMESH_CPU to "avx2" or "go" caps the choice.
package cpu

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/wire"
)

// Device is the CPU.
type Device struct {
	// Threads is the most threads that share the rows of a large step, the caller's among them, up to 1,024.
	// With 0 or 1 the calling goroutine works alone. The results are the same for any number.
	Threads int
}

const maxThreads = 1024

// String names the device, the routines in use, and the threads if there are several.
func (d Device) String() string {
	if d.Threads > 1 {
		return fmt.Sprintf("cpu (%s, %d threads)", ISA(), d.Threads)
	}
	return "cpu (" + ISA() + ")"
}

// NewEngine is called by package ep.
func (d Device) NewEngine(setup device.Setup) (device.Engine, error) {
	if d.Threads < 0 || d.Threads > maxThreads {
		return nil, mesh.Explain(mesh.ErrBadInput, "cpu.Device.Threads is %d, outside 0..%d (use 0 for the calling goroutine alone)", d.Threads, maxThreads)
	}
	window, err := setup.HostWindow()
	if err != nil {
		return nil, err
	}
	private, err := hostmem.Alloc(setup.Layout.PrivateBytes)
	if err != nil {
		return nil, err
	}
	return &engine{pool: newPool(max(d.Threads, 1)), experts: setup.Layout.Experts, window: window, private: private}, nil
}

type engine struct {
	*pool
	experts         int
	window, private []byte
}

func (e *engine) Window() device.Memory  { return device.Memory{Host: e.window} }
func (e *engine) Private() device.Memory { return device.Memory{Host: e.private} }

func (e *engine) Check(m device.Memory, _ int) error {
	if m.Address != 0 {
		return errors.New("is in GPU memory but the group is on the CPU")
	}
	return nil
}

func (e *engine) Place(p *device.Placement, table *wire.Placement, _ uintptr) error {
	if p.Placement == nil {
		p.Rows.Host = make([]byte, 8*e.experts)
	}
	p.Placement = table
	return nil
}

func (e *engine) ExpertRows(counters device.Memory) ([]uint64, error) {
	rows := make([]uint64, e.experts)
	for expert := range rows {
		rows[expert] = wire.At[atomic.Uint64](counters.Host, 8*expert).Load()
	}
	return rows, nil
}

func (e *engine) Retire() { e.stop() }

func (e *engine) Close() error {
	e.stop()
	hostmem.Free(e.private)
	return nil
}

func (*engine) Quantize(codes []byte, scales []float32, row []uint16, next *uint16, f16, pow2 bool) {
	quantizeRow(codes, scales, row, next, f16, pow2)
}

func (*engine) Scatter(to []*byte, row []byte, stream bool) { scatterRow(to, row, stream) }
func (*engine) FenceStreams()                               { fenceStreams() }

func (*engine) Sum(to []uint16, rows []*uint16, weights []float32, f16 bool) {
	sumRows(to, rows, weights, f16)
}

func (*engine) SumFP8(to []uint16, rows []*byte, scalesAt int, weights []float32, addend *uint16, f16 bool) {
	sumFP8Rows(to, rows, scalesAt, weights, addend, f16)
}
