//go:build cudasim

package sim

/*
static void* thread_state(void) {
  static __thread unsigned long long state[64];
  return state;
}
*/
import "C"

import "sync/atomic"

// A thread is what the driver keeps for each OS thread. It must fit in the 512 bytes above.
type thread struct {
	id          uint64
	captureMode uint32
	depth       int
	contexts    [32]uintptr
}

var threads atomic.Uint64

// thisThread is for entry points: called from C, they stay on their caller's thread.
func thisThread() *thread {
	t := (*thread)(C.thread_state())
	if t.id == 0 {
		t.id = threads.Add(1)
	}
	return t
}
