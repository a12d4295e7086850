package workload

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func loadShape(name string) (Shape, error) {
	model, err := LoadModel(name, Shape{})
	return model.Shape, err
}

func TestEveryModelLoadsByNameAndFromItsKeys(t *testing.T) {
	shape, err := loadShape("DeepSeek-V3")
	require.NoError(t, err)
	assert.Equal(t, Shape{7168, 256, 8}, shape)
	for _, row := range modelRows() {
		want, err := loadShape(row[0])
		require.NoError(t, err)
		text := fmt.Sprintf(`{%q: %s, %q: %s, %q: %s`, row[4], row[1], row[5], row[2], row[6], row[3])
		if row[4] != "hidden_size" {
			text += `, "hidden_size": 99`
		}
		if text += "}"; len(row) > 7 {
			text = fmt.Sprintf(`{"hidden_size": 77, %q: %s}`, row[7], text)
		}
		got, err := loadShape(filepath.Dir(file(t, text)))
		require.NoError(t, err)
		assert.Equal(t, want, got, row[0])
	}
}

func TestConfigMayHaveNullsAndPythonsInfinity(t *testing.T) {
	for _, text := range savedAs(`{"text_config": null, "moe_latent_size": null, "hidden_size": 64.0, "note": "\"NaN",
		"n_routed_experts": null, "num_experts": 16, "num_experts_per_tok": 2, "limit": [-Infinity, Infinity]}`) {
		shape, err := loadShape(file(t, text))
		require.NoError(t, err)
		assert.Equal(t, Shape{64, 16, 2}, shape)
	}
}

func TestBadModelIsExplained(t *testing.T) {
	refuses(t, loadShape, map[string]string{
		`{"hidden_size": 8}`:                                       "dense model",
		`{"hidden_size": 8, "num_experts": 0}`:                     "dense model",
		`{"hidden_size": 8, "num_experts": 4}`:                     "it gives no top-k: give --topk",
		`{"hidden_size": 8, "num_experts": 4, "top_k_experts": 5}`: "top-k is 5 but it has only 4",
		`{"hidden_size": "8"}`:                                     `hidden_size is "8"`,
		`{"hidden_size": 70000}`:                                   "1 to 65536",
		`{"version": 1}`:                                           "is it a Hugging Face config.json",
		`[1]`:                                                      "holds an object",
		"{\n\n\"a\": }":                                            "line 3 is not valid JSON",
		"{}\n{}":                                                   "line 2 is not valid JSON",
		" \n":                                                      "empty",
		"\x1f\x8b\x08":                                             "gzip",
		"\x40\x00\x00\x00\x00\x00\x00\x00{}":                       "not text",
	})
	_, err := loadShape("deepseek")
	assert.ErrorContains(t, err, "deepseek-v3, kimi-k2")
	_, err = loadShape(t.TempDir())
	assert.ErrorContains(t, err, "config.json: no such file")
}

// python/tests/test_models.py has the forms that Transformers writes. These are the forms of checkpoints with code of their own.
func TestConfigsAreReadInEveryForm(t *testing.T) {
	const rest = `"hidden_size": 64, "num_experts_per_tok": 2`
	for name, text := range map[string]string{
		"a section":             `{"d_model": 64, "ffn_config": {"hidden_size": 6144, "moe_num_experts": 16, "moe_top_k": 2}}`,
		"top_k in a section":    `{"dim": 64, "top_k": 50, "moe_args": {"num_experts": 16, "top_k": 2}}`,
		"top_k for sampling":    `{"hidden_size": 64, "top_k": 50, "moe_num_experts": 16, "moe_k": 2}`,
		"other kinds of top-k":  `{"n_embd": 64, "num_routed_experts": 16, "n_activated_experts": 2, "topk_group": 4, "index_topk": 9, "num_expert_group": 8}`,
		"Megatron":              `{"hidden_size": 64, "num_moe_experts": 16, "moe_router_topk": 2, "moe_router_group_topk": 4}`,
		"primary experts":       `{"hidden_size": 64, "moe_num_primary_experts": 16, "moe_num_active_primary_experts": 2}`,
		"experts per token":     `{"hidden_size": 64, "num_experts": 16, "experts_per_token": 2}`,
		"zero and shared":       `{"n_routed_experts": 16, "num_experts": 24, "zero_expert_num": 8, "n_shared_experts": 32, ` + rest + `}`,
		"lists by layer":        `{"hidden_size": 64, "num_experts": [0, 1, 16, null], "moe_topk": [2, 2, 2, 2]}`,
		"a short list by layer": `{"num_hidden_layers": 2, "num_experts": [8, 16], ` + rest + `}`,
		"a list by modality":    `{"num_hidden_layers": 28, "num_experts": [16, 32], ` + rest + `}`,
		"ERNIE in two layers":   `{"num_hidden_layers": 2, "moe_num_experts": [16, 32], ` + rest + `}`,
		"named modalities":      `{"num_experts": {"image": 32, "text": 16}, ` + rest + `}`,
		"objects by layer":      `{"hidden_size": 64, "block_configs": [{"ffn": {"no_op": true}}, {"n_routed_experts": 16, "num_experts_per_tok": 2}]}`,
		"a latent width":        `{"hidden_size": 99, "moe_hidden_size": 64, "moe_intermediate_size": 8, "num_experts": 16, "moe_topk": 2}`,
		"an inner width":        `{"moe_hidden_size": 8, "num_experts": 16, ` + rest + `}`,
		"a MoE for vision":      `{"vision_config": {"hidden_size": 8, "num_experts": 32, "moe_topk": 4}, "num_experts": 16, ` + rest + `}`,
		"a section for vision":  `{"moe_vision": {"n_routed_experts": 32}, "num_experts": 16, ` + rest + `}`,
		"a section's own count": `{"router_config": {"num_experts": 32}, "num_experts": 16, ` + rest + `}`,
		"llm_config":            `{"use_moe": false, "audio_config": {"num_experts": 32, "moe_topk": 4}, "llm_config": {"num_experts": 16, ` + rest + `}}`,
		"an unknown nesting":    `{"audio": {"dim": 8, "num_experts": 32, "moe_topk": 4}, "model": {"backbone": {"num_experts": 16, ` + rest + `}}}`,
		"a talker": `{"talker_config": {"text_config": {"hidden_size": 8, "num_experts": 32, "num_experts_per_tok": 6}},
			"thinker_config": {"text_config": {"num_experts": 16, ` + rest + `}}}`,
	} {
		shape, err := loadShape(file(t, text))
		assert.NoError(t, err, name)
		assert.Equal(t, Shape{64, 16, 2}, shape, name)
	}
}

