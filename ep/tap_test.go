package ep_test

import (
	"context"
	"net"
	"sync/atomic"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/kernels/cpu"
)

// tap is a transport that shows edit whatever is about to be written to a control connection.
type tap struct {
	channels.Transport
	edit func(written []byte) []byte // returns as many bytes
}

func (t tap) NewDriver(options link.Options) (link.Driver, error) {
	driver, err := t.Transport.NewDriver(options)
	return tappedDriver{driver, t}, err
}

type tappedDriver struct {
	link.Driver
	tap tap
}

func (d tappedDriver) Dial(ctx context.Context, address string) (net.Conn, error) {
	conn, err := d.Driver.Dial(ctx, address)
	return tappedConn{conn, d.tap}, err
}

func (d tappedDriver) Listen() (net.Listener, []string, error) {
	listener, addresses, err := d.Driver.Listen()
	return tappedListener{listener, d.tap}, addresses, err
}

type tappedListener struct {
	net.Listener
	tap tap
}

func (l tappedListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return tappedConn{conn, l.tap}, err
}

type tappedConn struct {
	net.Conn
	tap tap
}

func (c tappedConn) Write(p []byte) (int, error) { return c.Conn.Write(c.tap.edit(p)) }

// meter is a transport that notes the largest region of host memory that it has allocated.
type meter struct {
	channels.Transport
	largest *atomic.Int64
}

func (m meter) NewDriver(options link.Options) (link.Driver, error) {
	driver, err := m.Transport.NewDriver(options)
	return meteredDriver{driver, m.largest}, err
}

type meteredDriver struct {
	link.Driver
	largest *atomic.Int64
}

func (d meteredDriver) Alloc(bytes int) (link.Region, error) {
	d.largest.Store(max(d.largest.Load(), int64(bytes)))
	return d.Driver.Alloc(bytes)
}

// glassCPU is a CPU that shows its memory, and can be held up between a wait and the reading that follows.
type glassCPU struct {
	cpu.Device
	device.Setup
	mapped [][]byte // of its peers, in order: the inboxes of each, then the windows
	before func(half)
	y      ep.Tensor // sums into this are the combine's receive half
}

func (g *glassCPU) NewEngine(setup device.Setup) (device.Engine, error) {
	engine, err := g.Device.NewEngine(setup)
	if err != nil {
		return nil, err
	}
	g.Setup = setup
	return glassEngine{engine.(device.CPU), g}, nil
}

type glassEngine struct {
	device.CPU
	glass *glassCPU
}

func (e glassEngine) Scatter(to []*byte, row []byte, stream bool) {
	e.glass.before(receiveDispatch)
	e.CPU.Scatter(to, row, stream)
}

func (e glassEngine) Sum(to []uint16, rows []*uint16, weights []float32, f16 bool) {
	if y := ep.Data[uint16](e.glass.y); len(y) > 0 && &y[0] == &to[0] {
		e.glass.before(receiveCombine)
	}
	e.CPU.Sum(to, rows, weights, f16)
}

// glassTransport tells a glassCPU what its rank maps.
type glassTransport struct {
	channels.Transport
	glass *glassCPU
}

func (t glassTransport) NewDriver(options link.Options) (link.Driver, error) {
	driver, err := t.Transport.NewDriver(options)
	return glassDriver{driver, t.glass}, err
}

type glassDriver struct {
	link.Driver
	glass *glassCPU
}

func (d glassDriver) Connect(ctx context.Context, rank int, address []byte, broken func(error)) (link.Link, error) {
	inner, err := d.Driver.Connect(ctx, rank, address, broken)
	return glassLink{inner, d.glass}, err
}

type glassLink struct {
	link.Link
	glass *glassCPU
}

func (l glassLink) Map(descriptor []byte) (link.Mapping, error) {
	mapping, err := l.Link.Map(descriptor)
	if mapping != nil {
		l.glass.mapped = append(l.glass.mapped, mapping.Bytes())
	}
	return mapping, err
}

// theirInbox returns the inbox that the one peer has for this rank, in their first session.
func (g *glassCPU) theirInbox() []byte { return g.mapped[0] }
