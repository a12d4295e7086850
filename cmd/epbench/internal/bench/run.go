package bench

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/cmd/epbench/internal/stats"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/wire"
)

// Routings is the fewest routings that the timed rounds rotate through.
const Routings = 8

const maxIters = 10_000_000

// RunSpec is what Run times.
type RunSpec struct {
	Workload
	Iters  int
	Warmup int // rounds, beside the one for each routing that puts outputs in place
	// Context is whatever else the ranks must agree on, such as the sweep that this run is part of.
	Context []harness.Setting
}

var runJob = harness.NewJob("run", runRank)

// Check refuses a spec that cannot run on a resolved setup.
func (s RunSpec) Check(setup harness.Setup) error {
	switch {
	case s.Iters < 1 || s.Iters > maxIters:
		return usage.Errorf("--iters is %d, outside 1..%d", s.Iters, maxIters)
	case s.Warmup < 0 || s.Warmup > maxIters:
		return usage.Errorf("--warmup is %d, outside 0..%d", s.Warmup, maxIters)
	}
	const bytesPerSample = 64 // three times, on their rank and again on rank 0
	if _, err := s.placedInputs(setup.Ranks); err != nil {
		return err
	}
	const bytesPerSlot = 24 // of a routing, on the host and on the device
	return s.Options.Check(setup, (bytesPerSample*s.Iters+bytesPerSlot*s.routings()*min(s.Tokens, wire.MaxTokens)*s.TopK)*setup.Ranks)
}

// Run verifies a round, times rounds and verifies again. A wrong result is no error here: see the report's
// Outcome, which is all that ranks other than 0 get.
func Run(ctx context.Context, setup harness.Setup, spec RunSpec, onProgress harness.ProgressFunc) (RunReport, error) {
	if err := spec.Check(setup); err != nil {
		return RunReport{}, err
	}
	report, err := runJob.Do(ctx, setup, spec, onProgress)
	report.Notes = append(append([]string{}, setup.Notes()...), report.Notes...)
	return report, err
}

// tally is what one rank has to say of the timed rounds, beside their times.
type tally struct {
	LogicalBytes    float64
	WireBytes       uint64
	RegisteredBytes int
	Late            int
	Device          string
	Ways            ways
}

