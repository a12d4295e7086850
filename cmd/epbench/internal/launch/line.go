package launch

import (
	"context"
	"encoding/json"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

// backlog is how many messages may wait unread before the sender blocks.
const backlog = 1024

// envelope holds a message, or the error with which a role ended.
type envelope struct {
	Body    json.RawMessage `json:",omitempty"`
	Failure *usage.Failure  `json:",omitempty"`
}

// line is one end of the socket between a rank and its parent.
type line struct {
	socket  *os.File
	sending sync.Mutex
	inbox   chan envelope // closed after the last message
	hungUp  chan struct{}
}

func newLine() (ours, theirs *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, nil, err
	}
	return os.NewFile(uintptr(fds[0]), "rank"), os.NewFile(uintptr(fds[1]), "parent"), nil
}

func listen(socket *os.File) *line {
	l := &line{socket: socket, inbox: make(chan envelope, backlog), hungUp: make(chan struct{})}
	go func() {
		defer close(l.hungUp)
		defer close(l.inbox)
		for in := json.NewDecoder(socket); ; {
			var e envelope
			if in.Decode(&e) != nil {
				return
			}
			l.inbox <- e
		}
	}()
	return l
}

func (l *line) send(message any) error {
	body, err := json.Marshal(message)
	if err != nil {
		return err
	}
	return l.post(envelope{Body: body})
}

func (l *line) post(e envelope) error {
	l.sending.Lock()
	defer l.sending.Unlock()
	return json.NewEncoder(l.socket).Encode(e)
}

// receive returns io.EOF once the other end has hung up.
func (l *line) receive(ctx context.Context, message any) error {
	select {
	case e, open := <-l.inbox:
		switch {
		case !open:
			return io.EOF
		case e.Failure != nil:
			return e.Failure.Err()
		}
		return json.Unmarshal(e.Body, message)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (l *line) close() { l.socket.Close() }
