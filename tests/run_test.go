package tests

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The reports are declared again here, by their JSON names, since users' scripts depend on those.

type summary struct{ P50, P99, Mean float64 }

type measurement struct {
	Verified, Phased              bool
	CopyOut                       bool   `json:"copy_out"`
	CombineDType                  string `json:"combine_dtype"`
	ChunkTokens                   int    `json:"chunk_tokens"`
	Threads                       int
	Device, Transport, Window     string
	Ranks, Workers, Channels      int
	Tokens, Hidden, Experts, TopK int
	DType                         string
	IDType                        string     `json:"topk_dtype"`
	Round                         summary    `json:"round_us"`
	CI95                          [2]float64 `json:"ci95_us"`
	RegisteredBytes               int        `json:"registered_bytes"`
	LogicalBytes                  float64    `json:"logical_bytes"`
	WireBytes                     float64    `json:"wire_bytes"`
}

type runReport struct {
	measurement
	Clock, Halves string
	Dispatch      summary            `json:"dispatch_us"`
	Combine       summary            `json:"combine_us"`
	Kernels       map[string]summary `json:"kernels_us"`
	Cost          *cost
	Copy          *struct {
		Share float64 `json:"round_share"`
	} `json:"device_copy"`
	Peers []struct {
		Way          string
		ChannelBytes []uint64 `json:"channel_bytes"`
	}
}

func (m measurement) check(t *testing.T) {
	t.Helper()
	assert.True(t, m.Verified)
	assert.Positive(t, m.RegisteredBytes)
	assert.IsNonDecreasing(t, []float64{1e-3, m.CI95[0], m.Round.P50, m.CI95[1]})
}

func (r runReport) check(t *testing.T) {
	t.Helper()
	r.measurement.check(t)
	for _, s := range []summary{r.Round, r.Dispatch, r.Combine} {
		assert.IsNonDecreasing(t, []float64{1e-3, s.P50, s.P99})
		assert.Positive(t, s.Mean)
	}
}

func runOnCPU(t *testing.T, flags string, paths ...string) runReport {
	t.Helper()
	report := decode[runReport](t, start(t, epbench(t), args("run --json --device cpu "+flags, paths...)).succeeds())
	report.check(t)
	return report
}

func TestRunHasTheDocumentedDefaults(t *testing.T) {
	t.Parallel()
	r := runOnCPU(t, "--iters 2")
	assert.Equal(t, []any{2, "auto", 128, 7168, 256, 8, "int64", "fp8"}, []any{r.Ranks, r.Transport, r.Tokens, r.Hidden, r.Experts, r.TopK, r.IDType, r.DType})
	assert.Equal(t, float64(128*8*(7168+56*4+2*7168)), r.LogicalBytes)
	assert.Equal(t, "shm", r.Peers[0].Way)
}

func TestRunPrintsATableAndNoBarOffATerminal(t *testing.T) {
	t.Parallel()
	p := start(t, epbench(t), args("run --device cpu --transport tcp"+small))
	assert.Regexp(t, `(?s)p50 +p99 +mean.*round +[\d.]+ .*dispatch.*combine.*by tcp.*verified +yes`, p.succeeds())
	assert.Regexp(t, `^(epbench: note: [^\r\n]*\n)+$`, p.stderr.String())
	assert.Contains(t, p.stderr.String(), "loopback")
}

func TestEightProcesses(t *testing.T) {
	for _, transport := range transports {
		t.Run(transport, func(t *testing.T) {
			t.Parallel()
			r := runOnCPU(t, "--ranks 8 --iters 20 --uneven --routing skewed --transport "+transport+small)
			require.Len(t, r.Peers, 7)
			for _, peer := range r.Peers {
				assert.Equal(t, transport, peer.Way)
			}
			assert.Equal(t, transport == "shm", r.WireBytes == 0)
		})
	}
}

func TestSixtyFourRanksInOneProcess(t *testing.T) {
	t.Parallel()
	assert.Len(t, runOnCPU(t, "--ranks 64 --iters 3 --warmup 0 --transport inproc"+small).Peers, 63)
}

func TestEveryChannelCarriesBytes(t *testing.T) {
	for _, transport := range []string{"tcp", "rma"} {
		t.Run(transport, func(t *testing.T) {
			t.Parallel()
			carried := runOnCPU(t, "--iters 8 --tokens 32 --workers 2 --channels 3 --transport "+transport).Peers[0].ChannelBytes
			assert.Len(t, carried, 6)
			assert.NotContains(t, carried, uint64(0))
		})
	}
}

