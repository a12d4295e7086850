package membership

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

var (
	checkSchedules = flag.Int("check.schedules", 10_000, "how many random schedules to run")
	checkSeed      = flag.Uint64("check.seed", 1, "the seed of the first random schedule; each further one takes the next")
	checkDeep      = flag.Bool("check.deep", false, "search with the bounds that take minutes")
)

// unbounded is a number of delays that no schedule reaches.
const unbounded = 255

// search visits every state that a number of faults and of delays can lead to. A delay lets another message
// arrive than the first in a fixed order. Faults, and the moments at which they are noticed, cost none.
type search struct {
	visited map[uint64]uint8 // the most delays that were left there
	path    []event
	worlds  []*world // by depth
	events  []event
	seen    seen
}

func (s *search) from(w *world, delays uint8) error {
	if w.violation == nil {
		key := w.hash()
		if left, found := s.visited[key]; found && left >= delays {
			return nil
		}
		s.visited[key] = delays
	}
	start := len(s.events)
	if w.violation == nil {
		if s.events = w.events(s.events); len(s.events) == start {
			w.checkEnd()
		}
	}
	if w.violation != nil {
		return fmt.Errorf("%w\nin %v\nafter %v", w.violation, w, s.path)
	}
	s.events = w.possibleFaults(s.events)

	depth, end := len(s.path), len(s.events)
	if depth == len(s.worlds) {
		s.worlds = append(s.worlds, &world{})
	}
	for i := start; i < end; i++ {
		e, left := s.events[i], delays
		if delayed := i > start && e.kind < kill && (e.kind == take || e.a != s.events[start].a); delayed && delays == 0 {
			continue
		} else if delayed && delays != unbounded {
			left--
		}
		next := s.worlds[depth]
		w.copyTo(next)
		next.apply(e)
		s.path = append(s.path[:depth], e)
		if err := s.from(next, left); err != nil {
			return err
		}
	}
	s.events, s.path = s.events[:start], s.path[:depth]
	return nil
}

func explore(sc scenario, faults int, delays uint8) (*search, error) {
	s := &search{visited: map[uint64]uint8{}}
	w := newWorld(&sc, faults, &s.seen)
	w.shared = true
	return s, s.from(w, delays)
}

func TestEveryScheduleEndsInAgreement(t *testing.T) {
	type bounds struct {
		faults int
		delays uint8
	}
	for _, c := range []struct {
		name        string
		scenario    scenario
		quick, deep bounds
	}{
		{"3 ranks", scenario{ranks: 3, batches: 2, admitAt: -1}, bounds{2, 0}, bounds{2, unbounded}},
		{"3 ranks, a restart", scenario{ranks: 3, batches: 2, admitAt: 1, joinerSteps: 9}, bounds{2, 0}, bounds{2, 3}},
		{"3 ranks, pairs, a quorum", scenario{ranks: 3, loop: inPairs, batches: 4, admitAt: -1, quorum: 2}, bounds{2, 0}, bounds{2, 1}},
		{"4 ranks", scenario{ranks: 4, batches: 2, admitAt: -1}, bounds{1, 1}, bounds{2, 0}},
		{"4 ranks, rolling, a restart", scenario{ranks: 4, loop: rolling, batches: 3, admitAt: 2, joinerAgrees: true}, bounds{1, 0}, bounds{2, 0}},
	} {
		t.Run(c.name, func(t *testing.T) {
			b := c.quick
			if *checkDeep {
				b = c.deep
			} else if testing.Short() {
				b.faults = 1
			}
			s, err := explore(c.scenario, b.faults, b.delays)
			require.NoError(t, err)
			require.Positive(t, s.seen.repeat)
			t.Logf("%d states with %+v; seen %+v", len(s.visited), b, s.seen)
		})
	}
}

// playAtRandom runs the schedule of one seed.
func playAtRandom(seed uint64, seen *seen, change func(*scenario)) error {
	random := rand.New(rand.NewPCG(seed, 0))
	sc := scenario{
		ranks: 2 + random.IntN(mostRanks-1), loop: loop(random.IntN(3)), batches: 2 + random.IntN(5),
		joinerSteps: uint64(random.IntN(2) * 20), joinerAgrees: random.IntN(2) == 0,
	}
	sc.admitAt, sc.quorum = random.IntN(sc.batches), random.IntN(2)*(sc.ranks/2+1)
	if sc.admitAt == 0 {
		sc.admitAt = -1
	}
	change(&sc)
	w := newWorld(&sc, 1+random.IntN(4), seen)

	// Faults come in bursts, since most of the danger is in one that strikes during the recovery from another.
	// One process at a time is slow, so that others get steps and rounds ahead of it.
	pairs := sc.ranks * sc.ranks
	untilFault, slow := random.IntN(2*pairs*sc.batches), random.IntN(sc.ranks)
	var events, path []event
	for taken := 0; w.violation == nil; taken++ {
		if random.IntN(4*pairs) == 0 {
			slow = random.IntN(len(w.processes))
		}
		events = events[:0]
		if untilFault--; untilFault < 0 {
			events, untilFault = w.possibleFaults(events), random.IntN(pairs<<random.IntN(5))
			if len(events) > 0 { // each kind is as likely as any other
				kind := kill + eventKind(random.IntN(int(cancel-kill)+1))
				if slices.ContainsFunc(events, func(e event) bool { return e.kind == kind }) {
					events = slices.DeleteFunc(events, func(e event) bool { return e.kind != kind })
				}
			}
		}
		for try := 0; len(events) == 0 && try < sc.ranks; try++ {
			if id := random.IntN(len(w.processes)); id != slow {
				events = w.eventsOf(w.processes[id], events)
			}
		}
		if len(events) == 0 {
			events = w.events(events)
		}
		if len(events) == 0 {
			w.checkEnd()
			break
		}
		e := events[random.IntN(len(events))]
		if e.kind != take {
			path = append(path, e)
		}
		if w.apply(e); taken > 1_000_000 {
			w.violate("it does not end")
		}
	}
	if w.violation != nil {
		return fmt.Errorf("%w\nwith -check.seed %d, in %v\nafter these faults and losses: %v", w.violation, seed, w, path)
	}
	return nil
}

func TestRandomSchedulesEndInAgreement(t *testing.T) {
	schedules := *checkSchedules
	if testing.Short() {
		schedules /= 5
	}
	var seen seen
	for i := range uint64(schedules) {
		require.NoError(t, playAtRandom(*checkSeed+i, &seen, func(*scenario) {}))
	}
	t.Logf("%d schedules; seen %+v", schedules, seen)
	if schedules >= 2000 {
		require.Equal(t, 4, seen.repeat, "the bound on Repeat is reached")
		require.Positive(t, seen.admissions)
		require.Positive(t, seen.splits)
	}
}

func TestTheCheckerFindsCountsThatAreAlignedPairByPair(t *testing.T) {
	var err error
	for seed := uint64(1); err == nil && seed < 100_000; seed++ {
		err = playAtRandom(seed, &seen{}, func(s *scenario) { s.pairwiseCounts, s.admitAt = true, -1 })
	}
	require.ErrorContains(t, err, "wrong rows")
	t.Log(err)
}
