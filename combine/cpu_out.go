package combine

import (
	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

func (o *onCPU) CopyOutputs(s *exchange.Step) error {
	o.copyOutputs(s, false)
	return nil
}

// copyOutputs copies the rows in use to Out, unless they are there. It may spare this rank's own.
func (o *onCPU) copyOutputs(s *exchange.Step, spareOwn bool) {
	area := &o.Area[s.Area]
	if s.Outputs.Start() == (device.Memory{Host: o.window[area.Out:]}).Start() {
		return
	}
	parts := o.OffsetCount(len(s.Placement.Local)) - 1
	o.job.step, o.job.spareOwn = s, spareOwn
	o.cpu.Split(o.copyRange, parts, 2*len(s.Outputs.Host)/max(1, parts))
}

// copyExperts takes sources instead in the per-token layout.
func (o *onCPU) copyExperts(_, from, to int) {
	s := o.job.step
	area, stride := &o.Area[s.Area], o.Output.Stride
	move := func(first, end uint32) {
		if first < end {
			copy(o.window[area.Out+int(first)*stride:], s.Outputs.Host[int(first)*stride:int(end)*stride])
		}
	}
	offsets := wire.Slice[uint32](o.private, area.Offsets, to+1)
	for part := from; part < to; part++ {
		first := offsets[part]
		if o.PerToken {
			if part != o.rank || !o.job.spareOwn {
				move(first, offsets[part+1])
			}
			continue
		}
		end := first + *wire.At[uint32](o.private, area.Counts+4*part)
		if o.job.spareOwn {
			own := wire.At[wire.Run](o.group.Peers[o.rank].Inbox, area.Runs+wire.RunBytes*part)
			move(first, own.First)
			first = own.First + own.Rows
		}
		move(first, end)
	}
}
