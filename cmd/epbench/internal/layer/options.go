// Package layer drives one rank's group as a MoE layer on any device: it feeds it inputs, stands in for the
// experts on the host, and checks what they receive and what comes back against package reference.
package layer

import (
	"cmp"
	"strings"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/internal/reference"
	"github.com/epmesh/epmesh/internal/wire"
)

// The values that the fields of Options take.
var (
	DTypes        = []string{"bf16", "fp8", "fp8-pow2"}
	Combines      = []string{"exact", "local"}
	CombineDTypes = []string{"bf16", "fp8"}
	Layouts       = []string{"contiguous", batched, perToken}
	IDTypes       = []string{"int16", "int32", "int64", "uint32"}
)

const batched, perToken = "batched", "per-token"

var (
	layouts = map[string]ep.Layout{batched: ep.Batched, perToken: ep.PerToken}
	wires   = map[string]ep.Wire{"bf16": ep.Plain, "fp8": ep.FP8, "fp8-pow2": ep.FP8Pow2}
	idTypes = map[string]ep.DType{"int16": ep.I16, "int32": ep.I32, "int64": ep.I64, "uint32": ep.U32}
)

// Options is a layer's shape and formats. Its fields are epbench's flags, and reports carry them as they are.
type Options struct {
	Tokens  int    `json:"tokens"` // the most that a rank has
	Hidden  int    `json:"hidden"`
	Experts int    `json:"experts"`
	TopK    int    `json:"topk"`
	IDType  string `json:"topk_dtype"`

	DType   string `json:"dtype"`
	Combine string `json:"combine"`
	// CombineDType is empty, which means bf16, in reports that are older than its flag.
	CombineDType string `json:"combine_dtype"`
	Layout       string `json:"layout"`
	Alignment    int    `json:"alignment"`
	Graph        bool   `json:"graph"`
	// CopyOut has the experts write to a buffer of the caller's, which each step is then handed.
	CopyOut bool `json:"copy_out,omitempty"`
	// ChunkTokens, if not 0, streams each batch through a group that has room for so many tokens.
	ChunkTokens int `json:"chunk_tokens,omitempty"`
	// Ways lists, with commas, the ways that a peer may have. Empty means any.
	Ways string `json:"ways,omitempty"`

	// Replicas, if not 0, is the ranks that hold each expert.
	Replicas int `json:"replicas,omitempty"`
	// These two follow from the tables that the steps use, and are left out for the default placement.
	PlacementDigest string `json:"placement_digest,omitempty"`
	MaxLocalExperts int    `json:"max_local_experts,omitempty"`
}

// Config returns the group's configuration, but for its device.
func (o Options) Config() ep.Config {
	config := ep.Config{
		Experts: o.Experts, TopK: o.TopK, Hidden: o.Hidden, MaxTokens: cmp.Or(o.ChunkTokens, max(o.Tokens, 1)),
		Wire: wires[o.DType], CombineWire: wires[o.CombineDType], Layout: layouts[o.Layout], Alignment: o.Alignment, StreamOnly: o.ChunkTokens > 0,
		MaxLocalExperts: o.MaxLocalExperts,
	}
	if o.Combine == "local" {
		config.Combine = ep.Local
	}
	if o.Ways != "" {
		config.Ways = strings.Split(o.Ways, ",")
	}
	return config
}

// Reference returns the reference's layer for these options and gains, without tokens or owners.
func (o Options) Reference(gains []float32) reference.Layer {
	return reference.Layer{
		Hidden: o.Hidden, TopK: o.TopK, Element: dtype.BF16, Gains: gains, CombineFP8: o.CombineDType == "fp8",
		Wire: map[string]reference.Wire{"bf16": reference.Plain, "fp8": reference.FP8, "fp8-pow2": reference.FP8Pow2}[o.DType],
	}
}

// Settings lists the options for harness.Rank.Agree.
func (o Options) Settings() []harness.Setting {
	return []harness.Setting{
		harness.Flag("--tokens", o.Tokens), harness.Flag("--hidden", o.Hidden), harness.Flag("--experts", o.Experts),
		harness.Flag("--topk", o.TopK), harness.Flag("--topk-dtype", o.IDType), harness.Flag("--dtype", o.DType),
		harness.Flag("--combine", o.Combine), harness.Flag("--layout", o.Layout), harness.Flag("--alignment", o.Alignment),
		harness.Flag("--graph", o.Graph), harness.Flag("--copy-out", o.CopyOut),
		harness.Flag("--combine-dtype", cmp.Or(o.CombineDType, "bf16")), harness.Flag("--chunk-tokens", o.ChunkTokens),
		harness.Flag("--replicas", max(o.Replicas, 1)), harness.Flag("a --placement with the digest", cmp.Or(o.PlacementDigest, "of the default")),
	}
}

// RowBytes returns the sizes of a received row and of its scales.
func (o Options) RowBytes() (row, scales int) {
	if o.DType == "bf16" {
		return 2 * o.Hidden, 0
	}
	return o.Hidden, 4 * reference.Blocks(o.Hidden)
}

// ReturnedBytes returns the size of a row that a combine brings back, with its scales.
func (o Options) ReturnedBytes() int {
	if o.CombineDType == "fp8" {
		return o.Hidden + 4*reference.Blocks(o.Hidden)
	}
	return 2 * o.Hidden
}

