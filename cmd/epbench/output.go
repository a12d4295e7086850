package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"

	"github.com/cheggaaa/pb/v3"
	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/cmd/epbench/internal/stats"
)

// notice writes one line to standard error.
func notice(format string, args ...any) { fmt.Fprintf(os.Stderr, "epbench: "+format+"\n", args...) }

func addJSONFlag(flags *pflag.FlagSet) *bool {
	return flags.Bool("json", false, "print one JSON object instead of a table")
}

// emit writes a report to standard output, as JSON or as text makes it, and then its notes to standard error.
func emit(asJSON bool, report any, notes []string, text func(io.Writer)) error {
	var out bytes.Buffer
	if asJSON {
		encoder := json.NewEncoder(&out)
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		if err := encoder.Encode(report); err != nil {
			return err
		}
	} else {
		text(&out)
	}
	if _, err := out.WriteTo(os.Stdout); err != nil {
		return err
	}
	for _, note := range notes {
		notice("note: %s", note)
	}
	return nil
}

// table writes rows of cells in columns that are aligned to the right.
func table(w io.Writer, rows [][]string) {
	columns := tabwriter.NewWriter(w, 0, 0, 2, ' ', tabwriter.AlignRight)
	for _, row := range rows {
		fmt.Fprintln(columns, strings.Join(row, "\t")+"\t")
	}
	columns.Flush()
}

// field writes one labelled line of a report.
func field(w io.Writer, label, format string, args ...any) {
	fmt.Fprintf(w, "%-12s%s\n", label, fmt.Sprintf(format, args...))
}

func figure(value float64) string { return stats.Figure(value) }

func list(words []string) string { return strings.Join(words, ", ") }

func describeDevice(p bench.Platform) string {
	if p.Device == harness.CPU {
		return p.DeviceName
	}
	text := fmt.Sprintf("%s: %s, %s window", p.Device, p.DeviceName, p.Window)
	if p.Phased {
		text += ", phased"
	}
	return text
}

func describeTransport(p bench.Platform) string {
	return fmt.Sprintf("%s, %s, %s × %s", bench.Count(p.Ranks, "rank"), p.Transport, bench.Count(p.Workers, "worker"), bench.Count(p.Channels, "channel"))
}

func describeLayer(o layer.Options) string {
	text := fmt.Sprintf("hidden %d, %s, top-%d (%s), %s dispatch, %s, %s",
		o.Hidden, bench.Count(o.Experts, "expert"), o.TopK, o.IDType, o.DType, describeCombine(o), o.Layout)
	if o.Alignment > 1 {
		text += fmt.Sprintf(" aligned to %d", o.Alignment)
	}
	if o.Graph {
		text += ", graph"
	}
	return text + describeOutputs(o)
}

func describeCombine(o layer.Options) string {
	if strings.Contains(o.CombineDType, "fp8") { // a sweep may name several
		return o.Combine + " combine in " + o.CombineDType
	}
	return o.Combine + " combine"
}

func describeOutputs(o layer.Options) string {
	if o.ChunkTokens > 0 {
		return ", streamed in chunks of " + bench.Count(o.ChunkTokens, "token")
	}
	if o.CopyOut {
		return ", outputs in the caller's buffer"
	}
	return ""
}

func describeOutcome(o bench.Outcome) string {
	if o.Verified {
		return "yes, to the bit"
	}
	return "NO: " + o.Wrong
}

// progressBar returns a function that draws a bar on standard error, or nil if that is no terminal or this
// process does not report. Call finish before printing anything else.
func progressBar(setup harness.Setup) (onProgress harness.ProgressFunc, finish func()) {
	if !setup.Reports() || !term.IsTerminal(int(os.Stderr.Fd())) {
		return nil, func() {}
	}
	columns, _, _ := term.GetSize(int(os.Stderr.Fd())) // 0 if the terminal does not know
	// A static bar is drawn only when it is told to, so it has no goroutine to disturb the timing.
	bar := pb.Simple.New(0).SetWriter(os.Stderr).SetWidth(min(cmp.Or(columns, 80), 100)).
		Set(pb.Static, true).Set(pb.Terminal, true).Set(pb.CleanOnFinish, true).Start()
	return func(done, total int) { bar.SetTotal(int64(total)).SetCurrent(int64(done)).Write() },
		func() { bar.Finish().Write() }
}
