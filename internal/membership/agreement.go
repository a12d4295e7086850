package membership

import (
	"cmp"
	"slices"

	"github.com/epmesh/epmesh/internal/mesh"
)

// voting is the state of one agreement.
//
// In each round a rank sends one ballot to all that it still counts on, and waits for theirs. A ballot speaks
// only of its sender, so its size does not grow with the failures. A rank decides when every ballot of a round
// names the same ranks as its own: they go back to the first step that one of them lacks, and take up the highest
// count. It tells the others, who adopt the decision and pass it on. Where two ranks have lost each other but not
// a third, the ballots would differ for ever, so the third sends one of them away.
//
// Ranks that go on together have the same decision. All ranks of a decision have voted for it, and from then on
// listen only to each other. So one of them can come to another decision only with ranks that have all lost
// every holder of the first, and those two sets start no session.
type voting struct {
	round   int
	missing int    // ballots of this round
	cast    ballot // this rank's, or the decision
}

// Agree begins a call that settles who is left and from which step they go on, and starts new sessions among them.
func (m *Machine) Agree(progress Progress) {
	m.phase, m.progress = inVote, progress
	m.beginRound()
	m.advance()
}

func (m *Machine) beginRound() {
	m.round++
	m.cast = ballot{
		resume: cmp.Or(m.progress.FailedStep, m.progress.Steps+1), steps: m.progress.Steps, shift: m.shift,
		newcomer: m.newcomer, ranks: slices.Clone(m.members), droppedBy: slices.Clone(m.droppedBy),
	}
	body := m.cast.encode(kindVote)
	for rank := range m.members.all() {
		if rank != m.config.Rank {
			m.driver.Send(rank, body)
		}
		if m.Awaits(rank) {
			m.missing++
		}
	}
}

// takeVote reports whether the ballot was in turn. A member is at most one round ahead.
func (m *Machine) takeVote(from int, b ballot) bool {
	p := &m.peers[from]
	if !m.members.has(from) {
		return true
	}
	if len(p.votes) == 2 || !b.ranks.has(from) || !b.ranks.has(m.config.Rank) {
		return false
	}
	if m.phase == inVote && len(p.votes) == 0 {
		m.missing--
	}
	p.votes = append(p.votes, b)
	m.hurry()
	return true
}

// lead returns how much higher a member numbers the same step.
func (m *Machine) lead(rank int, b *ballot) int64 {
	return int64(m.peers[rank].gap + b.shift - m.shift)
}

// tally returns what a complete round would settle for the members, in the highest of their numberings.
func (m *Machine) tally(ranks set) ballot {
	var top int64
	for rank := range m.members.all() {
		top = max(top, m.lead(rank, m.voteOf(rank)))
	}
	sum := ballot{resume: maxCount, shift: m.shift + uint64(top), ranks: ranks}
	for rank := range m.members.all() {
		b := m.voteOf(rank)
		behind := uint64(top - m.lead(rank, b))
		sum.resume, sum.steps = min(sum.resume, b.resume+behind), max(sum.steps, b.steps+behind)
	}
	return sum
}

func (m *Machine) endRound() {
	// The first round settles nothing. A link that was cut before it may not show yet, and a ballot may be from
	// an agreement that its sender has long since finished without this rank.
	unanimous := m.round > 1
	for rank := range m.members.all() {
		unanimous = unanimous && slices.Equal(m.voteOf(rank).ranks, m.members)
	}
	if unanimous {
		m.decide(m.tally(survivors(m.cast.ranks, m.voteOf)), true)
		return
	}
	if m.round > 1 {
		m.dismiss(settleConflicts(m.members, m.voteOf))
	}
	for rank := range m.members.all() {
		if p := &m.peers[rank]; rank != m.config.Rank {
			p.votes = slices.Delete(p.votes, 0, 1)
		}
	}
	m.beginRound()
}

// dismiss sends ranks away, with the agreement as it stands without them.
func (m *Machine) dismiss(ranks []int) {
	if len(ranks) == 0 {
		return
	}
	for _, rank := range ranks {
		m.remove(rank, false)
	}
	body := m.tally(m.members).encode(kindDecision)
	for _, rank := range ranks {
		m.driver.Send(rank, body)
	}
}

// voteOf returns a member's ballot in a round that is complete.
func (m *Machine) voteOf(rank int) *ballot {
	if rank == m.config.Rank {
		return &m.cast
	}
	return &m.peers[rank].votes[0]
}

// takeDecision reports whether the decision was in turn.
func (m *Machine) takeDecision(from int, b ballot) bool {
	stays := b.ranks.has(m.config.Rank)
	if m.members.has(from) {
		if m.phase != inVote || stays && !b.ranks.has(from) {
			return false
		}
		lead := m.lead(from, &b)
		behind := uint64(max(0, -lead)) // only a rank that is sent away can be ahead of the decision
		b.resume, b.steps, b.shift = b.resume+behind, b.steps+behind, m.shift+uint64(max(0, lead))
		if ahead := b.shift - m.shift; stays && (b.resume > m.cast.resume+ahead || b.steps < m.cast.steps+ahead) {
			m.part(from, reasonLeft) // it was not made from this rank's ballot
			return true
		}
		m.decide(b, stays)
	}
	switch {
	case m.peers[from].stage != awaitDecision:
	case b.same(m.cast):
		m.sendOffer(from)
	default:
		m.withdraw(from, reasonLeft, mesh.Explain(mesh.ErrDropped, "rank %d goes on without this rank", from))
		m.droppedBy.add(from)
	}
	return true
}

// decide ends the vote. A rank that has been sent away keeps the decision to itself, since it was not unanimous.
func (m *Machine) decide(decision ballot, announce bool) {
	self := m.config.Rank
	agreement := Agreement{Ranks: decision.ranks.list()}
	steps := m.progress.Steps + decision.shift - m.shift // in the decision's numbering
	if decision.resume <= decision.steps {
		agreement.FailedStep = decision.resume
	}
	if decision.resume <= steps {
		agreement.Repeat = int(steps-decision.resume) + 1
	}
	if !announce {
		m.leave()
	}
	voters, body := slices.Clone(m.members), decision.encode(kindDecision)
	for rank := range voters.all() {
		if rank != self {
			m.driver.Send(rank, body)
			m.remove(rank, false)
		}
	}
	stays, droppedBy := decision.ranks.has(self), m.droppedBy
	m.driver.Decide(agreement)

	m.voting, m.shift, m.newcomer, m.droppedBy = voting{cast: decision}, 0, false, make(set, len(voters))
	m.agreements++
	m.outvoted = m.config.Quorum > 1 && (!stays || len(agreement.Ranks) < m.config.Quorum)
	m.beginHandshakes(Progress{Steps: max(steps, decision.steps)})
	if !stays {
		return
	}
	// A survivor that has failed meanwhile is the next step's news, so that all return the same agreement.
	for _, rank := range agreement.Ranks {
		if rank != self && voters.has(rank) {
			m.setStage(rank, awaitDecision)
		} else if rank != self {
			m.noteDropped(rank, droppedBy.has(rank))
			m.driver.Discard(rank, mesh.Explain(mesh.ErrGone, "rank %d was lost while the others agreed", rank))
		}
	}
}
