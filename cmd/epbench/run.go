package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strconv"

	"github.com/dustin/go-humanize"
	"github.com/spf13/pflag"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/stats"
	"github.com/epmesh/epmesh/cmd/epbench/internal/workload"
)

func init() {
	register(command{
		name: "run", order: 10, define: defineRun,
		summary: "Time rounds of dispatch and combine, and verify them",
		details: "A round is a barrier, then dispatch and combine with the experts' outputs already in place. Its time is\n" +
			"the slowest rank's. A round is checked against the reference, to the bit, before and after timing.\n" +
			"With --phased, one GPU runs the path for many ranks, and a round's time is divided by their number.\n",
	})
}

func defineRun(flags *pflag.FlagSet) action {
	asJSON, rounds := addJSONFlag(flags), addRoundFlags(flags, 200)
	workloadFlags, setupFlags := addWorkloadFlags(flags), addSetupFlags(flags)
	addEngineFlags(flags, &workloadFlags.Options, setupFlags)
	addPlacementFlags(flags, workloadFlags, setupFlags)
	return func(ctx context.Context, _ []string) error {
		work, err := workloadFlags.resolve()
		if err != nil {
			return err
		}
		setup, err := setupFlags.resolve()
		if err != nil {
			return err
		}
		onProgress, finish := progressBar(setup)
		report, err := bench.Run(ctx, setup, rounds.spec(setup, work), onProgress)
		finish()
		if report.Samples = nil; err == nil && setup.Reports() {
			err = emit(*asJSON, report, report.Notes, func(w io.Writer) { printRun(w, &report) })
		}
		if err != nil {
			return err
		}
		return report.Err()
	}
}

func describeRouting(w bench.Workload) string {
	if w.Layers == nil {
		return w.Routing + " routing"
	}
	return fmt.Sprintf("%s routing (%s)", w.Routing, workload.DescribeLayers(w.Layers))
}

func describePlacement(w bench.Workload) string {
	return cmp.Or(w.Placement, bench.Count(w.Replicas, "replica")+" of each expert")
}

func describeBatches(w bench.Workload) string {
	text := fmt.Sprintf("%s a rank, %s", bench.Count(w.Tokens, "token"), describeRouting(w))
	if w.Uneven {
		return "up to " + text
	}
	return text
}

func printRun(w io.Writer, r *bench.RunReport) {
	field(w, "layer", "%s", describeLayer(r.Options))
	field(w, "batches", "%s, %s", describeBatches(r.Workload), bench.Count(r.Iters, "round"))
	if r.PlacementDigest != "" {
		field(w, "placement", "%s, with up to %s on a rank", describePlacement(r.Workload), bench.Count(r.MaxLocalExperts, "expert"))
	}
	field(w, "device", "%s", describeDevice(r.Platform))
	field(w, "transport", "%s", describeTransport(r.Platform))
	field(w, "clock", "%s", r.Clock)
	if r.Graph || r.Phased {
		field(w, "halves", "from %s", r.Halves)
	}

	unit := "µs"
	if r.Device == harness.Simulator {
		unit = "simulator µs"
	}
	if r.Phased {
		unit += " a rank"
	}
	row := func(name string, s stats.Summary) []string {
		return []string{name, figure(s.P50), figure(s.P99), figure(s.Mean)}
	}
	rows := [][]string{
		{unit, "p50", "p99", "mean", "95% interval of p50"},
		append(row("round", r.Round), describeInterval(r.CI95)),
		row("dispatch", r.DispatchTime),
		row("combine", r.CombineTime),
	}
	if k := r.Kernels; k != nil {
		rows = append(rows, row("dispatch_send", k.DispatchSend), row("dispatch_receive", k.DispatchReceive),
			row("combine_send", k.CombineSend), row("combine_receive", k.CombineReceive))
	}
	fmt.Fprintln(w)
	table(w, rows)
	fmt.Fprintln(w)

	field(w, "logical", "%s GB/s a rank (%s a round)", figure(r.LogicalGBps), humanize.IBytes(uint64(r.LogicalBytes)))
	field(w, "on the wire", "%s GB/s a rank (%s a round)", figure(r.WireGBps), humanize.IBytes(uint64(r.WireBytes)))
	if r.Copy != nil && r.Device != harness.Simulator {
		field(w, "device copy", "%s GB/s read and written; the round reaches %.0f%% of that", figure(r.Copy.GBps), 100*r.Copy.Share)
	}
	if c := r.Cost; c != nil {
		field(w, "cost", "launches %d; in peers' memory, polls %d, bytes written %d, bytes read %d (the rows from peers are %d)",
			c.Launches, c.PeerPolls, c.PeerWrittenBytes, c.PeerReadBytes, c.PeerRowBytes)
	}
	field(w, "registered", "%s a rank", humanize.IBytes(uint64(r.RegisteredBytes)))
	printPeers(w, r.Peers)
	field(w, "verified", "%s", describeOutcome(r.Outcome))
}

func describeInterval(i stats.Interval) string { return figure(i[0]) + " to " + figure(i[1]) }

// printPeers gives a line to each way by which rank 0 reaches peers, with each channel's bytes to them all.
func printPeers(w io.Writer, peers []bench.PeerReport) {
	var ways []string
	ranks, carried := map[string][]string{}, map[string][]uint64{}
	for _, peer := range peers {
		if ranks[peer.Way] == nil {
			ways, carried[peer.Way] = append(ways, peer.Way), make([]uint64, len(peer.ChannelBytes))
		}
		ranks[peer.Way] = append(ranks[peer.Way], strconv.Itoa(peer.Rank))
		for channel, bytes := range peer.ChannelBytes {
			carried[peer.Way][channel] += bytes
		}
	}
	for _, way := range ways {
		var sizes []string
		for _, bytes := range carried[way] {
			sizes = append(sizes, humanize.IBytes(bytes))
		}
		line := fmt.Sprintf("to %s by %s", list(ranks[way]), way)
		if sizes != nil {
			line += "; its channels carried " + list(sizes)
		}
		field(w, "rank 0", "%s", line)
	}
}
