package exchange

import (
	"context"
	"encoding/json"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

// Admission lets ranks find a group and be taken into it, over the control connections alone.
//
// Each rank tells its peers its state. The members compare what they have heard, and invite the ranks that all of
// them know to be ready. A rank is busy while it follows an invitation, and ready again if that fails.
// Admission only starts activations: what a failure leaves of one is for Agree to settle.
type Admission struct {
	g        *Group
	settings []link.Setting
	news     atomic.Bool   // a rank has become ready since the last call of Ready
	changed  chan struct{} // for Await

	mu          sync.Mutex
	state       state
	heard       map[int]report
	invitations map[uint64]*invitation
	activating  *invitation
}

type state int

const (
	stateBusy state = iota // it is looking for the group, or on its way in
	stateReady
	stateServing
	stateClosed
)

// report is a rank's latest word on one connection.
type report struct {
	peer     *mesh.Peer
	state    state
	mismatch error
}

// invitation is one attempt to admit ranks. Any rank whose part in it fails withdraws it for all.
type invitation struct {
	id       uint64
	ranks    []mesh.Identity // with which this rank is to start sessions
	from     *mesh.Peer      // the first to send it
	taken    bool
	ctx      context.Context
	withdraw context.CancelFunc
}

// admissionMessage is an invitation or its withdrawal if Invitation is set, and else the sender's state.
type admissionMessage struct {
	State    state          `json:",omitempty"`
	Settings []link.Setting `json:",omitempty"`
	Ask      bool           `json:",omitempty"` // for the receiver's state

	Invitation uint64          `json:",omitempty"`
	Ranks      []mesh.Identity `json:",omitempty"` // none withdraws it
}

// StartAdmission makes the group answer ranks that look for it, until it closes. They must share the settings,
// beside the group's own.
func (g *Group) StartAdmission(settings []link.Setting) *Admission {
	g.admission = &Admission{
		g: g, settings: slices.Concat(g.config.Settings, settings), changed: make(chan struct{}, 1),
		heard: map[int]report{}, invitations: map[uint64]*invitation{},
	}
	g.mesh.Handle(g.topic("admission"), g.admission.take)
	return g.admission
}

func (a *Admission) close() {
	if a != nil {
		a.g.mesh.Handle(a.g.topic("admission"), nil)
		a.announce(stateClosed)
	}
}

func (a *Admission) send(to *mesh.Peer, message admissionMessage) {
	to.Send(a.g.topic("admission"), mesh.Encode(message))
}

// tell needs the lock, so that states are sent in their order.
func (a *Admission) tell(to *mesh.Peer, ask bool) {
	a.send(to, admissionMessage{State: a.state, Settings: a.settings, Ask: ask})
}

func (a *Admission) announce(s state) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.setState(s)
}

func (a *Admission) setState(s state) {
	if a.state == s || a.state == stateClosed {
		return
	}
	a.state = s
	for _, peer := range a.g.mesh.Peers() {
		a.tell(peer, false)
	}
}

func (a *Admission) take(from *mesh.Peer, body []byte) {
	var message admissionMessage
	if json.Unmarshal(body, &message) != nil || from.Err() != nil ||
		slices.ContainsFunc(message.Ranks, func(id mesh.Identity) bool { return a.g.mesh.CheckRanks(id.Rank) != nil }) {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case message.Invitation == 0:
		a.takeState(from, message)
	case len(message.Ranks) == 0:
		a.invitation(message.Invitation).withdraw()
	case a.invitation(message.Invitation).from == nil:
		in := a.invitation(message.Invitation)
		in.ranks, in.from = message.Ranks, from
	}
	select {
	case a.changed <- struct{}{}:
	default:
	}
}

func (a *Admission) takeState(from *mesh.Peer, message admissionMessage) {
	heard := report{from, message.State, mesh.Compare(a.g.Rank, a.settings, from.Rank, message.Settings)}
	if a.heard[from.Rank] = heard; heard.ready() {
		a.news.Store(true)
	}
	if in := a.activating; heard.state == stateClosed && in != nil && slices.Contains(in.ranks, from.Identity()) {
		in.withdraw() // its connection may stay, so nothing else would end the wait for it
	}
	if message.Ask {
		a.tell(from, false)
	}
}

// invitation needs the lock. It makes one that is new, since a withdrawal may be the first word of it.
func (a *Admission) invitation(id uint64) *invitation {
	if a.invitations[id] == nil {
		in := &invitation{id: id}
		in.ctx, in.withdraw = context.WithCancel(context.Background())
		a.invitations[id] = in
	}
	return a.invitations[id]
}

