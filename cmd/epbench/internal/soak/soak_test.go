package soak_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"text/tabwriter"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/cmd/epbench/internal/elastic"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
)

var (
	soakEvents  = flag.Int("soak.events", 6, "failures on each transport, each followed by a rejoin")
	soakSeed    = flag.Uint64("soak.seed", 1, "chooses the failures")
	soakTimeout = flag.Duration("soak.timeout", time.Second, "the ranks' timeout while one of them is stopped")
	soakDevices = flag.String("soak.devices", "", "the network devices to use, such as an RDMA port, in place of loopback")
)

var soakRanks = []int{0, 1, 2, 3}

// elder is the rank that is stopped like the others but never killed, so that what it holds can add up.
const elder = 1

// soak is one transport's run.
type soak struct {
	t       *testing.T
	cluster *elastic.Cluster
	random  *rand.Rand

	kills, doubleKills, stops, steps int
	killNoticed, stopNoticed         []time.Duration
	pids                             []int
}

func TestRandomKillsStopsAndRejoinsLoseNothingElse(t *testing.T) {
	for i, transport := range transports {
		t.Run(transport, func(t *testing.T) {
			began := time.Now()
			config := configFor(transport, len(soakRanks))
			config.Spare = config.Workload.Experts / 2 // so a failure meets experts with replicas and without
			if *soakDevices != "" {
				config.Setup.Store, config.Setup.Job, config.Setup.NetDevices = "dir:"+t.TempDir(), "soak", *soakDevices
			}
			s := &soak{t: t, cluster: newCluster(t, config), random: rand.New(rand.NewPCG(*soakSeed, uint64(i)))}
			s.heal()
			// Every block of six has the same mix, so that a short run has each kind too.
			block := []func(){s.kill, s.kill, s.kill, s.kill, s.killTwo, s.stop}
			var start elastic.Vitals
			for event := range *soakEvents {
				if event%len(block) == 0 {
					s.random.Shuffle(len(block), func(a, b int) { block[a], block[b] = block[b], block[a] })
				}
				block[event%len(block)]()
				if s.heal(); event == *soakEvents/10 {
					start = s.vitals()
				}
				if (event+1)%25 == 0 {
					t.Logf("%d events: %+v", event+1, s.vitals())
				}
			}
			end := s.vitals()
			regroup(t, s.cluster, nil, false)
			t.Logf("%s, seed %d, %v\n%s", transport, *soakSeed, time.Since(began).Round(time.Second), s.figures(start, end))

			assert.LessOrEqual(t, end.Descriptors, start.Descriptors, "descriptors")
			// On shared-memory lanes UCX attaches each peer's pools of buffers only when it first needs them.
			lateSegments := map[string]int{"rma": 3 * len(soakRanks)}[transport]
			assert.LessOrEqual(t, end.Segments, start.Segments+lateSegments, "System V segments")
			assert.LessOrEqual(t, end.Goroutines, start.Goroutines, "goroutines")
			// Pools and heaps reach their high-water marks late. In a full run, a window left behind by each event is far more.
			const slackKiB = 16 << 10
			assert.LessOrEqual(t, end.PrivateKiB, start.PrivateKiB+slackKiB, "private memory")
			assert.LessOrEqual(t, end.SharedKiB, start.SharedKiB+slackKiB, "shared memory")
			assert.Empty(t, segmentsMadeBy(t, s.pids), "System V segments that outlived the ranks")
		})
	}
}

func (s *soak) serve(stint elastic.Stint, hear func(elastic.Event)) elastic.Tally {
	tally, err := s.cluster.Serve(unlessHung(s.t), stint, hear)
	require.NoError(s.t, err, "after %d kills and %d stops, in %+v", s.kills+s.doubleKills, s.stops, stint)
	s.steps += tally.Steps
	return tally
}

// heal starts the killed ranks again, and makes all ranks the group, with or without a rebalance.
func (s *soak) heal() {
	for _, rank := range soakRanks {
		if s.cluster.Process(rank) == nil {
			require.NoError(s.t, s.cluster.Start(rank, soakRanks))
			s.pids = append(s.pids, s.cluster.Process(rank).PID())
		}
	}
	for s.steps > 0 && s.cluster.Connecting() {
		s.serve(elastic.Stint{Steps: 2}, nil)
	}
	regroup(s.t, s.cluster, soakRanks, s.random.IntN(2) == 0)
	assert.Zero(s.t, s.serve(elastic.Stint{Steps: 2}, nil).LostSlots)
}

// doom returns a stint in which some of the candidates fail at a random point.
func (s *soak) doom(candidates []int, n int) elastic.Stint {
	stint := elastic.Stint{Steps: 3, After: s.random.IntN(3), At: layer.Point(s.random.IntN(int(layer.Points)))}
	for _, i := range s.random.Perm(len(candidates))[:n] {
		stint.Doomed = append(stint.Doomed, candidates[i])
	}
	return stint
}

func mortals() []int { return slices.Delete(slices.Clone(soakRanks), elder, elder+1) }

func (s *soak) dither() { time.Sleep(time.Duration(s.random.IntN(1000)) * time.Microsecond) }

// noticing measures from a blow until the step of the last survivor has returned the failure.
type noticing struct {
	struck time.Time
	first  map[int]time.Duration
}

func (n *noticing) strike() { n.struck, n.first = time.Now(), map[int]time.Duration{} }

