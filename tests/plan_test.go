package tests

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/ep"
)

// Layer 0 is dense. In layer 1 the first two experts are busy, and in layer 2 the last takes most tokens.
const layeredCounts = `{"logical_count": [[0, 0, 0, 0, 0, 0], [9, 9, 1, 1, 2, 2], [1, 1, 1, 1, 2, 18]]}`

type placedReport struct {
	runReport
	Layers        []int
	Replicas      int
	RoutingDigest string `json:"routing_digest"`
}

type layerPlan struct {
	Layer         int
	Before, After struct{ Rank, Host float64 }
	Moved         int `json:"moved_experts"`
}

func plan(t *testing.T, flags string, paths ...string) (layers []layerPlan, out string) {
	out = filepath.Join(t.TempDir(), "placement.json")
	text := start(t, epbench(t), args("plan --json "+flags, append(paths, "--out", out)...)).succeeds()
	return decode[struct{ Layers []layerPlan }](t, text).Layers, out
}

func TestPlanEvensOutEachLayer(t *testing.T) {
	t.Parallel()
	counts := writeFile(t, "counts.json", []byte(layeredCounts))
	layers, out := plan(t, "--ranks 2", counts)
	require.Len(t, layers, 2)
	assert.InDeltaSlice(t, []float64{19. / 12, 1, 21. / 12, 20. / 12},
		[]float64{layers[0].Before.Rank, layers[0].After.Rank, layers[1].Before.Rank, layers[1].After.Rank}, 1e-9)
	again, _ := plan(t, "--ranks 2 --current", out, counts)
	assert.Equal(t, []any{layers[0].After, 0}, []any{again[0].Before, again[0].Moved})

	layers, out = plan(t, "--ranks 4 --hosts 2 --spare 3 --layer 2", counts)
	assert.InDeltaSlice(t, []float64{3, 20. / 12}, []float64{layers[0].Before.Rank, layers[0].Before.Host}, 1e-9)
	assert.Less(t, layers[0].After.Rank, 1.1)
	file, err := ep.ReadPlacementFile(out)
	require.NoError(t, err)
	require.Len(t, file.Tables, 1)
	assert.Equal(t, []int{0, 1, 2, 3}, file.Tables[2][5])

	_, out = plan(t, "--ranks 4 --hosts a,b,b,a --replicas 2", writeFile(t, "flat.json", []byte("[0.4, 0.3, 0.2, 0.1]")))
	file, err = ep.ReadPlacementFile(out)
	require.NoError(t, err)
	require.Len(t, file.Tables[ep.EveryLayer], 4)
	for _, ranks := range file.Tables[ep.EveryLayer] {
		assert.NotEqual(t, "abba"[ranks[0]], "abba"[ranks[1]])
	}

	p := start(t, epbench(t), args("plan --ranks 2", counts))
	assert.Regexp(t, `(?s)rank before +rank after.* 1 +1.58 +1.00 .* 2 +1.75 +1.67 .*all +1.67 +1.33 `, p.succeeds())
	assert.Contains(t, p.stderr.String(), "expert 5 in layer 2 alone gives its rank 1.50 times")
}

func TestPlanKeepsTheCurrentSlotsAndTheTablesOfOtherLayers(t *testing.T) {
	t.Parallel()
	_, current := plan(t, "--ranks 3 --replicas 2 --spare 2", writeFile(t, "counts.json", []byte(layeredCounts)))
	_, next := plan(t, "--ranks 3 --current", current, writeFile(t, "few.csv", []byte("layer,expert,count\n2,0,5\n2,1,5")))
	before, err := ep.ReadPlacementFile(current)
	require.NoError(t, err)
	after, err := ep.ReadPlacementFile(next)
	require.NoError(t, err)
	assert.Equal(t, before.Tables[1], after.Tables[1])
	var replicas []int
	for _, ranks := range after.Tables[2] {
		replicas = append(replicas, len(ranks))
	}
	assert.Equal(t, []int{3, 3, 2, 2, 2, 2}, replicas)
}

func TestRunsWithAPlacementAreVerified(t *testing.T) {
	counts := writeFile(t, "counts.json", []byte(layeredCounts))
	_, placement := plan(t, "--ranks 3 --spare 2", counts)
	for _, flags := range []string{
		"--device cpu --combine local --transport tcp --uneven",
		"--device cpu --layout per-token --combine local --chunk-tokens 3 --transport inproc",
		"--device cpu --layout batched --chunk-tokens 3 --transport inproc",
		"--device cuda-sim --phased --graph --layout batched --combine local",
		"--device cuda-sim --graph --chunk-tokens 4 --combine local --transport inproc",
	} {
		t.Run(flags, func(t *testing.T) {
			t.Parallel()
			command := args("run --json --hidden 64 --tokens 7 --topk 2 --iters 2 --warmup 0 "+flags, "--routing", counts, "--placement", placement)
			r := decode[placedReport](t, start(t, epbenchSim(t), command).succeeds())
			r.check(t)
			assert.Equal(t, []any{3, 6, []int{1, 2}}, []any{r.Ranks, r.Experts, r.Layers})
		})
	}
}

