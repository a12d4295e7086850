package soak_test

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// host is a thread with a network and System V memory of its own, which the processes that it starts inherit.
// The namespaces have no names, so the kernel removes them with the last of those, however the test ends.
type host struct {
	t      *testing.T
	thread int
	calls  chan func()
}

func newHost(t *testing.T) *host {
	h := &host{t: t, calls: make(chan func())}
	made := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that no other goroutine finds itself in the namespaces
		h.thread = unix.Gettid()
		made <- unix.Unshare(unix.CLONE_NEWNET | unix.CLONE_NEWIPC)
		for call := range h.calls {
			call()
		}
	}()
	t.Cleanup(func() { close(h.calls) })
	if err := <-made; err != nil {
		t.Skipf("making a network namespace needs CAP_SYS_ADMIN: %v", err)
	}
	return h
}

func (h *host) do(call func() error) error {
	result := make(chan error)
	h.calls <- func() { result <- call() }
	return <-result
}

// ip runs lines of ip(8)'s commands on the host.
func (h *host) ip(format string, args ...any) error {
	return h.do(func() error {
		cmd := exec.Command("ip", "-batch", "-")
		cmd.Stdin = strings.NewReader(fmt.Sprintf(format, args...) + "\n")
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("ip: %w: %s", err, out)
		}
		return nil
	})
}

// enter is the start of a command that runs the rest on the host.
func (h *host) enter() []string {
	return []string{"nsenter", fmt.Sprintf("--net=/proc/%d/task/%d/ns/net", os.Getpid(), h.thread)}
}

// hubAddress is that of the bridge. No namespace has a way to the machine's own interfaces.
const hubAddress = "10.77.0.254"

// newNetwork returns a hub with a bridge, and hosts whose eth0 are its ports port0, port1 and so on.
func newNetwork(t *testing.T, n int) (hub *host, hosts []*host) {
	for _, program := range []string{"ip", "nsenter", "etcd"} {
		if _, err := exec.LookPath(program); err != nil {
			t.Skipf("%s is not installed (scripts/need netns etcd)", program)
		}
	}
	hub = newHost(t)
	if err := hub.ip("link add hub type bridge\nlink add probe type veth\nlink delete probe"); err != nil {
		t.Skipf("this needs CAP_NET_ADMIN, and a kernel with bridges and veth: %v", err)
	}
	require.NoError(t, hub.ip("link set lo up\naddress add %s/24 dev hub\nlink set hub up", hubAddress))
	for i := range n {
		h := newHost(t)
		require.NoError(t, hub.ip("link add port%d type veth peer name eth0 netns %d\nlink set port%[1]d master hub up", i, h.thread))
		require.NoError(t, h.ip("link set lo up\naddress add 10.77.0.%d/24 dev eth0\nlink set eth0 up", i+1))
		hosts = append(hosts, h)
	}
	return hub, hosts
}
