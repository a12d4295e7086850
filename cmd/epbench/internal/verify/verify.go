// Package verify is a cluster's acceptance test. It takes a matrix of model shapes and edge cases through
// one mesh, and compares every received row and every result with package reference, to the bit.
package verify

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"time"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

// Spec chooses the cases and their data.
type Spec struct {
	Only string // a regular expression that a case's name must match
	Seed uint64
}

// Report is the result of Run. It is verified if every case is.
type Report struct {
	bench.Header
	bench.Outcome
	bench.Platform
	Seed   uint64 `json:"seed"`
	Passed int    `json:"passed"`
	Failed int    `json:"failed"`
	Cases  []Case `json:"cases"`
}

// Case is the result of one case, and the shape that it ran with.
type Case struct {
	Name string `json:"name"`
	bench.Outcome
	Tokens  int     `json:"tokens"` // the most that a rank had room for
	Hidden  int     `json:"hidden"`
	Experts int     `json:"experts"`
	TopK    int     `json:"topk"`
	Seconds float64 `json:"seconds"` // with its checks, so no measure of speed
}

var job = harness.NewJob("verify", work)

// Run runs the cases on a resolved setup. A wrong result fails its case, and the others still run.
// An error, such as a lost rank, ends the run.
func Run(ctx context.Context, setup harness.Setup, spec Spec, onProgress harness.ProgressFunc) (Report, error) {
	if _, err := spec.cases(setup); err != nil {
		return Report{}, err
	}
	return job.Do(ctx, setup, spec, onProgress)
}

func (s Spec) cases(setup harness.Setup) ([]scenario, error) {
	only, err := regexp.Compile(s.Only)
	if err != nil {
		return nil, usage.Errorf("--only: %v", err)
	}
	all, err := matrix(setup.Ranks, setup.Device == harness.Simulator)
	if err != nil {
		return nil, err
	}
	if all = slices.DeleteFunc(all, func(c scenario) bool { return !only.MatchString(c.name) }); len(all) == 0 {
		return nil, usage.Errorf("--only %q matches no case: run without it to see their names", s.Only)
	}
	return all, nil
}

func work(ctx context.Context, r *harness.Rank, spec Spec) (Report, error) {
	err := r.Agree(ctx, harness.Flag("--only", spec.Only), harness.Flag("--seed", spec.Seed),
		harness.Flag("--device "+harness.Simulator, r.Setup.Device == harness.Simulator))
	if err != nil {
		return Report{}, err
	}
	cases, err := spec.cases(r.Setup)
	if err != nil {
		return Report{}, err
	}
	trials := make([]*trial, len(cases))
	for i := range cases {
		trials[i] = newTrial(r, &cases[i], spec.Seed)
	}
	return runAll(ctx, r, trials)
}

func runAll(ctx context.Context, r *harness.Rank, trials []*trial) (Report, error) {
	report := Report{Header: bench.NewHeader("verify"), Platform: bench.PlatformOf(r)}
	r.Progress.Expect(len(trials))
	for _, t := range trials {
		start := time.Now()
		wrong, err := t.run(ctx)
		if err != nil {
			// The inputs are built in, so not even a refusal is the user's to fix.
			return report, fmt.Errorf("case %s: %v", t.name, err)
		}
		report.Seed, report.Cases = t.seed, append(report.Cases, Case{
			Name: t.name, Outcome: bench.OutcomeOf(wrong), Seconds: time.Since(start).Seconds(),
			Tokens: t.tokens(), Hidden: t.config.Hidden, Experts: t.config.Experts, TopK: t.config.TopK,
		})
		if wrong == "" {
			report.Passed++
		} else {
			report.Failed++
			report.Wrong = cmp.Or(report.Wrong, "case "+t.name+": "+wrong)
		}
		r.Progress.Advance()
	}
	report.Verified = report.Failed == 0
	return report, nil
}
