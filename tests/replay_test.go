package tests

import (
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/reference"
	"github.com/epmesh/epmesh/internal/safetensors"
)

// capture is a layer whose tokens and weights every float type holds exactly, and the tensors of its file.
type capture struct {
	reference.Layer
	tensors map[string]safetensors.Tensor
}

func newCapture(tokens, hidden, topK, experts int) *capture {
	c := &capture{Layer: reference.Layer{Hidden: hidden, TopK: topK, Wire: reference.FP8, X: make([]uint16, tokens*hidden)}}
	random := rand.New(rand.NewPCG(7, 0))
	for i := range c.X {
		c.X[i] = dtype.ToBF16(float32(2*random.IntN(256)-255) / float32(int(4)<<random.IntN(8)))
	}
	for slot := range tokens * topK {
		c.IDs, c.Weights = append(c.IDs, int64(slot*5%(experts+1)-1)), append(c.Weights, float32(slot%13)/16)
	}
	for expert := range experts {
		c.Gains = append(c.Gains, 1+float32(expert)/8)
	}
	c.tensors = map[string]safetensors.Tensor{}
	c.set("x", dtype.BF16, bytesOf(c.X), tokens, hidden)
	c.set("topk_idx", dtype.I64, bytesOf(c.IDs), tokens, topK)
	c.set("topk_weights", dtype.F32, bytesOf(c.Weights), tokens, topK)
	c.set("expert_gain", dtype.F32, bytesOf(c.Gains), experts)
	return c
}

func smallCapture() *capture { return newCapture(6, 200, 3, 7) }

// set adds or replaces a tensor, by default in the shape that it had.
func (c *capture) set(name string, element dtype.Type, data []byte, shape ...int) {
	if shape == nil {
		shape = c.tensors[name].Shape
	}
	c.tensors[name] = safetensors.Tensor{Name: name, Type: element, Shape: shape, Data: data}
}

func (c *capture) rename(from, to string, shape ...int) {
	tensor := c.tensors[from]
	delete(c.tensors, from)
	c.set(to, tensor.Type, tensor.Data, shape...)
}

func recode[From any, To number](values []From, to func(From) To) []byte {
	recoded := make([]To, len(values))
	for i, v := range values {
		recoded[i] = to(v)
	}
	return bytesOf(recoded)
}

func (c *capture) save(t *testing.T) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "my layer.safetensors")
	require.NoError(t, safetensors.Write(path, slices.Collect(maps.Values(c.tensors))))
	return path
}

func startReplay(t *testing.T, in, flags string) (p *process, out string) {
	t.Helper()
	out = filepath.Join(t.TempDir(), "out.safetensors")
	return start(t, epbench(t), args("replay --device cpu "+flags+" --out", out, in)), out
}

// checkResult compares a replay's file with the reference: names, types, shapes and bytes.
func (c *capture) checkResult(t *testing.T, path string) {
	t.Helper()
	result, err := c.Replay()
	require.NoError(t, err)
	want, rows := &capture{tensors: map[string]safetensors.Tensor{}}, len(result.RecvToken)
	want.set("combined", dtype.BF16, bytesOf(result.Combined), len(c.X)/c.Hidden, c.Hidden)
	want.set("recv_count", dtype.I32, bytesOf(result.RecvCount), len(c.Gains))
	want.set("recv_x", dtype.E4M3, result.RecvX, rows, c.Hidden)
	want.set("recv_scale", dtype.F32, bytesOf(result.RecvScale), rows, reference.Blocks(c.Hidden))
	want.set("recv_token", dtype.I32, bytesOf(result.RecvToken), rows)
	got := readTensors(t, path)
	require.ElementsMatch(t, slices.Collect(maps.Keys(want.tensors)), slices.Collect(maps.Keys(got)))
	for name, tensor := range want.tensors {
		assert.Equal(t, []any{tensor.Type, tensor.Shape}, []any{got[name].Type, got[name].Shape}, name)
		assert.True(t, slices.Equal(tensor.Data, got[name].Data), "%s differs", name)
	}
}

