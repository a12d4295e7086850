package membership

import (
	"errors"
	"fmt"
	"slices"
)

// The checker runs real machines inside a model of what surrounds them: the serving loop of docs/reliability.md,
// the signals of its steps, and a control plane that takes restarted ranks back.

const mostRanks = 9

// scenario is what stays fixed in a run.
type scenario struct {
	ranks   int
	loop    loop
	batches int // that the loop serves
	admitAt int // restarted ranks are activated before this batch
	quorum  int

	joinerSteps  uint64 // a restarted rank's count, as if it had served elsewhere
	joinerAgrees bool   // it follows a partial activation with Agree, and else opens its group again

	// pairwiseCounts puts an old fault back: after a vote, ranks take the highest count in their peers' offers.
	pairwiseCounts bool
}

// loop is how a rank orders its steps.
type loop uint8

const (
	inTurn  loop = iota
	inPairs      // two steps overlap, and both end before the next two begin
	rolling      // a step begins whenever one ends, so that two are always in flight
)

func (l loop) inFlight() int { return min(int(l)+1, 2) }

// mostTries bounds how often either side tries to take a rank back.
const mostTries = 3

// signal is what a step sends to a peer: one of its halves, or the notice that no more will come.
type signal struct {
	session uint32
	word    uint8 // the half, and the area
	batch   int8
	step    uint8
}

const (
	dispatchWord = 0
	combineWord  = 2
	noticeWord   = 4
)

// activity is what a process is blocked in.
type activity uint8

const (
	stepping activity = iota
	agreeing
	activating
	resting // it has served every batch, and still answers its peers
	exited
)

// move is one half of a step, in the order of the loop.
type move struct {
	waits bool
	word  uint8
}

// state is the part of a process that is plain data.
type state struct {
	rank     int8
	activity activity
	joiner   bool
	harmed   bool // a fault has touched it, so it may be dropped
	stopped  bool // its peers may find it late at any time
	troubled bool // a call has returned a PartialError
	admitted bool // it has made its call to Activate at this batch
	dropped  bool
	tries    uint8

	next, final     int8 // the next batch, and how many can no longer be repeated
	steps, failed   uint8
	agreed          uint16 // the ranks of the last agreement
	agreedStep      uint8
	offered         uint8 // the highest count in this call's offers
	flying          [2]struct{ batch, step int8 }
	flights, oldest uint8
	moves           [8]move
	at, planned     uint8
	awaited         uint16 // the ranks that the current wait has yet to hear from

	conn    [mostRanks]int8   // the process at the other end, or -1
	session [mostRanks]uint32 // that steps use, or 0
	begun   [mostRanks]uint32 // by a handshake
}

// process is one incarnation of a rank. It is its machine's driver.
type process struct {
	state
	id      int
	machine *Machine
	w       *world
	hash    uint64 // 0 if it has changed
}

var (
	errLost     = errors.New("connection lost")
	errCanceled = errors.New("canceled")
)

func (p *process) Send(rank int, body []byte) {
	if l := p.linkTo(rank); l != nil {
		l.control = push(l.control, p.w.seal(body), p.w.shared)
	}
}

func (p *process) signal(rank int, s signal) {
	if l := p.linkTo(rank); l != nil && s.session != 0 {
		l.signals = push(l.signals, s, p.w.shared)
	}
}

// linkTo returns nil if what is sent to the rank is lost.
func (p *process) linkTo(rank int) *link {
	to := int(p.conn[rank])
	if to < 0 || p.w.processes[to].activity == exited {
		return nil
	}
	if l := p.w.link(p.id, to); !l.cut && !l.deaf {
		return l
	}
	return nil
}

func (p *process) Offer(int) []byte {
	return []byte{p.steps, byte(p.next), byte(p.agreed), byte(p.agreed >> 8), p.agreedStep}
}