func (r report) current() bool { return r.peer != nil && r.peer.Stays() }
func (r report) ready() bool   { return r.current() && r.state == stateReady && r.mismatch == nil }

// HasNews reports whether Ready may list a rank that it did not last time. It costs one atomic load.
func (a *Admission) HasNews() bool { return a.news.Load() }

// Waiting returns the ranks that have said that they are ready, in order. Any goroutine may call it.
func (a *Admission) Waiting() (ranks []mesh.Identity) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, heard := range a.heard {
		if heard.ready() {
			ranks = append(ranks, heard.peer.Identity())
		}
	}
	slices.SortFunc(ranks, func(x, y mesh.Identity) int { return x.Rank - y.Rank })
	return ranks
}

// Ready is Waiting for a caller that passes the answer on to the members. The ranks to skip stay news.
func (a *Admission) Ready(skip []int) []mesh.Identity {
	a.news.Store(false)
	waiting := a.Waiting()
	all := len(waiting)
	if waiting = slices.DeleteFunc(waiting, func(id mesh.Identity) bool { return slices.Contains(skip, id.Rank) }); len(waiting) < all {
		a.news.Store(true)
	}
	return waiting
}

// Serve says that this rank is a member, and forgets the invitations that it has had.
func (a *Admission) Serve() {
	a.announce(stateServing)
	a.mu.Lock()
	defer a.mu.Unlock()
	clear(a.invitations)
}

// Invite activates the joiners. All members call it with the same arguments, and id is random and not 0.
// It reports whether every joiner is now active.
func (a *Admission) Invite(ctx context.Context, id uint64, members, joiners []mesh.Identity) (bool, error) {
	a.mu.Lock()
	in := a.invitation(id)
	in.ranks, in.taken = joiners, true
	a.invitations = map[uint64]*invitation{id: in}
	a.mu.Unlock()
	peers, _ := a.connections(joiners)
	for _, peer := range peers {
		a.send(peer, admissionMessage{Invitation: id, Ranks: slices.Concat(members, joiners)})
	}
	return a.activate(ctx, in)
}

// connections returns those to the given processes, and the ranks of the ones to which there is none.
func (a *Admission) connections(to []mesh.Identity) (peers []*mesh.Peer, missing []int) {
	for _, id := range to {
		if peer := a.g.mesh.Peer(id.Rank); peer != nil && peer.Err() == nil && peer.Identity() == id {
			peers = append(peers, peer)
		} else if id.Rank != a.g.Rank {
			missing = append(missing, id.Rank)
		}
	}
	return peers, missing
}

// activate starts sessions with an invitation's ranks. It waits for no connection, since a rank that has died
// would hold up the group for a timeout. It gives up at the first fault, since a rank that has gone on to the next
// invitation could otherwise wait for those that are still at this one, and they for it.
func (a *Admission) activate(outer context.Context, in *invitation) (whole bool, err error) {
	ctx, cancel := context.WithCancel(outer)
	defer cancel()
	defer context.AfterFunc(in.ctx, cancel)()
	defer func() {
		if peers, _ := a.connections(in.ranks); !whole {
			for _, peer := range peers {
				a.send(peer, admissionMessage{Invitation: in.id})
			}
		}
	}()
	if in.ctx.Err() != nil {
		return false, nil
	}
	a.mu.Lock()
	a.activating = in
	a.mu.Unlock()

	faults, err := a.g.activate(ctx, cancel, func(context.Context) (peers []*mesh.Peer, faults mesh.Faults) {
		peers, missing := a.connections(in.ranks)
		a.mu.Lock()
		defer a.mu.Unlock()
		peers = slices.DeleteFunc(peers, func(peer *mesh.Peer) bool {
			closed := a.heard[peer.Rank].peer == peer && a.heard[peer.Rank].state == stateClosed
			if closed {
				missing = append(missing, peer.Rank)
			}
			return closed
		})
		for _, rank := range missing {
			faults = append(faults, mesh.Fault{Rank: rank, Err: mesh.Explain(mesh.ErrGone, "rank %d is gone", rank)})
		}
		return peers, faults
	})
	if len(faults) > 0 {
		a.g.mesh.Logger().Info("an admission failed", "why", faults.Err())
	}
	return len(faults) == 0 && err == nil, err
}
