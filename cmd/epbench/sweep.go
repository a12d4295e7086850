package main

import (
	"context"
	"encoding/csv"
	"fmt"
	"io"
	"strconv"

	"github.com/spf13/pflag"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/chart"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

func init() {
	register(command{
		name: "sweep", order: 30, define: defineSweep,
		summary: "Find the best numbers of workers and channels",
		details: `Every combination of the lists is run as by "epbench run", on ranks of its own, once in each of several passes.
The 95% interval of a setting's median comes from how those repeats differ. Settings with the same tokens and
dtype compete, and two can be told apart if their intervals do not overlap.
`,
	})
}

func defineSweep(flags *pflag.FlagSet) action {
	axes := bench.Axes{DTypes: []string{"fp8"}, IDTypes: []string{"int64"}}
	flags.IntSliceVar(&axes.Workers, "workers", []int{1, 2, 4}, "a `LIST` of UCX workers for each rank")
	flags.IntSliceVar(&axes.Channels, "channels", []int{1, 2, 4}, "a `LIST` of endpoints from each worker to each peer")
	flags.IntSliceVar(&axes.Tokens, "tokens", []int{128}, "a `LIST` of tokens on each rank")
	choicesVar(flags, &axes.Transports, "transport", harness.Transports, "how bytes travel, by default tcp on one host and auto on several")
	choicesVar(flags, &axes.DTypes, "dtype", layer.DTypes, "the forms in which tokens travel")
	choicesVar(flags, &axes.IDTypes, "topk-dtype", layer.IDTypes, "the types of expert ids")
	repeats := flags.Int("repeats", 5, "run each setting `N` times")
	rounds, asJSON := addRoundFlags(flags, 40), addJSONFlag(flags)
	asCSV := flags.Bool("csv", false, "print CSV instead of a table")
	plot := flags.String("plot", "", "draw the median and p99 against channels in `FILE`.svg or .png")
	workloadFlags, setupFlags := addWorkloadFlags(flags), addSetupFlags(flags)
	addEngineFlags(flags, &workloadFlags.Options, setupFlags)

	return func(ctx context.Context, _ []string) error {
		if *asJSON && *asCSV {
			return usage.Errorf("--json and --csv both print to standard output: give one")
		}
		workload, err := workloadFlags.resolve()
		if err != nil {
			return err
		}
		setup, err := setupFlags.resolve()
		if err != nil {
			return err
		}
		plotting := flags.Changed("plot") && setup.Reports()
		if plotting {
			if err := checkPlotPath(*plot); err != nil {
				return err
			}
		}
		if axes.Transports == nil {
			axes.Transports = []string{sweptTransport(setup)}
		}
		if setup.Phased && !flags.Changed("workers") && !flags.Changed("channels") { // inproc has neither
			axes.Workers, axes.Channels = []int{1}, []int{1}
		}

		onProgress, finish := progressBar(setup)
		report, err := bench.Sweep(ctx, setup, rounds.spec(setup, workload), axes, *repeats, onProgress)
		finish()
		if err == nil && setup.Reports() {
			text := printSweep
			if *asCSV {
				text = printSweepCSV
			}
			err = emit(*asJSON, report, report.Notes, func(w io.Writer) { text(w, &report) })
		}
		if err == nil && plotting {
			err = plotSweep(*plot, axes, &report, setup.OnOneHost())
		}
		if err != nil {
			return err
		}
		if *asCSV {
			for _, verdict := range report.Verdicts {
				notice("%s", verdict.Text)
			}
		}
		return report.Err()
	}
}

// sweptTransport is a sweep's default. On one host, auto would choose shm, whose channels carry no payload.
func sweptTransport(setup harness.Setup) string {
	switch {
	case setup.Phased:
		return harness.InProcess
	case setup.OnOneHost():
		return "tcp"
	}
	return "auto"
}

func checkPlotPath(path string) error {
	if err := chart.CheckPath(path); err != nil {
		return usage.Errorf("--plot %w", err)
	}
	return bench.CheckWritable("--plot", path)
}

func pointColumns() []string {
	return []string{"tokens", "dtype", "transport", "ids", "workers", "channels"}
}

func pointCells(p bench.Point) []string {
	return []string{strconv.Itoa(p.Tokens), p.DType, p.Transport, p.IDType, strconv.Itoa(p.Workers), strconv.Itoa(p.Channels)}
}

// describeSweep gives the labelled lines that head a sweep's table and its plot.
func describeSweep(r *bench.SweepReport) [][2]string {
	first := &r.Results[0]
	layer := fmt.Sprintf("hidden %d, %s, top-%d, %s, %s, %s routing%s",
		first.Hidden, bench.Count(first.Experts, "expert"), first.TopK, describeCombine(first.Options), first.Layout, first.Routing, describeOutputs(first.Options))
	if first.Graph {
		layer += ", graph"
	}
	if first.Uneven {
		layer += ", uneven batches"
	}
	return [][2]string{
		{"layer", layer},
		{"device", describeDevice(first.Platform) + ", " + bench.Count(r.Ranks, "rank")},
		{"method", fmt.Sprintf("%d interleaved repeats of %s, by %s", r.Repeats, bench.Count(r.Iters, "round"), r.Clock)},
	}
}

func printSweep(w io.Writer, r *bench.SweepReport) {
	for _, line := range describeSweep(r) {
		field(w, line[0], "%s", line[1])
	}
	rows := [][]string{append(pointColumns(),
		"p50 µs", "p99 µs", "95% interval", "logical GB/s", "wire GB/s", "verified")}
	for _, m := range r.Results {
		verified := "yes"
		if !m.Verified {
			verified = "NO"
		}
		rows = append(rows, append(pointCells(m.Point()),
			figure(m.Round.P50), figure(m.Round.P99), describeInterval(m.CI95), figure(m.LogicalGBps), figure(m.WireGBps), verified))
	}
	fmt.Fprintln(w)
	table(w, rows)
	for _, verdict := range r.Verdicts {
		fmt.Fprintf(w, "\n%s\n", verdict.Text)
	}
}

func printSweepCSV(w io.Writer, r *bench.SweepReport) {
	rows := [][]string{{
		"tokens", "dtype", "transport", "topk_dtype", "workers", "channels", "device", "ranks", "verified",
		"p50_us", "p99_us", "mean_us", "ci95_low_us", "ci95_high_us", "logical_gb_per_s", "wire_gb_per_s",
	}}
	for _, m := range r.Results {
		row := append(pointCells(m.Point()), m.Device, strconv.Itoa(m.Ranks), strconv.FormatBool(m.Verified))
		for _, value := range []float64{m.Round.P50, m.Round.P99, m.Round.Mean, m.CI95[0], m.CI95[1], m.LogicalGBps, m.WireGBps} {
			row = append(row, strconv.FormatFloat(value, 'f', 3, 64))
		}
		rows = append(rows, row)
	}
	_ = csv.NewWriter(w).WriteAll(rows) // w is emit's buffer
}

func plotSweep(path string, axes bench.Axes, r *bench.SweepReport, oneHost bool) error {
	c := chart.Chart{XLabel: "channels from each worker to each peer", Unit: "µs"}
	for _, line := range describeSweep(r) {
		c.Caption = append(c.Caption, line[0]+": "+line[1])
	}
	if r.Device == harness.Simulator {
		c.Unit = "simulator µs"
	}
	for _, m := range r.Results {
		title := m.Point().Work() + " on " + m.Transport
		if len(axes.IDTypes) > 1 {
			title += ", " + m.IDType + " ids"
		}
		if oneHost {
			title += ", within one host"
		}
		name := bench.Count(m.Workers, "worker")
		c.Add(title, name, chart.Point{X: m.Channels, P50: m.Round.P50, Low: m.CI95[0], High: m.CI95[1], P99: m.Round.P99})
	}
	return c.Save(path)
}
