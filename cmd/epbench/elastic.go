package main

import (
	"context"
	"fmt"
	"io"
	"strconv"

	"github.com/spf13/pflag"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/elastic"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/cmd/epbench/internal/workload"
)

func init() {
	register(command{
		name: "elastic", order: 45, define: defineElastic,
		summary: "Add, drain and kill ranks by a plan, and verify every step",
		details: "A plan is a JSON list of phases, each a list of ranks, such as [[0, 1], [0, 1, 2, -3], [0, 3]]. A rank with a\n" +
			"minus sign gets SIGKILL in the middle of traffic, and the survivors agree and repeat the failed steps. New ranks\n" +
			"connect while the phase before theirs is stepping. Between phases, experts move only as the change of ranks\n" +
			"requires, so without replicas those of a killed rank are lost until the next phase.\n\n" +
			"With --store, start one epbench for each host or GPU, numbered as for epbench run. Of N such processes, number\n" +
			"R mod N starts and kills the plan's rank R, and number 0 reports.\n",
	})
}

func defineElastic(flags *pflag.FlagSet) action {
	var spec elastic.Spec
	path := flags.String("plan", "", "the plan's `FILE`")
	flags.IntVar(&spec.Replicas, "replicas", 1, "place each expert on `N` ranks")
	flags.IntVar(&spec.Iters, "iters", 10, "take at least `N` steps in each phase")
	asJSON, workloadFlags, setupFlags := addJSONFlag(flags), addWorkloadFlags(flags), addSetupFlags(flags)
	flags.Lookup("ranks").Hidden = true
	return func(ctx context.Context, _ []string) (err error) {
		if flags.Changed("ranks") {
			return usage.Errorf("elastic starts the plan's ranks: leave out --ranks")
		}
		if *path == "" {
			return usage.Errorf("--plan is needed: a file such as [[0, 1], [0, 1, -2]] (see epbench elastic --help)")
		}
		if spec.Plan, err = workload.LoadPlan(*path); err != nil {
			return usage.Mark(err)
		}
		if spec.Workload, err = workloadFlags.resolve(); err != nil {
			return err
		}
		setup, err := setupFlags.resolve()
		if err != nil {
			return err
		}
		if setup.Device == harness.Simulator && !flags.Changed("iters") {
			spec.Iters = 2
		}
		onProgress, finish := progressBar(setup)
		report, err := elastic.Run(ctx, setup, spec, onProgress)
		if finish(); err == nil && setup.Reports() {
			err = emit(*asJSON, report, report.Notes, func(w io.Writer) { printElastic(w, &report) })
		}
		if err != nil {
			return err
		}
		return report.Err()
	}
}

func printElastic(w io.Writer, r *elastic.Report) {
	field(w, "layer", "%s", describeLayer(r.Options))
	field(w, "batches", "%s, %s of each expert", describeBatches(r.Workload), bench.Count(r.Replicas, "replica"))
	field(w, "device", "%s", describeDevice(r.Platform))
	field(w, "transport", "room for %s", describeTransport(r.Platform))
	unit := "stall ms"
	if r.Device == harness.Simulator {
		unit = "stall, simulator ms"
	}
	rows := [][]string{{"phase", "ranks", "failed", "steps", "repeated", unit, "lost slots", "moved experts"}}
	for i, p := range r.Phases {
		rows = append(rows, []string{
			strconv.Itoa(i), fmt.Sprint(p.Ranks), fmt.Sprint(p.Failed), strconv.Itoa(p.Steps), strconv.Itoa(p.Repeated),
			figure(p.StallMS), strconv.Itoa(p.LostSlots), strconv.Itoa(p.MovedExperts),
		})
	}
	fmt.Fprintln(w)
	table(w, rows)
	fmt.Fprintln(w)
	field(w, "verified", "%s", describeOutcome(r.Outcome))
}
