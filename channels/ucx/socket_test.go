package ucx

import (
	"testing"
	"time"
)

func TestClosingDoesNotWaitForAPeerThatTakesNothing(t *testing.T) {
	r := newRoute(t, Transport{Way: TCP})
	ours, theirs := r.link.driver.workers[0], r.target.(*region).driver.workers[0]
	theirs.mu.Lock() // as good as stopped
	defer theirs.mu.Unlock()
	spans := r.fill(1)
	for value := range uint64(16) { // far more than the sockets hold
		r.sender.Send(r.source, spans, 1, value+1)
	}
	time.Sleep(300 * time.Millisecond)

	closed := make(chan struct{})
	go func() {
		defer close(closed)
		r.link.Close()
		for range 10 { // UCX destroys the endpoint in a later round
			ours.lock()
			ours.progress()
			ours.unlock()
		}
	}()
	select {
	case <-closed:
	case <-time.After(timeout):
		t.Error("the worker is stuck on the full socket")
	}
}
