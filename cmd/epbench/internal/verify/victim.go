package verify

import (
	"cmp"
	"context"
	"errors"
	"syscall"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/launch"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/kernels/cpu"
)

// victimOrder is what the victim's parent tells it.
type victimOrder struct {
	harness.Invitation
	Seed uint64
}

var victimRole = launch.NewRole("verify-victim", playVictim)

// playVictim is the life of the rank that is killed. The number of its mesh is that of its case.
func playVictim(ctx context.Context, parent *launch.Parent) error {
	var order victimOrder
	if err := parent.Receive(ctx, &order); err != nil {
		return err
	}
	r, release, err := order.Accept(ctx)
	if err != nil {
		return err
	}
	defer release()
	defer r.Close()
	cases := killCases(order.Setup.Ranks)
	s := &cases[order.Mesh]
	doomed := &doomedCPU{}
	r.Device.Kernels = doomed
	t := newTrial(r, s, order.Seed)
	t.job = nil
	_, err = t.playUntilKill(ctx, func(e *expectation) error {
		// A dispatch scatters each token that arrives. A combine sums the rank's own, and if local, those too.
		arrivals := len(e.arrivals(r.Rank)) / 2
		if doomed.stage, doomed.rows = s.kill, arrivals/2; s.kill == combining && s.config.Combine == ep.Local {
			doomed.rows = (arrivals + s.stream) / 2
		} else if s.kill == combining {
			doomed.rows = s.stream / 2
		}
		return parent.Send(t.wrong)
	})
	return cmp.Or(err, errors.New("it finished its step"))
}

// doomedCPU is the CPU kernels, on one thread. Once stage is set, it kills its process after so many rows of that stage.
type doomedCPU struct {
	cpu.Device
	stage stage
	rows  int
}

func (d *doomedCPU) NewEngine(setup device.Setup) (device.Engine, error) {
	engine, err := d.Device.NewEngine(setup)
	if kernels, ok := engine.(device.CPU); ok && err == nil {
		return doomedEngine{kernels, d}, nil
	}
	return engine, err
}

func (d *doomedCPU) count(row stage) {
	if row != d.stage {
		return
	}
	if d.rows--; d.rows < 0 {
		_ = syscall.Kill(syscall.Getpid(), syscall.SIGKILL) // does not return
	}
}

type doomedEngine struct {
	device.CPU
	doomed *doomedCPU
}

func (e doomedEngine) Scatter(to []*byte, row []byte, stream bool) {
	e.doomed.count(dispatching)
	e.CPU.Scatter(to, row, stream)
}

func (e doomedEngine) Sum(to []uint16, rows []*uint16, weights []float32, f16 bool) {
	e.doomed.count(combining)
	e.CPU.Sum(to, rows, weights, f16)
}

func (e doomedEngine) SumFP8(to []uint16, rows []*byte, scalesAt int, weights []float32, addend *uint16, f16 bool) {
	e.doomed.count(combining)
	e.CPU.SumFP8(to, rows, scalesAt, weights, addend, f16)
}
