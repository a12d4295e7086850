package workload

import (
	"embed"
	"encoding/base64"
	"encoding/binary"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

//go:embed testdata/routing
var samples embed.FS

// samplesIn returns a folder that holds the samples.
func samplesIn(t *testing.T) string {
	files, err := fs.Sub(samples, "testdata/routing")
	require.NoError(t, err)
	folder := t.TempDir()
	require.NoError(t, os.CopyFS(folder, files))
	return folder + "/"
}

func countsOf(t *testing.T, r *Routing) map[int][]float64 {
	loads, err := r.Loads(r.Implied().Experts)
	require.NoError(t, err)
	counts := map[int][]float64{}
	for _, load := range loads {
		counts[load.Layer] = load.Counts
	}
	return counts
}

func idsOf(r *Routing) map[int][]int32 {
	ids := map[int][]int32{}
	for _, layer := range r.layers {
		ids[layer.number] = layer.trace.ids
	}
	return ids
}

func TestEnginesCountsAreSummedByLayer(t *testing.T) {
	folder, summed := samplesIn(t), map[int][]float64{1: {16, 3, 9, 4}, 2: {4, 7, 17, 4}}
	for name, want := range map[string]map[int][]float64{
		"eplb-layers.json":          {0: {9, 1, 4, 2}, 1: {3, 3, 8, 2}},
		"sglang-logical-count.json": {0: summed[1], 1: summed[2]},
		"sglang-recorder.csv":       {0: {9, 1, 4, 2}},
		"stat.pt":                   summed,
		"per-pass.pt":               summed,
		"counts.npy":                summed,
		"counts.npz":                summed,
		"trtllm":                    summed,
		"trtllm/meta_info.json":     summed,
		"trtllm/rank1.safetensors":  {1: {7, 2, 5, 2}, 2: {1, 4, 9, 2}},
	} {
		assert.Equal(t, want, countsOf(t, load(t, folder+name)), name)
	}
	assert.Equal(t, Shape{Experts: 4, TopK: 2}, load(t, folder+"trtllm/rank1.safetensors").Implied())
	assert.Contains(t, load(t, folder+"stat.pt").Notes()[0], "no token was routed in layer 0")
}

func TestCountsByLayerMayBeSpelledInManyWays(t *testing.T) {
	for _, spelling := range []string{
		"[[0, 0, 0],\n [5, 0, 1], [0, 2, 3]]",
		`[[[0, 0, 0], [2, 0, 1], [0, 0, 3]], [[0, 0, 0], [3, 0, 0], [0, 2, 0]]]`,
		`{"2": [0, 2, 3], "1": [5.0, 0, 1e0]}`,
		`{"note": "x", "counts": {"layer_1": {"0": 5, "2": 1}, "layer_2": {"expert_1": 2, "expert_2": 3}}}`,
		`{"model.layers.1.mlp": {"counts": [5, 0, 1], "mean": [1, 1, 1]}, "model.layers.2.mlp": {"counts": [0, 2, 3]}}`,
		`{"layers": [{"load": [0, 0, 0]}, {"load": [5, 0, 1]}, {"load": [0, 2, 3]}]}`,
		`{"layer": 1, "counts": [4, 0, 0]}` + "\n" + `{"layer": 2, "counts": [0, 2, 3]} {"layer_id": "1", "counts": [1, 0, 1]}`,
		`[{"layer_id": 1, "expert_id": 0, "count": 5}, {"layer_id": 1, "expert_id": 2, "count": 1},
		  {"layer_id": 2, "expert_id": 1, "count": 2}, {"layer_id": 2, "expert_id": 2, "count": 3}]`,
		"layer_id,expert_id,count\n2,2,3\n1,0,4\n1,-1,9\n1,2,1\nlayer_id,expert_id,count\n1,0,1\n2,1,2\n",
		"Load, by expert\n;Count;Expert ID; \"Layer\"\n0;5.0;0.0;1.0\n;;;\n1;1;2;1\n2;2;1;2\n3;3;2;2",
		"layer\texpert_0\texpert_1\texpert_2\n1\t5\t0\t1\n2\t0\t2\t3",
		`{"layer_ids": [1, 2], "counts": [[5, 0, 1], [0, 2, 3]]}`,
		`{"layer_name": "transformer.h.1.ffn", "counts": [5, 0, 1]} {"moe_layer": "backbone.layers.2.mixer", "counts": [0, 2, 3]}`,
		`{"load": [[0, 0, 0, 0], [1, 2, 0, 3], [3, 0, 2, 0]], "physical_to_logical_map": [[2, 0, 1, 0], [2, 0, 1, 0], [2, 0, 1, 0]]}`,
		"MoE layer,expert,count\n1,0,5\n1,2,1\n2,1,2\n2,2,3",
		",0,1,2,\n1,5,0,1,\n2,0,2,3,",
	} {
		for _, text := range savedAs(spelling) {
			assert.Equal(t, map[int][]float64{1: {5, 0, 1}, 2: {0, 2, 3}}, countsOf(t, load(t, file(t, text))), spelling)
		}
	}
}

func TestAFolderOfRanksTablesIsSummed(t *testing.T) {
	folder := t.TempDir()
	for rank, rows := range map[string]string{"0": "3,1,2", "1": "3,1,5\n3,0,1"} {
		path := filepath.Join(folder, "expert_distribution_rank"+rank+"_timestamp1.5.csv")
		require.NoError(t, os.WriteFile(path, []byte("layer_id,expert_id,count\n"+rows), 0o600))
	}
	routing := load(t, folder)
	assert.Equal(t, map[int][]float64{3: {1, 7}}, countsOf(t, routing))
	// A table leaves out the experts that had no tokens, so there may be more.
	assert.InDeltaSlice(t, []float64{.125, .875, 0}, shares(router(t, folder, Shape{Experts: 3, TopK: 1}), Key{}), 0.015)
	_, err := routing.Router(Shape{Experts: 1, TopK: 1})
	assert.ErrorContains(t, err, "expert 1 in layer 3 is outside 0..0: ask for at least 2")
}

func TestAPathPicksOneOfSeveralSetsOfCounts(t *testing.T) {
	path := file(t, `{"counts": {"a": {"0": [1, 2]}, "b": {"7": [3, 4, 5]}}, "mine": [6, 7]}`)
	_, err := LoadRouting(path)
	assert.ErrorContains(t, err, "add one of these to the path: #counts/a, #counts/b")
	_, err = LoadRouting(path + "#c")
	assert.ErrorContains(t, err, "no counts at #c")
	assert.Equal(t, map[int][]float64{7: {3, 4, 5}}, countsOf(t, load(t, path+"#counts/b")))
	assert.Equal(t, map[int][]float64{NoLayer: {6, 7}}, countsOf(t, load(t, path+"#mine")))
}

func TestRoutedExpertsAreSplitByLayer(t *testing.T) {
	folder := samplesIn(t)
	assert.Equal(t, map[int][]int32{0: {1, 3, 0, 3, 2, 3}, 1: {0, 2, 1, 2, 0, 1}}, idsOf(load(t, folder+"vllm-routed-experts.json")))
	assert.Equal(t, map[int][]int32{NoLayer: {1, 3, 0, -1}}, idsOf(load(t, folder+"capture.safetensors")))

	const first, rest = `[[[0, 0], [1, 3], [0, 2]]]`, `[[[0, 0], [0, 3], [1, 2]], [[0, 0], [0, 0], [0, 0]], [[0, 0], [2, 255], [0, 1]]]`
	packed := base64.StdEncoding.EncodeToString([]byte{0, 0, 1, 3, 0, 2})
	for _, path := range []string{
		folder + "ids.npy", folder + "vllm-base64.json", folder + "sglang-base64.json",
		file(t, `data: {"choices": [{"routed_experts": `+first+"}]}\n\n"+`data: {"routed_experts": `+rest+"}\n\ndata: [DONE]\n"),
		file(t, `[{"body": {"routed_experts": {"dtype": "uint8", "shape": [1, 3, 2], "data": "`+packed+`"}}}, {"routed_experts": `+rest+`}]`),
	} {
		routing, err := LoadRoutingFor(path, Shape{TopK: 2})
		require.NoError(t, err)
		assert.Equal(t, map[int][]int32{1: {1, 3, 0, 3, 2, 255}, 2: {0, 2, 1, 2, 0, 1}}, idsOf(routing), path)
		assert.Equal(t, Shape{Experts: 256, TopK: 2}, routing.Implied())
	}
	for topK, want := range map[int]string{0: "give the top-k", 4: "not int32 ids", 3: "would name an expert twice"} {
		_, err := LoadRoutingFor(folder+"sglang-base64.json", Shape{TopK: topK})
		assert.ErrorContains(t, err, want)
	}
}

func TestAnArrayWithoutANameSaysHowItWasTaken(t *testing.T) {
	for text, want := range map[string]string{
		"[[[1, 2], [0, 2]]]":   "is taken as ids",
		"[[[1, 2], [2, 2]]]":   "is taken as counts, [steps",
		"[[[[1, 2], [0, 2]]]]": "is taken as ids",
		"[[1, 2], [0, 2]]":     "if it is tokens' ids",
	} {
		assert.Contains(t, load(t, file(t, text)).Notes()[0], want)
	}
	assert.Empty(t, load(t, file(t, "[[1, 2], [0, 3]]")).Notes())
}

func TestDenseLayersOfATopOneModelAreLeftOut(t *testing.T) {
	text := `{"routed_experts": [` + strings.Repeat("[[0], [0]], [[0], [1]], ", 8) + "[[0], [2]]]}"
	assert.Equal(t, map[int][]float64{1: {8, 8, 1}}, countsOf(t, load(t, file(t, text))))
}

func TestATracesOwnExpertCountHolds(t *testing.T) {
	for _, path := range []string{
		samplesIn(t) + "meta-experts.jsonl",
		file(t, "{\n \"config\": {\n  \"n_routed_experts\": 64\n }\n}\n{\n \"topk_ids\": [\n  [1, 0],\n  [5, 2]\n ]\n}"),
		file(t, "[\n {\"topk_ids\": [1, 0]},\n {\"topk_ids\": [5, 2], \"num_experts\": 64}\n]"),
	} {
		routing := load(t, path)
		assert.Equal(t, map[int][]int32{NoLayer: {1, 0, 5, 2}}, idsOf(routing))
		assert.Equal(t, Shape{7168, 64, 2}, routing.Complete(Shape{}, defaults))
		_, err := routing.Loads(128)
		assert.ErrorContains(t, err, "a trace of 64 experts but 128 were asked for")
		router, err := routing.Router(Shape{Experts: 128, TopK: 2})
		require.NoError(t, err, "a released epbench plays it")
		require.Len(t, router.Notes(), 1)
		assert.Contains(t, router.Notes()[0], "the trace is of 64 experts but is played among 128")
	}
}

func TestGivenExpertsWinOverATraceThatContradictsItsOwn(t *testing.T) {
	for _, head := range []string{`{"num_experts": 4}`, `{"num_experts": 8} {"experts": 6}`, `{"num_experts": 1e6}`} {
		path := file(t, head+`{"topk_ids": [5, 2]}`)
		_, err := LoadRouting(path)
		assert.ErrorContains(t, err, "or give --experts", head)
		routing, err := LoadRoutingFor(path, Shape{Experts: 8})
		require.NoError(t, err, "a released epbench plays it")
		assert.Contains(t, routing.Notes()[0], "own number of experts is left aside")
	}
	assert.Equal(t, Shape{Experts: 6, TopK: 2}, load(t, file(t, `{"global_num_experts": -1, "topk_ids": [5, 2]}`)).Implied())
	_, err := LoadRoutingFor(file(t, `{"num_experts": 2} {"num_experts": 3, "counts": [1, 2, 3]}`), Shape{Experts: 3})
	assert.ErrorContains(t, err, "keep one model's records in a file")
}

func TestIDsWithinOtherValuesAreSkippedIfThereAreRows(t *testing.T) {
	text := `{"fields": {"topk_ids": "int32"}} {"topk_ids": [1, 3]} {"example": {"topk_ids": [0, 2]}}`
	assert.Equal(t, map[int][]int32{NoLayer: {1, 3}}, idsOf(load(t, file(t, text))))
}

func TestAReplayFileIsATrace(t *testing.T) {
	assert.Equal(t, map[int][]int32{NoLayer: {1, 0}}, idsOf(load(t, file(t, `{"topk_idx": 3} {"topk_idx": [1, 0]}`))))
	const header = `{"topk_idx": {"dtype": "U8", "shape": [2, 2, 1], "data_offsets": [0, 4]},
		"layer": {"dtype": "U8", "shape": [], "data_offsets": [4, 5]}, "expert_gain": {"dtype": "U8", "shape": [6], "data_offsets": [5, 11]}}`
	routing := load(t, file(t, string(binary.LittleEndian.AppendUint64(nil, uint64(len(header))))+header+"\x03\x01\x00\x02"+"\x07"+"111111"))
	assert.Equal(t, map[int][]int32{7: {3, 1, 0, 2}}, idsOf(routing))
	assert.Equal(t, Shape{Experts: 6, TopK: 1}, routing.Implied())
	assert.Contains(t, routing.Notes()[0], "are taken as 4 tokens of one layer")
}

func TestAListOfLayersNumbersThoseOfATrace(t *testing.T) {
	assert.Equal(t, map[int][]int32{0: {1}, 1: {2}}, idsOf(load(t, file(t, `{"layers": [{"topk_ids": [1]}, {"topk_ids": [2]}]}`))))
	assert.Equal(t, map[int][]int32{3: {1, 0}, 5: {2, 1}}, idsOf(load(t, file(t, `{"layers": [3, 5], "routed_experts": [[[1, 0], [2, 1]]]}`))))
}

func TestALayerOfEmptySlotsHasNoLoad(t *testing.T) {
	const empty = `{"layer": 0, "topk_ids": [-1]}`
	assert.Equal(t, map[int][]float64{1: {0, 1}}, countsOf(t, load(t, file(t, empty+`{"layer": 1, "topk_ids": [1]}`))))
	_, err := load(t, file(t, empty)).Loads(2)
	assert.ErrorContains(t, err, "there is no load")
}

func TestRoundsRotateThroughTheLayersThatArePicked(t *testing.T) {
	firstIDs := func(routing *Routing, picked ...int) (first []int32) {
		routing, err := routing.Pick(picked)
		require.NoError(t, err)
		r, err := routing.Router(Shape{Experts: 3, TopK: 1})
		require.NoError(t, err)
		for round := range 4 {
			ids, _ := r.Route(Key{Round: round}, 6)
			first = append(first, slices.Compact(slices.Sorted(slices.Values(ids)))...)
		}
		return first
	}
	counts := load(t, file(t, `{"10": [0, 0, 1], "2": [1, 0, 0], "3": [0, 1, 0]}`))
	assert.Equal(t, []int32{0, 1, 2, 0}, firstIDs(counts))
	assert.Equal(t, []int32{2, 2, 2, 2}, firstIDs(counts, 10))
	_, err := counts.Pick([]int{4})
	assert.ErrorContains(t, err, "no tokens in layer 4, but in layers 2, 3, 10")

	rows := load(t, file(t, `{"layer": 5, "topk_ids": [2]}`+"\n"+`{"layer": 4, "topk_ids": [1]}`))
	assert.Equal(t, []int32{1, 2, 1, 2, 1, 2, 1, 2}, firstIDs(rows), "until layers are picked, each batch has both")
	assert.Contains(t, rows.Notes()[0], "--layer all")
	assert.Equal(t, []int32{1, 2, 1, 2}, firstIDs(rows, rows.Layers()...))
	assert.Equal(t, "layers 0 to 2, 4, 5, 7 to 9", DescribeLayers([]int{0, 1, 2, 4, 5, 7, 8, 9}))
}

func TestATraceThatIsMostlyOneRowGetsANote(t *testing.T) {
	assert.Contains(t, load(t, samplesIn(t)+"warmup-rows.jsonl").Notes()[0], "56 of the trace's 64 tokens are one repeated row, [3 5]")
	half := `{"topk_ids": [[1, 2], [0, 1], [1, 2], [0, 2], [1, 2], [0, 3]]}`
	assert.Empty(t, load(t, file(t, half)).Notes())
	assert.Contains(t, load(t, file(t, half+`{"topk_ids": [1, 2]}`)).Notes()[0], "4 of the trace's 7")
}

func TestBadCountsAndIDsNameTheCause(t *testing.T) {
	const header = "layer_id,expert_id,count\n"
	refuses(t, LoadRouting, map[string]string{
		`[[1, 2], [3]]`:                           "list 1 has the shape [1] but list 0 has [2]",
		`[[1, 2], [3, NaN]]`:                      `list 1: item 1 is "NaN"`,
		`[[0, 0]]`:                                "no expert has a count above 0",
		"[1, 2]\n[3, 4]":                          "line 2: lists that follow one another",
		`[[[1, 2], [0, 3]]]`:                      "could be ids or counts",
		`{"logical_count": [[1, -2]]}`:            "logical_count: expert 1 has count -2 in layer 0",
		`{"0": [1, 2], "1": [1]}`:                 "1 counts in layer 1, but earlier lists have 2",
		`{"0": [[1, 2], [3, 4]]}`:                 "layer 0 has the shape [2 2]",
		`{"num_experts": 3, "counts": [1, 2]}`:    "counts for 2 experts but its num_experts is 3",
		`{"num_experts": 2, "topk_ids": [1, 2]}`:  "line 1: expert 2 is outside 0..1: the file's num_experts is 2",
		`{"num_experts": 2} {"num_experts": 3}`:   "num_experts is 3 but an earlier num_experts is 2",
		`{"num_experts": 0.5}`:                    "num_experts is 0.5",
		`{"hidden_size": 8}`:                      "add #KEY",
		`{"choices": [{"routed_experts": null}]}`: "--enable-return-routed-experts",
		`{"routed_experts": [1, 2]}`:              "must be [tokens, layers, top-k]",
		`{"routed_experts": [[[1], [-2]]]}`:       "token 0 in layer 1, slot 0: expert -2",
		`{"routed_experts": "?"}`:                 "not base64",
		`{"routed_experts": "AAAAAA=="}`:          "it has no shape",
		`{"routed_experts": {"data": ""}}`:        "dtype and shape",
		`{"prompt_routed_experts": [[[1]]], "routed_experts": [[[1], [2]]]}`: "earlier tokens have 1 layer(s)",
		"{\"topk_ids\": [1]}\n{\"topk_ids\": [\n{\"topk_ids\": [1]}":         "line 2 is not valid JSON",
		`{"3": [NaN, 1], "4": [1, 2]}`:                                       `item 0 is "NaN"`,
		`{"logical_count": [["9", "1"]]}`:                                    `item 0 is "9"`,
		`{"3": {"0": null, "1": 1}, "4": {"0": 1}}`:                          "expert 0 in layer 3 has count null",
		`{"expert": 0, "count": 1} {"expert": 1, "count": null}`:             "expert 1 has count null",
		`{"layer": "a", "counts": [1]} {"layer": "b", "counts": [1]}`:        `layers "a" and "b" have no numbers`,
		"layer,0,1,total\n3,1,1,2":                                           `column 4, "total", is neither`,
		header:                                                               "a header but no rows",
		"0,0,9":                                                              "neither JSON nor a table with a header",
		header + "0,0,1,234":                                                 "line 2: it has 4 cells",
		header + "0,0,1.234":                                                 `line 2: count "1.234"`,
		header + "0,0":                                                       `line 2: count ""`,
		header + "0,x,1":                                                     `line 2: expert "x"`,
		header + "\ntotal,0,1":                                               `line 3: layer "total"`,
		header + "0,0,1\nUNKNOWN,0,1":                                        "some do not",
		"\x80\x04.":                                                          "a Python pickle: load it in Python",
	})
	_, err := LoadRouting(t.TempDir())
	assert.ErrorContains(t, err, "the folder has neither")
}

func TestBinaryFilesThatAreCutShortAreRefused(t *testing.T) {
	for _, name := range []string{"stat.pt", "counts.npy", "counts.npz", "capture.safetensors"} {
		data, err := samples.ReadFile("testdata/routing/" + name)
		require.NoError(t, err)
		for _, size := range []int{7, 12, len(data) / 2, len(data) - 1} {
			_, err := LoadRouting(file(t, string(data[:size])))
			assert.Error(t, err, "%d bytes of %s", size, name)
		}
	}
}
