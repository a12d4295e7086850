package main

import (
	"encoding/csv"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/chart"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/stats"
)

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
	layer += fmt.Sprintf(", %s, %s, %s%s", describeCombine(combine), first.Layout, describeRouting(first.Workload), describeOutputs(first.Options))
	if first.PlacementDigest != "" {
		layer += ", " + describePlacement(first.Workload)
	}
	if first.Graph {
		layer += ", graph"
	}
	if first.Uneven {
		layer += ", uneven batches"
	}
	method := fmt.Sprintf("%d interleaved repeats of %s, by %s", r.Repeats, bench.Count(r.Iters, "round"), r.Clock)
	switch r.EndedBy {
	case stats.ByPrecision:
		method += fmt.Sprintf(", until every interval was within %g%%", r.PrecisionPercent)
	case stats.ByTimeLimit:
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
