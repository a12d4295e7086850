// Package launch starts ranks on this host, as processes of the running executable or as goroutines, and
// exchanges JSON messages with them. It sees to it that they and their directory end with their parent,
// however that ends.
//
// A rank runs a [Role]. A program that starts processes must call [Serve] when its first argument is [Command].
package launch

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/channels/rendezvous"
)

// Command is the first argument of a rank process.
const Command = "launched-rank"

// Launcher is the ranks of one job. It is safe for concurrent use. The zero Launcher starts processes that are
// given no store.
type Launcher struct {
	directory string           // the store of processes
	store     rendezvous.Store // and of goroutines
	network   *inproc.Network

	mu      sync.Mutex
	started []*Process
}

// NewLauncher returns a launcher with no ranks yet, which must be closed. With inProcess its ranks are goroutines.
func NewLauncher(inProcess bool) (*Launcher, error) {
	if inProcess {
		return &Launcher{store: rendezvous.Memory(), network: &inproc.Network{}}, nil
	}
	directory, err := os.MkdirTemp("", "epbench-")
	if err != nil {
		return nil, fmt.Errorf("cannot make a directory for the ranks to meet in (set TMPDIR): %w", err)
	}
	return &Launcher{directory: directory}, nil
}

// Start starts a rank in a role. To replace a rank, kill it and start its number again.
func (c *Launcher) Start(role *Role, rank int) (*Process, error) {
	ours, theirs, err := newLine()
	if err != nil {
		return nil, fmt.Errorf("cannot start rank %d: %w", rank, err)
	}
	p := &Process{Rank: rank, ended: make(chan struct{})}
	if c.network != nil {
		c.startGoroutine(p, role, theirs)
	} else if err := c.startProcess(p, role, theirs); err != nil {
		ours.Close()
		return nil, fmt.Errorf("cannot start rank %d: %w", rank, err)
	}
	p.line = listen(ours)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.started = append(c.started, p)
	return p, nil
}

func (c *Launcher) startGoroutine(p *Process, role *Role, socket *os.File) {
	ctx, cancel := context.WithCancel(context.Background())
	parent := &Parent{Rank: p.Rank, Store: c.store, Network: c.network, line: listen(socket)}
	p.kill = func() {
		parent.line.close()
		c.network.Kill(p.Rank)
		cancel()
	}
	go func() {
		defer close(p.ended)
		defer cancel()
		defer parent.line.close()
		role.play(ctx, parent)
	}()
}

func (c *Launcher) startProcess(p *Process, role *Role, socket *os.File) error {
	defer socket.Close()
	self, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.Command(self, Command, role.name, strconv.Itoa(p.Rank), c.directory)
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = os.Stderr, os.Stderr, []*os.File{socket}
	// In a group of its own, a rank leaves Ctrl-C to its parent. If the parent dies, SIGCONT lets even a
	// stopped rank see its socket close and clean up, which SIGKILL would not.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGCONT}
	if err := cmd.Start(); err != nil {
		return err
	}
	p.process = cmd.Process
	p.kill = func() { _ = cmd.Process.Kill() } // fails only if it has ended
	go func() {
		defer close(p.ended)
		p.exit = cmd.Wait()
	}()
	return nil
}

// Close gives the ranks the grace to end by themselves, dismisses those that have not, and removes the directory.
func (c *Launcher) Close(grace time.Duration) {
	c.mu.Lock()
	started := c.started
	c.started = nil
	c.mu.Unlock()

	deadline, cancel := context.WithTimeout(context.Background(), grace)
	defer cancel()
	var all sync.WaitGroup
	for _, p := range started {
		all.Go(func() {
			select {
			case <-p.ended:
			case <-deadline.Done():
				p.dismiss()
			}
			p.line.close()
		})
	}
	all.Wait()
	if c.directory != "" {
		removeDirectory(c.directory)
	}
}

// removeDirectory tries again if a rank adds a file meanwhile.
func removeDirectory(path string) {
	for range 100 {
		if os.RemoveAll(path) == nil {
			return
		}
	}
}
