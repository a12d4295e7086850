package membership

import (
	"errors"
	"fmt"

	"github.com/epmesh/epmesh/internal/mesh"
)

// Round is one of the first three of the five rounds in which two ranks start a session. Each has a payload
// that the driver makes from the peer's previous one, and each pair takes them at its own pace.
//
// The last two are taken with all new peers at once. Ready says that the sender will allocate no more, and
// go that all of its new peers are ready, so that from then on a kernel may wait.
//
// Either side can withdraw at any point. Every message after the offer names the offer that it belongs to,
// so what is left of a withdrawn handshake is ignored, and the connection stays in use.
type Round uint8

// The rounds that have a payload.
const (
	Offer Round = iota
	Answer
	Inbox
)

// stage is what a handshake needs from the peer next.
type stage uint8

const (
	noStage       stage = iota
	awaitDecision       // after a vote, the peer must first show that it has the same agreement
	awaitOffer
	awaitAnswer
	awaitInbox
	awaitReady
	awaitGo
	heardGo // before this rank has said go
)

// handshaking is the state of one call's handshakes.
type handshaking struct {
	activating bool // the call is Activate
	hurried    bool
	failed     bool
	ours       offer // without a payload
	at         [heardGo + 1]int32
}

// Activate begins a call that starts a session with each of the ranks, which must be distinct peers, and must
// be doing the same for this one. The driver has already failed to reach the number of further ranks given.
func (m *Machine) Activate(ranks []int, unreached int, progress Progress) {
	m.newcomer = m.newcomer || m.members.count() == 1
	m.beginHandshakes(progress)
	m.activating, m.failed = true, unreached > 0
	for _, rank := range ranks {
		m.sendOffer(rank)
	}
	for rank := range m.members.all() {
		if len(m.peers[rank].votes) > 0 {
			m.hurry()
		}
	}
	m.advance()
}

// AwaitsCall reports whether this rank is in Activate, and has not heard that a rank which it named is too.
func (m *Machine) AwaitsCall(rank int) bool { return m.activating && m.peers[rank].stage == awaitOffer }

// Late gives up on a rank whose call is awaited. Unlike Lose it leaves the connection as it is, and any session
// that stands. Ranks that retry a failed activation can wait for each other in a circle, of which this wait is
// part, so it must run out before the others do.
func (m *Machine) Late(rank int, why error) {
	m.withdraw(rank, reasonLeft, why)
	m.advance()
}

func (m *Machine) beginHandshakes(progress Progress) {
	m.phase, m.progress, m.nonce = preparing, progress, max(1, m.nonce+1)
	m.handshaking = handshaking{ours: offer{nonce: m.nonce, steps: progress.Steps, shift: m.shift, agreements: m.agreements}}
}

func (m *Machine) offerTo(rank int) []byte {
	ours := m.ours
	ours.payload = m.driver.Offer(rank)
	return ours.encode()
}

func (m *Machine) setStage(rank int, to stage) {
	p := &m.peers[rank]
	m.at[p.stage]--
	m.at[to]++
	p.stage = to
}

func (m *Machine) sendOffer(rank int) {
	m.driver.Send(rank, m.offerTo(rank))
	m.setStage(rank, awaitOffer)
	if theirs := m.peers[rank].offer; theirs.nonce != 0 {
		m.accept(rank, Offer, theirs.payload)
	}
}

// accept passes a payload to the driver, and sends the reply.
func (m *Machine) accept(rank int, round Round, payload []byte) {
	p := &m.peers[rank]
	if round == Answer { // the peer has seen this rank's offer, so both are between steps
		m.remove(rank, false)
	}
	m.setStage(rank, p.stage+1)
	reply, err := m.driver.Accept(rank, round, max(1, m.nonce+p.offer.nonce), payload)
	switch {
	case errors.Is(err, mesh.ErrMismatch):
		m.withdraw(rank, reasonMismatch, err)
	case err != nil:
		m.withdraw(rank, reasonRefused, err)
	case round != Inbox:
		m.driver.Send(rank, encodeRound(kindAnswer+kind(round), p.offer.nonce, reply))
	}
}

// takeRound takes a message about a handshake, and reports whether it was in turn.
func (m *Machine) takeRound(from int, got *message) bool {
	p := &m.peers[from]
	switch {
	case got.kind == kindOffer:
		if p.offer.nonce != 0 || p.stage == awaitDecision {
			return false
		}
		if p.offer = got.offer; p.stage == awaitOffer {
			m.accept(from, Offer, p.offer.payload)
		}
	case got.kind == kindWithdraw:
		m.takeWithdrawal(from, got)
	case got.kind == kindAgain:
		if p.stage == awaitOffer && got.nonce == m.nonce {
			m.driver.Send(from, m.offerTo(from))
		}
	case p.stage <= awaitOffer || got.nonce != m.nonce: // for an offer that has been withdrawn
	case got.kind == kindHurry:
		m.hurry()
	case p.stage != awaitAnswer+stage(got.kind-kindAnswer), got.kind == kindGo && m.phase == preparing:
		return false
	case got.kind == kindAnswer:
		m.accept(from, Answer, got.payload)
	case got.kind == kindInbox:
		m.accept(from, Inbox, got.payload)
	case got.kind == kindGo && m.phase == going:
		m.complete(from)
	default:
		m.setStage(from, p.stage+1)
	}
	return true
}

