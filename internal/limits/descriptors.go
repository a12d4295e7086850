package limits

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// The most descriptors that each part of a rank holds at one time.
const (
	// UCX's event thread, and the control port on loopback.
	rankDescriptors = 4
	// Reading a directory store takes 8. The rest is for the files and sockets that UCX opens for a moment.
	briefDescriptors = 12
	// The two workers that map peers' memory.
	mapperDescriptors = 8
	// An epoll set, two eventfds and a timer, and four for the two kinds of shared memory.
	workerDescriptors = 8
	// A worker's listening socket and epoll set.
	interfaceDescriptors = 2
	// A worker's event channels for up to five transports, and the device's own files.
	portDescriptors = 10
)

// Descriptors returns the most file descriptors that opening the transport and connecting to peers can take.
func (t Transport) Descriptors(peers int) int {
	need := rankDescriptors + t.ucpWorkers()*workerDescriptors + t.LateDescriptors(peers)
	need += 2 * t.Interfaces // the control port, on an address of each family
	if t.mapsPeers() {
		need += mapperDescriptors
	}
	if t.Way != "rma" {
		need += t.ucpWorkers() * t.railInterfaces() * interfaceDescriptors
	}
	if t.Way == "auto" || t.Way == "rma" {
		need += t.Workers * t.RDMAPorts * portDescriptors
	}
	if t.Way == "auto" && t.RDMAPorts > 0 { // the worker for peers on this host
		need += workerDescriptors + interfaceDescriptors
	}
	return need
}

// LateDescriptors returns the most that an open transport can take in order to connect to further peers.
func (t Transport) LateDescriptors(peers int) int { return briefDescriptors + t.peerDescriptors(peers) }

// peerDescriptors counts twice, since both ends call at once, for the control connection and for each channel. One of
// the two connections is then closed.
func (t Transport) peerDescriptors(peers int) int {
	if t.Way == "rma" {
		return 2 * peers
	}
	return 2 * peers * (1 + t.Workers*t.Channels)
}

// CheckDescriptors returns an error with the figures unless this process can open so many more.
func (t Transport) CheckDescriptors(more int) error {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) != nil {
		return nil
	}
	open, err := os.ReadDir("/proc/self/fd")
	need := uint64(len(open) + more)
	if errors.Is(err, unix.EMFILE) {
		need += limit.Cur
	}
	if need <= limit.Cur {
		return nil
	}
	return fmt.Errorf("connecting may take %d file descriptors but the limit is %d: raise it with ulimit -n, or lower Workers (%d) or Channels (%d)",
		need, limit.Cur, t.Workers, t.Channels)
}