// Rank 0 sends its tokens only in rounds whose expert is on rank 1, and returns outputs in the others.
// FP8 tokens are half the size of outputs, so its channel's bytes show which layers and tables the rounds had.
func TestRoundsTakeEveryLayerWithItsOwnTable(t *testing.T) {
	t.Parallel()
	counts := writeFile(t, "counts.json", []byte("["+strings.Repeat("[1, 0], ", 9)+"[0, 1]]"))
	placement := writeFile(t, "placement.json", []byte(`{"format": "epmesh-placement", "format_version": 1, "experts": 2, "ranks": 2,
		"layers": [{"table": [[1], [0]]}, {"layer": 8, "table": [[0], [1]]}, {"layer": 9, "table": [[0], [1]]}]}`))
	const row = 16 * 4096
	for flags, rows := range map[string]int{"": 9*2 + 1, "--layer 9": 10, "--placement " + placement: 8 + 2 + 1} {
		r := runOnCPU(t, "--transport tcp --hidden 4096 --tokens 16 --topk 1 --iters 10 --warmup 0 "+flags+" --routing", counts)
		assert.InDelta(t, rows, float64(r.Peers[0].ChannelBytes[0])/row, 0.5, flags)
	}
}

func TestDiffKeepsLayersAndPlacementsApart(t *testing.T) {
	t.Parallel()
	counts := writeFile(t, "counts.json", []byte(layeredCounts))
	_, placement := plan(t, "--ranks 2", counts)
	run := func(flags string, paths ...string) (string, placedReport) {
		text := start(t, epbench(t), args("run --json --device cpu --transport inproc --hidden 64 --tokens 4 --topk 2 --iters 8 "+flags, paths...)).succeeds()
		return writeFile(t, "report.json", []byte(text)), decode[placedReport](t, text)
	}
	plain, _ := run("--routing", counts)
	replicated, r := run("--replicas 2 --routing", counts)
	assert.Equal(t, 2, r.Replicas)
	placed, _ := run("--routing", counts, "--placement", placement)
	first, r := run("--layer 1 --routing", counts)
	for word, other := range map[string]string{"--replicas": replicated, "--placement": placed, "--routing": first} {
		start(t, epbench(t), args("diff", plain, other)).fails(2, word)
	}
	_, flat := run("--routing", writeFile(t, "flat.json", []byte("[9, 9, 1, 1, 2, 2]")))
	assert.Equal(t, flat.RoutingDigest, r.RoutingDigest)
}

func TestPlansAndPlacementsThatDoNotFitAreRefused(t *testing.T) {
	t.Parallel()
	counts := writeFile(t, "counts.json", []byte(layeredCounts))
	_, placement := plan(t, "--ranks 2 --layer 1", counts)
	paths := strings.NewReplacer("COUNTS", counts, "PLACEMENT", placement)
	for command, want := range map[string]string{
		"plan COUNTS":                               "needs --ranks",
		"plan uniform --ranks 2":                    "needs a recorded load",
		"plan COUNTS --ranks 4 --hosts 3":           "does not divide 4 ranks",
		"plan COUNTS --ranks 4 --hosts a,b":         "2 names but there are 4 ranks",
		"plan COUNTS --ranks 2 --spare 7":           "--spare is 7, outside 0..6",
		"plan COUNTS --ranks 2 --model deepseek-v3": "counts for 6 experts but 256",
		"plan COUNTS --ranks 2 --layer 0":           "no tokens in layer 0, but in layers 1, 2",
		"plan COUNTS --ranks 2 --out COUNTS":        "the load's own file",
		"plan COUNTS --ranks 2 --out=":              "--out is empty",
		"run --layer 0":                             "does not tell layers apart",
		"run --replicas 3":                          "--replicas is 3, outside 1..2",
		"run --replicas 0":                          "at least 1",
		"run --replicas 2 --placement PLACEMENT":    "cannot go with --replicas",
		"run --placement COUNTS":                    "not a placement",
		"run --placement PLACEMENT --ranks 3":       "for 2 ranks but there are 3",
		"run --placement PLACEMENT --experts 8":     "places 6 experts but the layer has 8",
		"run --placement PLACEMENT --routing " + writeFile(t, "flat.json", []byte("[1, 2]")): "places 6 experts but the layer has 2",
		"run --placement PLACEMENT --routing COUNTS":                                         "no table for layer 2, but for layer 1",
	} {
		start(t, epbench(t), args(paths.Replace(command))).fails(2, want)
	}
	kept, err := os.ReadFile(counts)
	require.NoError(t, err)
	assert.JSONEq(t, layeredCounts, string(kept))
}