func TestReplayTakesFilesAsPeopleSaveThem(t *testing.T) {
	for _, v := range []struct {
		name, flags, notice string
		change              func(*capture)
	}{
		{name: "plain", change: func(*capture) {}},
		{name: "vLLM's names and batch dimensions", change: func(c *capture) {
			c.rename("x", "hidden_states", 2, 3, 200)
			c.rename("topk_idx", "topk_ids", 1, 6, 3)
		}},
		{name: "extra tensors", change: func(c *capture) { c.set("mask", dtype.Bool, []byte{1, 0, 1}, 3) }},
		{name: "F16 tokens", notice: "x is F16, and is rounded to BF16", change: func(c *capture) {
			c.set("x", dtype.F16, recode(c.X, func(v uint16) uint16 { return dtype.ToF16(dtype.FromBF16(v)) }))
		}},
		{name: "F32 tokens just below BF16 values", notice: "x is F32, and is rounded to BF16", change: func(c *capture) {
			c.set("x", dtype.F32, recode(c.X, func(v uint16) uint32 { return uint32(v)<<16 - 100 }))
		}},
		{name: "BF16 weights", change: func(c *capture) { c.set("topk_weights", dtype.BF16, recode(c.Weights, dtype.ToBF16)) }},
		{name: "F16 weights", change: func(c *capture) { c.set("topk_weights", dtype.F16, recode(c.Weights, dtype.ToF16)) }},
		{name: "F64 weights", change: func(c *capture) {
			c.set("topk_weights", dtype.F64, recode(c.Weights, func(v float32) float64 { return float64(v) }))
		}},
		{name: "U32 ids", change: func(c *capture) {
			c.set("topk_idx", dtype.U32, recode(c.IDs, func(v int64) uint32 { return uint32(v) }))
		}},
		{name: "U16 ids", change: func(c *capture) {
			c.set("topk_idx", dtype.U16, recode(c.IDs, func(v int64) uint16 { return uint16(v) }))
		}},
		{name: "U8 ids", notice: "topk_idx is U8, and with 7 experts an id of 255 is an empty slot", change: func(c *capture) {
			c.set("topk_idx", dtype.U8, recode(c.IDs, func(v int64) uint8 { return uint8(v) }))
		}},
		{name: "U8 ids of 256 experts", notice: "topk_idx is U8, and with 256 experts an id of 255 is expert 255", change: func(c *capture) {
			*c = *newCapture(6, 200, 3, 256)
			c.IDs[0] = 255
			c.set("topk_idx", dtype.U8, recode(c.IDs, func(v int64) uint8 { return uint8(v) }))
		}},
		{name: "no gains", flags: "--experts 9", change: func(c *capture) {
			delete(c.tensors, "expert_gain")
			c.Gains = slices.Repeat([]float32{1}, 9)
		}},
		{name: "its own split", change: func(c *capture) { c.set("tokens_per_rank", dtype.I64, bytesOf([]int64{0, 5, 1}), 3) }},
		{name: "more ranks than tokens or experts", flags: "--ranks 9 --transport inproc", change: func(*capture) {}},
		{name: "no tokens", change: func(c *capture) { *c = *newCapture(0, 200, 3, 7) }},
		{name: "more slots than experts", change: func(c *capture) { *c = *newCapture(6, 200, 5, 2) }},
		{name: "a result of many chunks", flags: "--transport tcp", change: func(c *capture) { *c = *newCapture(700, 7168, 8, 16) }},
	} {
		t.Run(v.name, func(t *testing.T) {
			t.Parallel()
			c := smallCapture()
			v.change(c)
			p, out := startReplay(t, c.save(t), v.flags)
			p.succeeds()
			c.checkResult(t, out)
			if v.notice == "" {
				assert.Empty(t, p.stderr.String())
			} else {
				assert.Equal(t, "epbench: note: "+v.notice+"\n", p.stderr.String())
			}
		})
	}
}

