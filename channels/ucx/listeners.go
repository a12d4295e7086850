package ucx

import (
	"errors"
	"net"
	"sync"
)

// listeners accepts on several addresses.
type listeners struct {
	all     []net.Listener
	calls   chan call
	closed  chan struct{}
	closing sync.Once
	work    sync.WaitGroup
}

type call struct {
	conn net.Conn
	err  error
}

func merge(all []net.Listener) net.Listener {
	if len(all) == 1 {
		return all[0]
	}
	l := &listeners{all: all, calls: make(chan call), closed: make(chan struct{})}
	for _, one := range all {
		l.work.Go(func() { l.pass(one) })
	}
	return l
}

func (l *listeners) pass(from net.Listener) {
	for {
		conn, err := from.Accept()
		select {
		case l.calls <- call{conn, err}:
		case <-l.closed:
			if err == nil {
				conn.Close()
			}
			return
		}
	}
}

func (l *listeners) Accept() (net.Conn, error) {
	select {
	case c := <-l.calls:
		return c.conn, c.err
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *listeners) Addr() net.Addr { return l.all[0].Addr() }

func (l *listeners) Close() (err error) {
	l.closing.Do(func() { close(l.closed) })
	for _, one := range l.all {
		err = errors.Join(err, one.Close())
	}
	l.work.Wait()
	return err
}
