// Package cpu runs a group's kernels on the calling goroutine. It is the default device.
//
// The routines that touch rows are plain Go, with AVX2 and AVX-512 twins that are chosen when the program
// starts. All give the same bits. Setting EPMESH_CPU to "avx2" or "go" caps the choice.
package cpu

import (
	"errors"
	"sync/atomic"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/internal/wire"
)

// Device is the CPU.
type Device struct{}

// String names the device and the routines in use.
func (Device) String() string { return "cpu (" + ISA() + ")" }

// NewEngine is called by package ep.
func (Device) NewEngine(setup device.Setup) (device.Engine, error) {
	private, err := hostmem.Alloc(setup.Layout.PrivateBytes)
	if err != nil {
		return nil, err
	}
	return &engine{experts: setup.Layout.Experts, window: setup.Window, private: private}, nil
}

type engine struct {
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

func (e *engine) Retire() {}

func (e *engine) Close() error {
	hostmem.Free(e.private)
	return nil
}

func (*engine) Quantize(codes []byte, scales []float32, row []uint16, f16, pow2 bool) {
	quantizeRow(codes, scales, row, f16, pow2)
}

func (*engine) Scatter(to []*byte, row []byte, stream bool) { scatterRow(to, row, stream) }
func (*engine) FenceStreams()                               { fenceStreams() }

func (*engine) Sum(to []uint16, rows []*uint16, weights []float32, f16 bool) {
	sumRows(to, rows, weights, f16)
}
