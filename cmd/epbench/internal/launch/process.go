package launch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"time"
)

// ErrFinished is for a rank whose role has returned nil, so that no more messages will come.
var ErrFinished = errors.New("finished")

// Process is the parent's handle on one incarnation of a rank, be it a process or a goroutine.
type Process struct {
	Rank int

	line    *line
	process *os.Process // nil for a goroutine
	kill    func()
	ended   chan struct{}
	exit    error // valid once ended
}

// Send sends a message to the rank's [Parent.Receive].
func (p *Process) Send(message any) error {
	if err := p.line.send(message); err != nil {
		return fmt.Errorf("cannot reach rank %d: %w", p.Rank, err)
	}
	return nil
}

// Receive decodes the rank's next message. When there are no more it returns the role's error,
// an error that says how the process died, or ErrFinished.
func (p *Process) Receive(ctx context.Context, message any) error {
	if err := p.line.receive(ctx, message); !errors.Is(err, io.EOF) {
		return err
	}
	select {
	case <-p.ended:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if p.exit != nil {
		return fmt.Errorf("rank %d died (%w)", p.Rank, p.exit)
	}
	return fmt.Errorf("rank %d has %w", p.Rank, ErrFinished)
}

// IsKill reports whether an error of Receive says that the process died of SIGKILL.
func IsKill(err error) bool {
	exit, ok := errors.AsType[*exec.ExitError](err)
	if !ok {
		return false
	}
	status, _ := exit.Sys().(syscall.WaitStatus)
	return status.Signaled() && status.Signal() == syscall.SIGKILL
}

// Kill ends the rank without warning, even if it is stopped, and waits for that. Peers see a goroutine
// go as they would a process, and its context ends.
func (p *Process) Kill() {
	select {
	case <-p.ended:
	default:
		p.kill()
		<-p.ended
	}
}

// dismiss ends the rank as its parent's death would, and kills it only if that fails.
func (p *Process) dismiss() {
	p.line.close()
	if p.Signal(syscall.SIGCONT) == nil {
		select {
		case <-p.ended:
		case <-time.After(2 * windDown):
		}
	}
	p.Kill()
}

// Signal sends a signal, such as SIGSTOP or SIGCONT, to a rank that is a process.
func (p *Process) Signal(signal os.Signal) error {
	if p.process == nil {
		return fmt.Errorf("rank %d is a goroutine, which takes no signals", p.Rank)
	}
	return p.process.Signal(signal)
}

// PID returns the id of the rank's process, which for a goroutine is this one.
func (p *Process) PID() int {
	if p.process == nil {
		return os.Getpid()
	}
	return p.process.Pid
}

// Ended is closed when the rank has ended.
func (p *Process) Ended() <-chan struct{} { return p.ended }
