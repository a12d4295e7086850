package ptx

import (
	"errors"
	"fmt"
)

// FaultKind classifies what a kernel did wrong.
type FaultKind string

// The faults that the interpreter finds.
const (
	OutOfBounds FaultKind = "illegal address"
	Misaligned  FaultKind = "misaligned address"
	Race        FaultKind = "shared-memory race"
	BadSync     FaultKind = "misused barrier"
	Deadlock    FaultKind = "deadlock"
	StepLimit   FaultKind = "step limit"
	Trap        FaultKind = "trap"
)

// Fault is the error of a kernel that went wrong. The launch's seed replays the schedule that led to it.
type Fault struct {
	Kind          FaultKind
	Kernel        string
	Block, Thread int
	Line          int // in the PTX text
	Instruction   string
	Detail        string
}

func (f *Fault) Error() string {
	return fmt.Sprintf("%s in kernel %s, block %d, thread %d, at %s on PTX line %d: %s",
		f.Kind, f.Kernel, f.Block, f.Thread, f.Instruction, f.Line, f.Detail)
}

// ErrStopped is the error of a launch that was ended through [Launch.Stop].
var ErrStopped = errors.New("ptx: the kernel was stopped")

// fault unwinds to Run, which returns the Fault. That keeps error checks out of the per-lane loops.
func (w *warp) fault(kind FaultKind, in *instr, lane int, format string, args ...any) {
	panic(w.newFault(kind, in, lane, fmt.Sprintf(format, args...)))
}

func (w *warp) newFault(kind FaultKind, in *instr, lane int, detail string) *Fault {
	return &Fault{kind, w.grid.kernel.Name, w.block.index, w.thread(lane), in.line, in.name, detail}
}

// explain turns what Run recovered into its error.
func (g *grid) explain(recovered any) error {
	switch r := recovered.(type) {
	case *Fault:
		return r
	case interface{ Addr() uintptr }:
		w := g.running
		return w.newFault(OutOfBounds, &g.kernel.code[w.executing], 0, fmt.Sprintf("host memory at %#x was unmapped under the kernel", r.Addr()))
	}
	return fmt.Errorf("ptx: the interpreter failed in kernel %s: %v", g.kernel.Name, recovered)
}
