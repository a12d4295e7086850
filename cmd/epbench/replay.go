package main

import (
	"context"
	"io"

	"github.com/spf13/pflag"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

func init() {
	register(command{
		name: "replay", operands: []string{"IN"}, order: 20, define: defineReplay,
		summary: "Run one captured layer from a safetensors file",
		details: `IN holds x (or hidden_states) [tokens, hidden], topk_idx (or topk_ids) and topk_weights [tokens, top-k], and
perhaps expert_gain [experts] and tokens_per_rank [ranks]. Each expert multiplies its rows by its gain.
OUT gets combined, recv_count, recv_x, recv_token and, with FP8, recv_scale.
`,
	})
}

func defineReplay(flags *pflag.FlagSet) action {
	var options layer.Options
	out := flags.String("out", "", "the safetensors `FILE` to write (required)")
	asJSON := addJSONFlag(flags)
	flags.IntVar(&options.Experts, "experts", defaultShape.Experts, "`N` experts, if IN has no expert_gain")
	seed := flags.Uint64("seed", 1, "the `N` from which the two steps before the captured one follow")
	addFormatFlags(flags, &options)
	setupFlags := addSetupFlags(flags)
	addEngineFlags(flags, &options, setupFlags)
	return func(ctx context.Context, operands []string) error {
		if *out == "" {
			return usage.Errorf("replay needs --out FILE")
		}
		capture, err := bench.OpenCapture(operands[0])
		if err != nil {
			return err
		}
		defer capture.Close()
		if experts := len(capture.Gains); experts > 0 && flags.Changed("experts") && experts != options.Experts {
			return usage.Errorf("%s: expert_gain is for %d experts but --experts is %d", capture.Path, experts, options.Experts)
		}
		if ranks := len(capture.TokensPerRank); ranks > 0 {
			if flags.Changed("ranks") && ranks != setupFlags.Ranks {
				return usage.Errorf("%s: tokens_per_rank is for %d ranks but --ranks is %d", capture.Path, ranks, setupFlags.Ranks)
			}
			setupFlags.Ranks = ranks
		}
		setup, err := setupFlags.resolve()
		if err != nil {
			return err
		}

		report, err := bench.Replay(ctx, setup, capture, options, *seed, *out)
		if err == nil && setup.Reports() {
			err = emit(*asJSON, report, capture.Notices, func(w io.Writer) {
				field(w, "layer", "%s", describeLayer(report.Options))
				field(w, "device", "%s", describeDevice(report.Platform))
				field(w, "transport", "%s", describeTransport(report.Platform))
				field(w, "wrote", "%s: %s, %s", report.Out, bench.Count(report.TotalTokens, "token"), bench.Count(report.Rows, "received row"))
				field(w, "verified", "%s", describeOutcome(report.Outcome))
			})
		}
		if err != nil {
			return err
		}
		return report.Err()
	}
}
