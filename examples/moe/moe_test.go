package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/ep/eptest"
	"github.com/epmesh/epmesh/examples/safetensors"
)

// The checkpoint and Transformers' result come from make.py, beside them.
const (
	checkpoint = "testdata/qwen3-moe"
	golden     = checkpoint + "/io.safetensors"
	block      = "model.layers.0.mlp."
	hidden     = 256
	inner      = 32
)

func TestMain(m *testing.M) {
	if os.Getenv("MOE_TEST_MAIN") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

// job is a run of the program, with a directory of its own for temporary files and the output.
type job struct {
	*exec.Cmd
	dir, out string
	stderr   bytes.Buffer
}

func start(t *testing.T, model, input string, ranks int) *job {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	j := &job{dir: t.TempDir()}
	j.out = filepath.Join(j.dir, "y.safetensors")
	j.Cmd = exec.CommandContext(ctx, os.Args[0], "--model", model, "--input", input, "--out", j.out, "--ranks", strconv.Itoa(ranks))
	j.Env, j.Stderr = append(os.Environ(), "MOE_TEST_MAIN=1", "TMPDIR="+j.dir), &j.stderr
	require.NoError(t, j.Start())
	return j
}

func (j *job) left() []string {
	paths, _ := filepath.Glob(j.dir + "/*")
	return paths
}

func (j *job) result(t *testing.T) (y []float32, shape []int) {
	require.NoError(t, j.Wait(), "%s", &j.stderr)
	assert.Equal(t, []string{j.out}, j.left())
	return load(t, j.out, "y")
}

func load(t *testing.T, path, name string) (values []float32, shape []int) {
	file, err := safetensors.Open(path)
	require.NoError(t, err)
	defer file.Close()
	tensor, err := find(file, name)
	require.NoError(t, err)
	values, err = tensor.read(0, int(tensor.Bytes)/floatBytes[tensor.DType])
	require.NoError(t, err)
	return values, tensor.Shape
}

func tensor(name string, as ep.DType, values []float32, shape ...int) safetensors.Tensor {
	return safetensors.Tensor{Name: name, DType: as.String(), Shape: shape, Data: ep.Data[byte](eptest.Encode(as, values))}
}

func save(t *testing.T, tensors ...safetensors.Tensor) string {
	path := filepath.Join(t.TempDir(), "x.safetensors")
	require.NoError(t, safetensors.Write(path, tensors))
	return path
}

func saveJSON(t *testing.T, path string, value any) {
	text, err := json.Marshal(value)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(path, text, 0o600))
}

// variant saves the checkpoint's first experts in the fused layout, with a shard for each tensor.
func variant(t *testing.T, as ep.DType, experts int, settings map[string]any) string {
	weights := func(format string, args ...any) []float32 {
		values, _ := load(t, checkpoint+"/model.safetensors", block+fmt.Sprintf(format, args...))
		return values
	}
	var both, down []float32
	for e := range experts {
		both = slices.Concat(both, weights("experts.%d.gate_proj.weight", e), weights("experts.%d.up_proj.weight", e))
		down = append(down, weights("experts.%d.down_proj.weight", e)...)
	}
	dir, shards := t.TempDir(), map[string]string{}
	for i, shard := range []safetensors.Tensor{
		tensor(block+"gate.weight", as, weights("gate.weight")[:experts*hidden], experts, hidden),
		tensor(block+"experts.gate_up_proj", as, both, experts, 2*inner, hidden),
		tensor(block+"experts.down_proj", as, down, experts, hidden, inner),
	} {
		shards[shard.Name] = fmt.Sprintf("model-%05d-of-00003.safetensors", i+1)
		require.NoError(t, safetensors.Write(filepath.Join(dir, shards[shard.Name]), []safetensors.Tensor{shard}))
	}
	saveJSON(t, dir+"/model.safetensors.index.json", map[string]any{"weight_map": shards})
	config := map[string]any{
		"model_type": "qwen3_moe", "hidden_size": hidden, "moe_intermediate_size": inner,
		"num_experts": experts, "num_experts_per_tok": min(4, experts), "norm_topk_prob": true,
	}
	maps.Copy(config, settings)
	saveJSON(t, dir+"/config.json", config)
	return dir
}

func relativeError(got, want []float32) float64 {
	var off, norm float64
	for i, value := range want {
		off, norm = off+math.Pow(float64(got[i]-value), 2), norm+math.Pow(float64(value), 2)
	}
	return math.Sqrt(off / norm)
}

func TestMatchesTransformersWithTheSameBitsOnAnyRanks(t *testing.T) {
	want, _ := load(t, golden, "y")
	alone, _ := start(t, checkpoint, golden, 1).result(t)
	t.Logf("relative L2 error: %.4f%%", 100*relativeError(alone, want))
	assert.Less(t, relativeError(alone, want), 0.005)
	for _, ranks := range []int{2, 3, 8} {
		y, _ := start(t, checkpoint, golden, ranks).result(t)
		assert.True(t, slices.Equal(alone, y), "%d ranks", ranks)
	}
}

func TestTakesFusedShardsAndBatchesOfEveryType(t *testing.T) {
	x, _ := load(t, golden, "x")
	want, _ := load(t, golden, "y")
	const copies = 11 // several rounds, of which the last is short
	for _, as := range []ep.DType{ep.F16, ep.F32} {
		input := save(t, tensor("x", as, slices.Repeat(x, copies), copies, 4, 12, hidden))
		y, shape := start(t, variant(t, as, 16, nil), input, 2).result(t)
		require.Equal(t, []int{copies, 4, 12, hidden}, shape)
		assert.Less(t, relativeError(y, slices.Repeat(want, copies)), 0.005, as)
	}
}

