package bench

import (
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/reference"
	"github.com/epmesh/epmesh/internal/safetensors"
)

// Capture is one layer's inputs in a safetensors file. Tokens are read when they are needed.
type Capture struct {
	Path                 string
	Tokens, Hidden, TopK int
	IDType               string
	Gains                []float32 // nil if the file has none
	TokensPerRank        []int     // likewise
	Notices              []string

	file    *safetensors.File
	x       *io.SectionReader
	xType   dtype.Type
	idName  string
	byteIDs bool // they are U8
	ids     []int64
	weights []float32
	starts  []int // each rank's first token, and then the end
}

// OpenCapture reads and checks all but the tokens of a capture. Its errors are bad input.
func OpenCapture(path string) (*Capture, error) {
	file, err := safetensors.Open(path)
	if err != nil {
		return nil, usage.Mark(err)
	}
	c := &Capture{Path: path, file: file}
	for _, read := range []func() error{c.findTokens, c.readRouting, c.readGains, c.readSplit} {
		if err := read(); err != nil {
			file.Close()
			return nil, usage.Errorf("%s: %w", path, err)
		}
	}
	return c, nil
}

// Close closes the file.
func (c *Capture) Close() { c.file.Close() }

// find returns the first of the names that the file has, which must be of one of the types.
func (c *Capture) find(types []dtype.Type, names ...string) (info safetensors.Info, found bool, err error) {
	for _, name := range names {
		if info, found = c.file.Lookup(name); !found {
			continue
		}
		if !slices.Contains(types, info.Type) {
			err = fmt.Errorf("%s is %s but must be one of %v", name, info.TypeName, types)
		}
		break
	}
	return info, found, err
}

// matrix finds a tensor that must be there, and takes all its dimensions but the last as rows.
func (c *Capture) matrix(types []dtype.Type, width string, names ...string) (info safetensors.Info, rows, columns int, err error) {
	info, found, err := c.find(types, names...)
	switch {
	case err != nil:
		return info, 0, 0, err
	case !found:
		var have []string
		for _, tensor := range c.file.Tensors() {
			have = append(have, tensor.Name)
		}
		if len(have) > 8 {
			have = append(have[:8], "...")
		}
		return info, 0, 0, fmt.Errorf("there is no tensor %s: the file has %v", strings.Join(names, " or "), have)
	case len(info.Shape) < 2 || info.Shape[len(info.Shape)-1] == 0:
		return info, 0, 0, fmt.Errorf("%s has the shape %v but must be [tokens, %s]", info.Name, info.Shape, width)
	}
	columns = info.Shape[len(info.Shape)-1]
	return info, int(info.Bytes) / info.Type.Size() / columns, columns, nil
}

func (c *Capture) findTokens() error {
	info, rows, columns, err := c.matrix([]dtype.Type{dtype.BF16, dtype.F16, dtype.F32}, "hidden", "x", "hidden_states")
	if err != nil {
		return err
	}
	if c.Tokens, c.Hidden, c.xType = rows, columns, info.Type; info.Type != dtype.BF16 {
		c.Notices = append(c.Notices, fmt.Sprintf("%s is %v, and is rounded to BF16", info.Name, info.Type))
	}
	c.x, err = c.file.Section(info.Name)
	return err
}

var (
	floatTypes  = []dtype.Type{dtype.F32, dtype.BF16, dtype.F16, dtype.F64}
	idTypeNames = map[dtype.Type]string{ // as they are dispatched
		dtype.I16: "int16", dtype.I32: "int32", dtype.I64: "int64", dtype.U32: "uint32", dtype.U8: "int32", dtype.U16: "int32", dtype.I8: "int32",
	}
)

func (c *Capture) readRouting() error {
	ids, rows, topK, err := c.matrix(slices.Sorted(maps.Keys(idTypeNames)), "top-k", "topk_idx", "topk_ids")
	if err != nil {
		return err
	}
	weights, weightRows, weightColumns, err := c.matrix(floatTypes, "top-k", "topk_weights")
	switch {
	case err != nil:
		return err
	case rows != c.Tokens:
		return fmt.Errorf("%s has the shape %v, which is %d tokens, but there are %d", ids.Name, ids.Shape, rows, c.Tokens)
	case weightRows != rows || weightColumns != topK:
		return fmt.Errorf("%s has the shape %v but %s has %v", weights.Name, weights.Shape, ids.Name, ids.Shape)
	}
	c.TopK, c.IDType, c.idName, c.byteIDs = topK, idTypeNames[ids.Type], ids.Name, ids.Type == dtype.U8
	if c.ids, err = c.integers(ids); err != nil {
		return err
	}
	c.weights, err = c.floats(weights)
	return err
}

// vector finds an optional tensor that has one dimension, beside any of length 1.
func (c *Capture) vector(types []dtype.Type, name, length string) (info safetensors.Info, found bool, err error) {
	if info, found, err = c.find(types, name); found && err == nil {
		if n := int(info.Bytes) / info.Type.Size(); n == 0 || n > 1 && !slices.Contains(info.Shape, n) {
			err = fmt.Errorf("%s has the shape %v but must be [%s], with one at least", name, info.Shape, length)
		}
	}
	return info, found && err == nil, err
}

