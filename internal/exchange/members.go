package exchange

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/membership"
	"github.com/epmesh/epmesh/internal/mesh"
)

// members drives a group's membership machine. It feeds it the peers' messages, judges those that are late, and is
// the [membership.Driver] that makes and ends sessions. Between calls the messages wait with their connections.
type members struct {
	g       *Group
	machine *membership.Machine
	topic   string
	conns   []*mesh.Peer // the connection to each rank that the machine knows, or nil
	call                 // in progress
}

// call is the state of one Activate or Agree.
type call struct {
	ctx          context.Context
	watch        *mesh.Watch
	watchdogs    []mesh.Watchdog
	candidates   map[int]*candidate
	agreement    *membership.Agreement
	faults       mesh.Faults
	onFault      func() // if set
	canceled     bool
	probeWasLate bool
	err          error // of this rank's own device
}

// candidate is a peer on its way to a session.
type candidate struct {
	*handshake
	offered  []byte
	refusal  error     // why this rank has nothing to offer
	pristine handshake // as it was with only that offer
	holds    int       // how many resources the session had then
	answered bool      // so any earlier session is over
}

func newMembers(g *Group) *members {
	m := &members{g: g, topic: g.topic("members"), conns: make([]*mesh.Peer, g.Layout.Ranks)}
	m.machine = membership.New(membership.Config{Rank: g.Rank, Ranks: g.Layout.Ranks, Quorum: g.config.Quorum, Nonce: rand.Uint32()}, m)
	return m
}

// run makes one call. The machine hears of all that has happened since the last, and then begin starts it.
func (m *members) run(ctx context.Context, begin func(membership.Progress)) (call, error) {
	progress, err := m.g.backend.progress()
	if err != nil {
		return call{}, err
	}
	m.call = call{ctx: ctx, watch: m.g.mesh.Watch(m.topic), watchdogs: make([]mesh.Watchdog, len(m.conns)), candidates: map[int]*candidate{}}
	defer func() {
		for rank := range m.watchdogs {
			m.watchdogs[rank].End()
		}
		m.watch.Close()
		m.call = call{}
		m.g.refresh()
	}()
	for _, peer := range m.conns {
		m.hear(peer)
	}
	begin(membership.Progress(progress))

	tick := time.NewTicker(m.g.mesh.CheckInterval())
	defer tick.Stop()
	var news []*mesh.Peer
	for m.judge(); m.machine.Busy(); {
		select {
		case <-m.watch.Ready():
			news = m.watch.News(news[:0])
			for _, peer := range news {
				m.hear(peer)
			}
		case <-tick.C:
			m.judge()
		case <-ctx.Done():
			m.machine.Cancel(context.Cause(ctx))
			m.canceled = true
		}
	}
	if !m.canceled {
		m.g.mesh.Flush()
	}
	return m.call, m.err
}

// hear gives the machine a connection's messages, and then its failure. It stops where that ends the call.
func (m *members) hear(peer *mesh.Peer) {
	if peer == nil || m.conns[peer.Rank] != peer {
		return
	}
	failure, inCall := peer.Err(), m.machine.Busy()
	for inCall == m.machine.Busy() {
		body, found := peer.Take(m.topic)
		if !found {
			break
		}
		m.watchdogs[peer.Rank].End()
		if err := m.machine.Receive(peer.Rank, body); err != nil {
			peer.Drop(err)
			failure = err
			break
		}
	}
	if failure != nil && inCall == m.machine.Busy() {
		m.machine.Lose(peer.Rank, failure, errors.Is(failure, mesh.ErrDropped))
		m.conns[peer.Rank] = nil
	}
}

// connect makes a connection the one that the machine knows. Any earlier one to that rank has failed.
func (m *members) connect(peer *mesh.Peer) {
	if m.conns[peer.Rank] != peer {
		m.hear(m.conns[peer.Rank])
		m.conns[peer.Rank] = peer
		m.hear(peer)
	}
}

// judge keeps a watchdog for each rank that the machine waits for.
func (m *members) judge() {
	for rank, peer := range m.conns {
		watchdog := &m.watchdogs[rank]
		if peer == nil || !m.machine.Awaits(rank) {
			watchdog.End()
			continue
		}
		if !watchdog.Active() {
			watchdog.Begin(peer)
		}
		if !m.machine.AwaitsCall(rank) {
			watchdog.Check()
			continue
		}
		// A process that is well and has only not made this call keeps its connection, which others may be using.
		if late := watchdog.Judge(mesh.MaxTimeouts / 2); late != nil && peer.Answers() {
			m.machine.Late(rank, late)
		} else if late != nil {
			peer.Drop(late)
		}
	}
}

