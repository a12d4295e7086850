package workload

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// size is one of a shape's sizes, as a config.json and the command line spell it.
type size struct {
	name, flag string
	spellings  []spelling
	limit      int
}

var (
	hiddenSize  = size{"hidden size", "--hidden", hiddenSpellings, maxHidden}
	expertsSize = size{"number of experts", "--experts", expertsSpellings, maxExperts}
	topKSize    = size{"top-k", "--topk", topKSpellings, maxTopK}
)

// reading is a size as a file gives it.
type reading struct {
	most, least int // over the layers that have it, or 0
	path        string
}

// readShape finds the MoE in a file, and reads the sizes that are not given.
func readShape(top *part, given Shape) (model Model, err error) {
	parts := top.lineage()
	if whyDense(parts) != "" {
		for _, other := range top.descendants() {
			if within := other.lineage(); whyDense(within[:1]) == "" {
				parts = within
				model.Notes = append(model.Notes, "the model's shape is that of "+strings.TrimSuffix(parts[0].path, "."))
				break
			}
		}
	}
	dense := whyDense(parts)

	model.Shape = given
	var missing []size
	for _, field := range []struct {
		size
		value *int
	}{{hiddenSize, &model.Hidden}, {expertsSize, &model.Experts}, {topKSize, &model.TopK}} {
		if *field.value != 0 {
			continue
		}
		var r reading
		if dense == "" || field.value == &model.Hidden {
			if r, err = field.read(parts); err != nil {
				return Model{}, err
			}
		}
		if family, _ := parts[0].value("model_type").(string); field.value == &model.TopK && r.most == 0 {
			r.most, r.least = fixedTopK[family], fixedTopK[family]
		}
		if *field.value = r.most; r.most == 0 {
			missing = append(missing, field.size)
		} else if r.least < r.most {
			model.Notes = append(model.Notes, fmt.Sprintf("the model's %s goes from %d to %d by layer, and the largest is taken: %s sets another",
				r.path, r.least, r.most, field.flag))
		}
	}
	switch {
	case missing != nil:
		return Model{}, explainMissing(parts, missing, dense)
	case model.TopK > model.Experts && given.TopK == 0:
		return Model{}, fmt.Errorf("its top-k is %d but it has only %d experts: give --topk or --experts", model.TopK, model.Experts)
	}
	return model, nil
}

func explainMissing(parts []*part, missing []size, dense string) error {
	var names, flags []string
	for _, s := range missing {
		names, flags = append(names, s.name), append(flags, s.flag)
	}
	lacks, give := strings.Join(names, " or "), strings.Join(flags, " and ")
	lacksOnlyHidden := give == hiddenSize.flag
	switch {
	case dense != "" && len(missing) == 3 && parts[len(parts)-1].value("model_type") == nil:
		return errors.New("it has no hidden size, experts or model_type: is it a Hugging Face config.json?")
	case dense != "" && !lacksOnlyHidden:
		return fmt.Errorf("it is a dense model, with no experts to dispatch to (%s): use a MoE model, or give %s", dense, give)
	case strings.HasSuffix(give, topKSize.flag) && parts[0].value("top_k") != nil:
		return fmt.Errorf("it gives no %s, since its top_k of %s may be for sampling: give %s", lacks, show(parts[0].value("top_k")), give)
	}
	return fmt.Errorf("it gives no %s: give %s", lacks, give)
}

// whyDense says why the first of parts has no experts, or nothing if it has some or may have.
func whyDense(parts []*part) string {
	experts, errExperts := expertsSize.read(parts)
	topK, errTopK := topKSize.read(parts)
	for _, p := range parts {
		if why := p.whySwitchedOff(); why != "" {
			return why
		}
		if len(expertsSize.settings(p)) > 0 {
			break // a switch further out is another part's
		}
	}
	// One expert is how families that are not always MoE say that a model is dense.
	family, _ := parts[0].value("model_type").(string)
	routesToOne := (topK.most > 0 || errTopK != nil) && (family == "" || moeFamily.MatchString(family))
	switch {
	case errExperts != nil || experts.most > 1 || experts.most == 1 && routesToOne:
		return ""
	case experts.path != "":
		return fmt.Sprintf("%s is %d", experts.path, experts.most)
	case slices.ContainsFunc(parts, (*part).hintsAtExperts):
		return ""
	}
	return "no key gives a number of them"
}

