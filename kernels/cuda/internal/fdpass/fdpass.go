// Package fdpass hands a file descriptor to other processes of this host that have a ticket for it.
// It uses an abstract Unix socket, which leaves no file behind.
package fdpass

import (
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	timeout     = 5 * time.Second
	acceptPause = 10 * time.Millisecond
)

// Ticket says where to ask. Anyone can list socket names, so it has a password too.
type Ticket struct{ Socket, Password string }

// Server gives out one descriptor until it is closed.
type Server struct {
	Ticket   Ticket
	listener *net.UnixListener
	work     sync.WaitGroup
}

// Serve offers fd, which must stay open until the server is closed.
func Serve(fd int) (*Server, error) {
	ticket := Ticket{Socket: "@epmesh-" + rand.Text(), Password: rand.Text()}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: ticket.Socket})
	if err != nil {
		return nil, err
	}
	s := &Server{Ticket: ticket, listener: listener}
	s.work.Go(func() { s.accept(fd) })
	return s, nil
}

// accept goes on after any error but that of closing. A process that has run out of descriptors may soon have
// some again, and the caller waits in the socket's queue until then.
func (s *Server) accept(fd int) {
	for {
		switch conn, err := s.listener.AcceptUnix(); {
		case err == nil:
			s.work.Go(func() { s.answer(conn, fd) })
		case errors.Is(err, net.ErrClosed):
			return
		default:
			time.Sleep(acceptPause)
		}
	}
}

func (s *Server) answer(conn *net.UnixConn, fd int) {
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(timeout))
	password := make([]byte, len(s.Ticket.Password))
	if _, err := io.ReadFull(conn, password); err == nil && subtle.ConstantTimeCompare(password, []byte(s.Ticket.Password)) == 1 {
		_, _, _ = conn.WriteMsgUnix([]byte{1}, unix.UnixRights(fd), nil) // the caller notices a failure
	}
}

// Close stops serving.
func (s *Server) Close() error {
	defer s.work.Wait()
	return s.listener.Close()
}

// Fetch returns a descriptor of the caller's own for what the ticket stands for.
func Fetch(ticket Ticket) (int, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: ticket.Socket})
	if err != nil {
		return -1, err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(timeout))
	if _, err := io.WriteString(conn, ticket.Password); err != nil {
		return -1, err
	}
	control := make([]byte, unix.CmsgSpace(4))
	_, size, _, _, err := conn.ReadMsgUnix(make([]byte, 1), control)
	if err != nil {
		return -1, err
	}
	if messages, _ := unix.ParseSocketControlMessage(control[:size]); len(messages) == 1 {
		if fds, _ := unix.ParseUnixRights(&messages[0]); len(fds) == 1 {
			return fds[0], nil
		}
	}
	return -1, errors.New("no descriptor was sent")
}
