package inproc

import (
	"context"
	"errors"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/epmesh/epmesh/internal/mesh/link"
)

var errUnreachable = errors.New("nothing listens at its address")

var longAgo = time.Unix(1, 0)

type driver struct {
	network *Network
	rank    int
	name    string
	calls   chan *conn
	closed  chan struct{} // of the listener
	closing sync.Once
	dead    atomic.Bool
	conns   sync.Map // of *conn
}

func (n *Network) newName() string {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.serial++
	return strconv.FormatUint(n.serial, 10)
}

func (d *driver) CheckRoom(int) error { return nil }
func (d *driver) Settings() []link.Setting {
	return []link.Setting{{Name: "transport", Value: "inproc"}}
}

func (d *driver) Listen() (net.Listener, []string, error) { return listener{d}, []string{d.name}, nil }

func (d *driver) Reachable(addresses []string) []string { return addresses }

func (d *driver) Dial(ctx context.Context, address string) (net.Conn, error) {
	d.network.mu.Lock()
	other := d.network.drivers[address]
	d.network.mu.Unlock()
	if other == nil || d.dead.Load() || d.network.isCut(d.rank, other.rank) {
		return nil, errUnreachable
	}
	near, far := net.Pipe()
	ours, theirs := newConn(near, d, other.rank), newConn(far, other, d.rank)
	err := errUnreachable
	select {
	case other.calls <- theirs:
		return ours, nil
	case <-other.closed:
	case <-ctx.Done():
		err = ctx.Err()
	}
	ours.hangUp()
	theirs.hangUp()
	return nil, err
}

func (d *driver) WorkerAddress() []byte { return nil }

func (d *driver) Connect(_ context.Context, rank int, _ []byte, _ func(error)) (link.Link, error) {
	return &channel{driver: d, peer: rank}, nil
}

func (d *driver) Poll() bool      { return false } // a send is done when it returns
func (d *driver) Release()        {}
func (d *driver) InProcess() bool { return true }

func (d *driver) kill() {
	d.dead.Store(true)
	d.Close()
}

func (d *driver) Close() {
	listener{d}.Close()
	for c := range d.conns.Range {
		c.(*conn).hangUp()
	}
	d.network.mu.Lock()
	defer d.network.mu.Unlock()
	delete(d.network.drivers, d.name)
}

type listener struct{ *driver }

func (l listener) Accept() (net.Conn, error) {
	select {
	case c := <-l.calls:
		return c, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l listener) Close() error {
	l.closing.Do(func() { close(l.closed) })
	return nil
}

func (l listener) Addr() net.Addr { return &net.UnixAddr{Net: "inproc", Name: l.name} }

// conn is one end of a control connection. Across a cut it loses its writes, and its hanging up too.
type conn struct {
	net.Conn
	owner  *driver
	peer   int
	silent atomic.Bool
}

func newConn(pipe net.Conn, owner *driver, peer int) *conn {
	c := &conn{Conn: pipe, owner: owner, peer: peer}
	owner.conns.Store(c, nil)
	return c
}

func (c *conn) lost() bool {
	if c.owner.network.isCut(c.owner.rank, c.peer) {
		c.silent.Store(true)
	}
	return c.silent.Load()
}

func (c *conn) Write(p []byte) (int, error) {
	if c.lost() || c.owner.dead.Load() {
		return len(p), nil
	}
	return c.Conn.Write(p)
}

func (c *conn) Close() error {
	if c.lost() { // ends our own reads, and leaves the pipe to the driver's Close
		return c.SetDeadline(longAgo)
	}
	c.hangUp()
	return nil
}

func (c *conn) hangUp() {
	c.Conn.Close()
	c.owner.conns.Delete(c)
}
