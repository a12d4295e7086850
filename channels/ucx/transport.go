// Package ucx is the transport between processes and hosts. It links with UCX 1.13 or later.
//
// A channel is one UCP endpoint. A rank has Workers × Channels of them to each peer, and each worker has
// a thread; a caller that waits drives the first worker itself. UCX's own environment variables apply,
// and its log goes to the mesh's Logger unless UCX_LOG_FILE is set. Traffic is not encrypted.
package ucx

import (
	"cmp"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/epmesh/epmesh/internal/limits"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/sysfs"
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
	// RMA puts, striped over the channels, and signals when they have landed. It needs an RDMA network,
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

// Transport configures UCX for a mesh. All but Devices and GPU must be the same on every rank.
type Transport struct {
	// Way is Auto by default. A way that is named and cannot be had is an error.
	Way Way
	// Workers is the number of UCP workers, up to 64: 1 by default.
	Workers int
	// Channels is the number of endpoints that each worker has to each peer, up to 64: 1 by default.
	Channels int
	// Devices lists the network devices to use, as UCX_NET_DEVICES does: "eth0", or "mlx5_0:1". A name that this
	// host lacks is an error. Nothing listens beyond loopback and these devices, unless they are all RDMA ports
	// without an IP address: then name an interface beside them, as in "mlx5_0:1,eth0". The default is that
	// variable, or else "lo" for SHM and all devices for the other ways.
	//
	// The channels spread evenly over several RDMA ports that are named here, as in "mlx5_0:1,mlx5_1:1", or without
	// any, over several interfaces, as in "eth0,eth1". Each is paired with a peer's device on its subnet, or if no two
	// share one, with that at its place in the peer's list. Devices that differ in speed, and the variable's, are
	// left to UCX's choice.
	Devices string
	// GPU is the PCI address of this rank's GPU, which cuda.Device.PCIAddress gives. Unless devices are named,
	// Auto and RMA then use only the RDMA port nearest to it, and GPUs that are equally near to several ports
	// spread over them. Those ports must be able to reach the other hosts'. Without it a rank takes the first of
	// the fastest ports, which a host's ranks then share.
	GPU string
}

// NewDriver is called by channels.Connect.
func (t Transport) NewDriver(options link.Options) (link.Driver, error) {
	t.Workers, t.Channels = cmp.Or(t.Workers, 1), cmp.Or(t.Channels, 1)
	switch {
	case t.Way > RMA:
		return nil, fmt.Errorf("ucx: %v is unknown", t.Way)
	case t.Workers < 1 || t.Workers > maxWorkers:
		return nil, mesh.Explain(mesh.ErrBadInput, "ucx: Workers is %d, outside 1..%d", t.Workers, maxWorkers)
	case t.Channels < 1 || t.Channels > maxChannels:
		return nil, mesh.Explain(mesh.ErrBadInput, "ucx: Channels is %d, outside 1..%d", t.Channels, maxChannels)
	}
	d, err := t.open(options)
	if err != nil {
		return nil, fmt.Errorf("ucx: %w", err)
	}
	return d, nil
}

// local is what a driver knows of its host's devices and limits.
type local struct {
	network  network
	rails    []string // the Devices of each
	needs    limits.Transport
	tls      string
	log      *slog.Logger
	mapped   atomic.Bool // some peer expects to map our memory
	unshared sync.Once
}

// open checks the transport against this host before anything listens, and then starts UCX.
func (t Transport) open(options link.Options) (d *driver, err error) {
	if t.GPU != "" {
		if t.GPU, err = sysfs.ParsePCI(t.GPU); err != nil {
			return nil, fmt.Errorf("the transport's GPU: %w", err)
		}
	}
	interfaces, err := localInterfaces()
	if err != nil {
		return nil, err
	}
	here := &local{log: options.Logger, tls: t.ucxConfig()["TLS"]}
	if here.network, err = t.chooseNetwork(withRDMAPorts(interfaces, sysfs.Local()), here.log); err != nil {
		return nil, err
	}
	logger.Store(options.Logger)
	here.needs = limits.Transport{Way: t.Way.String(), Workers: t.Workers, Channels: t.Channels}
	here.needs.Interfaces, here.needs.RDMAPorts = here.network.count()
	if nearest := t.nearestDevices(sysfs.Local(), t.offered, here.log); nearest != t.Devices {
		t.Devices, here.needs.RDMAPorts = nearest, 1
	}
	here.rails = t.railDevices(here.network, t.offered, here.log)
	here.needs.Rails = len(here.rails)

	if err := here.needs.CheckDescriptors(here.needs.Descriptors(options.Peers)); err != nil {
		return nil, err
	}
	if err := here.needs.CheckDescriptors(here.needs.Descriptors(options.MaxPeers)); err != nil {
		here.log.Warn("ranks that join later may be refused before there are MaxRanks", "error", err)
	}
	if d, err = openDriver(t, here, options); err != nil {
		return nil, t.explainOpening(err, here.needs, options.Peers+1)
	}
	return d, nil
}

func (d *driver) CheckRoom(peers int) error {
	return d.local.needs.CheckDescriptors(d.local.needs.LateDescriptors(peers))
}
