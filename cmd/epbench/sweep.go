package main

import (
	"context"
	"io"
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