func (m *members) Send(rank int, message []byte) { m.conns[rank].Send(m.topic, message) }

func (m *members) Offer(rank int) []byte {
	if c := m.candidates[rank]; c != nil {
		return c.offered
	}
	c := &candidate{handshake: m.g.newHandshake(m.conns[rank])}
	offer, err := c.offer()
	if c.refusal = err; err != nil {
		offer = greeting{Refusal: err.Error()}
	}
	c.offered, c.pristine, c.holds, m.candidates[rank] = mesh.Encode(offer), *c.handshake, len(c.session.held), c
	return c.offered
}

func (m *members) Accept(rank int, round membership.Round, session uint32, payload []byte) (reply []byte, err error) {
	c := m.candidates[rank]
	c.session.id, c.answered = session, round != membership.Offer
	var theirs, ours greeting
	switch {
	case c.refusal != nil:
		return nil, c.refusal
	case json.Unmarshal(payload, &theirs) != nil:
		return nil, mesh.Explain(mesh.ErrMismatch, "rank %d sent a message that cannot be read", rank)
	case theirs.Refusal != "":
		return nil, fmt.Errorf("rank %d cannot join the group: %s", rank, theirs.Refusal)
	case round == membership.Offer:
		ours, err = c.answer(theirs)
	case round == membership.Answer:
		ours, err = c.settle(theirs)
	default:
		if err = c.install(theirs); err == nil {
			m.g.forgetFaults(rank)
		}
	}
	return mesh.Encode(ours), err
}

func (m *members) Discard(rank int, why error) {
	g, c := m.g, m.candidates[rank]
	if why == nil {
		*c.handshake = c.pristine
		c.session.letGo(c.holds)
		return
	}
	if p := g.sessions[rank].Load(); c == nil && p != nil && p.peer.Err() != nil {
		why = p.peer.Err()
	}
	if c != nil {
		why = c.blameSelfTest(why)
	}
	if m.faults = append(m.faults, mesh.Fault{Rank: rank, Err: why}); m.onFault != nil {
		m.onFault()
	}
	if c == nil {
		return
	}
	if p := g.sessions[rank].Load(); c.answered && p != nil { // the new session if it is installed, and else the old
		p.notify(noticeLeft)
		m.err = errors.Join(m.err, g.mask(p, why))
	}
	if g.sessions[rank].Load() != c.session {
		g.retired = append(g.retired, c.session) // freeing it may wait for a device, and a peer's kernel for this rank
	}
}

func (m *members) Resume(progress membership.Progress) {
	m.g.releaseRetired(func(sessions []*Session) { m.g.drain(m.ctx, sessions) })
	m.err = errors.Join(m.err, m.g.backend.setProgress(device.Progress(progress)))
}

func (m *members) Decide(agreement membership.Agreement) {
	g := m.g
	m.agreement = &agreement
	_, survives := slices.BinarySearch(agreement.Ranks, g.Rank)
	for rank := range g.sessions {
		p := g.sessions[rank].Load()
		if p == nil {
			continue
		}
		why := mesh.Explain(ErrAgreeing, "rank %d is not back from Agree", rank)
		if _, stays := slices.BinarySearch(agreement.Ranks, rank); !survives || !stays {
			why = p.supersede(mesh.Explain(ErrMasked, "rank %d and this rank were parted by Agree", rank))
		}
		m.err = errors.Join(m.err, g.mask(p, why))
	}
	g.refresh()
	g.unreported = nil
	g.backend.forgetFaults() // the agreement supersedes them
}

// supersede gives a session its final verdict, unless it has failed for a reason that Agree does not mend.
func (p *Session) supersede(why error) error {
	if cause := p.cause(); cause != nil && !errors.Is(cause, ErrAgreeing) && !errors.As(cause, new(callsDiffer)) {
		return cause
	} else if failure := p.peer.Err(); failure != nil {
		why = failure
	}
	p.verdict.Store(&why)
	return why
}

// forgetFaults drops what the next step would have said of the ranks.
func (g *Group) forgetFaults(ranks ...int) {
	g.unreported = slices.DeleteFunc(g.unreported, func(f mesh.Fault) bool { return slices.Contains(ranks, f.Rank) })
}
