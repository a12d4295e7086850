package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"

	"github.com/dustin/go-humanize"
	"github.com/spf13/pflag"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/diff"
)

func init() {
	register(command{
		name: "diff", operands: []string{"OLD.json", "NEW.json"}, order: 40, define: defineDiff,
		summary: "Exit 1 if NEW is slower than OLD",
		details: `Both files come from "run --json", both from "sweep --json" or both from "transfer --json". A setting is slower
if its median has grown by more than the threshold, and by more than the two 95% intervals allow. A run's interval
knows only the noise within that run. A sweep's, even of one setting, also knows how runs differ, so it makes the
steadier gate.
`,
	})
}

func defineDiff(flags *pflag.FlagSet) action {
	flags.String("threshold", "10%", "the slowdown of the median to tolerate, in `PERCENT`")
	flags.String("p99-threshold", "", "also bound the slowdown of p99, in `PERCENT`")
	flags.String("memory-threshold", "", "also bound the growth of registered memory, in `PERCENT`")
	strict := flags.Bool("strict", false,
		"exit 3 if noise could hide a slowdown beyond a threshold, NEW lacks a setting of OLD, or their devices, clocks or ways differ")
	asJSON := addJSONFlag(flags)
	return func(_ context.Context, operands []string) error {
		median, medianErr := percentOf(flags, "threshold")
		p99, p99Err := percentOf(flags, "p99-threshold")
		memory, memoryErr := percentOf(flags, "memory-threshold")
		if err := cmp.Or(medianErr, p99Err, memoryErr); err != nil {
			return err
		}
		report, err := diff.Compare(operands[0], operands[1], diff.Rules{ThresholdPercent: *median, P99Percent: p99, MemoryPercent: memory, Strict: *strict})
		if err != nil {
			return err
		}
		if err := emit(*asJSON, report, report.Notes, func(w io.Writer) { printDiff(w, &report) }); err != nil {
			return err
		}
		for _, doubt := range report.Doubts {
			notice("%s", doubt)
		}
		return report.Err()
	}
}

// printDiff gives a table to each figure that has a bound.
func printDiff(w io.Writer, r *diff.Report) {
	if len(r.Changes) == 0 {
		return
	}
	printTable := func(heading []string, cells func(diff.Change) []string) {
		rows := settingRows(r.Changes)
		rows[0] = append(rows[0], heading...)
		for i, c := range r.Changes {
			rows[i+1] = append(rows[i+1], cells(c)...)
		}
		table(w, rows)
	}
	printTimes := func(unit string, of func(diff.Change) diff.Comparison) {
		heading := []string{"old " + unit, "new " + unit, "change", "noise", "finding"}
		if r.Strict {
			heading = slices.Insert(heading, 4, "at worst")
		}
		printTable(heading, func(change diff.Change) []string {
			c := of(change)
			cells := []string{figure(c.Old), figure(c.New), fmt.Sprintf("%+.1f%%", c.Percent), fmt.Sprintf("%.1f%%", c.NoisePercent)}
			if r.Strict {
				cells = append(cells, fmt.Sprintf("%+.1f%%", c.WorstPercent))
			}
			return append(cells, c.Finding)
		})
	}

	printTimes("µs", func(c diff.Change) diff.Comparison { return c.Comparison })
	if r.P99Percent != nil {
		fmt.Fprintln(w)
		printTimes("p99 µs", func(c diff.Change) diff.Comparison { return *c.P99 })
	}
	if r.MemoryPercent != nil {
		fmt.Fprintln(w)
		printTable([]string{"old registered", "new registered", "change", "finding"}, func(c diff.Change) []string {
			m := c.Memory
			return []string{humanize.IBytes(uint64(m.Old)), humanize.IBytes(uint64(m.New)), fmt.Sprintf("%+.1f%%", m.Percent), m.Finding}
		})
	}
}

// settingRows starts a table with a heading and a row for each change.
func settingRows(changes []diff.Change) [][]string {
	if changes[0].Layer != nil {
		var points []bench.Point
		for _, c := range changes {
			points = append(points, c.Point())
		}
		return pointRows(points)
	}
	rows := [][]string{{"block size", "batch size", "transport", "workers", "channels"}}
	for _, c := range changes {
		rows = append(rows, []string{strconv.Itoa(c.BlockBytes), strconv.Itoa(c.Batch), c.Transport, strconv.Itoa(c.Workers), strconv.Itoa(c.Channels)})
	}
	return rows
}
