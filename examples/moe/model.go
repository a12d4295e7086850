package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/epmesh/epmesh/examples/safetensors"
)

// config is what the MoE block needs of config.json.
type config struct {
	Type         string `json:"model_type"`
	Activation   string `json:"hidden_act"`
	Hidden       int    `json:"hidden_size"`
	Inner        int    `json:"moe_intermediate_size"`
	Experts      int    `json:"num_experts"`
	LocalExperts int    `json:"num_local_experts"` // Transformers 5's name for Experts
	TopK         int    `json:"num_experts_per_tok"`
	Normalize    bool   `json:"norm_topk_prob"`
	SparseStep   int    `json:"decoder_sparse_step"`
	DenseLayers  []int  `json:"mlp_only_layers"`
}

func readConfig(path string) (c config, err error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return c, fmt.Errorf("%w: give the directory of a Hugging Face checkpoint", err)
	}
	if err := json.Unmarshal(text, &c); err != nil {
		return c, fmt.Errorf("config.json: %w", err)
	}
	c.Experts = cmp.Or(c.Experts, c.LocalExperts)
	switch {
	case c.Type != "qwen3_moe":
		err = fmt.Errorf("model_type is %q but must be \"qwen3_moe\"", c.Type)
	case cmp.Or(c.Activation, "silu") != "silu":
		err = fmt.Errorf("hidden_act is %q but must be \"silu\"", c.Activation)
	case c.SparseStep > 1 || slices.Contains(c.DenseLayers, 0):
		err = errors.New("layer 0 has no MoE block: decoder_sparse_step or mlp_only_layers makes it dense")
	case min(c.Hidden, c.Inner, c.Experts) < 1:
		err = fmt.Errorf("hidden_size is %d, moe_intermediate_size is %d and num_experts is %d, but each must be at least 1", c.Hidden, c.Inner, c.Experts)
	case c.TopK < 1 || c.TopK > c.Experts:
		err = fmt.Errorf("num_experts_per_tok is %d, outside 1..%d", c.TopK, c.Experts)
	}
	return c, err
}

// matrix is [outputs, inputs] values of a stored tensor, from the one numbered first.
type matrix struct {
	stored
	first, outputs, inputs int
}

// model says where layer 0's MoE block is in a checkpoint. Opening one reads no weights.
type model struct {
	config
	file    *safetensors.File
	router  matrix
	experts [][3]matrix // gate, up and down
}

func openModel(dir string) (m *model, err error) {
	m = &model{}
	if m.config, err = readConfig(filepath.Join(dir, "config.json")); err != nil {
		return nil, err
	}
	if m.file, err = safetensors.OpenCheckpoint(dir); err != nil {
		return nil, err
	}
	if err := m.locate(); err != nil {
		m.file.Close()
		return nil, err
	}
	return m, nil
}

func (m *model) locate() (err error) {
	prefix := "model.layers.0.mlp."
	if _, headless := m.file.Lookup("layers.0.mlp.gate.weight"); headless {
		prefix = "layers.0.mlp."
	}
	// shaped keeps the first error.
	shaped := func(name string, shape ...int) (s stored) {
		if err != nil {
			return s
		}
		if s, err = find(m.file, prefix+name); err == nil && !slices.Equal(s.Shape, shape) {
			err = fmt.Errorf("%s has the shape %v but config.json makes it %v", s.Name, s.Shape, shape)
		}
		return s
	}
	hidden, inner := m.Hidden, m.Inner
	m.router = matrix{shaped("gate.weight", m.Experts, hidden), 0, m.Experts, hidden}

	_, fused := m.file.Lookup(prefix + "experts.gate_up_proj")
	for e := 0; e < m.Experts && err == nil; e++ {
		if fused {
			both, down := shaped("experts.gate_up_proj", m.Experts, 2*inner, hidden), shaped("experts.down_proj", m.Experts, hidden, inner)
			size := inner * hidden
			m.experts = append(m.experts, [3]matrix{
				{both, 2 * e * size, inner, hidden}, {both, (2*e + 1) * size, inner, hidden}, {down, e * size, hidden, inner},
			})
			continue
		}
		own := func(name string, outputs, inputs int) matrix {
			return matrix{shaped(fmt.Sprintf("experts.%d.%s_proj.weight", e, name), outputs, inputs), 0, outputs, inputs}
		}
		m.experts = append(m.experts, [3]matrix{own("gate", inner, hidden), own("up", inner, hidden), own("down", hidden, inner)})
	}
	return err
}

// load reads the router and the experts with the given ids, and nothing else.
func (m *model) load(ids []int) (r router, experts []expert, err error) {
	// read keeps the first error.
	read := func(from matrix) linear {
		var weights []float32
		if err == nil {
			weights, err = from.read(from.first, from.outputs*from.inputs)
		}
		return newLinear(weights, from.outputs, from.inputs)
	}
	r = router{gate: read(m.router), topK: m.TopK, normalize: m.Normalize}
	for _, id := range ids {
		experts = append(experts, expert{gate: read(m.experts[id][0]), up: read(m.experts[id][1]), down: read(m.experts[id][2])})
	}
	return r, experts, err
}
