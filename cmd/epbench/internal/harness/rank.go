package harness

import (
	"context"
	"log/slog"
	"os"
	"slices"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/channels/ucx"
	"github.com/epmesh/epmesh/cmd/epbench/internal/launch"
	"github.com/epmesh/epmesh/internal/mesh"
)

// Enrollment is where a rank joins its job.
type Enrollment struct {
	Rank, LocalRank int
	Members         []int // that start together; by default 0 to Setup.Ranks-1
	MaxRanks        int   // by default one more than the highest member
	Store           rendezvous.Store
	Network         *inproc.Network // for the inproc transport

	phased      *phasedRanks
	directory   string // of Store, for a launched process
	expectsLoss bool   // a peer that fails is not worth a warning
}

// EnrollmentOf returns the enrollment of a rank that was launched.
func EnrollmentOf(parent *launch.Parent) Enrollment {
	return Enrollment{Rank: parent.Rank, LocalRank: parent.Rank, Store: parent.Store, Network: parent.Network, directory: parent.Directory}
}

// Rank is one connected rank and its device.
type Rank struct {
	Enrollment
	Setup  Setup
	Mesh   *channels.Mesh
	Device *Device
	// Progress is for the rank's work to advance. A Job shows rank 0's.
	Progress Progress

	mappings peerMappings // on the simulator
	closers  []func()
}

// Connect opens a rank's device, binds the process if the setup asks for it, and connects to the members.
func Connect(ctx context.Context, setup Setup, enrollment Enrollment) (*Rank, error) {
	if enrollment.Members == nil {
		for rank := range setup.Ranks {
			enrollment.Members = append(enrollment.Members, rank)
		}
	}
	near, err := locate(&setup, enrollment.LocalRank)
	if err != nil {
		return nil, err
	}
	if setup.Bind && enrollment.Network == nil {
		bind(near.cpus, setup.Threads)
	}
	r := &Rank{Enrollment: enrollment, Setup: setup}
	if enrollment.phased != nil {
		r.Device = enrollment.phased.device.share()
	} else if r.Device, err = OpenDevice(setup, near.ordinal); err != nil {
		return nil, err
	}
	if err := r.connect(ctx); err != nil {
		r.Device.Close()
		return nil, err
	}
	return r, nil
}

func (r *Rank) connect(ctx context.Context) (err error) {
	transport, logger := r.transport(), r.Setup.logger(r.Rank)
	if r.Setup.Device == Simulator {
		transport = notingTransport{transport, &r.mappings}
	}
	if r.expectsLoss && !r.Setup.Verbose {
		logger = nil
	}
	r.Mesh, err = channels.Connect(ctx, channels.Config{
		Rank: r.Rank, Members: r.Members, MaxRanks: r.MaxRanks, Store: r.Store,
		Transport: transport, Secret: os.Getenv(SecretVariable), Timeout: r.Setup.Timeout, Logger: logger,
	})
	return err
}

// Scoped returns the same rank with a Device that owns only what is allocated through it, and so can be closed early.
// What it returns is not to be closed itself.
func (r *Rank) Scoped() *Rank {
	scoped := &Rank{Enrollment: r.Enrollment, Setup: r.Setup, Mesh: r.Mesh, Device: r.Device.share()}
	r.OnClose(scoped.Device.Close)
	return scoped
}

// Excuse has peers wait for this rank for several timeouts, as long as its process answers, until end is called.
func (r *Rank) Excuse() (end func()) { return r.control().Excuse() }

func (r *Rank) transport() channels.Transport {
	s := &r.Setup
	if s.Transport == InProcess {
		return r.Network
	}
	way := map[string]ucx.Way{"auto": ucx.Auto, "shm": ucx.SHM, "tcp": ucx.TCP, "rma": ucx.RMA}[s.Transport]
	transport := ucx.Transport{Way: way, Workers: s.Workers, Channels: s.Channels, Devices: s.NetDevices}
	if s.Store == "" {
		transport.Devices = "lo"
	}
	if s.Device == CUDA {
		transport.GPU = r.Device.GPU.PCIAddress()
	}
	return transport
}

// OnClose has Close call release, after the mesh and its groups have closed and before the device does.
func (r *Rank) OnClose(release func()) { r.closers = append(r.closers, release) }

// Close closes the mesh with whatever is open on it, and then the device with all that it has allocated.
func (r *Rank) Close() {
	r.Mesh.Close()
	for _, release := range slices.Backward(r.closers) {
		release()
	}
	r.closers = nil
	r.Device.Close()
}

// Logger writes to standard error, and unless the setup is verbose only warnings.
func (r *Rank) Logger() *slog.Logger { return r.control().Logger() }

func (r *Rank) control() *mesh.Mesh { return (*mesh.Mesh)(r.Mesh) }

// others returns the connections to the other members, including those that have failed.
func (r *Rank) others() []*mesh.Peer {
	var peers []*mesh.Peer
	for _, rank := range r.Members {
		if rank != r.Rank {
			peers = append(peers, r.control().Peer(rank))
		}
	}
	return peers
}
