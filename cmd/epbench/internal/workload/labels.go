package workload

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// NoLayer is the number of the one layer of a routing that does not tell layers apart.
const NoLayer = -1

const maxLayers = 4096

var (
	// layerKeys are the fields and columns that name one layer.
	layerKeys = []string{
		"layer", "layer_id", "layer_idx", "layer_index", "layer_num", "layer_number", "layer_name",
		"moe_layer", "moe_layer_id", "moe_layer_idx", "moe_layer_index",
	}
	// layerListKeys are the fields that number the layers of an array beside them.
	layerListKeys = []string{"layers", "layer_ids", "layer_indices", "moe_layers", "moe_layer_ids", "moe_layer_indices"}

	// A label is a number, TensorRT-LLM's iteration and layer, or a module's name such as model.layers.3.mlp.
	layerLabels = regexp.MustCompile(`(?i)^(?:\d+_|(?:.*[._])?(?:layers?[._ -]?|(?:blocks?|blk|h)\.))?(\d+)` +
		`(?:\.(?:mlp|moe|ffn|mixer|block_sparse_moe|feed_forward|experts|gate|router))*$`)
	expertLabels = regexp.MustCompile(`(?i)^(?:e|expert[._ -]?)?(-?\d+)$`)
)

// layerOf returns the layer that an object names, or else outer. A name that gives no number is returned, quoted.
func layerOf(object map[string]any, outer int) (layer int, unnumbered string) {
	for _, key := range layerKeys {
		if layer, ok := integer(object[key], 0, maxLayers-1); ok {
			return layer, ""
		}
		if text, ok := object[key].(string); ok {
			if layer, ok := layerLabel(text); ok {
				return layer, ""
			}
		}
		if _, isText := object[key].(string); isText || looksLikeNumber(object[key]) {
			unnumbered = show(object[key])
		}
	}
	return outer, unnumbered
}

// layerListOf returns the rising numbers that an object lists as its layers, or nil.
func layerListOf(object map[string]any) []int {
	for _, key := range layerListKeys {
		if !isArray(object[key]) {
			continue
		}
		a, err := toArray(object[key])
		rising, numbers := err == nil && len(a.shape) == 1, make([]int, len(a.values))
		for i, value := range a.values {
			numbers[i] = int(value)
			rising = rising && float64(numbers[i]) == value && value >= 0 && value < maxLayers && (i == 0 || value > a.values[i-1])
		}
		if rising {
			return numbers
		}
	}
	return nil
}

// numberLayers returns the numbers of an array's layers: those that are listed, if they are as many, or else from 0 up.
func numberLayers(layers int, listed []int) []int {
	if len(listed) == layers {
		return listed
	}
	numbers := make([]int, layers)
	for i := range numbers {
		numbers[i] = i
	}
	return numbers
}

func layerLabel(text string) (layer int, ok bool) {
	layer, ok = numberIn(layerLabels, text)
	return layer, ok && layer < maxLayers
}

func numberIn(label *regexp.Regexp, text string) (int, bool) {
	match := label.FindStringSubmatch(text)
	if match == nil {
		return 0, false
	}
	n, err := strconv.Atoi(match[1])
	return n, err == nil
}

// InLayer returns " in layer 3", or nothing for NoLayer.
func InLayer(layer int) string {
	if layer == NoLayer {
		return ""
	}
	return fmt.Sprintf(" in layer %d", layer)
}

// DescribeLayers names layers, with ranges for those that follow one another: "layers 0, 3 to 60".
func DescribeLayers(layers []int) string {
	var parts []string
	for i := 0; i < len(layers); i++ {
		end := i
		for end+1 < len(layers) && layers[end+1] == layers[end]+1 {
			end++
		}
		if parts = append(parts, strconv.Itoa(layers[i])); end > i+1 {
			parts[len(parts)-1], i = fmt.Sprintf("%d to %d", layers[i], layers[end]), end
		}
	}
	if len(layers) == 1 {
		return "layer " + parts[0]
	}
	return "layers " + strings.Join(parts, ", ")
}