func (p *process) Accept(rank int, round Round, session uint32, payload []byte) ([]byte, error) {
	switch round {
	case Offer:
		p.offered = max(p.offered, payload[0])
		if ours := p.Offer(rank); p.activity == agreeing && !p.w.pairwiseCounts && !slices.Equal(ours[1:], payload[1:]) {
			p.w.violate("ranks %d and %d go on together with different agreements: %v and %v", p.rank, rank, ours[1:], payload[1:])
		}
	case Answer:
		p.begun[rank] = session
	case Inbox:
		p.session[rank] = session
	}
	return nil, nil
}

func (p *process) Discard(rank int, why error) {
	if p.begun[rank] != 0 {
		p.signal(rank, signal{session: p.begun[rank], word: noticeWord})
		p.signal(rank, signal{session: p.session[rank], word: noticeWord})
		p.begun[rank], p.session[rank] = 0, 0
	}
	p.troubled = p.troubled || why != nil
}

func (p *process) Resume(progress Progress) {
	if p.w.pairwiseCounts && p.activity == agreeing {
		progress.Steps = uint64(max(p.steps, p.offered))
	}
	p.steps, p.failed = uint8(progress.Steps), uint8(progress.FailedStep)
}

func (p *process) Decide(a Agreement) {
	p.session, p.troubled, p.admitted, p.agreed, p.agreedStep = [mostRanks]uint32{}, false, false, 0, uint8(a.FailedStep)
	for _, rank := range a.Ranks {
		p.agreed |= 1 << rank
	}
	if p.dropped = !slices.Contains(a.Ranks, int(p.rank)); p.dropped {
		return
	}
	p.next -= int8(a.Repeat)
	p.w.seen.repeat = max(p.w.seen.repeat, a.Repeat)
	if !p.w.pairwiseCounts && (a.Repeat > 2*p.w.loop.inFlight() || p.next < p.final) {
		p.w.violate("rank %d repeats %d steps, back to batch %d, but had emitted %d, after %+v", p.rank, a.Repeat, p.next, p.final, a)
	}
}

// run lets the process go on until it is blocked.
func (p *process) run() {
	for p.w.violation == nil {
		switch {
		case p.activity == exited, p.activity == resting, p.activity == stepping && p.awaited != 0, p.machine.Busy():
			return
		case p.activity != stepping:
			p.endCall()
		case p.at < p.planned:
			p.makeMove()
		default:
			p.plan()
		}
	}
}

func (p *process) endCall() {
	was := p.activity
	p.activity, p.begun, p.offered = stepping, [mostRanks]uint32{}, 0
	alone := p.machine.members.count() == 1
	switch {
	case p.dropped, p.machine.LacksQuorum(), p.joiner && alone && was == agreeing:
		p.exit()
	case was == agreeing && p.troubled && int(p.next) < p.w.batches: // the next step reports it
		p.planSteps()
	case was == activating && p.tries > 0 && (alone || p.troubled && !p.w.joinerAgrees):
		if p.tries == mostTries {
			p.exit()
			return
		}
		p.close()
		p.open()
	case was == activating:
		p.tries = 0
	}
}

// plan chooses what to do when the moves have run out.
func (p *process) plan() {
	switch {
	case p.troubled && p.flights == 0:
		p.agree()
	case p.flights == 0 && int(p.next) >= p.w.batches:
		p.activity = resting
	case p.flights == 0 && int(p.next) == p.w.admitAt && !p.admitted:
		p.admitted, p.w.admitting = true, true
		var ranks []int
		for rank, id := range p.w.latest[:p.w.ranks] {
			if int(id) >= p.w.ranks && rank != int(p.rank) && (p.conn[rank] != id || !p.machine.Member(rank)) {
				ranks = append(ranks, rank)
			}
		}
		if len(ranks) > 0 && p.machine.agreements <= mostTries {
			p.activate(ranks)
		}
	default:
		p.planSteps()
	}
}

