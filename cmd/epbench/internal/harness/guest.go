package harness

import (
	"context"
	"fmt"
	"slices"

	"github.com/epmesh/epmesh/channels/rendezvous"
)

// A job ends when it loses a rank, and a launcher may end it too. So work that kills a rank does it on a
// second mesh, of the job's ranks and one more: a guest, which is a process that one of them has started.

// Invitation is what a guest needs to connect. It travels as JSON.
type Invitation struct {
	Setup     Setup
	Directory string // the store, if the setup has none
	Mesh      int
}

// Invite returns the invitation to the second mesh that has the number. The guest runs on the CPU.
func (r *Rank) Invite(mesh int) Invitation {
	setup := r.Setup
	setup.Device, setup.Window, setup.Multiprocessors, setup.Threads, setup.Bind = CPU, "auto", 0, 1, false
	return Invitation{setup, r.directory, mesh}
}

// Accept connects the guest, as the rank after the job's last. Call release after closing it.
func (i Invitation) Accept(ctx context.Context) (guest *Rank, release func(), err error) {
	var store rendezvous.Store
	if i.Setup.Store != "" {
		store, release, err = i.Setup.OpenStore(ctx)
	} else {
		release = func() {}
		store, err = rendezvous.Dir(i.Directory, "")
	}
	if err != nil {
		return nil, nil, err
	}
	published := &lastWritten{Store: storeOfMesh(store, i.Mesh)}
	enrollment := Enrollment{Rank: i.Setup.Ranks, Store: published, expectsLoss: true}
	i.Setup.Ranks++
	if guest, err = Connect(ctx, i.Setup, enrollment); err != nil {
		release()
		return nil, nil, err
	}
	// The guest will not live to withdraw its record, and all have read it. One that stays does no harm.
	_, _ = published.Store.Swap(ctx, published.key, published.value, nil)
	return guest, release, nil
}

// lastWritten is a store that remembers its latest write.
type lastWritten struct {
	rendezvous.Store
	key   string
	value []byte
}

func (s *lastWritten) Swap(ctx context.Context, key string, old, value []byte) (bool, error) {
	s.key, s.value = key, value
	return s.Store.Swap(ctx, key, old, value)
}

// MeetGuest connects the rank to the second mesh that has the number. What it returns shares the rank's device,
// and must be closed.
func (r *Rank) MeetGuest(ctx context.Context, mesh int) (*Rank, error) {
	second := &Rank{Enrollment: r.Enrollment, Setup: r.Setup, Device: r.Device.share()}
	second.Members, second.Store, second.expectsLoss = append(slices.Clone(r.Members), r.Setup.Ranks), storeOfMesh(r.Store, mesh), true
	return second, second.connect(ctx)
}

func storeOfMesh(store rendezvous.Store, mesh int) rendezvous.Store {
	return prefixed{store, fmt.Sprintf("guest-%d-", mesh)}
}
