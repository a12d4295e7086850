package verify

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

// Layer is the user's own layer and batches.
type Layer struct {
	Model string `json:"model,omitempty"` // as it was given
	bench.Workload
}

// layerCase is a case at the user's shape. Unlike a scenario, it takes only the memory that its own rows need.
type layerCase struct {
	name string
	bench.Workload
}

// decodeTokens is the most tokens in the case that takes the steps of decode beside a streamed prefill.
const decodeTokens = 32

func (l *Layer) cases() []layerCase {
	if l == nil {
		return nil
	}
	full, uneven, decode := l.Workload, l.Workload, l.Workload
	if full.Uneven, uneven.Uneven = false, true; uneven.Routing == "uniform" {
		uneven.Routing = "skewed"
	}
	all := []layerCase{{"layer/full", full}, {"layer/uneven", uneven}}
	if l.ChunkTokens > 0 {
		decode.Tokens, decode.ChunkTokens = min(l.Tokens, decodeTokens), 0
		all = append(all, layerCase{"layer/decode", decode})
	}
	return all
}

func (c layerCase) describe() Case {
	return Case{Name: c.name, Tokens: c.Tokens, ChunkTokens: c.ChunkTokens, Hidden: c.Hidden, Experts: c.Experts, TopK: c.TopK}
}

// check refuses a case that the setup cannot run.
func (c layerCase) check(setup harness.Setup) error {
	if c.Tokens < 1 {
		return usage.Errorf("--tokens is %d but must be at least 1, or there is nothing to check", c.Tokens)
	}
	if err := c.Check(setup, 0); err != nil {
		return err
	}
	_, err := c.Inputs()
	return err
}

// run returns the first difference that any rank has found, and adds the memory to the result.
func (c layerCase) run(ctx context.Context, r *harness.Rank, result *Case) (wrong string, err error) {
	inputs, err := c.Inputs()
	if err == nil {
		err = r.Agree(ctx, c.Settings(inputs)...)
	}
	if err != nil {
		return "", err
	}
	played := make([]layer.Inputs, steps)
	for inputs.Round = range played {
		played[inputs.Round] = inputs
	}
	// Checking a long batch takes a while, and longest on the rank that has most rows.
	defer r.Excuse()()
	own := r.Scoped()
	l, err := layer.Open(ctx, own, c.Options, 1, c.Uneven, played...)
	if err == nil {
		err = r.Meet(ctx) // all have allocated
	}
	for step := 0; step < steps && err == nil; step++ {
		var found string
		_, found, err = l.Verify(ctx, played[step], layer.Gains(c.Experts), nil)
		wrong = cmp.Or(wrong, found)
	}
	if err != nil {
		return "", err
	}
	stats, err := l.Group.Stats()
	if err = errors.Join(err, l.Group.Close()); err != nil {
		return "", err
	}
	own.Device.Close()
	// This also keeps the next group, which has the same name, from opening before all have closed this one.
	registered, err := harness.Share(ctx, r, stats.RegisteredBytes)
	if err != nil {
		return "", err
	}
	result.RegisteredBytes = slices.Max(registered)
	return wrong, nil
}
