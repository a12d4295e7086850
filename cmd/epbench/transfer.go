package main

import (
	"context"
	"fmt"
	"io"
	"math"
	"strconv"

	"github.com/dustin/go-humanize"
	"github.com/spf13/pflag"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/stats"
	"github.com/epmesh/epmesh/cmd/epbench/internal/transfer"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

func init() {
	register(command{
		name: "transfer", order: 47, define: defineTransfer,
		summary: "Time bulk transfers, and verify their bytes",
		details: `Each even rank moves batches of blocks to or from the next rank, or rank 0 broadcasts them as tensors. Times are
rank 0's, for a batch: prepare builds its list, post is the call, and transfer lasts from there until it is done.
Latency is the mean time for each block. Lists of --workers or --channels make a sweep, as in "epbench sweep",
whose verdict is on the median time from one batch's end to the next one's.
`,
	})
}

func defineTransfer(flags *pflag.FlagSet) action {
	spec, sweep := transfer.Spec{Op: transfer.Write, Memory: transfer.Memories[0]}, transfer.Sweep{}
	choiceVar(flags, &spec.Op, "op", transfer.Ops, "the operation")
	sizes := flags.StringSlice("block-size", []string{"4KiB", "1MiB"}, "a `LIST` of the bytes in a block")
	flags.IntSliceVar(&spec.Batches, "batch", []int{1, 32}, "a `LIST` of the blocks in a batch")
	flags.IntVar(&spec.InFlight, "in-flight", 1, "keep `N` batches posted, all on the same memory")
	flags.IntVar(&spec.Devices, "devices", 1, "deal each rank's blocks to `N` GPUs")
	choiceVar(flags, &spec.Memory, "memory", transfer.Memories, "on the CPU, who allocates the blocks")
	flags.IntVar(&spec.Iters, "iters", 0, "time `N` batches of each size; by default 8 to 1000, to make 512 MiB")
	flags.IntVar(&spec.Warmup, "warmup", 16, "first run up to `N` batches, beside one that is always verified")
	flags.Uint64Var(&spec.Seed, "seed", 1, "the `N` from which the bytes follow")
	flags.IntSliceVar(&sweep.Workers, "workers", []int{1}, "a `LIST` of UCX workers for each rank")
	flags.IntSliceVar(&sweep.Channels, "channels", []int{1}, "a `LIST` of endpoints from each worker to each peer")
	flags.IntVar(&sweep.Repeats, "repeats", 0, "run each setting `N` times; by default 5 in a sweep, and else 1")
	asJSON, setupFlags := addJSONFlag(flags), addSetupFlags(flags)

	return func(ctx context.Context, _ []string) error {
		for _, text := range *sizes {
			bytes, err := humanize.ParseBytes(text)
			if err != nil || bytes > math.MaxInt {
				return usage.Errorf("--block-size %q is no size: write it as 4096, 64KiB or 1MiB", text)
			}
			spec.BlockBytes = append(spec.BlockBytes, int(bytes))
		}
		setup, err := setupFlags.resolve()
		if err != nil {
			return err
		}
		sweeping := len(sweep.Workers)*len(sweep.Channels) > 1
		if sweeping && !flags.Changed("transport") {
			setup.Transport = sweptTransport(setup)
		}
		if !flags.Changed("repeats") {
			if sweep.Repeats = 1; sweeping {
				sweep.Repeats = 5
			}
		}
		if setup.Device == harness.Simulator && !flags.Changed("iters") {
			spec.Iters = 2
		}

		onProgress, finish := progressBar(setup)
		report, err := transfer.Run(ctx, setup, spec, sweep, onProgress)
		finish()
		if err == nil && setup.Reports() {
			err = emit(*asJSON, report, report.Notes, func(w io.Writer) { printTransfer(w, &report, sweeping) })
		}
		if err != nil {
			return err
		}
		return report.Err()
	}
}

func printTransfer(w io.Writer, r *transfer.Report, sweeping bool) {
	field(w, "operation", "%s, %s memory, %d in flight", r.Op, r.Memory, r.InFlight)
	if r.Device == harness.CPU {
		field(w, "device", "%s", r.DeviceName)
	} else {
		field(w, "device", "%s: %s, %s a rank", r.Device, r.DeviceName, bench.Count(r.Devices, "device"))
	}
	head := []string{"block size", "batch size", "GB/s", "latency µs", "prepare µs", "p99", "post µs", "p99", "transfer µs", "p99"}
	if first := r.Results[0]; sweeping {
		field(w, "transport", "%s, %s, %d interleaved repeats", bench.Count(r.Ranks, "rank"), r.Transport, r.Repeats)
		head = append(head, "batch p50 µs", "95% interval", "workers", "channels")
	} else {
		field(w, "transport", "%s", describeTransport(bench.Platform{Ranks: r.Ranks, Transport: r.Transport, Workers: first.Workers, Channels: first.Channels}))
	}
	field(w, "rank 0", "to 1 by %s: %s", r.Way, r.Reason)
	rows := [][]string{head}
	for _, m := range r.Results {
		row := []string{strconv.Itoa(m.BlockBytes), strconv.Itoa(m.Batch), figure(m.GBps), figure(m.Latency)}
		for _, times := range []stats.Summary{m.Prepare, m.Post, m.Transfer} {
			row = append(row, figure(times.Mean), figure(times.P99))
		}
		if sweeping {
			row = append(row, figure(m.Pace.P50), describeInterval(m.CI95), strconv.Itoa(m.Workers), strconv.Itoa(m.Channels))
		}
		rows = append(rows, row)
	}
	fmt.Fprintln(w)
	table(w, rows)
	fmt.Fprintln(w)
	for _, verdict := range r.Verdicts {
		fmt.Fprintf(w, "%s\n\n", verdict.Text)
	}
	field(w, "verified", "%s", describeOutcome(r.Outcome))
}