func (n *noticing) hear(e elastic.Event, victim int) {
	if _, known := n.first[e.Rank]; e.Kind == elastic.Failed && e.Rank != victim && !known && n.first != nil {
		n.first[e.Rank] = e.Time.Sub(n.struck)
	}
}

func (n *noticing) took() (longest time.Duration) {
	for _, took := range n.first {
		longest = max(longest, took)
	}
	return longest
}

func (s *soak) kill() {
	stint := s.doom(mortals(), 1)
	var n noticing
	s.serve(stint, func(e elastic.Event) {
		if n.hear(e, stint.Doomed[0]); e.Kind == elastic.Cue {
			s.dither()
			n.strike()
			s.cluster.Kill(e.Rank)
		}
	})
	s.kills, s.killNoticed = s.kills+1, append(s.killNoticed, n.took())
}

// killTwo kills a second rank while the others are agreeing on the loss of the first.
func (s *soak) killTwo() {
	stint := s.doom(mortals(), 2)
	first, second := stint.Doomed[0], stint.Doomed[1]
	s.serve(stint, func(e elastic.Event) {
		switch {
		case e.Kind == elastic.Cue && e.Rank == first:
			s.cluster.Kill(first)
		case e.Kind == elastic.Failed && s.cluster.Process(second) != nil:
			time.Sleep(time.Duration(s.random.IntN(10_000)) * time.Microsecond)
			s.cluster.Kill(second)
		}
	})
	s.doubleKills++
}

// stop wakes its victim when the first peer has given up on it, or else when the first has agreed.
// Either way the others are still at work, and its late writes and reads meet theirs.
func (s *soak) stop() {
	stint := s.doom(soakRanks, 1)
	stint.Timeout = *soakTimeout
	victim, wakeAt := stint.Doomed[0], []elastic.Kind{elastic.Failed, elastic.Agreed}[s.random.IntN(2)]
	var n noticing
	tally := s.serve(stint, func(e elastic.Event) {
		switch n.hear(e, victim); e.Kind {
		case elastic.Cue:
			s.dither()
			n.strike()
			require.NoError(s.t, s.cluster.Process(victim).Signal(syscall.SIGSTOP))
		case wakeAt:
			require.NoError(s.t, s.cluster.Process(victim).Signal(syscall.SIGCONT))
		}
	})
	woken := tally.Accounts[victim]
	require.True(s.t, woken.Dropped, "rank %d woke up and did not learn that it was dropped: %+v", victim, woken)
	s.stops, s.stopNoticed = s.stops+1, append(s.stopNoticed, n.took())
}

// vitals returns the least of several readings, since old connections close in the background.
func (s *soak) vitals() elastic.Vitals {
	var least elastic.Vitals
	for i := range 5 {
		time.Sleep(30 * time.Millisecond)
		v, err := s.cluster.Vitals(unlessHung(s.t), elder)
		require.NoError(s.t, err)
		if i > 0 {
			v.Descriptors, v.Goroutines = min(v.Descriptors, least.Descriptors), min(v.Goroutines, least.Goroutines)
		}
		least = v
	}
	return least
}

func (s *soak) figures(start, end elastic.Vitals) string {
	spread := func(times []time.Duration) string {
		if slices.Sort(times); len(times) == 0 {
			return "none"
		}
		return fmt.Sprintf("p50 %.1f ms, max %.1f ms", 1e3*times[len(times)/2].Seconds(), 1e3*times[len(times)-1].Seconds())
	}
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "events\t%d kills, %d double kills, %d stops; all rejoined\n", s.kills, s.doubleKills, s.stops)
	fmt.Fprintf(w, "steps verified\t%d, on each rank that took them\n", s.steps)
	fmt.Fprintf(w, "kill noticed by all\t%s\n", spread(s.killNoticed))
	fmt.Fprintf(w, "stop noticed by all\t%s, with a timeout of %v\n", spread(s.stopNoticed), *soakTimeout)
	fmt.Fprintf(w, "rank %d\tafter event %d, and at the end\n", elder, *soakEvents/10+1)
	fmt.Fprintf(w, "  private memory\t%.1f, %.1f MiB\n", float64(start.PrivateKiB)/1024, float64(end.PrivateKiB)/1024)
	fmt.Fprintf(w, "  shared memory\t%.1f, %.1f MiB\n", float64(start.SharedKiB)/1024, float64(end.SharedKiB)/1024)
	fmt.Fprintf(w, "  descriptors\t%d, %d\n", start.Descriptors, end.Descriptors)
	fmt.Fprintf(w, "  System V segments\t%d, %d\n", start.Segments, end.Segments)
	fmt.Fprintf(w, "  goroutines\t%d, %d", start.Goroutines, end.Goroutines)
	w.Flush()
	return text.String()
}

// segmentsMadeBy returns the lines of the kernel's list of segments whose creator is one of the processes.
func segmentsMadeBy(t *testing.T, pids []int) (lines []string) {
	const creator = 4
	list, err := os.ReadFile("/proc/sysvipc/shm")
	require.NoError(t, err)
	for line := range strings.Lines(string(list)) {
		if pid, err := strconv.Atoi(strings.Fields(line)[creator]); err == nil && slices.Contains(pids, pid) {
			lines = append(lines, line)
		}
	}
	return lines
}