func TestReplayRefusesBadLayers(t *testing.T) {
	split := func(counts ...int32) func(*capture) {
		return func(c *capture) { c.set("tokens_per_rank", dtype.I32, bytesOf(counts), len(counts)) }
	}
	for _, v := range []struct {
		flags, cause string
		change       func(*capture)
	}{
		{"", "token 4, slot 2: expert 7 is outside 0..6", func(c *capture) { c.IDs[14] = 7 }},
		{"", "token 5, slot 0: expert -2 ", func(c *capture) { c.IDs[15] = -2 }},
		{"", "token 0, slot 1: expert 4294967299 ", func(c *capture) { c.IDs[1] = 1<<32 + 3 }},
		{"--experts 3", "--experts gives the count", func(c *capture) { delete(c.tensors, "expert_gain") }},
		{"--experts 8", "7 experts but --experts is 8", func(*capture) {}},
		{"", "no tensor x or hidden_states", func(c *capture) { delete(c.tensors, "x") }},
		{"", "no tensor topk_weights", func(c *capture) { delete(c.tensors, "topk_weights") }},
		{"", "x is I16", func(c *capture) { c.set("x", dtype.I16, bytesOf(c.X)) }},
		{"", "topk_idx is F64", func(c *capture) { c.set("topk_idx", dtype.F64, bytesOf(c.IDs)) }},
		{"", "x has the shape [1200]", func(c *capture) { c.rename("x", "x", 1200) }},
		{"", "6 tokens, but there are 12", func(c *capture) { c.rename("x", "x", 12, 100) }},
		{"", "[3 6] but topk_idx has [6 3]", func(c *capture) { c.rename("topk_weights", "topk_weights", 3, 6) }},
		{"", "65, outside 1..64", func(c *capture) { *c = *newCapture(2, 16, 65, 70) }},
		{"", "adds up to 5 but there are 6", split(2, 3)},
		{"", "rank 0 -1 tokens", split(-1, 6, 1)},
		{"--ranks 2", "3 ranks but --ranks is 2", split(2, 3, 1)},
	} {
		t.Run(v.cause, func(t *testing.T) {
			t.Parallel()
			c := smallCapture()
			v.change(c)
			p, out := startReplay(t, c.save(t), v.flags)
			p.fails(2, v.cause)
			assert.NoFileExists(t, out)
		})
	}
}

func TestReplayRefusesBrokenFiles(t *testing.T) {
	whole, err := os.ReadFile(smallCapture().save(t))
	require.NoError(t, err)
	for cause, data := range map[string][]byte{
		"empty":     nil,
		"truncated": whole[:len(whole)-10],
		"LFS":       []byte("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"),
		"NumPy":     []byte("\x93NUMPY\x01\x00v\x00{'descr': '<f4'}"),
	} {
		t.Run("a file", func(t *testing.T) {
			t.Parallel()
			p, out := startReplay(t, writeFile(t, "in.safetensors", data), "")
			p.fails(2, "in.safetensors", cause)
			assert.NoFileExists(t, out)
		})
	}
}

func TestReplayRefusesAnOutItCannotWrite(t *testing.T) {
	t.Parallel()
	in, folder := smallCapture().save(t), t.TempDir()
	for _, out := range []string{folder, filepath.Join(folder, "missing", "out.safetensors")} {
		start(t, epbench(t), args("replay --device cpu --out", out, in)).fails(2, "--out", out)
	}
}

func TestNaNStaysInItsToken(t *testing.T) {
	t.Parallel()
	c := smallCapture()
	clean, err := c.Combined()
	require.NoError(t, err)
	const token = 2
	c.X[token*c.Hidden+150] = dtype.ToBF16(float32(math.NaN()))
	p, out := startReplay(t, c.save(t), "")
	p.succeeds()
	y := valuesOf[uint16](readTensors(t, out)["combined"].Data)
	assert.Equal(t, clean[:token*c.Hidden], y[:token*c.Hidden])
	assert.Equal(t, clean[(token+1)*c.Hidden:], y[(token+1)*c.Hidden:])
	assert.True(t, math.IsNaN(float64(dtype.FromBF16(y[token*c.Hidden+150]))))
}

func TestReplayOnAStore(t *testing.T) {
	t.Parallel()
	c := smallCapture()
	in, out := c.save(t), filepath.Join(t.TempDir(), "out.safetensors")
	for _, p := range startRanks(t, 3, func(int) []string { return args("replay --out", out, in) }) {
		p.succeeds()
	}
	c.checkResult(t, out)

	// Rank 1 now sends a row that differs from what the others read in their files.
	c.X[3*c.Hidden] ^= 0x8000
	altered := c.save(t)
	for _, p := range startRanks(t, 2, func(rank int) []string { return args("replay --out", out, []string{in, altered}[rank]) }) {
		assert.Equal(t, 1, p.status())
		assert.Contains(t, p.stderr.String(), "(token 0 of rank 1) has wrong values")
	}
}