func TestRanksMayLackTokensAndExperts(t *testing.T) {
	x, _ := load(t, golden, "x")
	model := variant(t, ep.BF16, 2, nil)
	for _, tokens := range []int{0, 2} {
		input := save(t, tensor("x", ep.BF16, x[:tokens*hidden], tokens, hidden))
		alone, _ := start(t, model, input, 1).result(t)
		y, _ := start(t, model, input, 3).result(t)
		assert.Len(t, y, tokens*hidden)
		assert.Equal(t, alone, y)
	}
}

func TestWeightsAreNormalizedOnlyIfTheConfigSaysSo(t *testing.T) {
	for normalize, want := range map[bool][]float32{true: {4.0 / 7, 3.0 / 7}, false: {0.4, 0.3}} {
		m, err := openModel(variant(t, ep.BF16, 4, map[string]any{"norm_topk_prob": normalize, "num_experts_per_tok": 2}))
		require.NoError(t, err)
		r, _, err := m.load(nil)
		require.NoError(t, err)
		require.NoError(t, m.file.Close())

		r.gate = newLinear(convert([]float64{1, 4, 2, 3}, func(odds float64) float32 { return float32(math.Log(odds)) }), 4, 1)
		ids, weights := r.route([]float32{1})
		assert.Equal(t, []int32{1, 3}, ids)
		assert.InDeltaSlice(t, want, weights, 1e-6)
	}
}

func TestRoundingToBF16AgreesWithTheLibrary(t *testing.T) {
	var values []float32
	for high := range uint32(1 << 16) {
		for _, low := range []uint32{0, 0x7fff, 0x8000, 0x8001} {
			values = append(values, math.Float32frombits(high<<16|low))
		}
	}
	assert.True(t, slices.Equal(ep.Data[uint16](eptest.Encode(ep.BF16, values)), convert(values, toBF16)))
}

// The sizes are odd, and on both sides of where gonum starts to split a product into blocks.
func TestARowsProductDoesNotDependOnItsBatch(t *testing.T) {
	const rows, inputs, outputs = 261, 203, 67
	random := rand.New(rand.NewPCG(1, 2))
	normal := func(float32) float32 { return float32(random.NormFloat64()) }
	l, x := newLinear(convert(make([]float32, outputs*inputs), normal), outputs, inputs), convert(make([]float32, rows*inputs), normal)
	together := l.apply(x)
	for _, size := range []int{1, 3, 65} {
		var apart []float32
		for part := range slices.Chunk(x, size*inputs) {
			apart = append(apart, l.apply(part)...)
		}
		assert.True(t, slices.Equal(together, apart), "batches of %d", size)
	}
}

func TestAWrongModelOrInputIsExplained(t *testing.T) {
	with := func(key string, value any) string { return variant(t, ep.BF16, 2, map[string]any{key: value}) }
	for want, paths := range map[string][2]string{
		"directory of a Hugging Face checkpoint": {t.TempDir(), golden},
		`model_type is "mixtral"`:                {with("model_type", "mixtral"), golden},
		"layer 0 has no MoE block":               {with("mlp_only_layers", []int{0}), golden},
		"num_experts_per_tok is 3, outside 1..2": {with("num_experts_per_tok", 3), golden},
		"config.json makes it [2 32 256]":        {with("moe_intermediate_size", 16), golden},
		"is F8_E4M3 but must be":                 {variant(t, ep.E4M3, 2, nil), golden},
		`there is no tensor "x"`:                 {checkpoint, checkpoint + "/model.safetensors"},
		"the model's hidden size, 256":           {checkpoint, save(t, tensor("x", ep.F32, []float32{1, 2}, 1, 2))},
	} {
		j := start(t, paths[0], paths[1], 2)
		assert.EqualError(t, j.Wait(), "exit status 2")
		assert.Contains(t, j.stderr.String(), want)
		assert.Empty(t, j.left())
	}
}

// ranks returns the ids of the processes that were given the job's output path, other than the launcher.
func (j *job) ranks() (pids []int) {
	paths, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range paths {
		args, _ := os.ReadFile(path)
		if pid, _ := strconv.Atoi(strings.Split(path, "/")[2]); pid != j.Process.Pid && bytes.Contains(args, []byte(j.out)) {
			pids = append(pids, pid)
		}
	}
	return pids
}

func TestNothingIsLeftAfterAnInterruptOrADeath(t *testing.T) {
	x, _ := load(t, golden, "x")
	input := save(t, tensor("x", ep.BF16, slices.Repeat(x, 1000), 48000, hidden))
	for want, end := range map[string]func(*job) error{
		"moe: interrupted": func(j *job) error { return j.Process.Signal(os.Interrupt) },
		"moe: rank ":       func(j *job) error { return syscall.Kill(j.ranks()[0], syscall.SIGKILL) },
	} {
		j := start(t, checkpoint, input, 3)
		require.Eventually(t, func() bool { return len(j.ranks()) == 3 }, 30*time.Second, time.Millisecond)
		require.NoError(t, end(j))
		assert.EqualError(t, j.Wait(), "exit status 1")
		assert.Contains(t, j.stderr.String(), want)
		assert.Empty(t, j.ranks())
		assert.Empty(t, j.left())
	}

	j := start(t, checkpoint, input, 3)
	require.Eventually(t, func() bool { return len(j.ranks()) == 3 }, 30*time.Second, time.Millisecond)
	require.NoError(t, j.Process.Kill())
	require.Error(t, j.Wait())
	require.Eventually(t, func() bool { return len(j.ranks()) == 0 }, 30*time.Second, 10*time.Millisecond)
	assert.Empty(t, j.left())
}
