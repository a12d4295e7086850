package membership

import (
	"fmt"
	"hash/maphash"
	"math/bits"
	"slices"
	"strings"
)

// link is one direction of the connection between two processes.
type link struct {
	control []sealed
	signals []signal
	cut     bool // nothing more gets through, not even its end
	ended   bool // the sender has hung up
	dropped bool // with the word that it has given up on the receiver
	deaf    bool // the receiver has hung up
}

// sealed is a message with its hash.
type sealed struct {
	body []byte
	hash uint64
}

// world is the processes, and all that is on its way between them.
type world struct {
	*scenario
	processes []*process
	links     []link
	width     int             // of the square of links
	latest    [mostRanks]int8 // each rank's process
	faults    int             // that may still happen
	admitting bool            // the control plane has acted, and hears of no more restarts
	violation error

	shared bool // with other worlds, so nothing is changed in place
	seen   *seen
}

// seen is what runs have come across, which shows that they reach what they should.
type seen struct {
	repeat, agreements, admissions, splits int
}

// newWorld returns ranks that have opened their groups, and begun to serve.
func newWorld(s *scenario, faults int, seen *seen) *world {
	w := &world{scenario: s, width: s.ranks + faults, seen: seen}
	w.links = make([]link, w.width*w.width)
	for rank := range s.ranks {
		w.start(rank)
	}
	for _, p := range w.processes {
		p.newMachine()
		p.activate(slices.Delete(sequence(s.ranks), p.id, p.id+1))
	}
	for busy := true; busy; {
		busy = false
		for _, p := range w.processes {
			for rank := range s.ranks {
				for p.machine.Busy() && len(w.link(rank, p.id).control) > 0 {
					p.take(rank)
					busy = true
				}
			}
		}
	}
	for _, p := range w.processes {
		p.run()
	}
	w.faults = faults
	return w
}

func sequence(n int) []int {
	numbers := make([]int, n)
	for i := range numbers {
		numbers[i] = i
	}
	return numbers
}

func (w *world) start(rank int) *process {
	p := &process{id: len(w.processes), w: w, state: state{rank: int8(rank), joiner: len(w.processes) >= w.ranks}}
	for i := range p.conn {
		p.conn[i] = -1
	}
	w.latest[rank], w.processes = int8(p.id), append(w.processes, p)
	return p
}

func (w *world) link(from, to int) *link { return &w.links[from*w.width+to] }

func (w *world) restarted() bool { return len(w.processes) > w.ranks }

func (w *world) violate(format string, args ...any) {
	if w.violation == nil {
		w.violation = fmt.Errorf(format, args...)
	}
}

// event is one thing that can happen next.
type event struct {
	kind eventKind
	a, b int8 // a process, and a rank; for a cut, two processes
}

type eventKind uint8

const (
	take eventKind = iota
	lose
	late
	// The rest are faults.
	kill
	restart // a kill, after which the rank comes back
	stop    // for as long as its peers take to give up on it, or any shorter time
	cut
	cancel // the context of a call ends
)

func (e event) String() string {
	return fmt.Sprintf("%s(%d,%d)", []string{"take", "lose", "late", "kill", "restart", "stop", "cut", "cancel"}[e.kind], e.a, e.b)
}

// eventsOf appends what can happen to a process without a further fault.
func (w *world) eventsOf(p *process, events []event) []event {
	if p.activity == exited {
		return events
	}
	busy, first, last := p.machine.Busy(), 0, w.ranks-1
	if p.activity == stepping { // the order in which a wait hears from its peers makes no difference
		first = bits.TrailingZeros16(p.awaited)
		last = first
	}
	for rank := first; rank <= last; rank++ {
		if p.conn[rank] < 0 || !busy && p.session[rank] == 0 {
			continue
		}
		other, in := w.processes[p.conn[rank]], w.link(int(p.conn[rank]), p.id)
		arrived := busy && len(in.control) > 0 || !busy && p.find(rank, in) >= 0
		if arrived {
			events = append(events, event{take, int8(p.id), int8(rank)})
		}
		killed := other.activity == exited && other.harmed
		over := (in.ended || in.deaf) && (!arrived || killed && !in.deaf && !in.dropped || !busy && in.dropped)
		overdue := (in.cut || other.stopped) && !in.ended && !in.deaf && (p.activity == stepping || busy && p.machine.Awaits(rank))
		if over || overdue {
			events = append(events, event{lose, int8(p.id), int8(rank)})
		}
	}
	return events
}

