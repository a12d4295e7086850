// Package verify is a cluster's acceptance test. It takes a matrix of model shapes and edge cases through
// one mesh, and compares every received row and every result with package reference, to the bit.
package verify

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"time"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/internal/wire"
)

// Spec chooses the cases and their data.
type Spec struct {
	Only  string // a regular expression that a case's name must match
	Seed  uint64
	Layer *Layer // if set, it gets cases of its own
}

// Report is the result of Run. It is verified if every case is.
type Report struct {
	bench.Header
	bench.Outcome
	bench.Platform
	Seed   uint64 `json:"seed"`
	Layer  *Layer `json:"layer,omitempty"`
	Passed int    `json:"passed"`
	Failed int    `json:"failed"`
	Cases  []Case `json:"cases"`
}

// Case is the result of one case, and the shape that it ran with.
type Case struct {
	Name string `json:"name"`
	bench.Outcome
	Tokens      int     `json:"tokens"`                 // the most that a rank had room for
	ChunkTokens int     `json:"chunk_tokens,omitempty"` // if it was streamed
	Hidden      int     `json:"hidden"`
	Experts     int     `json:"experts"`
	TopK        int     `json:"topk"`
	Seconds     float64 `json:"seconds"` // with its checks, so no measure of speed
	// RegisteredBytes is that of the rank that has most, in the cases of the user's layer.
	RegisteredBytes int `json:"registered_bytes,omitempty"`
}

var job = harness.NewJob("verify", work)

// Run runs the cases on a resolved setup. A wrong result fails its case, and the others still run.
// An error, such as a lost rank, ends the run.
func Run(ctx context.Context, setup harness.Setup, spec Spec, onProgress harness.ProgressFunc) (Report, error) {
	_, own, err := spec.cases(setup)
	for i := 0; i < len(own) && err == nil; i++ {
		err = own[i].check(setup)
	}
	if err != nil {
		return Report{}, err
	}
	return job.Do(ctx, setup, spec, onProgress)
}

// cases returns the built-in cases and those of the user's layer.
func (s Spec) cases(setup harness.Setup) ([]scenario, []layerCase, error) {
	only, err := regexp.Compile(s.Only)
	if err != nil {
		return nil, nil, usage.Errorf("--only: %v", err)
	}
	builtIn, err := matrix(setup.Ranks, setup.Device == harness.Simulator)
	if err != nil {
		return nil, nil, err
	}
	if setup.Transport != harness.InProcess && setup.Ranks < wire.MaxRanks { // the victim is a process, and one more rank
		builtIn = append(builtIn, killCases(setup.Ranks)...)
	}
	builtIn = slices.DeleteFunc(builtIn, func(c scenario) bool { return !only.MatchString(c.name) })
	own := slices.DeleteFunc(s.Layer.cases(), func(c layerCase) bool { return !only.MatchString(c.name) })
	switch {
	case len(builtIn)+len(own) == 0:
		return nil, nil, usage.Errorf("--only %q matches no case: run without it to see their names", s.Only)
	case s.Layer != nil && len(own) == 0:
		return nil, nil, usage.Errorf("--only %q leaves out the cases of the layer that the flags give: let it match layer/", s.Only)
	}
	return builtIn, own, nil
}

// task is a case that is ready to run on one rank. It returns the first difference that any rank has found.
type task struct {
	Case
	run func(context.Context, *Case) (wrong string, err error)
}

func (t *trial) task() task {
	return task{t.describe(), func(ctx context.Context, _ *Case) (string, error) {
		wrong, err := t.run(ctx)
		if err != nil {
			// The inputs are built in, so not even a refusal is the user's to fix.
			return "", errors.New(err.Error())
		}
		return wrong, nil
	}}
}

func work(ctx context.Context, r *harness.Rank, spec Spec) (Report, error) {
	settings := []harness.Setting{
		harness.Flag("--only", spec.Only), harness.Flag("--seed", spec.Seed),
		harness.Flag("--device "+harness.Simulator, r.Setup.Device == harness.Simulator),
		harness.Flag("a --model or another flag of a layer", spec.Layer != nil),
	}
	err := r.Agree(ctx, settings...)
	if err == nil && spec.Layer != nil {
		err = r.Agree(ctx, spec.Layer.Options.Settings()...)
	}
	if err != nil {
		return Report{}, err
	}
	builtIn, own, err := spec.cases(r.Setup)
	if err != nil {
		return Report{}, err
	}
	var tasks []task
	for i := range builtIn {
		tasks = append(tasks, newTrial(r, &builtIn[i], spec.Seed).task())
	}
	for _, c := range own {
		tasks = append(tasks, task{c.describe(), func(ctx context.Context, result *Case) (string, error) { return c.run(ctx, r, result) }})
	}
	return runAll(ctx, r, spec, tasks)
}

func runAll(ctx context.Context, r *harness.Rank, spec Spec, tasks []task) (Report, error) {
	report := Report{Header: bench.NewHeader("verify"), Platform: bench.PlatformOf(r), Seed: spec.Seed, Layer: spec.Layer}
	r.Progress.Expect(len(tasks))
	for _, t := range tasks {
		start := time.Now()
		wrong, err := t.run(ctx, &t.Case)
		if err != nil {
			return report, fmt.Errorf("case %s: %w", t.Name, err)
		}
		t.Outcome, t.Seconds = bench.OutcomeOf(wrong), time.Since(start).Seconds()
		if report.Cases = append(report.Cases, t.Case); wrong == "" {
			report.Passed++
		} else {
			report.Failed++
			report.Wrong = cmp.Or(report.Wrong, "case "+t.Name+": "+wrong)
		}
		r.Progress.Advance()
	}
	report.Verified = report.Failed == 0
	return report, nil
}
