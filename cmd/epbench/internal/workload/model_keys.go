package workload

import (
	"regexp"
	"slices"
	"strings"
)

// spelling is one family of keys that give a size.
type spelling struct {
	key *regexp.Regexp
	// holds says whether a setting with such a key has that meaning. Nil is always.
	holds func(*part, setting) bool
}

func spelled(pattern string, holds func(*part, setting) bool) spelling {
	return spelling{regexp.MustCompile(`^(` + pattern + `)$`), holds}
}

// The spellings of each size, in order of preference. Shared, zero and identity experts have keys of their own, which
// match none of these.
var (
	hiddenSpellings = []spelling{
		spelled(`routed_expert_hidden_size|(moe|experts?)_latent_(size|dim)|latent_moe_(size|dim)`, nil),
		spelled(`moe_hidden_size`, hasInnerWidth),
		spelled(`hidden_size`, outsideSections),
		spelled(`d_model|n_embd|model_dim|dim`, outsideSections),
		spelled(`hidden_dim|embed_dim|emb_size|embedding_length`, outsideSections),
	}
	expertsSpellings = []spelling{
		spelled(`(moe_)?(n|num)_(moe_)?(routed|routing|primary)_experts?`, nil),
		spelled(`num_local_experts`, nil),
		spelled(`(moe_)?(n|num|number_of)_(moe_|total_|local_)?experts?(_per_layer)?`, nil),
		spelled(`(moe_)?(routed_|total_)?(experts?_(num|count)|experts)`, isNumeric),
	}
	topKSpellings = []spelling{
		spelled(`num_experts_per_tok`, nil),
		spelled(`(moe_)?(n_|num_)?(routed_|active_|activated_)?experts?_per_tok(en)?s?`, nil),
		spelled(`(n_|num_)?top_?k_experts?|k_experts?|moe_k|(moe_)?(moe|router|routing|gate|gating|experts?)_top_?k`, nil),
		spelled(`(moe_)?(n|num)_(active|activated|selected|chosen)_(routed_|primary_)?experts?|num_selects`, nil),
		spelled(`(n_|num_)?experts?_(used|active)(_count)?`, nil),
		spelled(`topk`, isNumeric),
		spelled(`top_k|k`, isForRouting),
	}
)

// fixedTopK has the families whose router's code sets top-k, by model_type.
var fixedTopK = map[string]int{"switch_transformers": 1, "nllb-moe": 2}

var (
	innerWidthKey = regexp.MustCompile(`^(moe|experts?)_(intermediate|ffn|ffn_hidden|inter)_(size|dim)$`)
	switchKey     = regexp.MustCompile(`^((is|use|enable)_moe(_block)?|moe(_enabled?)?)$`)
	moeFamily     = regexp.MustCompile(`(?i)moe(_text)?$`) // and not the vision tower of one
	layerCountKey = regexp.MustCompile(`^(num_hidden_layers|num_layers|n_layers?)$`)
	expertWord    = regexp.MustCompile(`(^|_)(moe|experts?)(_|$)`)
)

// hasInnerWidth tells a latent width from the experts' inner width, which some families give under the same key.
func hasInnerWidth(p *part, _ setting) bool { return len(p.find(innerWidthKey)) > 0 }

// outsideSections leaves out the widths in a section on the experts, which may be their inner ones.
func outsideSections(_ *part, s setting) bool { return !s.inSection }

// isForRouting tells a router's top_k from the number of tokens that generation samples from. Older versions of
// Transformers wrote the latter, with top_p, into every nested config.
func isForRouting(p *part, s setting) bool {
	topP := strings.TrimSuffix(s.path, s.key) + "top_p"
	return s.inSection && !slices.ContainsFunc(p.settings, func(other setting) bool { return other.path == topP })
}

// isNumeric is for keys that may also hold something else, such as names.
func isNumeric(_ *part, s setting) bool {
	value := s.value
	if items, ok := value.([]any); ok && len(items) > 0 {
		value = items[0]
	}
	_, ok := number(value)
	return ok
}