// events appends what can happen without a further fault. A healthy rank is never dropped for being late, as the
// mesh excuses one that waits for another. But when nothing else can happen, the wait for its offer runs out.
func (w *world) events(events []event) []event {
	before := len(events)
	for _, p := range w.processes {
		events = w.eventsOf(p, events)
	}
	if len(events) > before {
		return events
	}
	for _, p := range w.processes {
		for rank := 0; p.activity == activating && rank < w.ranks; rank++ {
			if len(p.machine.peers[rank].votes) > 0 { // a member's Agree must not have to wait for that
				return events[:before]
			}
			if p.machine.AwaitsCall(rank) && w.processes[p.conn[rank]].machine.peers[p.rank].stage == noStage {
				events = append(events, event{late, int8(p.id), int8(rank)})
			}
		}
	}
	return events
}

// possibleFaults appends the faults that can happen now.
func (w *world) possibleFaults(events []event) []event {
	if w.faults == 0 {
		return events
	}
	for a, p := range w.processes {
		if p.activity == exited {
			continue
		}
		events = append(events, event{kind: kill, a: int8(a)})
		if !w.admitting && w.admitAt >= 0 {
			events = append(events, event{kind: restart, a: int8(a)})
		}
		if !p.stopped {
			events = append(events, event{kind: stop, a: int8(a)})
		}
		if p.machine.Busy() {
			events = append(events, event{kind: cancel, a: int8(a)})
		}
		for b, other := range w.processes[:a] {
			if other.activity != exited && !w.link(a, b).cut {
				events = append(events, event{cut, int8(a), int8(b)})
			}
		}
	}
	return events
}

func (w *world) apply(e event) {
	p, admitting := w.change(int(e.a)), w.admitting
	if e.kind >= kill {
		w.faults--
		p.harmed = true
	}
	switch e.kind {
	case take:
		p.take(int(e.b))
	case lose:
		p.lose(int(e.b))
	case late:
		p.machine.Late(int(e.b), errLost)
	case kill:
		p.die(true)
	case restart:
		p.die(true)
		p = w.start(int(p.rank))
		p.activity = resting
		p.newMachine()
	case stop:
		p.stopped = true
	case cut:
		w.change(int(e.b)).harmed = true
		w.link(p.id, int(e.b)).cut, w.link(int(e.b), p.id).cut = true, true
	case cancel:
		p.machine.Cancel(errCanceled)
		p.dropped = p.activity == agreeing
	}
	p.run()
	for id := w.ranks; w.admitting && !admitting && id < len(w.processes); id++ {
		if w.processes[id].activity != exited {
			p = w.change(id)
			p.open()
			p.run()
		}
	}
}

// checkEnd is for a world in which nothing more can happen.
func (w *world) checkEnd() {
	var healthy, serving *process
	for _, p := range w.processes {
		if p.activity == exited || p.joiner && !w.admitting {
			continue
		}
		if p.activity != resting {
			w.violate("%v waits for ever, or until it drops a healthy rank", p)
			return
		}
		if p.joiner {
			w.seen.admissions++
		}
		if serving != nil && !w.together(p, serving) {
			w.seen.splits++
			// Across a cut that carried nothing, a rank cannot know that it has been left.
			if 2*w.quorum > w.ranks && !slices.ContainsFunc(w.processes, func(q *process) bool { return w.unaware(p, q) || w.unaware(serving, q) }) {
				w.violate("%v and %v both serve, in spite of the quorum", p, serving)
			}
		}
		if serving = p; p.harmed || p.joiner {
			continue
		}
		if healthy != nil && !w.together(p, healthy) {
			w.violate("the healthy ranks %d and %d have parted", p.rank, healthy.rank)
		}
		healthy = p
	}
}

func (w *world) together(a, b *process) bool {
	return a.session[b.rank] != 0 && a.session[b.rank] == b.session[a.rank]
}

func (w *world) unaware(p, other *process) bool {
	return p.session[other.rank] != 0 && int(p.conn[other.rank]) == other.id && w.link(p.id, other.id).cut
}

