package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"text/tabwriter"

	"github.com/google/renameio/v2"
	"github.com/spf13/pflag"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/cmd/epbench/internal/verify"
)

func init() {
	register(command{
		name: "verify", order: 25, define: defineVerify,
		summary: "Check a matrix of model shapes and edge cases, as a cluster's acceptance test",
		details: "Every case takes two steps or more on the given transport and device. Each rank compares the rows that it\n" +
			"receives and its results with the reference, to the bit. The simulator gets smaller shapes.\n\n" +
			"--model, --tokens or any other flag of a layer adds the cases layer/*, at that shape and with those formats.\n" +
			"--only layer/ runs them alone.\n",
	})
}

func defineVerify(flags *pflag.FlagSet) action {
	var spec verify.Spec
	asJSON := addJSONFlag(flags)
	junit := flags.String("junit", "", "also write the results to `FILE` as JUnit XML, even if the run fails; with --store, rank 0 does")
	flags.StringVar(&spec.Only, "only", "", "run only the cases whose names match `REGEXP`")
	flags.Uint64Var(&spec.Seed, "seed", 1, "the `N` from which tokens and routings follow")
	setupFlags, resolveLayer := addSetupFlags(flags), addVerifiedLayerFlags(flags)
	return func(ctx context.Context, _ []string) error {
		var report verify.Report
		setup, err := setupFlags.resolve()
		writesJUnit := *junit != "" && setup.Reports()
		if writesJUnit {
			if _, err := os.Stat(filepath.Dir(*junit)); err != nil {
				return usage.Errorf("--junit: %v", err)
			}
		}
		if err == nil {
			spec.Layer, err = resolveLayer(spec.Seed)
		}
		if err == nil {
			onProgress, finish := progressBar(setup)
			report, err = verify.Run(ctx, setup, spec, onProgress)
			finish()
		}
		var unwritten error
		if writesJUnit {
			unwritten = writeJUnit(*junit, report, err)
		}
		if err == nil && setup.Reports() {
			err = emit(*asJSON, report, nil, func(w io.Writer) { printVerify(w, &report) })
		}
		if err == nil {
			err = report.Err()
		}
		return errors.Join(err, unwritten)
	}
}

// verifiedChunkTokens is the default size of the chunks in which verify streams a long batch.
const verifiedChunkTokens = 512

// addVerifiedLayerFlags adds the flags of the user's own layer. It resolves to nil if none of them is given.
func addVerifiedLayerFlags(flags *pflag.FlagSet) (resolve func(seed uint64) (*verify.Layer, error)) {
	own := pflag.NewFlagSet("", pflag.ContinueOnError)
	own.SortFlags = false
	w := addWorkloadFlags(own)
	own.BoolVar(&w.CopyOut, "copy-out", false, "have the experts write to a buffer of their own, and hand it over in each step")
	own.IntVar(&w.ChunkTokens, "chunk-tokens", 0, fmt.Sprintf(
		"stream each batch through buffers sized for `N` tokens a rank, or with 0 do not; above %d tokens the default is %d", longBatch, verifiedChunkTokens))
	own.Lookup("uneven").Hidden = true // one case is so and one is not, but it may be among a job's flags
	flags.AddFlagSet(own)
	return func(seed uint64) (*verify.Layer, error) {
		given := false
		own.VisitAll(func(f *pflag.Flag) { given = given || f.Changed })
		if !given {
			return nil, nil
		}
		if w.Seed = seed; w.Tokens > longBatch && !own.Changed("chunk-tokens") {
			w.ChunkTokens = verifiedChunkTokens
		}
		resolved, err := w.resolve()
		return &verify.Layer{Model: w.model, Workload: resolved}, err
	}
}

func writeJUnit(path string, report verify.Report, runErr error) error {
	text, err := verify.JUnit(report, runErr)
	if err != nil {
		return err
	}
	if info, statErr := os.Lstat(path); statErr == nil && !info.Mode().IsRegular() {
		err = os.WriteFile(path, text, 0o666) // renaming would replace the link or the device itself
	} else {
		err = renameio.WriteFile(path, text, 0o666)
	}
	if err != nil {
		return fmt.Errorf("--junit: %w", err)
	}
	return nil
}

func printVerify(w io.Writer, r *verify.Report) {
	columns := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(columns, "case\ttokens\thidden\texperts\ttop-k\tresult")
	for _, c := range r.Cases {
		result := "ok"
		if !c.Verified {
			result = "FAILED: " + c.Wrong
		}
		fmt.Fprintf(columns, "%s\t%d\t%d\t%d\t%d\t%s\n", c.Name, c.Tokens, c.Hidden, c.Experts, c.TopK, result)
	}
	columns.Flush()
	fmt.Fprintln(w)
	if r.Layer != nil {
		field(w, "layer", "%s", describeLayer(r.Layer.Options))
	}
	field(w, "device", "%s", describeDevice(r.Platform))
	field(w, "transport", "%s", describeTransport(r.Platform))
	field(w, "cases", "%d passed, %d failed", r.Passed, r.Failed)
	if r.Device == harness.Simulator {
		field(w, "shapes", "the built-in ones are cut down for the simulator")
	}
	field(w, "verified", "%s", describeOutcome(r.Outcome))
}