func runRank(ctx context.Context, r *harness.Rank, spec RunSpec) (report RunReport, err error) {
	inputs, err := spec.placedInputs(r.Setup.Ranks)
	if err != nil {
		return report, err
	}
	rounds := []harness.Setting{harness.Flag("--iters", spec.Iters), harness.Flag("--warmup", spec.Warmup)}
	if err := r.Agree(ctx, slices.Concat(spec.Context, spec.Settings(inputs), rounds)...); err != nil {
		return report, err
	}
	n := spec.routings()
	played := make([]layer.Inputs, n+2) // the timed rounds', and those of the two that are verified
	for inputs.Round = range played {
		played[inputs.Round] = inputs
	}
	inputs.Round = n + max(len(spec.Layers)-1, 1) // so that those two are of the first layer and the last
	played[n+1] = inputs
	l, err := layer.Open(ctx, r, spec.Options, n, spec.Uneven, played...)
	if err != nil {
		return report, err
	}
	ours := tally{Device: r.Setup.Device}
	routings := make([]layer.Routing, n)
	for i := range routings {
		routings[i] = played[i].Routing(r.Rank)
		ours.LogicalBytes += float64(logicalBytes(spec.Options, routings[i], r.Rank, r.Setup.Ranks)) / float64(n)
	}
	// A round must at least read its tokens, write their rows, read their outputs and write the sums.
	// A copy reads and writes each byte, so one of half that size makes as much traffic.
	leastTraffic := int(ours.LogicalBytes) + 2*len(routings[0].IDs)/spec.TopK*2*spec.Hidden
	clock, err := newClock(ctx, r, l, leastTraffic/2&^255)
	if err == nil {
		err = r.Meet(ctx) // all have allocated
	}
	if err != nil {
		return report, err
	}
	r.Progress.Expect(spec.Iters)

	verify := func(round int) (wrong string, err error) {
		_, wrong, err = l.Verify(ctx, played[round], layer.Gains(spec.Experts), nil)
		return wrong, err
	}
	before, err := verify(n)
	if err == nil {
		err = prepare(ctx, l, played[n], routings[:min(n, max(spec.Iters, spec.Warmup))]) // those that rounds will use
	}
	if err != nil {
		return report, err
	}
	r.Logger().Debug("timing rounds", "pid", os.Getpid())
	times, peers, err := measure(ctx, l, clock, spec, &ours)
	if err != nil {
		return report, err
	}
	var cost *CostReport
	if r.Setup.Device == harness.Simulator {
		if cost, err = countCost(ctx, r, l, played[0]); err != nil {
			return report, err
		}
	}
	after, err := verify(n + 1)
	if err != nil {
		return report, err
	}

	report = RunReport{Header: NewHeader("run"), Iters: spec.Iters, Kernels: times.kernels, Cost: cost, Peers: peers, Measurement: Measurement{
		Outcome: OutcomeOf(cmp.Or(before, after)), Platform: PlatformOf(r), Workload: spec.Workload, RoutingDigest: routingDigest(inputs),
	}}
	report.Clock, report.Halves = clock.describe()
	if report.Notes = inputs.Router.Notes(); spec.Iters < len(spec.Layers) {
		report.Notes = append(report.Notes, fmt.Sprintf("only the first %d of the %d layers were timed: raise --iters", spec.Iters, len(spec.Layers)))
	}
	if r.Setup.Device == harness.Simulator && cost == nil {
		report.Notes = append(report.Notes, "there is no cost: ranks that stream in one process cannot be counted apart, so use --transport shm")
	}
	if err := collect(ctx, r, &report, times, ours); err != nil || r.Rank != 0 {
		return RunReport{Measurement: Measurement{Outcome: report.Outcome}}, err
	}
	if report.Copy = times.copied; report.Copy != nil && report.Round.P50 > 0 {
		report.Copy.Share = report.Copy.Time.P50 / report.Round.P50
	}
	return report, nil
}

// logicalBytes counts each row that the routing delivers, and an output for each slot that is not empty.
// In the per-token layout there is one of each for every rank that a token goes to.
func logicalBytes(o layer.Options, routing layer.Routing, rank, ranks int) (total int) {
	row, scales := o.RowBytes()
	owners := o.Owners(routing, rank, upTo(ranks))
	for slot, id := range routing.IDs {
		if id < 0 {
			continue
		}
		first := slot - slot%o.TopK
		if !slices.Contains(routing.IDs[first:slot], id) && (!o.PerToken() || !slices.Contains(owners[first:slot], owners[slot])) {
			total += row + scales + o.ReturnedBytes()
		} else if !o.PerToken() {
			total += o.ReturnedBytes()
		}
	}
	return total
}