func TestAChoiceAmongLayersOrPartsIsNoted(t *testing.T) {
	for text, want := range map[string]string{
		`{"hidden_size": 64, "num_experts": 16, "moe_topk": [1, 1, 2, 1]}`:                                 "moe_topk goes from 1 to 2 by layer",
		`{"hidden_size": 99, "vision_config": {"hidden_size": 64, "num_experts": 16, "moe_topk": [2, 2]}}`: "that of vision_config",
	} {
		model, err := LoadModel(file(t, text), Shape{})
		require.NoError(t, err)
		assert.Equal(t, Shape{64, 16, 2}, model.Shape)
		require.Len(t, model.Notes, 1)
		assert.Contains(t, model.Notes[0], want)
	}
}

func TestFlagsFillInWhatAFileLacks(t *testing.T) {
	const moe = `"hidden_size": 64, "num_experts": 16, "moe_topk": 2`
	for _, c := range []struct {
		text, refusal string
		given         Shape
	}{
		{`{"hidden_size": 64, "num_experts": 16, "top_k": 4}`, "top_k of 4 may be for sampling: give --topk", Shape{TopK: 2}},
		{`{"hidden_size": 64, "num_experts": 16, "generation_config": {"topk": 4}}`, "no top-k: give --topk", Shape{TopK: 2}},
		{`{"num_experts": 16, "moe_topk": 2, "vision_config": {"hidden_size": 8}}`, "no hidden size: give --hidden", Shape{Hidden: 64}},
		{`{"hidden_size": 64, "how_many": 16, "moe_topk": 2}`, "no number of experts: give --experts", Shape{Experts: 16}},
		{`{"hidden_size": 64, "model_type": "new_moe"}`, "or top-k: give --experts and --topk", Shape{Experts: 16, TopK: 2}},
		{`{"text_config": {"hidden_size": 64, "num_experts": null}, "talker_config": {` + moe + `}}`, "give --experts and --topk", Shape{Experts: 16, TopK: 2}},
		{`{"hidden_size": 64, "num_experts": 40000, "moe_topk": 2}`, "1 to 32767: correct it, or give --experts", Shape{Experts: 16}},
		{`{"d_model": 64, "ffn_config": {"num_experts": 16, "top_k": 4, "top_p": 1}}`, "no top-k: give --topk", Shape{TopK: 2}},
		{`{"model_type": "jamba", "hidden_size": 64, "num_experts": 1, "moe_topk": 1}`, "dense model", Shape{Experts: 16, TopK: 2}},
		{`{"hidden_size": 64, "top_k": 50}`, "dense model", Shape{Experts: 16, TopK: 2}},
		{`{"use_moe": false, ` + moe + `}`, "dense model, with no experts to dispatch to (use_moe is false)", Shape{Experts: 16, TopK: 2}},
		{`{"hybrid_override_pattern": "M-M*", ` + moe + `}`, "dense model", Shape{Experts: 16, TopK: 2}},
		{`{"layers_block_type": ["mamba", "mlp"], ` + moe + `}`, "dense model", Shape{Experts: 16, TopK: 2}},
	} {
		path := file(t, c.text)
		_, err := loadShape(path)
		assert.ErrorContains(t, err, c.refusal, c.text)
		model, err := LoadModel(path, c.given)
		assert.NoError(t, err, c.text)
		assert.Equal(t, Shape{64, 16, 2}, model.Shape, c.text)
	}
	model, err := LoadModel("mixtral-8x7b", Shape{TopK: 1})
	require.NoError(t, err)
	assert.Equal(t, Shape{4096, 8, 1}, model.Shape)
}
