package launch

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

// Role is what a rank does, under a name by which a new process finds it.
type Role struct {
	name string
	work func(context.Context, *Parent) error
}

var roles = map[string]*Role{}

// NewRole defines a role. Call it while packages are initialised, so that every process knows the same roles.
// The error of work goes to the parent's [Process.Receive], and is not printed.
func NewRole(name string, work func(context.Context, *Parent) error) *Role {
	roles[name] = &Role{name, work}
	return roles[name]
}

func (r *Role) play(ctx context.Context, parent *Parent) {
	if err := r.work(ctx, parent); err != nil {
		parent.Fail(err)
	}
}

// Parent is a rank's handle on whoever started it.
type Parent struct {
	Rank      int
	Store     rendezvous.Store // where the launcher's ranks meet
	Directory string           // that store's, if they are processes
	Network   *inproc.Network  // nil unless they are goroutines

	line *line
}

// Send sends a message to [Process.Receive]. Any goroutine may call it.
func (p *Parent) Send(message any) error { return p.line.send(message) }

// Receive decodes the next message from [Process.Send].
func (p *Parent) Receive(ctx context.Context, message any) error { return p.line.receive(ctx, message) }

// Fail tells the parent of an error now, ahead of the role's return.
func (p *Parent) Fail(err error) {
	_ = p.line.post(envelope{Failure: usage.Pack(err)}) // a parent that is gone needs no telling
}

// parentFD is where a process finds its socket: the first descriptor after the standard ones.
const parentFD = 3

// windDown is how long a role gets to return once its parent has gone. A process that exited while UCX was
// making a shared segment would leave that behind.
const windDown = time.Second

// Serve is the whole life of a rank process, given the arguments after [Command]. It returns when the role
// has ended or the parent has gone, and the process must then exit at once.
func Serve(args []string) error {
	misuse := usage.Errorf("%s is how epbench starts its own ranks: to start one yourself, use --store", Command)
	if len(args) != 3 || roles[args[0]] == nil {
		return misuse
	}
	role, directory := roles[args[0]], args[2]
	rank, err := strconv.Atoi(args[1])
	if _, notSocket := unix.Getsockname(parentFD); errors.Join(err, notSocket) != nil {
		return misuse
	}
	// The kernel hangs up on a stopped process whose parent dies, which must live to clean up.
	signal.Ignore(syscall.SIGHUP)
	unix.CloseOnExec(parentFD)
	if err := unix.SetNonblock(parentFD, true); err != nil {
		return err
	}

	parent := &Parent{Rank: rank, Directory: directory, line: listen(os.NewFile(parentFD, "parent"))}
	if directory != "" {
		parent.Store, err = rendezvous.Dir(directory, "")
	}
	if err != nil {
		parent.Fail(err)
		<-parent.line.hungUp
		removeDirectory(directory)
		return nil
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	played := make(chan struct{})
	go func() {
		defer close(played)
		role.play(ctx, parent)
	}()
	select {
	case <-played:
		if !isOrphan() {
			return nil
		}
	case <-parent.line.hungUp:
		cancel()
		select {
		case <-played:
		case <-time.After(windDown):
		}
	}
	removeDirectory(directory)
	return nil
}

// isOrphan asks the socket itself, since its reader may not have run yet.
func isOrphan() bool {
	socket := []unix.PollFd{{Fd: parentFD, Events: unix.POLLRDHUP}}
	_, err := unix.Poll(socket, 0)
	return err == nil && socket[0].Revents != 0
}