// prepare loads the timed rounds' inputs, and takes a step with each routing that writes real values to every
// row of outputs that it uses. Otherwise combine would read untouched pages, which all share one page of zeros.
func prepare(ctx context.Context, l *layer.Layer, inputs layer.Inputs, routings []layer.Routing) error {
	output := make([]uint16, l.Hidden)
	if err := cmp.Or(l.SetTokens(inputs, l.Tokens), inputs.Row(output, 0, 0)); err != nil {
		return err
	}
	for i, routing := range routings {
		if err := l.SetRouting(i, routing); err != nil {
			return err
		}
		_, err := l.Play(ctx, i, func(_ *layer.Received, outputs []uint16) {
			for row := range slices.Chunk(outputs, l.Hidden) {
				copy(row, output)
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// measure warms up and times the rounds, and counts what the channels carried in them.
func measure(ctx context.Context, l *layer.Layer, c clock, spec RunSpec, ours *tally) (*times, []PeerReport, error) {
	warm, timed := newTimes(spec.Warmup), newTimes(spec.Iters)
	settleHeap()
	var counters [2]ep.Stats
	for i, t := range []*times{warm, timed} {
		err := c.rounds(ctx, t, t == timed)
		if err == nil {
			counters[i], err = l.Group.Stats()
		}
		if err != nil {
			return nil, nil, err
		}
	}
	peers := []PeerReport{}
	for i, peer := range counters[1].Peers {
		carried := append([]uint64{}, peer.ChannelBytes...)
		for channel, earlier := range counters[0].Peers[i].ChannelBytes {
			carried[channel] -= earlier
			ours.WireBytes += carried[channel]
		}
		ours.Ways.add(way{peer.Way, peer.Reason, 0, peer.Rank, 1})
		peers = append(peers, PeerReport{peer.Rank, peer.Way, peer.Reason, carried})
	}
	ours.RegisteredBytes, ours.Late = counters[1].RegisteredBytes, timed.late
	return timed, peers, c.rest(ctx, timed)
}

// collect fills in rank 0's report from all ranks' times and tallies.
func collect(ctx context.Context, r *harness.Rank, report *RunReport, t *times, ours tally) error {
	encoded, err := json.Marshal(ours)
	if err != nil {
		return err
	}
	samples := slices.Concat(t.round, t.dispatch, t.combine)
	all, err := r.Gather(ctx, slices.Concat(harness.Bytes(samples), encoded))
	if err != nil || all == nil {
		return err
	}
	late, ranks, size := 0, float64(len(all)), 8*len(samples)
	var found ways
	for rank, data := range all {
		var theirs tally
		if len(data) < size || json.Unmarshal(data[size:], &theirs) != nil {
			return fmt.Errorf("rank %d sent times that cannot be read", rank)
		}
		for i, sample := range harness.As[float64](data[:size]) {
			samples[i] = max(samples[i], sample)
		}
		report.LogicalBytes += theirs.LogicalBytes / ranks
		report.WireBytes += float64(theirs.WireBytes) / ranks / float64(report.Iters)
		report.RegisteredBytes = max(report.RegisteredBytes, theirs.RegisteredBytes)
		late = max(late, theirs.Late)
		for _, w := range theirs.Ways {
			w.From = rank
			found.add(w)
		}
		if theirs.Device != ours.Device {
			report.Notes = append(report.Notes, fmt.Sprintf("rank %d ran on %s", rank, theirs.Device))
		}
	}

	report.Notes = append(report.Notes, found.notes()...)

	n := report.Iters
	report.Samples = samples[:n]
	report.setTimes(stats.Batches(samples[:n]))
	report.DispatchTime, report.CombineTime = stats.Summarize(samples[n:2*n]), stats.Summarize(samples[2*n:])
	if late > 0 && report.Device == harness.CUDA {
		report.Notes = append(report.Notes, fmt.Sprintf(
			"in %d of %d rounds the GPU started before the host had enqueued the round, so those may include launch latency", late, n))
	}
	inPlace := func(p PeerReport) bool { return p.Way == "shm" || p.Way == "device" || p.Way == harness.InProcess }
	if report.WireBytes == 0 && slices.ContainsFunc(report.Peers, inPlace) {
		report.Notes = append(report.Notes, "the channels carried no payload: peers read each other's windows in place")
	}
	if report.TopK == report.Experts && report.Routing != "uniform" {
		report.Notes = append(report.Notes, fmt.Sprintf(
			"a token has a slot for each of the %d experts, so the routing can hardly skew the load: lower --topk", report.Experts))
	}
	if n == 1 {
		report.Notes = append(report.Notes, "one round says nothing of noise, so the interval has no width")
	}
	return nil
}
