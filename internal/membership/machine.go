// Package membership decides which ranks of a group have sessions with each other, and from which step
// they go on. It is a state machine with no I/O, clock or goroutine of its own: events come in through a
// [Machine]'s methods, and messages and actions go out through its [Driver].
//
// It needs only that the messages of one connection arrive in order until that connection is lost.
// Whether a peer is late is for the driver to judge, and safety does not depend on that judgement.
package membership

import (
	"fmt"

	"github.com/epmesh/epmesh/internal/mesh"
)

// Driver carries out what a machine decides. Its methods must not call the machine.
type Driver interface {
	// Send queues a message, which nobody may change, and which may go to other ranks too.
	Send(rank int, message []byte)

	// Offer returns the payload of this call's offer to a rank. It may be asked again, and must say the same.
	Offer(rank int) []byte
	// Accept takes the payload of a peer's round, and returns that of this rank's next. An error refuses the
	// peer. From the round Answer on, any earlier session with that rank is over.
	Accept(rank int, round Round, session uint32, payload []byte) (reply []byte, err error)
	// Discard frees what Accept has made for a rank, if anything. The call has failed with that rank,
	// unless why is nil: then the handshake starts again, with the same offer of ours.
	Discard(rank int, why error)
	// Resume sets the counts, once in each call that is not canceled while voting.
	// It is the last moment to allocate, free or wait for a device.
	Resume(Progress)

	// Decide ends every session. Handshakes with the agreement's ranks follow, if this rank is among them.
	Decide(Agreement)
}

// Progress is how far a rank has come.
type Progress struct {
	Steps      uint64 // that it has started
	FailedStep uint64 // the earliest since the last agreement, or 0
}

// Agreement is what the survivors have settled.
type Agreement struct {
	Ranks      []int
	FailedStep uint64 // the first step to take again, or 0
	Repeat     int    // how many of this rank's steps that undoes
}

// Config describes one rank's machine.
type Config struct {
	Rank, Ranks int    // Ranks is the group's capacity
	Quorum      int    // the fewest ranks that may serve, or 0
	Nonce       uint32 // random, so that a group's messages do not pass for those of the last of its name
}

// Machine is one rank's membership of one group. A call begins with Activate or Agree, and lasts while Busy.
// The other events may come at any time, but Mask only between calls.
type Machine struct {
	config Config
	driver Driver

	members    set // this rank, and those that have a session with it and so vote with it
	droppedBy  set // that have given up on this rank since the last agreement
	peers      []peer
	agreements uint64
	newcomer   bool // it came alone, and some of those that it named did not take it in
	outvoted   bool // an agreement left it without a quorum, and it has not had one since

	// shift is the number of steps that activations have added to this rank's count since the last agreement.
	// One that fails halfway moves the counts of some members and not of others, so votes correct for it.
	shift uint64

	phase    phase
	progress Progress
	nonce    uint32
	voting
	handshaking
}

type phase uint8

const (
	idle phase = iota
	inVote
	preparing // until every handshake has passed its round Inbox
	readying  // until every peer is ready
	going     // until every peer has said go
)

// peer is what is known through the connection to one rank.
type peer struct {
	stage stage
	offer offer    // that stands, if its nonce is not 0
	gap   uint64   // its count less this rank's when their session began, both without their shifts
	votes []ballot // that no round has used yet
}

// New returns a machine whose rank is alone.
func New(config Config, driver Driver) *Machine {
	m := &Machine{
		config: config, driver: driver, nonce: config.Nonce, peers: make([]peer, config.Ranks),
		members: make(set, setBytes(config.Ranks)), droppedBy: make(set, setBytes(config.Ranks)),
	}
	m.members.add(config.Rank)
	return m
}

// Busy reports whether a call is in progress.
func (m *Machine) Busy() bool { return m.phase != idle }

// Member reports whether a rank would be asked to vote.
func (m *Machine) Member(rank int) bool { return m.members.has(rank) }

// LacksQuorum reports whether this rank must not serve: an agreement has left it among too few,
// and no activation has made up for that.
func (m *Machine) LacksQuorum() bool { return m.outvoted }