// PerToken reports whether a rank gets one row for each token, and not one for each of the token's experts there.
func (o Options) PerToken() bool { return o.Layout == perToken }

// localExperts returns the most experts that a placement gives a rank.
func (o Options) localExperts(ranks int) int {
	return cmp.Or(o.MaxLocalExperts, (o.Experts+ranks-1)/ranks)
}

// outputBytes returns the size of the buffer for outputs that CopyOut asks for. It must be allocated before
// any step has shown its Out, but a window for one step in flight holds the largest, and little else.
func (o Options) outputBytes(ranks int) (int, error) {
	if !o.CopyOut || o.ChunkTokens > 0 {
		return 0, nil
	}
	config := o.Config()
	config.InFlight, config.CombineWire = 1, ep.Plain // peers then read Out itself
	size, err := ep.SizeOf(config, ranks)
	return size.Window, err
}

// Check refuses options that the library or the setup cannot run, or for which this host lacks the memory.
// It allocates nothing. Extra is the host memory that the caller needs besides, for all local ranks together.
func (o Options) Check(setup harness.Setup, extra int) error {
	switch {
	case o.Tokens < 0:
		return usage.Errorf("--tokens is %d but must not be negative", o.Tokens)
	case o.ChunkTokens < 0 || o.ChunkTokens > wire.MaxTokens:
		return usage.Errorf("--chunk-tokens is %d, outside 1..%d (use 0 for no chunks)", o.ChunkTokens, wire.MaxTokens)
	case o.Tokens > wire.MaxTokens:
		return usage.Errorf("--tokens is %d but a rank may have at most %d", o.Tokens, wire.MaxTokens)
	case o.ChunkTokens > 0 && setup.Phased:
		return usage.Errorf("--chunk-tokens cannot go with --phased, since a rank waits for its peers between chunks: leave one out")
	case o.PerToken() && o.Combine != "local":
		return usage.Errorf("--layout per-token returns one sum from each rank, so it needs --combine local, not %s", o.Combine)
	case o.PerToken() && o.Alignment > 1:
		return usage.Errorf("--alignment is %d but --layout per-token has none: leave it out", o.Alignment)
	case o.Alignment < 1:
		return usage.Errorf("--alignment is %d but must be at least 1", o.Alignment)
	case o.Graph && setup.Device == harness.CPU:
		return usage.Errorf("--graph is for a GPU, but the device is cpu")
	}
	size, err := ep.SizeOf(o.Config(), setup.Ranks)
	if err != nil {
		return usage.Mark(err)
	}
	reserved, touched := o.hostMemory(setup, size)
	if err := hostmem.Check(max(reserved, touched*setup.LocalRanks()+extra)); err != nil {
		return usage.Errorf("this layer on %d rank(s) of this host %w: use fewer tokens or ranks", setup.LocalRanks(), err)
	}
	return nil
}

// hostMemory returns the bytes that a rank's group reserves for the worst routing, and those that the
// average rank comes to touch. Only the latter add up over ranks, since a page costs nothing until then.
func (o Options) hostMemory(setup harness.Setup, size ep.Size) (reserved, touched int) {
	const runtime = 32 << 20 // Go's and UCX's own
	row, scales := o.RowBytes()
	in, out, slots := row+scales, 2*o.Hidden, o.Tokens*o.TopK
	rows := slots // that the average rank receives
	inboxes := 0
	if setup.Transport == "tcp" || setup.Transport == "rma" {
		inboxes = (setup.Ranks - 1) * size.Inbox
	}
	checking := runtime + o.Tokens*(3*out+setup.Ranks*in)
	if o.PerToken() { // the experts' outputs wait on the host to be summed
		rows, checking = o.Tokens*min(o.TopK, setup.Ranks), checking+slots*out
	}
	if setup.Device == harness.CUDA && setup.Phased && setup.Window != "host" { // nobody reads the host's window
		return size.Window, checking
	}
	if setup.Device == harness.CUDA { // a GPU pins the window and the inboxes, and holds the rest itself
		return size.Window + inboxes, size.Window + inboxes + checking
	}
	reserved = size.Window + size.Private + inboxes
	if o.ChunkTokens > 0 { // chunks fill the group's buffers, and the rows are in the layer's own
		touched = reserved + rows*(in+out)
		if o.Layout == batched {
			rows = o.localExperts(setup.Ranks) * o.Tokens * min(o.TopK, setup.Ranks)
		}
		if reserved += rows * (in + out); setup.Device == harness.Simulator {
			touched = reserved
		}
		return reserved, touched + checking
	}
	touched = rows*(in+out) + o.Tokens*(in+setup.Ranks*out)
	if o.CopyOut {
		touched += rows * out
	}
	if o.CombineDType == "fp8" {
		touched += rows * o.ReturnedBytes()
	}
	if inboxes > 0 {
		touched += rows*o.ReturnedBytes() + setup.Ranks*o.Tokens*in
	}
	if setup.Device == harness.Simulator { // which poisons all that it allocates
		touched = reserved
	}
	return reserved, min(touched, reserved) + checking
}
