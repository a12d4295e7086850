package ep_test

import (
	"context"
	"net"

	"github.com/epmesh/epmesh/channels"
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

// glassCPU is a CPU that shows its window, and can be held up between a wait and the reading that follows.
type glassCPU struct {
	cpu.Device
	device.Setup
	before func(half)
}

func (g *glassCPU) NewEngine(setup device.Setup) (device.Engine, error) {
	engine, err := g.Device.NewEngine(setup)
	if err != nil {
		return nil, err
	}
	g.Setup = setup
	return glassEngine{engine.(device.Host), g}, nil
}

type glassEngine struct {
	device.Host
	glass *glassCPU
}

func (e glassEngine) Receive(s *device.HostStep) {
	e.glass.before(receiveDispatch)
	e.Host.Receive(s)
}

func (e glassEngine) Sum(s *device.HostStep) {
	e.glass.before(receiveCombine)
	e.Host.Sum(s)
}
