package main

import (
	"context"
	"encoding/csv"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/chart"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/cmd/epbench/internal/stats"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

func init() {
	register(command{
		name: "sweep", order: 30, define: defineSweep,
		summary: "Find the best numbers of workers and channels",
		details: `Every combination of the lists is run as by "epbench run", on ranks of its own, once in each of several passes.
The 95% interval of a setting's median comes from how those repeats differ. Settings with the same tokens,
dtype and combine dtype compete, and two can be told apart if their intervals do not overlap.
`,
	})
}

func defineSweep(flags *pflag.FlagSet) action {
	axes := bench.Axes{DTypes: []string{"fp8"}, IDTypes: []string{"int64"}, Combines: []string{"exact"}, CombineDTypes: []string{"bf16"}}
	flags.IntSliceVar(&axes.Workers, "workers", []int{1, 2, 4}, "a `LIST` of UCX workers for each rank")
	flags.IntSliceVar(&axes.Channels, "channels", []int{1, 2, 4}, "a `LIST` of endpoints from each worker to each peer")
	flags.IntSliceVar(&axes.Tokens, "tokens", []int{128}, "a `LIST` of tokens on each rank")
	choicesVar(flags, &axes.Transports, "transport", harness.Transports, "how bytes travel, by default tcp on one host and auto on several")
	choicesVar(flags, &axes.DTypes, "dtype", layer.DTypes, "the forms in which tokens travel")
	choicesVar(flags, &axes.IDTypes, "topk-dtype", layer.IDTypes, "the types of expert ids")
	choicesVar(flags, &axes.Combines, "combine", layer.Combines, "where outputs are summed")
	choicesVar(flags, &axes.CombineDTypes, "combine-dtype", layer.CombineDTypes, "the forms in which outputs come back")
	resolveGoal := addGoalFlags(flags)
	rounds, asJSON := addRoundFlags(flags, 40), addJSONFlag(flags)
	asCSV := flags.Bool("csv", false, "print CSV instead of a table")
	plot := flags.String("plot", "", "draw the median and p99 against channels in `FILE`.svg or .png")
	workloadFlags, setupFlags := addWorkloadFlags(flags), addSetupFlags(flags)
	addEngineFlags(flags, &workloadFlags.Options, setupFlags)
	addPlacementFlags(flags, workloadFlags, setupFlags)

	return func(ctx context.Context, _ []string) error {
		if *asJSON && *asCSV {
			return usage.Errorf("--json and --csv both print to standard output: give one")
		}
		goal, err := resolveGoal()
		if err != nil {
			return err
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
		report, err := bench.Sweep(ctx, setup, rounds.spec(setup, workload), axes, goal, onProgress)
		finish()
		if err == nil && setup.Reports() {
			err = emit(*asJSON, report, report.Notes, func(w io.Writer) {
				if *asCSV {
					printSweepCSV(w, &report)
				} else {
					printSweep(w, axes, &report)
				}
			})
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

// addGoalFlags adds the flags that say how long a sweep goes on, and returns what reads them.
func addGoalFlags(flags *pflag.FlagSet) (resolve func() (stats.Goal, error)) {
	var goal stats.Goal
	flags.IntVar(&goal.Repeats, "repeats", 5, "run each setting `N` times, or with --precision at least as often")
	flags.String("precision", "", "go on repeating until every 95% interval is within `PERCENT` of its median")
	flags.DurationVar(&goal.TimeLimit, "time-limit", 5*time.Minute, "with --precision, start no pass that would end later than this")
	return func() (stats.Goal, error) {
		precision, err := percentOf(flags, "precision")
		switch {
		case err != nil:
			return goal, err
		case precision == nil && flags.Changed("time-limit"):
			return goal, usage.Errorf("--time-limit bounds the search for a precision: give --precision too, such as 5%%")
		case precision == nil:
			return goal, nil
		case *precision == 0:
			return goal, usage.Errorf("--precision is 0%% but must be positive, such as 5%%")
		}
		goal.PrecisionPercent = *precision
		return goal, nil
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

// pointRows starts a table with a heading and a row for each point. The combine gets columns only if it varies.
func pointRows(points []bench.Point) [][]string {
	varies := slices.ContainsFunc(points, func(p bench.Point) bool {
		return p.Combine != points[0].Combine || p.CombineDType != points[0].CombineDType
	})
	rows := [][]string{{"tokens", "dtype", "transport", "ids", "workers", "channels"}}
	if varies {
		rows[0] = append(rows[0], "combine", "outputs")
	}
	for _, p := range points {
		row := pointCells(p)
		if varies {
			row = append(row, p.Combine, p.CombineDType)
		}
		rows = append(rows, row)
	}
	return rows
}

func pointCells(p bench.Point) []string {
	return []string{strconv.Itoa(p.Tokens), p.DType, p.Transport, p.IDType, strconv.Itoa(p.Workers), strconv.Itoa(p.Channels)}
}

// describeSweep gives the labelled lines that head a sweep's table and its plot.
func describeSweep(axes bench.Axes, r *bench.SweepReport) [][2]string {
	first := &r.Results[0]
	layer := fmt.Sprintf("hidden %d, %s, top-%d", first.Hidden, bench.Count(first.Experts, "expert"), first.TopK)
	combine := first.Options
	combine.Combine, combine.CombineDType = strings.Join(axes.Combines, " or "), strings.Join(axes.CombineDTypes, " or ")
	layer += fmt.Sprintf(", %s, %s, %s routing%s", describeCombine(combine), first.Layout, first.Routing, describeOutputs(first.Options))
	if first.Graph {
		layer += ", graph"
	}
	if first.Uneven {
		layer += ", uneven batches"
	}
	method := fmt.Sprintf("%d interleaved repeats of %s, by %s", r.Repeats, bench.Count(r.Iters, "round"), r.Clock)
	switch {
	case r.EndedBy == stats.ByPrecision:
		method += fmt.Sprintf(", until every interval was within %g%%", r.PrecisionPercent)
	case r.EndedBy == stats.ByTimeLimit:
		method += fmt.Sprintf(", until the time limit, short of a precision of %g%%", r.PrecisionPercent)
	}
	return [][2]string{
		{"layer", layer},
		{"device", describeDevice(first.Platform) + ", " + bench.Count(r.Ranks, "rank")},
		{"method", method},
	}
}

func printSweep(w io.Writer, axes bench.Axes, r *bench.SweepReport) {
	for _, line := range describeSweep(axes, r) {
		field(w, line[0], "%s", line[1])
	}
	var points []bench.Point
	for _, m := range r.Results {
		points = append(points, m.Point())
	}
	rows := pointRows(points)
	rows[0] = append(rows[0], "p50 µs", "p99 µs", "95% interval", "logical GB/s", "wire GB/s", "verified")
	for i, m := range r.Results {
		verified := "yes"
		if !m.Verified {
			verified = "NO"
		}
		rows[i+1] = append(rows[i+1],
			figure(m.Round.P50), figure(m.Round.P99), describeInterval(m.CI95), figure(m.LogicalGBps), figure(m.WireGBps), verified)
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
		"p50_us", "p99_us", "mean_us", "ci95_low_us", "ci95_high_us", "logical_gb_per_s", "wire_gb_per_s", "combine", "combine_dtype",
	}}
	for _, m := range r.Results {
		row := append(pointCells(m.Point()), m.Device, strconv.Itoa(m.Ranks), strconv.FormatBool(m.Verified))
		for _, value := range []float64{m.Round.P50, m.Round.P99, m.Round.Mean, m.CI95[0], m.CI95[1], m.LogicalGBps, m.WireGBps} {
			row = append(row, strconv.FormatFloat(value, 'f', 3, 64))
		}
		rows = append(rows, append(row, m.Combine, m.CombineDType))
	}
	_ = csv.NewWriter(w).WriteAll(rows) // w is emit's buffer
}

func plotSweep(path string, axes bench.Axes, r *bench.SweepReport, oneHost bool) error {
	c := chart.Chart{XLabel: "channels from each worker to each peer", Unit: "µs"}
	for _, line := range describeSweep(axes, r) {
		c.Caption = append(c.Caption, line[0]+": "+line[1])
	}
	if r.Device == harness.Simulator {
		c.Unit = "simulator µs"
	}
	for _, m := range r.Results {
		title := axes.Work(m.Point()) + " on " + m.Transport
		if len(axes.IDTypes) > 1 {
			title += ", " + m.IDType + " ids"
		}
		if len(axes.Combines) > 1 {
			title += ", " + m.Combine + " combine"
		}
		if oneHost {
			title += ", within one host"
		}
		name := bench.Count(m.Workers, "worker")
		c.Add(title, name, chart.Point{X: m.Channels, P50: m.Round.P50, Low: m.CI95[0], High: m.CI95[1], P99: m.Round.P99})
	}
	return c.Save(path)
}
