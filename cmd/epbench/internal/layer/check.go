package layer

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/reference"
)

// Checker compares one rank's step with the reference, to the bit. Of a token that holds NaN or Inf, whose
// bits are unspecified, it asks only that the result is not finite either.
type Checker struct {
	options Options
	inputs  Inputs
	gains   []float32
	owners  []int // of each of the rank's own slots
	rank    int

	sources map[int][]int32   // by expert: what Received.Sources must be
	sent    map[[2]int32]sent // by source
	wrong   string
}

// sent is a token as its experts must receive it.
type sent struct {
	row    []byte
	scales []float32
	finite bool
}

// NewChecker returns a checker for a rank's step among ranks, in order.
func NewChecker(o Options, inputs Inputs, gains []float32, ranks []int, rank int) *Checker {
	c := &Checker{
		options: o, inputs: inputs, gains: gains, rank: rank,
		sources: map[int][]int32{}, sent: map[[2]int32]sent{},
	}
	for _, source := range ranks {
		routing := inputs.Routing(source)
		ids, owners := routing.IDs, o.Owners(routing, source, ranks)
		if source == rank {
			c.owners = owners
		}
		for slot, id := range ids {
			if owners[slot] == rank && !slices.Contains(ids[slot-slot%o.TopK:slot], id) {
				c.sources[int(id)] = append(c.sources[int(id)], int32(source), int32(slot/o.TopK))
			}
		}
	}
	return c
}

// Wrong describes the first difference that was found, or is empty.
func (c *Checker) Wrong() string { return c.wrong }

func (c *Checker) fail(format string, args ...any) {
	c.wrong = cmp.Or(c.wrong, fmt.Sprintf("rank %d, ", c.rank)+fmt.Sprintf(format, args...))
}

// Rows checks one expert's count, order, rows, scales and padding.
func (c *Checker) Rows(got *Received) {
	want := c.sources[got.Expert]
	delete(c.sources, got.Expert)
	if got.Count != len(want)/2 {
		c.fail("expert %d: received %d rows, but %d tokens name it", got.Expert, got.Count, len(want)/2)
		return
	}
	if i := slices.IndexFunc(got.Padding, func(v int32) bool { return v != -1 }); i >= 0 {
		c.fail("expert %d: row %d is padding, but is not marked so", got.Expert, got.Count+i/2)
	}
	width, scaleWidth := c.options.RowBytes()
	for i := 0; i < got.Count && c.wrong == ""; i++ {
		source := [2]int32(want[2*i:])
		switch token := c.token(source); {
		case [2]int32(got.Sources[2*i:]) != source:
			c.fail("expert %d: row %d is token %d of rank %d, but should be token %d of rank %d",
				got.Expert, i, got.Sources[2*i+1], got.Sources[2*i], source[1], source[0])
		case !token.finite:
		case !bytes.Equal(got.Rows[i*width:][:width], token.row):
			c.fail("expert %d: row %d (token %d of rank %d) has wrong values", got.Expert, i, source[1], source[0])
		case !bytes.Equal(harness.Bytes(got.Scales)[i*scaleWidth:][:scaleWidth], harness.Bytes(token.scales)):
			c.fail("expert %d: row %d (token %d of rank %d) has wrong scales", got.Expert, i, source[1], source[0])
		}
	}
}

func (c *Checker) token(source [2]int32) sent {
	token, known := c.sent[source]
	if known {
		return token
	}
	o := &c.options
	row := make([]uint16, o.Hidden)
	if err := c.inputs.Row(row, int(source[0]), int(source[1])); err != nil {
		c.fail("reading token %d of rank %d: %v", source[1], source[0], err)
	}
	token = sent{row: harness.Bytes(row), finite: isFinite(row)}
	if o.DType != "bf16" {
		token.row, token.scales = make([]byte, o.Hidden), make([]float32, reference.Blocks(o.Hidden))
		reference.Quantize(token.row, token.scales, row, dtype.BF16, o.DType == "fp8-pow2")
	}
	c.sent[source] = token
	return token
}

// Result checks the rank's combined tokens, and that Rows has seen every expert that some token names.
// It passes over the tokens in skip. Its error is for a check that could not be made.
func (c *Checker) Result(ctx context.Context, y []uint16, skip ...int) error {
	for expert, want := range c.sources {
		c.fail("expert %d: received nothing, but %d tokens name it", expert, len(want)/2)
	}
	o, routing := &c.options, c.inputs.Routing(c.rank)
	tokens := len(routing.IDs) / o.TopK
	if len(y) != tokens*o.Hidden {
		c.fail("the result has %d values, but should have %d", len(y), tokens*o.Hidden)
	}
	one := o.Reference(c.gains)
	one.X = make([]uint16, o.Hidden)
	if o.Combine == "local" {
		one.Owners = make([]int, o.Experts)
	}
	for token := 0; token < tokens && c.wrong == "" && ctx.Err() == nil; token++ {
		if slices.Contains(skip, token) {
			continue
		}
		one.IDs, one.Weights = routing.IDs[token*o.TopK:][:o.TopK], routing.Weights[token*o.TopK:][:o.TopK]
		for slot, id := range one.IDs {
			if id >= 0 && one.Owners != nil {
				one.Owners[id] = c.owners[token*o.TopK+slot]
			}
		}
		if err := c.inputs.Row(one.X, c.rank, token); err != nil {
			return err
		}
		want, err := one.Combined()
		if err != nil {
			return err
		}
		c.compare(token, y[token*o.Hidden:][:o.Hidden], want, isFinite(one.X))
	}
	return context.Cause(ctx)
}

func (c *Checker) compare(token int, got, want []uint16, finite bool) {
	if !finite {
		if isFinite(got) && !isFinite(want) {
			c.fail("token %d: holds NaN or Inf, but its result is finite", token)
		}
		return
	}
	isNaN := func(v uint16) bool { return math.IsNaN(float64(dtype.FromBF16(v))) }
	for i := range want {
		if got[i] != want[i] && (!isNaN(got[i]) || !isNaN(want[i])) {
			c.fail("token %d: value %d of the result is %v (%#04x), but should be %v (%#04x)",
				token, i, dtype.FromBF16(got[i]), got[i], dtype.FromBF16(want[i]), want[i])
			return
		}
	}
}

func isFinite(row []uint16) bool {
	const exponent = 0x7f80
	return !slices.ContainsFunc(row, func(v uint16) bool { return v&exponent == exponent })
}

// Verify plays the inputs with stand-in experts, and checks the step. It returns
// the result, and the first difference that any rank found or an empty string. If not nil, see is shown what
// each expert received. All members of the rank's job must call it together.
func (l *Layer) Verify(ctx context.Context, inputs Inputs, gains []float32, see func(*Received)) (y []uint16, wrong string, err error) {
	checker, standIn := NewChecker(l.Options, inputs, gains, l.rank.Members, l.rank.Rank), l.StandIn(gains)
	if err := l.Load(inputs); err != nil {
		return nil, "", err
	}
	y, err = l.Play(ctx, 0, func(got *Received, outputs []uint16) {
		if see != nil {
			see(got)
		}
		checker.Rows(got)
		standIn(got, outputs)
	})
	if err == nil {
		err = checker.Result(ctx, y)
	}
	if err != nil {
		return nil, "", err
	}
	all, err := harness.Share(ctx, l.rank, checker.Wrong())
	return y, cmp.Or(all...), err
}