// whySwitchedOff names the setting that leaves a part without MoE layers, whatever sizes it gives for them.
func (p *part) whySwitchedOff() string {
	for _, s := range p.find(switchKey) {
		if s.value == false && !s.ofLayer {
			return s.path + " is false"
		}
	}
	// Nemotron-H lists its layers, in one of two forms.
	if pattern, _ := p.value("hybrid_override_pattern").(string); pattern != "" && !strings.Contains(pattern, "E") {
		return p.path + "hybrid_override_pattern has no E"
	}
	if kinds, _ := p.value("layers_block_type").([]any); slices.Contains(kinds, "mlp") && !slices.Contains(kinds, "moe") {
		return p.path + "layers_block_type has no moe"
	}
	return ""
}

// hintsAtExperts reports whether a part is of a MoE family, for when its number of experts is null or has an unknown key.
func (p *part) hintsAtExperts() bool {
	family, _ := p.value("model_type").(string)
	return moeFamily.MatchString(family) || len(expertsSize.settings(p)) > 0 ||
		slices.ContainsFunc(p.settings, func(s setting) bool {
			n, _ := number(s.value)
			return n > 1 && expertWord.MatchString(s.key)
		})
}

// settings returns a part's settings of the size, by spelling.
func (z size) settings(p *part) (groups [][]setting) {
	for _, spelling := range z.spellings {
		found := slices.DeleteFunc(p.find(spelling.key), func(s setting) bool { return spelling.holds != nil && !spelling.holds(p, s) })
		if slices.ContainsFunc(found, isOwnSize) { // It wins over a section's, but a layer may have another.
			found = slices.DeleteFunc(found, func(s setting) bool { return s.inSection && !s.ofLayer })
		}
		if len(found) > 0 {
			groups = append(groups, found)
		}
	}
	return groups
}

// isOwnSize reports whether a setting is one of a part's own keys, with a number that is not the 0 or 1 of a dense default.
func isOwnSize(s setting) bool {
	n, _ := number(s.value)
	return n > 1 && !s.inSection && !s.ofLayer
}

// read returns the size in the first part and spelling that give one above zero. Failing that, the reading
// has the path of a zero, if there is one.
func (z size) read(parts []*part) (reading, error) {
	var r reading
	for _, p := range parts {
		for _, group := range z.settings(p) {
			for _, s := range group {
				for _, value := range p.byLayer(s) {
					n, ok := integer(value, 0, z.limit)
					if !ok {
						return r, fmt.Errorf("%s is %s but must be a whole number from 1 to %d: correct it, or give %s", s.path, show(value), z.limit, z.flag)
					}
					if n > r.most || r.path == "" {
						r.most, r.path = n, s.path
					}
					if n > 0 {
						r.least = min(cmp.Or(r.least, n), n)
					}
				}
			}
			if r.most > 0 {
				return r, nil
			}
		}
	}
	return r, nil
}

// mostModalities is the length of the longest list that may have an entry for each modality: text, images and audio.
const mostModalities = 3

// byLayer returns a setting's value, or its list's values for the layers, without nulls. Of a list by modality
// it returns the first, which is the text's.
func (p *part) byLayer(s setting) []any {
	values, isList := s.value.([]any)
	if !isList {
		values = []any{s.value}
	}
	asManyAsLayers := slices.ContainsFunc(p.find(layerCountKey), func(count setting) bool {
		_, equal := integer(count.value, len(values), len(values))
		return equal
	})
	// ERNIE's list is by modality, however few layers there are.
	if len(values) > 1 && len(values) <= mostModalities && (!asManyAsLayers || s.key == "moe_num_experts") {
		if first, _ := number(values[0]); first > 1 {
			return values[:1]
		}
	}
	return slices.DeleteFunc(slices.Clone(values), func(value any) bool { return value == nil })
}