func TestRunTakesRealWorkloads(t *testing.T) {
	config := writeFile(t, "config.json", []byte(`{"hidden_size": 320, "num_experts": 24, "num_experts_per_tok": 5}`))
	counts := writeFile(t, "counts.json", []byte("\ufeff[9, 0, 4, 1, 1, 30]\r\n"))
	trace := writeFile(t, "trace.jsonl", []byte(`{"type": "meta"}`+"\n"+`{"topk_ids": [3, 3, -1]}`+"\n\n"+`{"topk_ids": [0, 7, 2]}`+"\n"))
	for _, c := range []struct {
		flags, path           string
		hidden, experts, topK int
	}{
		{"--model", config, 320, 24, 5},
		{"--hidden 100 --dtype bf16 --model", config, 100, 24, 5},
		{"--hidden 128 --topk 2 --topk-dtype int16 --routing", counts, 128, 6, 2},
		{"--hidden 128 --experts 9 --topk-dtype uint32 --combine local --routing", trace, 128, 9, 3},
	} {
		t.Run(c.flags, func(t *testing.T) {
			t.Parallel()
			r := runOnCPU(t, "--iters 8 --tokens 5 "+c.flags, c.path)
			assert.Equal(t, []int{c.hidden, c.experts, c.topK}, []int{r.Hidden, r.Experts, r.TopK})
		})
	}
}

func TestRunSaysWhenARoutingCannotMatter(t *testing.T) {
	t.Parallel()
	p := start(t, epbench(t), args("run --device cpu --hidden 64 --tokens 2 --routing", writeFile(t, "counts.json", []byte("[9, 4, 1]"))))
	p.succeeds()
	assert.Contains(t, p.stderr.String(), "each of the 3 experts")
}

func TestTooFewFileDescriptorsAreRefusedWithTheFigures(t *testing.T) {
	t.Parallel()
	command := `ulimit -n 64 && exec "$0" run --device cpu --transport tcp --workers 4 --channels 8` + small
	p := start(t, "sh", []string{"-c", command, epbench(t)})
	assert.NotZero(t, p.status())
	assert.Regexp(t, `may take 1\d\d file descriptors but the limit is 64`, p.stderr.String())
}

func TestRunHandsOverTheCallersOutputs(t *testing.T) {
	t.Parallel()
	for _, flags := range []string{"--transport tcp --uneven --alignment 8", "--layout batched --ranks 3", "--tokens 0"} {
		assert.True(t, runOnCPU(t, "--copy-out --iters 8"+small+" "+flags).CopyOut)
	}
}

func TestTheFP8CombineSendsAtMostThreeFifthsOfTheBytes(t *testing.T) {
	t.Parallel()
	const flags = "--transport tcp --iters 8 --warmup 0 --tokens 32"
	plain, fp8 := runOnCPU(t, flags), runOnCPU(t, flags+fp8Combine)
	assert.Equal(t, []string{"bf16", "fp8"}, []string{plain.CombineDType, fp8.CombineDType})
	assert.Positive(t, fp8.WireBytes)
	assert.LessOrEqual(t, fp8.WireBytes, 0.6*plain.WireBytes)
	assert.Equal(t, float64(32*8*2*(7168+56*4)), fp8.LogicalBytes)
}

func TestAStreamedBatchRegistersNoMoreForMoreTokens(t *testing.T) {
	for _, flags := range []string{"--transport shm --threads 2", "--transport tcp --uneven --routing skewed" + perToken} {
		t.Run(flags, func(t *testing.T) {
			t.Parallel()
			flags += " --iters 8 --warmup 0 --hidden 256 --chunk-tokens 16"
			short, long := runOnCPU(t, flags+" --tokens 5"), runOnCPU(t, flags+" --tokens 1000")
			assert.Equal(t, []int{1000, 16}, []int{long.Tokens, long.ChunkTokens})
			assert.Equal(t, strings.Contains(flags, "--threads 2"), long.Threads == 2)
			assert.Equal(t, short.RegisteredBytes, long.RegisteredBytes)
		})
	}
}

func TestRunTakesNoTokens(t *testing.T) {
	t.Parallel()
	assert.Zero(t, runOnCPU(t, "--iters 4 --tokens 0"+chunks).LogicalBytes)
	assert.Zero(t, runOnCPU(t, "--iters 4 --tokens 0").LogicalBytes)
}

