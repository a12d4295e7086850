package ucx

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestAChannelLearnsItsSocket(t *testing.T) {
	r := newRoute(t, Transport{Way: TCP})
	require.True(t, socketsWatched())
	r.sender.Send(r.source, r.fill(1), 1, 1)
	require.Eventually(t, r.sender.Idle, timeout, time.Millisecond)

	ch := r.link.channels[0]
	ch.worker.mu.Lock()
	defer ch.worker.mu.Unlock()
	kind, err := unix.GetsockoptInt(int(ch.c.socket), unix.SOL_SOCKET, unix.SO_PROTOCOL)
	require.NoError(t, err)
	require.Equal(t, unix.IPPROTO_TCP, kind)
}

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