func (m *Machine) takeWithdrawal(from int, got *message) {
	p := &m.peers[from]
	switch {
	case p.stage <= awaitOffer:
		p.offer = offer{}
	case got.nonce == m.nonce || p.stage > awaitAnswer || !m.activating:
		m.withdraw(from, reasonLeft, withdrawn(from, got.reason, got.payload))
	default: // it has not seen this rank's offer, which therefore still stands for its next call
		p.offer = offer{}
		m.setStage(from, awaitOffer)
		m.driver.Discard(from, nil)
		if got.reason == reasonAgreeing || m.hurried {
			m.hurried = false
			m.hurry()
		}
	}
}

func withdrawn(rank int, why reason, text []byte) error {
	switch why {
	case reasonMismatch:
		return mesh.Explain(mesh.ErrMismatch, "%s", text)
	case reasonRefused:
		return fmt.Errorf("rank %d cannot join the group: %s", rank, text)
	case reasonAgreeing:
		return interrupted(rank)
	}
	return mesh.Explain(mesh.ErrGone, "rank %d has given up its call before the session began", rank)
}

func interrupted(rank int) error {
	return mesh.Explain(mesh.ErrAgreeing, "rank %d was not activated, as the serving ranks must call Agree first: try again after that", rank)
}

// hurry is for an activation that a member has not joined, since it went into an agreement instead. The new
// peers would wait for that member's offer, this rank for them, and the member for this rank's vote.
func (m *Machine) hurry() {
	if !m.activating || m.hurried {
		return
	}
	m.hurried = true
	for rank := range m.peers {
		if p := &m.peers[rank]; p.stage == awaitOffer {
			m.withdraw(rank, reasonAgreeing, interrupted(rank))
		} else if p.stage != noStage {
			m.driver.Send(rank, encodeRound(kindHurry, p.offer.nonce, nil))
		}
	}
}

// withdraw fails a handshake, and tells the peer.
func (m *Machine) withdraw(rank int, why reason, err error) {
	p, text := &m.peers[rank], ""
	if why == reasonMismatch || why == reasonRefused {
		text = err.Error()
	}
	if p.stage != awaitDecision {
		m.driver.Send(rank, encodeWithdrawal(p.offer.nonce, why, text))
	}
	if !m.members.has(rank) { // the peer may still count on the last session, or already on the new one
		m.driver.Send(rank, []byte{byte(kindPart), byte(reasonLeft)})
	}
	m.fail(rank, err)
}

func (m *Machine) fail(rank int, why error) {
	m.setStage(rank, noStage)
	m.peers[rank].offer, m.failed = offer{}, true
	m.driver.Discard(rank, why)
}

func (m *Machine) complete(rank int) {
	p := &m.peers[rank]
	m.setStage(rank, noStage)
	p.gap, p.offer = p.offer.steps-p.offer.shift-(m.ours.steps-m.ours.shift), offer{}
	m.members.add(rank)
	m.droppedBy.remove(rank)
}

func (m *Machine) advanceHandshakes() {
	if m.phase == preparing && m.at[awaitDecision]+m.at[awaitOffer]+m.at[awaitAnswer]+m.at[awaitInbox] == 0 {
		m.takeUpCounts()
		m.driver.Resume(m.progress)
		m.sendToAll(kindReady)
		m.phase = readying
	}
	if m.phase == readying && m.at[awaitReady] == 0 {
		m.sendToAll(kindGo)
		m.phase = going
	}
	if m.phase == going && m.at[awaitGo] == 0 {
		m.newcomer = m.newcomer && m.failed
		m.outvoted = m.outvoted && m.members.count() < m.config.Quorum
		m.phase, m.progress, m.voting, m.handshaking = idle, Progress{}, voting{}, handshaking{}
	}
}

func (m *Machine) sendToAll(k kind) {
	for rank := range m.peers {
		p := &m.peers[rank]
		if p.stage != noStage {
			m.driver.Send(rank, encodeRound(k, p.offer.nonce, nil))
		}
		if p.stage == heardGo {
			m.complete(rank)
		}
	}
}

// takeUpCounts lets a rank that has been away catch up with its new peers, which are past its failures.
func (m *Machine) takeUpCounts() {
	for rank := range m.peers {
		p := &m.peers[rank]
		if p.stage == noStage || p.offer.steps <= m.progress.Steps && p.offer.agreements <= m.agreements {
			continue
		}
		steps := max(m.progress.Steps, p.offer.steps)
		m.shift += steps - m.progress.Steps
		m.progress, m.agreements = Progress{Steps: steps}, max(m.agreements, p.offer.agreements)
	}
}