func (p *process) planSteps() {
	// No step is in flight across the batch at which the control plane acts.
	left := p.w.batches - int(p.next)
	if int(p.next) < p.w.admitAt || int(p.next) == p.w.admitAt && p.flights > 0 {
		left = p.w.admitAt - int(p.next)
	}
	a, b := p.oldest, 1-p.oldest
	send := func(word uint8) move { return move{word: word} }
	wait := func(word uint8) move { return move{waits: true, word: word} }
	var moves []move
	switch {
	case p.flights == 1 && (p.troubled || left == 0):
		moves = []move{send(combineWord + a), wait(combineWord + a)}
	case p.flights == 1:
		moves = []move{send(b), send(combineWord + a), wait(b), wait(combineWord + a)}
	case p.w.loop == rolling:
		p.oldest, moves = 0, []move{send(0), wait(0)}
	case p.w.loop == inPairs && left > 1:
		p.oldest, moves = 0, []move{send(0), wait(0), send(1), send(combineWord), wait(1), send(combineWord + 1), wait(combineWord), wait(combineWord + 1)}
	default:
		p.oldest, moves = 0, []move{send(0), wait(0), send(combineWord), wait(combineWord)}
	}
	p.moves, p.at = [8]move{}, 0
	p.planned = uint8(copy(p.moves[:], moves))
}

func (p *process) makeMove() {
	m := p.moves[p.at]
	f := &p.flying[m.word%2]
	if m.word < combineWord && !m.waits {
		p.steps++
		f.batch, f.step = p.next, int8(p.steps)
		p.next, p.flights = p.next+1, p.flights+1
	}
	for rank, session := range p.session[:p.w.ranks] {
		if m.waits && session != 0 {
			p.awaited |= 1 << rank
		} else {
			p.signal(rank, signal{session: session, word: m.word, batch: f.batch, step: uint8(f.step)})
		}
	}
	p.endMove()
}

func (p *process) endMove() {
	if p.awaited != 0 {
		return
	}
	m := p.moves[p.at]
	if p.at++; !m.waits || m.word < combineWord {
		return
	}
	f := &p.flying[m.word%2]
	if !p.troubled {
		p.final = max(p.final, f.batch+1-int8(p.w.loop.inFlight()))
	}
	f.batch, f.step, p.flights, p.oldest = 0, 0, p.flights-1, 1-p.oldest
}

// find returns the place of the signal or notice that the process waits for from a rank, or -1.
func (p *process) find(rank int, from *link) int {
	word := uint8(noticeWord)
	if p.activity == stepping {
		word = p.moves[p.at].word
	}
	return slices.IndexFunc(from.signals, func(s signal) bool {
		return s.session == p.session[rank] && (s.word == word || s.word == noticeWord)
	})
}

// take lets the process have what it waits for from a rank.
func (p *process) take(rank int) {
	l := p.w.link(int(p.conn[rank]), p.id)
	if p.machine.Busy() {
		body := l.control[0].body
		if l.control = l.control[1:]; p.machine.Receive(rank, body) != nil {
			p.w.violate("rank %d refuses the message %v of rank %d", p.rank, body, rank)
		}
		return
	}
	i := p.find(rank, l)
	s := l.signals[i]
	if s.word == noticeWord {
		p.goWithout(rank)
		return
	}
	// What is left of earlier sessions goes too.
	l.signals = slices.DeleteFunc(p.w.own(l.signals), func(other signal) bool { return other == s || other.session < s.session })
	switch f := p.flying[s.word%2]; {
	case s.batch != f.batch:
		p.w.violate("wrong rows: rank %d pairs its batch %d with batch %d of rank %d", p.rank, f.batch, s.batch, rank)
	case s.step != uint8(f.step) && !p.w.pairwiseCounts && !p.w.restarted():
		p.w.violate("rank %d pairs its step %d with step %d of rank %d", p.rank, f.step, s.step, rank)
	}
	p.awaited &^= 1 << rank
	p.endMove()
}

// goWithout masks a rank in a step, or in the barrier of a process that rests.
func (p *process) goWithout(rank int) {
	p.session[rank], p.troubled = 0, true
	if p.activity == resting {
		p.activity = stepping
		return
	}
	// The step that ends next goes without that rank's outputs, whichever step noticed.
	step := uint8(p.flying[p.oldest].step)
	if p.failed == 0 || step < p.failed {
		p.failed = step
	}
	p.awaited &^= 1 << rank
	p.endMove()
}