func (w *world) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "%+v", *w.scenario)
	for _, p := range w.processes {
		if fmt.Fprintf(&text, "\n%v", p); p.machine != nil {
			fmt.Fprintf(&text, " with the members %v, waiting for %b", p.machine.members.list(), p.awaited)
		}
	}
	return text.String()
}

// Worlds that branch from each other share their processes and queues until they change them.

func (w *world) copyTo(to *world) {
	processes, links := append(to.processes[:0], w.processes...), append(to.links[:0], w.links...)
	*to = *w
	to.processes, to.links = processes, links
}

func (w *world) change(id int) *process {
	p := w.processes[id]
	if !w.shared {
		return p
	}
	own := &process{state: p.state, id: id, w: w}
	m := *p.machine
	m.driver, m.members, m.droppedBy, m.peers = own, slices.Clone(m.members), slices.Clone(m.droppedBy), slices.Clone(m.peers)
	for i := range m.peers {
		m.peers[i].votes = slices.Clone(m.peers[i].votes)
	}
	own.machine, w.processes[id] = &m, own
	return own
}

func (w *world) own(signals []signal) []signal {
	if w.shared {
		return slices.Clone(signals)
	}
	return signals
}

func push[T any](queue []T, item T, shared bool) []T {
	if shared {
		queue = slices.Clip(queue)
	}
	return append(queue, item)
}

var hashSeed = maphash.MakeSeed()

func (w *world) seal(body []byte) sealed {
	if !w.shared {
		return sealed{body: body}
	}
	return sealed{body, maphash.Bytes(hashSeed, body)}
}

type hash uint64

func (h *hash) add(values ...uint64) {
	for _, v := range values {
		hi, lo := bits.Mul64(uint64(*h)^v^0x9e3779b97f4a7c15, 0xd6e8feb86659fd93)
		*h = hash(hi ^ lo)
	}
}

func (h *hash) addFlags(flags ...bool) {
	var word uint64
	for _, flag := range flags {
		if word <<= 1; flag {
			word++
		}
	}
	h.add(word)
}

func (h *hash) addBytes(b []byte) { h.add(maphash.Bytes(hashSeed, b)) }

func (h *hash) addBallot(b *ballot) {
	h.add(b.resume, b.steps, b.shift)
	h.addFlags(b.newcomer)
	h.addBytes(b.ranks)
	h.addBytes(b.droppedBy)
}

// addMachine covers every field that does not follow from the others.
func (h *hash) addMachine(m *Machine) {
	h.addBytes(m.members)
	h.addBytes(m.droppedBy)
	h.add(m.ours.steps, m.ours.shift, m.ours.agreements)
	h.addBallot(&m.cast)
	h.addFlags(m.newcomer, m.outvoted, m.activating, m.hurried, m.failed)
	h.add(m.agreements, m.shift, uint64(m.phase), m.progress.Steps, m.progress.FailedStep, uint64(m.nonce), uint64(m.round))
	for i := range m.peers {
		p := &m.peers[i]
		h.add(uint64(p.stage), p.gap, uint64(len(p.votes)), uint64(p.offer.nonce))
		if p.offer.nonce != 0 {
			h.add(p.offer.steps, p.offer.shift, p.offer.agreements)
			h.addBytes(p.offer.payload)
		}
		for j := range p.votes {
			h.addBallot(&p.votes[j])
		}
	}
}

func (w *world) hash() uint64 {
	var h hash
	for _, p := range w.processes {
		if p.hash == 0 {
			own := hash(maphash.Comparable(hashSeed, p.state))
			if p.machine != nil {
				own.addMachine(p.machine)
			}
			p.hash = uint64(own)
		}
		h.add(p.hash)
	}
	for i := range w.links {
		l := &w.links[i]
		if l.cut || l.ended || l.deaf || len(l.control)+len(l.signals) > 0 {
			h.add(uint64(i)<<32 | uint64(len(l.control))<<16 | uint64(len(l.signals)))
			h.addFlags(l.cut, l.ended, l.dropped, l.deaf)
		}
		for _, message := range l.control {
			h.add(message.hash)
		}
		for _, s := range l.signals {
			h.add(uint64(s.session)<<32 | uint64(s.word)<<16 | uint64(uint8(s.batch))<<8 | uint64(s.step))
		}
	}
	h.addFlags(w.admitting)
	h.add(uint64(w.faults))
	return uint64(h)
}
