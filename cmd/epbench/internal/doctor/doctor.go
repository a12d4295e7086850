// Package doctor checks a host, or the hosts of a job, for what makes steps fail or take a slow path.
//
// Each rank gathers [Facts], and the ranks measure each [Pair]. All judging is then done on rank 0, by functions
// that look at nothing else.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/ep"
)

const longest = 24 * time.Hour

// Spec is what Run checks for.
type Spec struct {
	// Group is the size of the group that the limits on memory must have room for.
	Group ep.Size
	// Ways lists the ways that a pair may have. By default any will do.
	Ways []string
	// Duration is the time after which no further round of pairs starts.
	Duration time.Duration
	// NoDevice is why the setup's device cannot be had, or nil. With it no rank is started.
	NoDevice error
}

// Report is the result of Run.
type Report struct {
	bench.Header
	Ranks     int      `json:"ranks"`
	Hosts     []string `json:"hosts"` // that were checked
	Device    string   `json:"device"`
	Transport string   `json:"transport"`

	Failures  int       `json:"failures"`
	Warnings  int       `json:"warnings"`
	Unchecked int       `json:"unchecked"`
	Findings  []Finding `json:"findings"` // the gravest first
	Pairs     []Pair    `json:"pairs"`
	Notes     []string  `json:"notes"`
}

// Err returns an error that names the checks that failed, or nil if none did.
func (r *Report) Err() error { return failureOf(failedChecks(r.Findings)) }

func failureOf(checks []string) error {
	if len(checks) == 0 {
		return nil
	}
	return fmt.Errorf("%s failed: %s", bench.Count(len(checks), "check"), strings.Join(checks, ", "))
}

// Run checks a resolved setup. Failed checks are no error here: see [Report.Err].
//
// A rank other than 0 gets no report, and an error if rank 0's has failures. But if it could not connect, it gets
// a report of its own, since nobody else has its facts.
func Run(ctx context.Context, setup harness.Setup, spec Spec, onProgress harness.ProgressFunc) (*Report, error) {
	switch {
	case setup.Transport == harness.InProcess:
		return nil, usage.Errorf("--transport inproc uses nothing of the host that could be checked: use auto, shm, tcp or rma")
	case spec.Duration <= 0 || spec.Duration > longest:
		return nil, usage.Errorf("--duration is %v but must be positive, and at most %v", spec.Duration, longest)
	}
	// A driver whose device has failed can hold a call for ever.
	ours, err := within(max(setup.Timeout, time.Minute), "asking UCX and the GPUs' driver", func() (Facts, error) { return gather(setup, spec), nil })
	if err != nil {
		return nil, err
	}
	done, err := visit{}, spec.NoDevice
	if err == nil {
		// The ranks may take a timeout each to reach the store, to connect, to end their last round and to close.
		// This bound is for a call into UCX or the driver that heeds none.
		done, err = within(spec.Duration+4*min(setup.Timeout, longest)+time.Minute, "the job", func() (visit, error) {
			return job.Do(ctx, setup, order{ours, spec.Duration}, onProgress)
		})
	}
	switch {
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case setup.Store != "" && usage.Is(err) && !done.Connected && !errors.Is(err, channels.ErrMismatch):
		return nil, err // a flag of the store's
	case !setup.Reports() && done.Connected && err != nil:
		return nil, errors.New(err.Error()) // never bad usage, as on rank 0
	case !setup.Reports() && done.Connected:
		return nil, failureOf(done.Failed)
	}
	if done.Ranks == nil {
		done.Ranks = unconnected(setup, ours)
	}
	if err != nil {
		done.Broken = err.Error()
	}
	return newReport(setup, done.evidence), nil
}

// within returns what call does, unless that takes longer than limit. The call is then left running.
func within[T any](limit time.Duration, what string, call func() (T, error)) (T, error) {
	var result T
	ended := make(chan error, 1)
	go func() {
		var err error
		result, err = call()
		ended <- err
	}()
	select {
	case err := <-ended:
		return result, err
	case <-time.After(limit):
		return *new(T), fmt.Errorf("%s did not end within %v", what, limit)
	}
}

// unconnected returns the ranks that this process can speak for by itself.
func unconnected(setup harness.Setup, ours Facts) []Facts {
	if setup.Store != "" {
		return []Facts{ours}
	}
	ranks := slices.Repeat([]Facts{ours}, setup.Ranks)
	for rank := range ranks {
		ranks[rank].Rank = rank
	}
	return ranks
}

func newReport(setup harness.Setup, e evidence) *Report {
	r := &Report{
		Header: bench.NewHeader("doctor"), Ranks: setup.Ranks, Hosts: hostNames(e.Ranks), Device: setup.Device, Transport: setup.Transport,
		Findings: e.judge(), Pairs: append([]Pair{}, e.Pairs...), Notes: e.notes(),
	}
	counts := map[Severity]int{}
	for _, f := range r.Findings {
		counts[f.Severity]++
	}
	r.Failures, r.Warnings, r.Unchecked = counts[Failure], counts[Warning], counts[Unchecked]
	return r
}
