package ep

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
	"github.com/epmesh/epmesh/kernels"
)

// CombineMode is where the outputs are summed.
type CombineMode uint8

const (
	// Exact returns every output to the token's rank, which sums them in slot order and rounds once.
	Exact CombineMode = iota
	// Local sums and rounds on each rank that has some of a token's experts, and returns one row from each.
	// It sends fewer bytes, and its result depends on the placement.
	Local
)

// Layout is how a rank's received rows are arranged.
type Layout uint8

const (
	// Contiguous is [rows, width], expert after expert, each starting at a multiple of the alignment.
	Contiguous Layout = iota
	// Batched is [local experts, MaxRanks × MaxTokens, width], as masked grouped GEMMs read it.
	Batched
	// PerToken is [rows, width] with one row for each token that has a slot here, by source and then position.
	// [Step.InExperts] and [Step.InWeights] give its slots, and the caller writes their weighted sum to Out.
	// It needs the Local combine.
	PerToken
)

func nameOf(value uint8, names ...string) string {
	if int(value) < len(names) {
		return names[value]
	}
	return fmt.Sprint(value)
}

func (c CombineMode) String() string { return nameOf(uint8(c), "exact", "local") }
func (l Layout) String() string      { return nameOf(uint8(l), "contiguous", "batched", "per-token") }

// Config holds a group's capacities and formats. All but PreferLocal, Ways, Members and Device must be the
// same on every rank.
type Config struct {
	Experts   int // in a layer, up to 32,767
	TopK      int // slots of a token, up to 64
	Hidden    int // values in a token, up to 65,536
	MaxTokens int // in one rank's batch, up to 65,536

	// Element is the type of tokens, outputs and results: BF16, the default, or F16.
	Element DType
	Wire    Wire
	// RowBytes and ScaleBytes are the sizes of one token and of its scales, for Opaque only.
	RowBytes, ScaleBytes int

	Combine CombineMode
	// CombineWire is how a combine's rows come back: Plain, or as FP8, which halves them and rounds each once more.
	CombineWire Wire
	Layout      Layout
	// Alignment is the multiple of rows at which each expert starts in the contiguous layout: 1 by default.
	Alignment   int
	ScaleLayout ScaleLayout

	// MaxLocalExperts is the most experts that a placement may give one rank. The default is what the
	// default placement needs if the group starts at its capacity, and otherwise Experts.
	// Set it to make room for replicas, or for the experts of ranks that leave.
	MaxLocalExperts int
	// InFlight is how many steps may be open at once: 1, or by default 2. Each has its own buffers.
	InFlight int
	// StreamOnly leaves out In and Out, which are most of a group's memory. The group then takes only
	// [Group.Route] and the calls along routes, and MaxTokens is the tokens in a chunk.
	StreamOnly bool
	// PreferLocal sends a token to this rank's own replica of an expert, if it has one. That saves traffic, and
	// spreads a busy expert's tokens less evenly.
	PreferLocal bool

	// Quorum is the fewest ranks that may go on after [Group.Agree]. With more than half of those that can be
	// active, only one side of a partition serves. By default any number may.
	Quorum int

	// Ways lists the ways to a peer that this rank accepts, as [PeerStats.Way] spells them: {"device", "rma-direct"},
	// say. A peer that can have none of them is refused, and both ranks get channels.ErrMismatch with the reason.
	// By default any way will do.
	Ways []string

	// Members lists the ranks that the group starts with, this one included. The default is those that the
	// mesh started with, so set it for a group that opens after ranks have joined or left.
	Members []int
	// SpreadOverAll makes the default placement one over all of the mesh's MaxRanks, and not only over Members.
	// It is for engines in which a rank's number decides its experts, whoever else is there. Join refuses it.
	SpreadOverAll bool
	// Name tells apart groups that share a mesh.
	Name string
	// Device is where tensors live and kernels run. Nil means the CPU.
	Device kernels.Device
}

const (
	maxAlignment = 65536
	maxName      = 200
)

// withDefaults fills in all defaults but that of MaxLocalExperts, which ranks need not share.
func (c Config) withDefaults() Config {
	c.Element, c.Alignment, c.InFlight = cmp.Or(c.Element, BF16), cmp.Or(c.Alignment, 1), cmp.Or(c.InFlight, wire.MaxAreas)
	return c
}

func (c Config) format() Format { return Format{c.Wire, c.RowBytes, c.ScaleBytes, c.ScaleLayout} }

// bounded is a number of the caller's, and its limits.
type bounded struct {
	name               string
	value, least, most int
}

func checkBounds(fields ...bounded) error {
	for _, field := range fields {
		if field.value < field.least || field.value > field.most {
			return fmt.Errorf("%s is %d, outside %d..%d", field.name, field.value, field.least, field.most)
		}
	}
	return nil
}

