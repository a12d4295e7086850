package bench

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/cmd/epbench/internal/workload"
	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/reference"
	"github.com/epmesh/epmesh/internal/safetensors"
)

// ReplayReport is the result of Replay. Its Tokens is the most that one rank had.
type ReplayReport struct {
	Header
	Outcome
	Platform
	layer.Options
	TotalTokens int    `json:"total_tokens"`
	Rows        int    `json:"rows"` // that the experts received
	Out         string `json:"out"`
}

type replaySpec struct {
	layer.Options
	In, Out string
	Seed    uint64
}

var replayJob = harness.NewJob("replay", replayRank)

// Replay runs a captured layer after two steps with other inputs, checks all three against the reference,
// and has rank 0 write what the experts received and the result to out. It writes a wrong result too, which
// the report's Outcome tells. Of the options' shape it reads only Experts, and that only if the capture has no gains.
func Replay(ctx context.Context, setup harness.Setup, c *Capture, o layer.Options, seed uint64, out string) (ReplayReport, error) {
	if c.TokensPerRank != nil && len(c.TokensPerRank) != setup.Ranks {
		return ReplayReport{}, usage.Errorf("%s: tokens_per_rank is for %d ranks but there are %d", c.Path, len(c.TokensPerRank), setup.Ranks)
	}
	o.Tokens, o.Hidden, o.TopK, o.IDType = max(c.split(setup.Ranks), 1), c.Hidden, c.TopK, c.IDType
	o.Experts = cmp.Or(len(c.Gains), o.Experts)
	row, scales := o.RowBytes()
	const copies = 3 // on its rank, gathered on rank 0, and joined there
	if err := o.Check(setup, copies*(len(c.ids)*(row+scales)+2*c.Tokens*c.Hidden)); err != nil {
		return ReplayReport{}, err
	}
	c.settleIDs(o.Experts)
	if err := c.checkIDs(o.Experts); err != nil {
		return ReplayReport{}, err
	}
	if setup.Reports() {
		if err := CheckWritable("--out", out); err != nil {
			return ReplayReport{}, err
		}
	}
	return replayJob.Do(ctx, setup, replaySpec{o, c.Path, out, seed}, nil)
}

// CheckWritable refuses, before the work is done, a flag's path at which no file can be put.
func CheckWritable(flag, path string) error {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return usage.Errorf("%s %s is not a regular file", flag, path)
	}
	if err := unix.Access(filepath.Dir(path)+"/", unix.W_OK); err != nil {
		return usage.Errorf("%s %s: cannot write in %s: %w", flag, path, filepath.Dir(path), err)
	}
	return nil
}

func replayRank(ctx context.Context, r *harness.Rank, spec replaySpec) (report ReplayReport, err error) {
	c, err := OpenCapture(spec.In)
	if err != nil {
		return report, err
	}
	defer c.Close()
	c.split(r.Setup.Ranks)
	c.settleIDs(spec.Experts)
	gains := c.Gains
	if gains == nil {
		gains = slices.Repeat([]float32{1}, spec.Experts)
	}
	contents := digest(harness.Bytes(c.ids), harness.Bytes(c.weights), harness.Bytes(gains), fmt.Append(nil, c.starts))
	if err := r.Agree(ctx, append(spec.Settings(), harness.Flag("--seed", spec.Seed), harness.Flag("an input with the digest", contents))...); err != nil {
		return report, err
	}
	decoys := []layer.Inputs{decoy{spec.Options, spec.Seed, 0}, decoy{spec.Options, spec.Seed, 1}}
	l, err := layer.Open(ctx, r, spec.Options, 1, true, decoys[0], decoys[1], c)
	if err == nil {
		err = r.Meet(ctx) // all have allocated
	}
	if err != nil {
		return report, err
	}

	var wrong [3]string
	for round, inputs := range decoys {
		if _, wrong[round], err = l.Verify(ctx, inputs, layer.Gains(spec.Experts), nil); err != nil {
			return report, err
		}
	}
	var counts, tokens []int32
	var rows []byte
	var scales []float32
	y, found, err := l.Verify(ctx, c, gains, func(got *layer.Received) {
		counts, rows, scales = append(counts, int32(got.Count)), append(rows, got.Rows...), append(scales, got.Scales...)
		for source := range slices.Chunk(got.Sources, 2) {
			position := int32(-1) // for a source that is no rank, which the check reports
			if rank := int(source[0]); rank >= 0 && rank < r.Setup.Ranks {
				position = int32(c.starts[rank]) + source[1]
			}
			tokens = append(tokens, position)
		}
	})
	if wrong[2] = found; err != nil {
		return report, err
	}

	report = ReplayReport{
		Header: NewHeader("replay"), Outcome: OutcomeOf(cmp.Or(wrong[:]...)), Platform: PlatformOf(r),
		Options: spec.Options, TotalTokens: c.Tokens, Out: spec.Out,
	}
	// Ranks hold consecutive tokens and consecutive experts, so each tensor is the ranks' parts in order.
	const anyRows = -1
	tensors := []safetensors.Tensor{
		{Name: "recv_token", Type: dtype.I32, Shape: []int{anyRows}, Data: harness.Bytes(tokens)},
		{Name: "recv_count", Type: dtype.I32, Shape: []int{spec.Experts}, Data: harness.Bytes(counts)},
		{Name: "combined", Type: dtype.BF16, Shape: []int{c.Tokens, c.Hidden}, Data: harness.Bytes(y)},
		{Name: "recv_x", Type: dtype.BF16, Shape: []int{anyRows, c.Hidden}, Data: rows},
	}
	if spec.DType != "bf16" {
		tensors[3].Type = dtype.E4M3
		tensors = append(tensors, safetensors.Tensor{
			Name: "recv_scale", Type: dtype.F32, Shape: []int{anyRows, reference.Blocks(c.Hidden)}, Data: harness.Bytes(scales),
		})
	}
	for i := range tensors {
		parts, err := r.Gather(ctx, tensors[i].Data)
		if err != nil {
			return report, err
		}
		tensors[i].Data = slices.Concat(parts...)
		if report.Rows = len(tensors[0].Data) / 4; tensors[i].Shape[0] == anyRows {
			tensors[i].Shape[0] = report.Rows
		}
	}
	if r.Rank != 0 {
		return report, nil
	}
	return report, safetensors.Write(spec.Out, tensors)
}

// decoy is the inputs of a step that comes before the captured one. Every rank has as many tokens as the
// group allows, so whatever the captured step leaves unwritten holds something else.
type decoy struct {
	layer.Options
	seed  uint64
	round int
}

// Routing draws ids with repeats, since a capture's top-k may exceed its experts.
func (d decoy) Routing(rank int) layer.Routing {
	random := rand.New(rand.NewPCG(d.seed, uint64(rank)<<8|uint64(d.round)))
	var routing layer.Routing
	for range d.Tokens * d.TopK {
		routing.IDs, routing.Weights = append(routing.IDs, random.Int64N(int64(d.Experts))), append(routing.Weights, random.Float32())
	}
	return routing
}

func (d decoy) Row(row []uint16, rank, token int) error {
	workload.Key{Seed: d.seed, Rank: rank, Round: d.round}.Row(row, token)
	return nil
}
