// Package channels connects the ranks of a job. The result is a [Mesh], on which package ep opens
// groups and package p2p moves bulk data.
//
// The caller chooses how bytes travel: package ucx between processes and hosts, or package inproc between
// goroutines. Ranks find each other through a [rendezvous.Store]. A mesh has a fixed capacity but no fixed
// membership: it accepts new ranks in the background for as long as it is open.
package channels

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

// The kinds of failure, for [errors.Is]. The errors themselves name the rank.
var (
	// ErrClosed is for a call on something that has been closed.
	ErrClosed = mesh.ErrClosed
	// ErrGone is for a peer that has died or left, or whose connection broke.
	ErrGone = mesh.ErrGone
	// ErrTimeout is for a peer that was silent, or late while not itself waiting for another.
	ErrTimeout = mesh.ErrTimeout
	// ErrDropped is for a peer that has given up on this rank.
	ErrDropped = mesh.ErrDropped
	// ErrMismatch is for ranks that disagree on a setting, a tag or a placement.
	ErrMismatch = mesh.ErrMismatch
)

const defaultTimeout = 30 * time.Second

// Transport is a way for bytes to travel. Only this module implements it.
type Transport interface {
	// NewDriver is called by [Connect], and is of no use to others.
	NewDriver(link.Options) (link.Driver, error)
}

// Config describes one rank of a mesh.
type Config struct {
	// Rank is this rank's number.
	Rank int
	// Ranks says that ranks 0 to Ranks-1 start together. Give either Ranks or Members.
	Ranks int
	// Members lists the ranks that start together, this one included, with gaps if need be.
	// A rank that joins a running job lists that job's ranks too.
	Members []int
	// MaxRanks bounds the rank numbers that can ever join, at most 1,024. It must be the same on
	// all ranks. The default is one more than the highest that starts.
	MaxRanks int

	Store     rendezvous.Store
	Transport Transport

	// Secret is what a peer must know, beside this rank's record in the store, before its messages
	// count. It may be empty if only the job can read the store. Traffic is not encrypted.
	Secret string
	// Timeout is how long to wait for a peer that is not itself waiting for another: 30 s by default.
	Timeout time.Duration
	// Logger hears of peers that come and go. By default nothing is logged.
	Logger *slog.Logger
}

// Mesh is one rank's connections to the others. It is safe for concurrent use.
type Mesh mesh.Mesh

// Connect returns when this rank is connected to all that start with it.
func Connect(ctx context.Context, config Config) (*Mesh, error) {
	checked, err := config.check()
	if err != nil {
		return nil, mesh.Explain(mesh.ErrBadInput, "channels: %v", err)
	}
	driver, err := config.Transport.NewDriver(link.Options{
		Rank: config.Rank, Peers: len(checked.Members) - 1, MaxPeers: checked.MaxRanks - 1, Logger: checked.Logger,
	})
	if err != nil {
		return nil, fmt.Errorf("channels: %w", err)
	}
	opened, err := mesh.Open(ctx, checked, driver)
	if err != nil {
		return nil, fmt.Errorf("channels: %w", err)
	}
	return (*Mesh)(opened), nil
}

func (c Config) check() (mesh.Config, error) {
	members := slices.Sorted(slices.Values(c.Members))
	switch {
	case c.Store == nil || c.Transport == nil:
		return mesh.Config{}, errors.New("a Store and a Transport are needed")
	case c.Timeout < 0:
		return mesh.Config{}, fmt.Errorf("the Timeout is %v: it must be positive", c.Timeout)
	case len(members) > 0 && c.Ranks != 0:
		return mesh.Config{}, errors.New("both Ranks and Members are set: give one")
	case len(members) == 0 && (c.Ranks < 1 || c.Ranks > wire.MaxRanks):
		return mesh.Config{}, fmt.Errorf("the number of Ranks is %d, outside 1..%d", c.Ranks, wire.MaxRanks)
	}
	for rank := range c.Ranks {
		members = append(members, rank)
	}
	highest := members[len(members)-1]
	maxRanks := cmp.Or(c.MaxRanks, highest+1)
	switch {
	case members[0] < 0 || len(slices.Compact(slices.Clone(members))) != len(members):
		return mesh.Config{}, fmt.Errorf("a rank in Members %v is negative or repeated", c.Members)
	case maxRanks < 1 || maxRanks > wire.MaxRanks:
		return mesh.Config{}, fmt.Errorf("MaxRanks is %d, outside 1..%d", maxRanks, wire.MaxRanks)
	case highest >= maxRanks:
		return mesh.Config{}, fmt.Errorf("rank %d is to start but MaxRanks is %d", highest, maxRanks)
	case !slices.Contains(members, c.Rank):
		return mesh.Config{}, fmt.Errorf("the config's Rank is %d, which is not among the %d that start (%d to %d)",
			c.Rank, len(members), members[0], highest)
	}
	return mesh.Config{
		Rank: c.Rank, MaxRanks: maxRanks, Members: members, Store: c.Store, Secret: c.Secret,
		Timeout: cmp.Or(c.Timeout, defaultTimeout), Logger: cmp.Or(c.Logger, slog.New(slog.DiscardHandler)),
	}, nil
}

func (m *Mesh) inner() *mesh.Mesh { return (*mesh.Mesh)(m) }

// Rank returns this rank's number.
func (m *Mesh) Rank() int { return m.inner().Rank() }

// MaxRanks returns the bound on rank numbers.
func (m *Mesh) MaxRanks() int { return m.inner().MaxRanks() }

// Peers returns the other ranks that are connected now, in order. A rank that has joined in the
// background shows here first; it takes part in a group's steps only once the group activates it.
// A rank that has begun to close its mesh is left out.
func (m *Mesh) Peers() []int {
	var ranks []int
	for _, p := range m.inner().Peers() {
		if p.Stays() {
			ranks = append(ranks, p.Rank)
		}
	}
	return ranks
}

// SetTimeout changes the timeout, also for waits in progress.
func (m *Mesh) SetTimeout(timeout time.Duration) error {
	if timeout <= 0 {
		return fmt.Errorf("channels: the timeout is %v: it must be positive", timeout)
	}
	m.inner().SetTimeout(timeout)
	return nil
}

// Disconnect closes the connections to the ranks at once, and tells them that they were dropped.
// Groups that still have one active treat it as failed, so mask it there first. It can connect again.
func (m *Mesh) Disconnect(ranks ...int) error {
	if err := m.inner().CheckRanks(ranks...); err != nil {
		return fmt.Errorf("channels: %w", err)
	}
	if slices.Contains(ranks, m.Rank()) {
		return fmt.Errorf("channels: rank %d cannot disconnect itself: close the mesh", m.Rank())
	}
	for _, rank := range ranks {
		if p := m.inner().Peer(rank); p != nil {
			p.Drop(mesh.Explain(ErrGone, "rank %d was disconnected", rank))
		}
	}
	return nil
}

// Close closes whatever is still open on the mesh, lets what has been sent arrive, and leaves the job.
// It waits for no peer beyond a few seconds.
// Calling it again does nothing.
func (m *Mesh) Close() error {
	m.inner().Close()
	return nil
}
