package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/spf13/pflag"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/doctor"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/ep"
)

func init() {
	register(command{
		name: "doctor", order: 85, define: defineDoctor,
		summary: "Check this host, or a job's hosts, for what makes steps fail or go slowly",
		details: `It checks limits, cores, GPUs, NICs and UCX's settings, and takes steps between each pair of ranks. Give it the
flags of the job that you mean to run: the layer's say how much memory the limits must allow. Alone it starts a
rank for each GPU, or two on the CPU. With --store, rank 0 reports for all. Warnings leave the exit status at 0.
`,
	})
}

func defineDoctor(flags *pflag.FlagSet) action {
	var spec doctor.Spec
	asJSON := addJSONFlag(flags)
	flags.DurationVar(&spec.Duration, "duration", time.Minute, "start no further round of pairs after this long")
	setupFlags, workloadFlags := addSetupFlags(flags), addWorkloadFlags(flags)
	for _, name := range []string{"topk-dtype", "routing", "layer", "uneven", "seed", "graph"} {
		flags.Lookup(name).Hidden = true // they have no bearing on memory, but may be among the job's flags
	}
	return func(ctx context.Context, _ []string) error {
		setup, err := setupFlags.resolve()
		if usage.Is(err) {
			return err
		}
		if spec.NoDevice = err; setup.Store == "" && setup.Device == harness.CUDA && !flags.Changed("ranks") {
			gpus, _ := harness.CountGPUs(setup.Device) // NoDevice has the error
			setup.Ranks = max(gpus, 1)
		}
		w, err := workloadFlags.resolve()
		if err != nil {
			return err
		}
		if w.Tokens < 0 {
			return usage.Errorf("--tokens is %d but must not be negative", w.Tokens)
		}
		if spec.Group, err = ep.SizeOf(w.Config(), setup.Ranks); err != nil {
			return usage.Mark(err)
		}
		spec.Ways = w.Config().Ways

		onProgress, finish := progressBar(setup)
		report, err := doctor.Run(ctx, setup, spec, onProgress)
		finish()
		if report == nil {
			return err
		}
		if err := emit(*asJSON, report, report.Notes, func(w io.Writer) { printDoctor(w, report) }); err != nil {
			return err
		}
		return report.Err()
	}
}

func printDoctor(w io.Writer, r *doctor.Report) {
	field(w, "job", "%s, device %s, transport %s", bench.Count(r.Ranks, "rank"), r.Device, r.Transport)
	field(w, "checked", "%s", doctor.Some(r.Hosts))
	fmt.Fprintln(w)
	for _, f := range r.Findings {
		where := ""
		if len(f.Ranks) < r.Ranks {
			where = fmt.Sprintf(" (%s on %s)", doctor.NameRanks(f.Ranks), doctor.Some(f.Hosts))
		}
		field(w, string(f.Severity), "%s%s: %s", f.Check, where, f.Text)
		if f.Remedy != "" {
			field(w, "", "remedy: %s", f.Remedy)
		}
	}
	fmt.Fprintln(w)
	if len(r.Pairs) > 0 {
		printPairs(w, r.Pairs)
		fmt.Fprintln(w)
	}
	field(w, "result", "%s, %s, %d unchecked", bench.Count(r.Failures, "failure"), bench.Count(r.Warnings, "warning"), r.Unchecked)
}

// printPairs gives a row to each kind of pair, so that a large job's table is as short as a small one's.
func printPairs(w io.Writer, pairs []doctor.Pair) {
	columns := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(columns, "way\tpairs\twhere\tleast GB/s\tmedian\tmost\treason")
	for _, kind := range doctor.Like(pairs) {
		where := "between hosts"
		if kind[0].Loopback {
			where = "loopback"
		} else if kind[0].SameHost {
			where = "one host"
		}
		fmt.Fprintf(columns, "%s\t%d\t%s\t", kind[0].Way(), len(kind), where)
		for _, i := range []int{0, len(kind) / 2, len(kind) - 1} {
			if kind[i].GBps == 0 {
				fmt.Fprint(columns, "-\t")
			} else {
				fmt.Fprint(columns, figure(kind[i].GBps), "\t")
			}
		}
		var reasons []string
		for _, p := range kind {
			reasons = append(reasons, p.Reason())
		}
		slices.Sort(reasons)
		fmt.Fprintln(columns, doctor.Some(slices.Compact(reasons)))
	}
	columns.Flush()
}