func (c *Capture) readGains() error {
	info, found, err := c.vector(floatTypes, "expert_gain", "experts")
	if found {
		c.Gains, err = c.floats(info)
	}
	return err
}

func (c *Capture) readSplit() error {
	info, found, err := c.vector([]dtype.Type{dtype.I32, dtype.I64}, "tokens_per_rank", "ranks")
	if !found {
		return err
	}
	counts, err := c.integers(info)
	if err != nil {
		return err
	}
	total := 0
	for rank, count := range counts {
		if count < 0 || count > int64(c.Tokens) {
			return fmt.Errorf("tokens_per_rank gives rank %d %d tokens, outside 0..%d", rank, count, c.Tokens)
		}
		c.TokensPerRank, total = append(c.TokensPerRank, int(count)), total+int(count)
	}
	if total != c.Tokens {
		return fmt.Errorf("tokens_per_rank adds up to %d but there are %d tokens", total, c.Tokens)
	}
	return nil
}

func convert[From harness.Number, To any](data []byte, to func(From) To) []To {
	from := harness.As[From](data)
	values := make([]To, len(from))
	for i, v := range from {
		values[i] = to(v)
	}
	return values
}

func (c *Capture) integers(info safetensors.Info) ([]int64, error) {
	tensor, err := c.file.Read(info.Name)
	switch info.Type {
	case dtype.I16:
		return convert(tensor.Data, func(v int16) int64 { return int64(v) }), err
	case dtype.I32:
		return convert(tensor.Data, func(v int32) int64 { return int64(v) }), err
	case dtype.I8:
		return convert(tensor.Data, func(v uint8) int64 { return int64(int8(v)) }), err
	case dtype.U8:
		return convert(tensor.Data, func(v uint8) int64 { return int64(v) }), err
	case dtype.U16:
		return convert(tensor.Data, unsignedID[uint16]), err
	case dtype.U32:
		return convert(tensor.Data, unsignedID[uint32]), err
	}
	return harness.As[int64](tensor.Data), err
}

// unsignedID takes a value with all bits set as -1.
func unsignedID[T uint16 | uint32](v T) int64 {
	if v == ^T(0) {
		return -1
	}
	return int64(v)
}

// settleIDs makes empty slots of U8 ids with all bits set, unless 255 is one of the experts.
func (c *Capture) settleIDs(experts int) {
	if !c.byteIDs || !slices.Contains(c.ids, math.MaxUint8) {
		return
	}
	meaning := "expert 255"
	if experts <= math.MaxUint8 {
		meaning = "an empty slot"
		for slot, id := range c.ids {
			if id == math.MaxUint8 {
				c.ids[slot] = -1
			}
		}
	}
	c.Notices = append(c.Notices, fmt.Sprintf("%s is U8, and with %s an id of 255 is %s", c.idName, Count(experts, "expert"), meaning))
}

func (c *Capture) floats(info safetensors.Info) ([]float32, error) {
	tensor, err := c.file.Read(info.Name)
	return widen(tensor.Data, info.Type), err
}

func widen(data []byte, from dtype.Type) []float32 {
	switch from {
	case dtype.BF16:
		return convert(data, dtype.FromBF16)
	case dtype.F16:
		return convert(data, dtype.FromF16)
	case dtype.F64:
		return convert(data, func(v float64) float32 { return float32(v) })
	}
	return harness.As[float32](data)
}

// checkIDs refuses an id out of range, naming its token by its position in the file.
func (c *Capture) checkIDs(experts int) error {
	for slot, id := range c.ids {
		if id >= -1 && id < int64(experts) {
			continue
		}
		hint := ""
		if c.Gains == nil && id > 0 {
			hint = "; without expert_gain, --experts gives the count"
		}
		return usage.Errorf("%s: %s: token %d, slot %d: expert %d is outside 0..%d (use -1 for none%s)",
			c.Path, c.idName, slot/c.TopK, slot%c.TopK, id, experts-1, hint)
	}
	return nil
}

// split shares the tokens among ranks, which makes c a layer.Inputs, and returns the most that one has.
func (c *Capture) split(ranks int) (most int) {
	counts := c.TokensPerRank
	if counts == nil {
		counts = reference.Split(c.Tokens, ranks)
	}
	c.starts = []int{0}
	for rank, count := range counts {
		c.starts = append(c.starts, c.starts[rank]+count)
	}
	return slices.Max(counts)
}

// Routing implements layer.Inputs.
func (c *Capture) Routing(rank int) layer.Routing {
	from, to := c.starts[rank]*c.TopK, c.starts[rank+1]*c.TopK
	return layer.Routing{IDs: c.ids[from:to], Weights: c.weights[from:to]}
}

// Row implements layer.Inputs.
func (c *Capture) Row(row []uint16, rank, token int) error {
	stored := harness.Bytes(row)
	if c.xType == dtype.F32 {
		stored = harness.Bytes(make([]float32, c.Hidden))
	}
	if _, err := c.x.ReadAt(stored, int64(c.starts[rank]+token)*int64(len(stored))); err != nil {
		return fmt.Errorf("%s: reading token %d: %w", c.Path, c.starts[rank]+token, err)
	}
	if c.xType != dtype.BF16 {
		for i, value := range widen(stored, c.xType) {
			row[i] = dtype.ToBF16(value)
		}
	}
	return nil
}
