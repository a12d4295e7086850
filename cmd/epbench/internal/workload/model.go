package workload

import (
	"cmp"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// Shape is the size of a MoE layer. Where a shape is partly given, zero means not given.
type Shape struct {
	Hidden  int // the width of the rows that travel
	Experts int
	TopK    int
}

// modelTable has a heading, and then each model's name, shape and config.json keys.
//
//go:embed models.tsv
var modelTable string

// The keys of config.json, in order of preference.
var (
	hiddenKeys  = []string{"routed_expert_hidden_size", "moe_latent_size", "hidden_size"}
	expertsKeys = []string{"n_routed_experts", "num_local_experts", "num_experts"}
	topKKeys    = []string{"num_experts_per_tok", "num_experts_per_token", "top_k_experts"}
)

func modelRows() [][]string {
	var rows [][]string
	for line := range strings.Lines(modelTable) {
		rows = append(rows, strings.Fields(line))
	}
	return rows[1:]
}

// ModelNames lists the models that LoadModel knows by name.
func ModelNames() []string {
	var names []string
	for _, row := range modelRows() {
		names = append(names, row[0])
	}
	return names
}

// LoadModel returns the shape of a model, given one of ModelNames, a Hugging Face config.json
// or a directory that holds one. A name wins over a path, so write ./NAME for the path.
func LoadModel(model string) (Shape, error) {
	for _, row := range modelRows() {
		if strings.EqualFold(row[0], model) {
			hidden, errHidden := strconv.Atoi(row[1])
			experts, errExperts := strconv.Atoi(row[2])
			topK, errTopK := strconv.Atoi(row[3])
			return Shape{hidden, experts, topK}, errors.Join(errHidden, errExperts, errTopK)
		}
	}
	info, err := os.Stat(model)
	if errors.Is(err, fs.ErrNotExist) {
		return Shape{}, fmt.Errorf("model %q is neither a file nor one of %s", model, strings.Join(ModelNames(), ", "))
	}
	if err == nil && info.IsDir() {
		model = filepath.Join(model, "config.json")
	}
	shape, err := readConfig(model)
	if err != nil {
		return Shape{}, fmt.Errorf("model %s: %w", model, err)
	}
	return shape, nil
}

func readConfig(path string) (Shape, error) {
	text, err := readJSONText(path)
	if err != nil {
		return Shape{}, err
	}
	value, err := decode(text, 1)
	if err != nil {
		return Shape{}, err
	}
	top, ok := value.(map[string]any)
	if !ok {
		return Shape{}, fmt.Errorf("the file holds %s, but a config.json holds an object", show(value))
	}
	// In a multimodal model, the outer hidden_size may be that of another part.
	inner, _ := top["text_config"].(map[string]any)
	config := config{inner, top}

	hidden, errHidden := config.size(hiddenKeys, maxHidden)
	experts, errExperts := config.size(expertsKeys, maxExperts)
	topK, errTopK := config.size(topKKeys, maxTopK)
	switch err := cmp.Or(errHidden, errExperts, errTopK); {
	case err != nil:
		return Shape{}, err
	case hidden == 0:
		return Shape{}, fmt.Errorf("it has none of %s: is it a Hugging Face config.json?", strings.Join(hiddenKeys, ", "))
	case experts == 0 || experts == 1 && topK == 0:
		return Shape{}, fmt.Errorf("it is a dense model, with no experts to dispatch to (looked for %s): use a MoE model",
			strings.Join(expertsKeys, ", "))
	case topK == 0:
		return Shape{}, fmt.Errorf("it has %d experts but none of %s", experts, strings.Join(topKKeys, ", "))
	case topK > experts:
		return Shape{}, fmt.Errorf("its top-k is %d but it has only %d experts", topK, experts)
	}
	return Shape{hidden, experts, topK}, nil
}

// config is the objects of a config.json in which to look for a key, in order.
type config []map[string]any

// size returns the first of keys that is neither absent, null nor zero, or else zero.
func (c config) size(keys []string, limit int) (int, error) {
	for _, object := range c {
		for _, key := range keys {
			if object[key] == nil {
				continue
			}
			n, ok := integer(object[key], 0, limit)
			if !ok {
				return 0, fmt.Errorf("%s is %s but must be a whole number from 1 to %d", key, show(object[key]), limit)
			}
			if n > 0 {
				return n, nil
			}
		}
	}
	return 0, nil
}
