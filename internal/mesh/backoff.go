package mesh

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// The stages of a wait, by how long nothing has happened.
const (
	spinFor    = 5 * time.Microsecond
	ownCoreFor = 500 * time.Microsecond // after this, other goroutines get a turn too
	yieldFor   = 2 * time.Millisecond
)

// Nap returns how long to sleep when nothing has happened for the given time, or 0 if it is too early.
// A nap adds at most a sixteenth to the wait.
func Nap(idle time.Duration) time.Duration {
	if idle < yieldFor {
		return 0
	}
	return idle / 16
}

// Pause passes a little time in a loop that polls memory: it spins, then yields, then sleeps.
// With inProcess, what the loop waits for is the work of another goroutine.
func Pause(idle time.Duration, inProcess bool) {
	switch nap := Nap(idle); {
	case idle < spinFor:
	case nap == 0:
		// Gosched wakes another of Go's threads, which takes a core from a peer process.
		if inProcess || idle > ownCoreFor {
			runtime.Gosched()
		}
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	case nap < time.Millisecond && !inProcess: // Go's own timers round up to a millisecond
		span := unix.NsecToTimespec(int64(nap))
		_ = unix.Nanosleep(&span, nil) // waking early is harmless
	default:
		time.Sleep(min(nap, time.Millisecond))
	}
}