func (c Config) check() error {
	err := checkBounds(
		bounded{"Experts", c.Experts, 1, wire.MaxExperts},
		bounded{"TopK", c.TopK, 1, wire.MaxTopK},
		bounded{"Hidden", c.Hidden, 1, wire.MaxHidden},
		bounded{"MaxTokens", c.MaxTokens, 1, wire.MaxTokens},
		bounded{"Combine", int(c.Combine), 0, int(Local)},
		bounded{"Layout", int(c.Layout), 0, int(PerToken)},
		bounded{"Alignment", c.Alignment, 1, maxAlignment},
		bounded{"MaxLocalExperts", c.MaxLocalExperts, 0, c.Experts},
		bounded{"InFlight", c.InFlight, 1, wire.MaxAreas},
		bounded{"Quorum", c.Quorum, 0, wire.MaxRanks},
		bounded{"the length of Name", len(c.Name), 0, maxName},
	)
	switch {
	case err != nil:
		return err
	case c.Element != BF16 && c.Element != F16:
		return fmt.Errorf("the config's Element is %v but must be BF16 or F16", c.Element)
	case c.CombineWire > FP8:
		return fmt.Errorf("the config's CombineWire is %v but must be %v or %v", c.CombineWire, Plain, FP8)
	case c.Layout != Contiguous && c.Alignment != 1:
		return fmt.Errorf("the config's Alignment is %d but the %v layout has none", c.Alignment, c.Layout)
	case c.Layout == PerToken && c.Combine != Local:
		return fmt.Errorf("the config's Layout is %v, which needs Combine %v, not %v", c.Layout, Local, c.Combine)
	}
	if err := exchange.CheckWays(c.Ways); err != nil {
		return fmt.Errorf("in Ways, %w", err)
	}
	return c.format().check("config")
}

// layOut checks a config with its defaults, for a mesh of the given capacity that starts with members ranks.
func (c Config) layOut(maxRanks, members int) (*wire.Layout, error) {
	if err := c.check(); err != nil {
		return nil, err
	}
	owners := members
	if c.SpreadOverAll {
		owners = maxRanks
	}
	share := (c.Experts + owners - 1) / owners
	maxLocal := cmp.Or(c.MaxLocalExperts, share)
	if c.MaxLocalExperts == 0 && owners < maxRanks {
		maxLocal = c.Experts
	}
	l := wire.NewLayout(wire.Shape{
		Ranks: maxRanks, Experts: c.Experts, TopK: c.TopK, Hidden: c.Hidden, MaxTokens: c.MaxTokens,
		MaxLocal: maxLocal, Areas: c.InFlight,
		Format: wire.Format(c.Wire), OpaqueBytes: c.RowBytes, OpaqueScaleBytes: c.ScaleBytes,
		F16: c.Element == F16, Local: c.Combine == Local, PreferLocal: c.PreferLocal,
		Batched: c.Layout == Batched, Alignment: c.Alignment, Scales: wire.ScaleOrder(c.ScaleLayout),
		PerToken: c.Layout == PerToken, ReturnFP8: c.CombineWire == FP8, StreamOnly: c.StreamOnly,
	})
	switch rows := max(l.Capacity, maxRanks*c.MaxTokens*c.TopK); {
	case members < c.Quorum:
		return nil, fmt.Errorf("the config's Quorum is %d but the group starts with %d ranks", c.Quorum, members)
	case maxLocal < share:
		return nil, fmt.Errorf("MaxLocalExperts is %d but %d experts on %d ranks need %d", maxLocal, c.Experts, owners, share)
	case rows > math.MaxInt32:
		return nil, fmt.Errorf("a rank would need room for %d rows, in %.0f GiB, but rows are numbered up to %d: lower MaxTokens",
			rows, float64(rows)*float64(l.Output.Stride+l.Dispatched.PayloadBytes)*float64(l.Areas)/(1<<30), math.MaxInt32)
	}
	return l, nil
}

// settings lists what ranks must agree on.
func (c Config) settings() []link.Setting {
	var list []link.Setting
	for _, s := range []struct {
		name  string
		value any
	}{
		{"Hidden", c.Hidden}, {"Experts", c.Experts}, {"TopK", c.TopK}, {"MaxTokens", c.MaxTokens},
		{"Element", c.Element}, {"Wire", c.Wire}, {"RowBytes", c.RowBytes}, {"ScaleBytes", c.ScaleBytes},
		{"Combine", c.Combine}, {"Layout", c.Layout}, {"Alignment", c.Alignment}, {"ScaleLayout", c.ScaleLayout},
		{"MaxLocalExperts", c.MaxLocalExperts}, {"InFlight", c.InFlight}, {"Quorum", c.Quorum},
		{"CombineWire", c.CombineWire}, {"StreamOnly", c.StreamOnly},
	} {
		list = append(list, link.Setting{Name: s.name, Value: fmt.Sprint(s.value)})
	}
	return list
}

// Size is the memory that one rank of a group takes, in bytes. Host pages cost nothing until a step
// touches them, unless a GPU or a NIC pins them.
type Size struct {
	// Window holds what peers read, Out included, and a small inbox for each. It is registered with the transport,
	// and a GPU with device windows has it on the host too only once a peer must read it there.
	Window int
	// Inbox is registered once for each peer that is sent copies. Nearly all of it is on the GPU, if a NIC can
	// put that peer's rows there.
	Inbox int
	// Private holds In, on the group's device. It is not registered.
	Private int
}

// SizeOf returns the memory that [Open] takes for a config on a mesh whose MaxRanks is ranks, and allocates
// none of it. The group starts with the config's Members, or if there are none, with all ranks.
func SizeOf(config Config, ranks int) (Size, error) {
	if ranks < 1 || ranks > wire.MaxRanks {
		return Size{}, fmt.Errorf("ep: %d ranks are outside 1..%d", ranks, wire.MaxRanks)
	}
	members := len(slices.Compact(slices.Sorted(slices.Values(config.Members))))
	l, err := config.withDefaults().layOut(ranks, min(cmp.Or(members, ranks), ranks))
	if err != nil {
		return Size{}, fmt.Errorf("ep: %w", err)
	}
	return Size{Window: l.WindowBytes + l.PoolBytes, Inbox: l.CopyInboxBytes, Private: l.PrivateBytes}, nil
}