func TestBadUsageExitsTwoWithTheCause(t *testing.T) {
	for flags, words := range map[string][]string{
		"walk":                                  {`"walk"`, "run, replay"},
		"run extra":                             {"extra"},
		"run --colour":                          {"--colour"},
		"run --ranks 0":                         {"0", "1..1024"},
		"run --ranks 2000":                      {"2000", "1..1024"},
		"run --tokens -1":                       {"--tokens", "-1"},
		"run --tokens 65537":                    {"65537", "65536"},
		"run --hidden 0":                        {"--hidden", "1..65536"},
		"run --topk 65":                         {"--topk", "1..64"},
		"run --topk 9 --experts 4":              {"9", "4"},
		"run --iters 0":                         {"--iters"},
		"run --workers 0":                       {"--workers"},
		"run --timeout 0s":                      {"--timeout"},
		"run --dtype fp4":                       {"fp4", "fp8-pow2"},
		"run --transport udp":                   {"udp", "shm"},
		"run --device cuda-sim":                 {"cuda-sim", "cpu"},
		"run --device cpu --graph":              {"--graph", "cpu"},
		"run --device cpu --phased":             {"--phased", "cpu"},
		"run --phased --store dir:unused":       {"--phased", "--store"},
		"run --phased --transport shm":          {"--phased", "shm", "inproc"},
		"run --device cpu --window host":        {"--window", "cpu"},
		"run --layout batched --alignment 8":    {"batched"},
		"run --layout per-token":                {"per-token", "--combine local"},
		"run --alignment 8" + perToken:          {"--alignment", "per-token"},
		"run --combine-dtype fp8-pow2":          {"fp8-pow2", "bf16"},
		"run --chunk-tokens -1":                 {"--chunk-tokens", "-1"},
		"run --chunk-tokens 65537":              {"--chunk-tokens", "65536"},
		"run --tokens 65537" + chunks:           {"65537", "65536"},
		"elastic" + chunks:                      {"--chunk-tokens"},
		"run --threads -1":                      {"--threads", "-1"},
		"run --model no-such-model":             {"no-such-model"},
		"run --routing no-such-file":            {"no-such-file"},
		"run --job lonely":                      {"--store"},
		"run --net-devices lo":                  {"--store"},
		"run --store dir:unused":                {"RANK", "WORLD_SIZE"},
		"run --etcd-user me":                    {"etcd://"},
		"replay in.safetensors":                 {"--out"},
		"replay --out out.safetensors":          {"IN"},
		"sweep --workers 1,0":                   {"--workers", "0"},
		"sweep --dtype fp8,int4":                {"int4"},
		"sweep --repeats 1":                     {"--repeats"},
		"sweep --json --csv":                    {"--csv"},
		"sweep --plot chart.gif":                {".svg"},
		"sweep --plot no-such-folder/chart.svg": {"no-such-folder"},
		"diff one.json":                         {"NEW.json"},
		"diff a.json b.json --threshold much":   {"--threshold"},
		"launched-rank run 0 no-such-folder":    {"--store"},
		"run --tokens 65536 --hidden 65536 --topk 64 --device cpu" + chunks:   {"needs", "available"},
		"run --tokens 65536 --hidden 65536 --topk 64 --ranks 16 --device cpu": {"needs", "available"},
	} {
		t.Run(flags, func(t *testing.T) {
			t.Parallel()
			start(t, epbench(t), args(flags)).fails(2, words...)
		})
	}
}

func TestFlagsThatAGPUCannotTakeAreRefused(t *testing.T) {
	t.Parallel()
	start(t, epbenchSim(t), args("run --device cuda-sim --phased"+chunks)).fails(2, "--chunk-tokens", "--phased")
	start(t, epbenchSim(t), args("run --device cuda-sim --threads 2")).fails(2, "--threads", "--device cpu")
}

func TestARankFindsBadUsageForAll(t *testing.T) {
	t.Parallel()
	start(t, epbenchSim(t), args("run --device cuda-sim --ranks 3 --multiprocessors 9999"+small)).fails(2, "9999")
}

func TestANamedTransportIsNeverReplaced(t *testing.T) {
	t.Parallel()
	start(t, epbench(t), args("run --device cpu --ranks 3 --transport shm"+small), "UCX_TLS=tcp").fails(1, "shm")
}

func TestHelpAndInfo(t *testing.T) {
	t.Parallel()
	overview := start(t, epbench(t), args("--help")).succeeds()
	for _, command := range []string{"run", "replay", "sweep", "diff", "info"} {
		assert.Contains(t, overview, "\n  "+command)
		assert.Contains(t, start(t, epbench(t), args("help", command)).succeeds(), "--json")
	}
	assert.Regexp(t, `(?s)UCX +1\.\d+.*tcp/lo.*go kernels.*GPU`, start(t, epbench(t), args("info"), "EPMESH_CPU=go").succeeds())
	info := decode[struct {
		GPUs  []any
		NoGPU string `json:"no_gpu"`
	}](t, start(t, epbench(t), args("info --json")).succeeds())
	assert.True(t, len(info.GPUs) > 0 || info.NoGPU != "", "neither GPUs nor a reason")
}

// traceOf returns a trace whose rows all differ in their weights.
func traceOf(rows int, expert func(row int) int) []byte {
	var trace strings.Builder
	for row := range rows {
		fmt.Fprintf(&trace, `{"topk_ids": [%d], "topk_weights": [%d]}`+"\n", expert(row), row)
	}
	return []byte(trace.String())
}
