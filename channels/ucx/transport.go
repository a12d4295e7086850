// Package ucx is the transport between processes and hosts. It links with UCX 1.13 or later.
//
// A channel is one UCP endpoint. A rank has Workers × Channels of them to each peer, and each worker has
// a thread; a caller that waits drives the first worker itself. UCX's own environment variables apply,
// and its log goes to the mesh's Logger unless UCX_LOG_FILE is set. Traffic is not encrypted.
package ucx

import (
	"cmp"
	"fmt"

	"github.com/epmesh/epmesh/internal/mesh/link"
)

// Way is how bytes travel between two ranks.
type Way uint8

const (
	// Auto chooses for each peer: SHM on one host, else RMA if UCX finds an RDMA path, else TCP.
	Auto Way = iota
	// SHM maps each peer's window and reads it in place, so the channels carry no payload.
	SHM
	// TCP sends active messages, striped over the channels.
	TCP
	// RMA puts, striped over the channels, then flushes and signals. It needs an RDMA network,
	// or on one host runs on UCX's shared-memory lanes.
	RMA
)

func (w Way) String() string {
	if names := [...]string{"auto", "shm", "tcp", "rma"}; int(w) < len(names) {
		return names[w]
	}
	return fmt.Sprintf("way %d", w)
}

const (
	maxWorkers  = 64
	maxChannels = 64
)

// Transport configures UCX for a mesh. All but Devices must be the same on every rank.
type Transport struct {
	// Way is Auto by default. A way that is named and cannot be had is an error.
	Way Way
	// Workers is the number of UCP workers, up to 64: 1 by default.
	Workers int
	// Channels is the number of endpoints that each worker has to each peer, up to 64: 1 by default.
	Channels int
	// Devices lists the network devices to use, as UCX_NET_DEVICES does: "eth0", or "mlx5_0:1". With "lo"
	// nothing listens on any other interface. The default is that variable, or else "lo" for SHM and all
	// devices for the other ways.
	Devices string
}

// NewDriver is called by channels.Connect.
func (t Transport) NewDriver(options link.Options) (link.Driver, error) {
	t.Workers, t.Channels = cmp.Or(t.Workers, 1), cmp.Or(t.Channels, 1)
	switch {
	case t.Way > RMA:
		return nil, fmt.Errorf("ucx: %v is unknown", t.Way)
	case t.Workers < 1 || t.Workers > maxWorkers:
		return nil, fmt.Errorf("ucx: Workers is %d, outside 1..%d", t.Workers, maxWorkers)
	case t.Channels < 1 || t.Channels > maxChannels:
		return nil, fmt.Errorf("ucx: Channels is %d, outside 1..%d", t.Channels, maxChannels)
	}
	if err := t.checkDescriptors(options.Peers); err != nil {
		return nil, fmt.Errorf("ucx: %w", err)
	}
	d, err := openDriver(t, options)
	if err != nil {
		return nil, fmt.Errorf("ucx: %w", err)
	}
	return d, nil
}