// lose ends the connection to a rank, whatever is still on its way.
func (p *process) lose(rank int) {
	other := int(p.conn[rank])
	in, out := p.w.link(other, p.id), p.w.link(p.id, other)
	if !in.ended && !in.deaf {
		out.ended, out.dropped = !out.cut, !out.cut
	}
	in.signals, in.deaf = nil, true
	if !p.machine.Busy() { // the machine hears of it in the next call
		if !in.ended {
			in.control = nil
		}
		p.goWithout(rank)
		return
	}
	p.forget(rank)
}

func (p *process) forget(rank int) {
	in := p.w.link(int(p.conn[rank]), p.id)
	in.control, in.signals, in.deaf, p.conn[rank] = nil, nil, true, -1
	p.troubled, p.session[rank] = p.troubled || p.session[rank] != 0, 0
	p.machine.Lose(rank, errLost, in.dropped)
}

func (p *process) progress() Progress {
	return Progress{Steps: uint64(p.steps), FailedStep: uint64(p.failed)}
}

func (p *process) notifyAll() {
	for rank := range p.w.ranks {
		p.signal(rank, signal{session: p.session[rank], word: noticeWord})
	}
}

func (p *process) agree() {
	p.activity, p.moves, p.at, p.planned = agreeing, [8]move{}, 0, 0
	p.notifyAll()
	if p.w.seen.agreements++; p.machine.agreements > 20 {
		p.w.violate("rank %d agrees for ever", p.rank)
	}
	p.machine.Agree(p.progress())
}

// activate connects to the latest process of each rank, and starts sessions with those that it reaches.
func (p *process) activate(ranks []int) {
	p.activity = activating
	var reached []int
	for _, rank := range ranks {
		id := p.w.latest[rank]
		if p.conn[rank] >= 0 && p.conn[rank] != id {
			p.forget(rank)
		}
		if p.w.processes[id].activity == exited || p.conn[rank] < 0 && p.w.link(int(id), p.id).deaf {
			continue
		}
		p.conn[rank], reached = id, append(reached, rank)
	}
	p.troubled = len(reached) < len(ranks)
	p.machine.Activate(reached, len(ranks)-len(reached), p.progress())
}

// newMachine picks nonces so that a later session has a higher number.
func (p *process) newMachine() {
	p.machine = New(Config{Rank: int(p.rank), Ranks: p.w.ranks, Quorum: p.w.quorum, Nonce: uint32(1000*p.id + 100*int(p.tries))}, p)
}

// open makes a new group, and activates the ranks that are there.
func (p *process) open() {
	p.tries++
	p.troubled, p.admitted, p.steps, p.next = false, true, uint8(p.w.joinerSteps), int8(p.w.admitAt)
	p.newMachine()
	var ranks []int
	for rank, id := range p.w.latest[:p.w.ranks] {
		if rank != int(p.rank) && p.w.processes[id].activity != exited {
			ranks = append(ranks, rank)
		}
	}
	p.activate(ranks)
}

func (p *process) close() {
	p.notifyAll()
	p.machine.Close()
	p.session = [mostRanks]uint32{}
}

func (p *process) exit() {
	if !p.harmed && !p.joiner && !p.machine.LacksQuorum() {
		p.w.violate("the healthy rank %d is dropped", p.rank)
	}
	p.close()
	p.die(false)
}

// die ends the process. If it is killed, any of its last messages may be lost.
func (p *process) die(killed bool) {
	p.state, p.machine = state{rank: p.rank, activity: exited, harmed: killed}, nil
	for id := range p.w.processes {
		in, out := p.w.link(id, p.id), p.w.link(p.id, id)
		*in = link{cut: in.cut}
		out.ended = out.ended || !out.cut
	}
}

func (p *process) String() string {
	return fmt.Sprintf("rank %d (process %d, %s, next batch %d)", p.rank, p.id,
		[]string{"stepping", "agreeing", "activating", "resting", "exited"}[p.activity], p.next)
}