// Awaits reports whether the call needs a message from a rank to go on. If none comes in time, call Lose.
func (m *Machine) Awaits(rank int) bool {
	switch p := &m.peers[rank]; m.phase {
	case inVote:
		return rank != m.config.Rank && m.members.has(rank) && len(p.votes) == 0
	case preparing:
		return p.stage != noStage && p.stage < awaitReady
	case readying:
		return p.stage == awaitReady
	default:
		return p.stage == awaitGo
	}
}

// Receive takes a rank's next message, and keeps the body. After an error the connection must be dropped.
func (m *Machine) Receive(from int, body []byte) error {
	got, ok := decode(body, m.config.Ranks)
	switch {
	case !ok:
	case got.kind == kindVote:
		ok = m.takeVote(from, got.ballot)
	case got.kind == kindDecision:
		ok = m.takeDecision(from, got.ballot)
	case got.kind == kindPart:
		m.takeParting(from, got.reason)
	default:
		ok = m.takeRound(from, &got)
	}
	if !ok {
		return mesh.Explain(mesh.ErrMismatch, "rank %d sent a message that cannot be read, or is out of turn", from)
	}
	m.advance()
	return nil
}

func (m *Machine) takeParting(from int, why reason) {
	if m.peers[from].stage != noStage && !m.activating {
		m.withdraw(from, reasonLeft, mesh.Explain(mesh.ErrGone, "rank %d has left the agreement", from))
	}
	m.remove(from, why == reasonMasked)
}

// Lose says that the connection to a rank has ended, after its last message. If dropped, that rank gave up
// on this one. Later messages under its number are from a new connection.
func (m *Machine) Lose(rank int, why error, dropped bool) {
	if m.peers[rank].stage != noStage {
		m.fail(rank, why)
		m.noteDropped(rank, dropped && !m.activating)
	}
	m.remove(rank, dropped)
	m.peers[rank] = peer{}
	m.advance()
}

// Mask ends the session with a rank. From now on this rank does not give way to that one.
func (m *Machine) Mask(rank int) {
	m.part(rank, reasonMasked)
	m.droppedBy.remove(rank)
}

// Cancel ends the call at once, and keeps the connections in step. A rank that cancels an agreement leaves the group.
func (m *Machine) Cancel(why error) {
	for rank := range m.peers {
		if m.peers[rank].stage != noStage {
			m.withdraw(rank, reasonLeft, fmt.Errorf("waiting for rank %d to join the group: %w", rank, why))
		}
	}
	if m.Busy() && !m.activating {
		m.leave()
	}
	if m.phase == inVote {
		m.phase, m.voting = idle, voting{}
	}
	m.advance()
}

// Close leaves the group, between calls. It is the last event.
func (m *Machine) Close() {
	m.leave()
	for rank := range m.peers {
		if nonce := m.peers[rank].offer.nonce; nonce != 0 {
			m.driver.Send(rank, encodeRound(kindAgain, nonce, nil))
		}
	}
}

func (m *Machine) leave() {
	for rank := range m.members.all() {
		m.part(rank, reasonLeft)
	}
}

// part ends the session with a member, and tells it.
func (m *Machine) part(rank int, why reason) {
	if rank != m.config.Rank && m.members.has(rank) {
		m.driver.Send(rank, []byte{byte(kindPart), byte(why)})
		m.remove(rank, false)
	}
}

// remove takes a rank out of the members, if it is one.
func (m *Machine) remove(rank int, dropped bool) {
	if !m.members.has(rank) {
		return
	}
	if m.phase == inVote && m.Awaits(rank) {
		m.missing--
	}
	m.members.remove(rank)
	m.peers[rank].votes, m.peers[rank].gap = nil, 0
	m.noteDropped(rank, dropped)
}

func (m *Machine) noteDropped(rank int, dropped bool) {
	if dropped {
		m.droppedBy.add(rank)
	}
}

// advance takes the call as far as it can go without another event.
func (m *Machine) advance() {
	for m.phase == inVote && m.missing == 0 {
		m.endRound()
	}
	m.advanceHandshakes()
}
