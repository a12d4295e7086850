package verify

import (
	"context"
	"encoding/xml"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

func inProcess(ranks int) harness.Setup {
	return harness.Setup{Ranks: ranks, Transport: harness.InProcess, Workers: 1, Channels: 1, Timeout: 30 * time.Second, Device: harness.CPU, Window: "auto"}
}

func parseJUnit(t *testing.T, report Report, runErr error) junitSuite {
	text, err := JUnit(report, runErr)
	require.NoError(t, err)
	var suites struct {
		Suite junitSuite `xml:"testsuite"`
	}
	require.NoError(t, xml.Unmarshal(text, &suites))
	return suites.Suite
}

func TestAHealthyGroupPassesEveryCase(t *testing.T) {
	for ranks, only := range map[int]string{1: "^[^m]", 3: ""} {
		report, err := Run(t.Context(), inProcess(ranks), Spec{Only: only, Seed: 7}, nil)
		require.NoError(t, err)
		require.NoError(t, report.Err())
		assert.Greater(t, report.Passed, 40)
		assert.Len(t, parseJUnit(t, report, nil).Cases, report.Passed)
	}
}

func runTrials(ctx context.Context, r *harness.Rank, spec Spec, trials []*trial) (Report, error) {
	var tasks []task
	for _, t := range trials {
		tasks = append(tasks, t.task())
	}
	return runAll(ctx, r, spec, tasks)
}

// In the faulty job, rank 1 goes wrong in a different way in each case but the last.
var faulty = harness.NewJob("faulty", func(ctx context.Context, r *harness.Rank, spec Spec) (Report, error) {
	cases, _, err := spec.cases(r.Setup)
	if err != nil {
		return Report{}, err
	}
	var trials []*trial
	for i := range cases {
		trials = append(trials, newTrial(r, &cases[i], spec.Seed))
	}
	if r.Rank == 1 {
		trials[0].spoil = func(row []uint16, _ int) { row[len(row)-1] ^= 1 }
		trials[1].edit = func(b *batch) { emptySlots(b); b.tokens /= 2 }
		for expert := range trials[2].gains {
			trials[2].gains[expert] *= 1.01
		}
	}
	return runTrials(ctx, r, spec, trials)
})

func TestWrongRowsCountsAndOutputsEachFailTheirCase(t *testing.T) {
	report, err := faulty.Do(t.Context(), inProcess(2), Spec{Only: "^ids/"}, nil)
	require.NoError(t, err)
	require.ErrorContains(t, report.Err(), "case ids/int16: rank 0, step 1")

	suite := parseJUnit(t, report, nil)
	require.Equal(t, []int{4, 3, 0}, []int{suite.Tests, suite.Failures, suite.Errors})
	for i, want := range []string{"of rank 1 arrived with wrong values", "tokens name it", "of the result is"} {
		require.NotNil(t, suite.Cases[i].Failure)
		assert.Contains(t, suite.Cases[i].Failure.Message, want)
	}
	assert.Nil(t, suite.Cases[3].Failure)
}

// In the misrouting job, rank 1 has other weights than rank 0 expects.
var misrouting = harness.NewJob("misrouting", func(ctx context.Context, r *harness.Rank, spec Spec) (Report, error) {
	cases, _, err := spec.cases(r.Setup)
	if err != nil {
		return Report{}, err
	}
	var trials []*trial
	for i := range cases {
		if edit := cases[i].edit; r.Rank == 1 {
			cases[i].edit = func(b *batch) {
				edit(b)
				for slot := range b.weights {
					b.weights[slot]++
				}
			}
		}
		trials = append(trials, newTrial(r, &cases[i], spec.Seed))
	}
	return runTrials(ctx, r, spec, trials)
})

func TestWrongWeightsFailTheCasesThatDeliverThem(t *testing.T) {
	report, err := misrouting.Do(t.Context(), inProcess(2), Spec{Only: "^(per-token/fp8|kept/wider)"}, nil)
	require.NoError(t, err)
	require.Equal(t, 2, report.Failed)
	assert.Contains(t, report.Cases[0].Wrong, "arrived with local expert")
	assert.Contains(t, report.Cases[1].Wrong, "arrived with the weight")
}

func TestAGradientMustComeFromItsOwnSlot(t *testing.T) {
	e := &expectation{batches: []batch{{tokens: 1, topK: 3, ids: []int64{4, -1, 2}}}}
	right := []float32{gradient(0, 0, 4), 0, gradient(0, 0, 2)}
	require.NoError(t, e.checkGradients(0, right))
	assert.ErrorContains(t, e.checkGradients(0, []float32{right[2], 0, right[0]}), "slot 0")
	assert.ErrorContains(t, e.checkGradients(0, []float32{right[0], 1, right[2]}), "slot 1")
}

func TestARunThatEndsEarlyIsAnErrorInJUnit(t *testing.T) {
	suite := parseJUnit(t, Report{}, errors.New("rank 1 <is> gone"))
	require.Equal(t, []int{1, 1}, []int{suite.Tests, suite.Errors})
	assert.Equal(t, "rank 1 <is> gone", suite.Cases[0].Error.Message)
}

func TestAFilterMustMatchSomething(t *testing.T) {
	for _, only := range []string{"(", "nothing"} {
		_, err := Run(t.Context(), inProcess(2), Spec{Only: only}, nil)
		assert.True(t, usage.Is(err), "%v", err)
	}
}
