package main

import (
	"context"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

func init() {
	register(command{
		name: "diff", operands: []string{"OLD.json", "NEW.json"}, order: 40, define: defineDiff,
		summary: "Exit 1 if NEW is slower than OLD",
		details: `Both files come from "run --json", or both from "sweep --json". A setting is slower if its median round has
grown by more than the threshold, and by more than the two 95% intervals allow. A run's interval knows only the
noise within that run. A sweep's, even of one setting, also knows how runs differ, so it makes the steadier gate.
`,
	})
}

func defineDiff(flags *pflag.FlagSet) action {
	threshold := flags.String("threshold", "10%", "the slowdown to tolerate, in `PERCENT`")
	asJSON := addJSONFlag(flags)
	return func(_ context.Context, operands []string) error {
		percent, err := strconv.ParseFloat(strings.TrimSuffix(*threshold, "%"), 64)
		if err != nil || percent < 0 || math.IsNaN(percent) || math.IsInf(percent, 0) {
			return usage.Errorf("--threshold is %q but must be a percentage from 0 up, such as 10%%", *threshold)
		}
		report, err := bench.Diff(operands[0], operands[1], percent)
		if err != nil {
			return err
		}
		err = emit(*asJSON, report, report.Notes, func(w io.Writer) {
			rows := [][]string{append(pointColumns(), "old µs", "new µs", "change", "noise", "finding")}
			for _, c := range report.Changes {
				rows = append(rows, append(pointCells(c.Point),
					figure(c.Old), figure(c.New), fmt.Sprintf("%+.1f%%", c.Percent), fmt.Sprintf("%.1f%%", c.NoisePercent), c.Finding))
			}
			table(w, rows)
		})
		if err == nil && report.Regressions > 0 {
			err = fmt.Errorf("%d of %s got wrong, or slower by more than the noise and %g%%",
				report.Regressions, bench.Count(len(report.Changes), "setting"), percent)
		}
		return err
	}
}
