// Package limits knows what the UCX transport takes of the file descriptors and the shared memory that a host or a
// container allows. UCX 1.13 can abort when it runs out of the first, and names no cause when it runs out of the second.
package limits

// Transport is what a rank's needs depend on.
type Transport struct {
	Way               string // auto, shm, tcp or rma
	Workers, Channels int
	// The network devices that UCX may use. Loopback is one of the interfaces.
	Interfaces, RDMAPorts int
	// Rails is how many of those the channels spread over, if they do.
	Rails int
}

// ucpWorkers counts each worker once for each rail.
func (t Transport) ucpWorkers() int { return t.Workers * max(t.Rails, 1) }

// railInterfaces returns the most that one rail has. A rail that is an interface does not have the other rails'.
func (t Transport) railInterfaces() int {
	if t.Rails > 1 && (t.Way == "tcp" || t.RDMAPorts == 0) {
		return t.Interfaces - t.Rails + 1
	}
	return t.Interfaces
}

func (t Transport) mapsPeers() bool { return t.Way == "auto" || t.Way == "shm" }
