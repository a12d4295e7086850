package ep

import (
	"context"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/wire"
)

// pipeline takes the chunks of one call through the free areas in turn. After an error it does nothing.
type pipeline struct {
	g      *Group
	ctx    context.Context
	whole  device.Call
	chunks int
	areas  [wire.MaxAreas]*area
	width  int

	report exchange.Report
	err    error
}

// run keeps one chunk's rows travelling while it works on another's.
func (p *pipeline) run() {
	if p.width == 1 {
		for chunk := range p.chunks {
			p.send(chunk)
			p.answer(chunk)
			p.finish(chunk)
		}
		return
	}
	p.send(0)
	p.answer(0)
	p.send(1)
	for chunk := 1; chunk < p.chunks; chunk++ {
		combining := p.whole.Layout.Variant.Along == wire.CombineAlong
		if combining {
			p.answer(chunk)
		}
		p.finish(chunk - 1)
		p.send(chunk + 1)
		if !combining {
			p.answer(chunk)
		}
	}
	p.finish(p.chunks - 1)
}

func (p *pipeline) step(chunk int) *exchange.Step { return p.areas[chunk%p.width].Step }

func (p *pipeline) send(chunk int) {
	if p.err != nil || chunk == p.chunks {
		return
	}
	s, l := p.step(chunk), p.whole.Layout
	p.whole.Area, p.whole.Serial, p.whole.Chunk = s.Area, s.Serial, chunk
	s.Call = p.whole
	before := min(s.FirstToken(), s.Tokens)
	s.Tokens = min(s.Tokens-before, l.MostRecords)

	tokenBytes := l.Output.Stride
	if l.Format == wire.Opaque {
		tokenBytes = l.OpaqueBytes
	}
	skip(&s.X, before*tokenBytes)
	skip(&s.Scales, before*l.OpaqueScaleBytes)
	skip(&s.Weights, before*4*l.TopK)
	skip(&s.SlotGradients, before*4*l.TopK)
	skip(&s.Y, before*l.Output.Stride)
	skip(&s.Addend, before*l.Output.Stride)
	p.err = p.g.dispatch.SendChunk(s)
}

// skip moves on in memory that may be none.
func skip(m *device.Memory, bytes int) {
	if m.Address != 0 || m.Host != nil {
		*m = m.From(bytes)
	}
}

func (p *pipeline) answer(chunk int) {
	if p.err == nil {
		p.err = p.g.dispatch.ReceiveChunk(p.ctx, p.step(chunk))
	}
	if p.err == nil {
		p.err = p.g.combine.Send(p.step(chunk))
	}
}

func (p *pipeline) finish(chunk int) {
	if p.err != nil {
		return
	}
	var report *exchange.Report
	if report, p.err = p.g.combine.Receive(p.ctx, p.step(chunk)); report == nil {
		return
	}
	p.report.Tokens = append(p.report.Tokens, report.Tokens...)
	for _, fault := range report.Faults {
		if !p.report.Faults.Has(fault.Rank) {
			p.report.Faults = append(p.report.Faults, fault)
		}
	}
}
