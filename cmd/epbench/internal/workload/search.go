package workload

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"gonum.org/v1/gonum/floats"
)

// place is where a search has got to within one of a file's values.
type place struct {
	keys  string // that lead here, with slashes, less those that number layers
	layer int
	line  int

	layerList  []int  // the nearest list of layers' numbers
	unnumbered string // the nearest name of a layer that gives no number
	// SGLang numbers replicas apart in some records, and gives the expert of each: [layers, replicas].
	logical any
	usage   map[string]any // the nearest object that counts a response's tokens
}

var countsKeys = regexp.MustCompile(`(?i)count|load|usage|freq|hotness|histogram|distribution|tokens_per_expert|^weight$`)

// addValue searches one of a file's values for routed experts and for counts.
func (r *recording) addValue(value any, line int) error {
	if list, ok := value.([]any); !isArray(value) && (!ok || slices.ContainsFunc(list, isObject)) {
		return r.search(value, place{layer: NoLayer, line: line})
	}
	if r.bareLists++; r.bareLists > 1 {
		return errors.New(`lists that follow one another could be layers' counts or tokens' ids: put counts in one list of lists, or write {"topk_ids": [...]} on each line`)
	}
	a, err := toArray(value)
	if err != nil {
		return err
	}
	switch {
	case len(a.shape) >= 3:
		return r.addUnnamed(a, line)
	case len(a.shape) == 2 && couldBeIDs(a) && !couldBeCounts(a):
		r.notes = append(r.notes, fmt.Sprintf("the routing's array of the shape %v is taken as counts, [layers, experts]: "+
			"if it is tokens' ids, save it under the name %q", a.shape, idsKey))
	}
	return r.set("").addArray(a, place{layer: NoLayer})
}

// couldBeCounts reports whether, in each step of [..., layers, experts], the layers that count any slots count as many.
func couldBeCounts(a array) bool {
	for step := range slices.Chunk(a.values, max(a.shape[len(a.shape)-2]*a.width(), 1)) {
		total := 0.0
		for layer := range slices.Chunk(step, a.width()) {
			slots := floats.Sum(layer)
			if total = cmp.Or(total, slots); slots != 0 && slots != total {
				return false
			}
		}
	}
	return true
}

// addUnnamed takes an array that could be ids, [tokens, layers, top-k], or counts, [steps, layers, experts].
func (r *recording) addUnnamed(a array, line int) error {
	switch ids := couldBeIDs(a); {
	case ids && couldBeCounts(a):
		return fmt.Errorf(`an array of the shape %v could be ids or counts: save it under the name %q or %q`, a.shape, routedKey, logicalKey)
	case ids:
		r.notes = append(r.notes, fmt.Sprintf("the routing's array of the shape %v is taken as ids, [tokens, layers, top-k]", a.shape))
		return r.addRouted(a, place{layer: NoLayer, line: line})
	}
	r.notes = append(r.notes, fmt.Sprintf("the routing's array of the shape %v is taken as counts, [steps, layers, experts]", a.shape))
	return r.set("").addArray(a, place{layer: NoLayer})
}

func isObject(value any) bool {
	_, ok := value.(map[string]any)
	return ok
}

func (r *recording) search(value any, at place) error {
	switch value := value.(type) {
	case map[string]any:
		return r.searchObject(value, at)
	case []any:
		for i, item := range value {
			if path.Base(at.keys) == "layers" {
				at.layer = i
			}
			if err := r.search(item, at); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *recording) searchObject(object map[string]any, at place) error {
	if err := r.noteShape(object); err != nil {
		return err
	}
	at = at.within(object)
	if r.addCountRecord(object, at) {
		return nil
	}
	for _, key := range []string{promptRoutedKey, routedKey} {
		if value, present := object[key]; present {
			if err := r.addRoutedField(value, at); err != nil {
				return fmt.Errorf("%s: %w", path.Join(at.keys, key), err)
			}
		}
	}
	for _, key := range sortedKeys(object) {
		inner, value := at, object[key]
		layer, labelled := layerLabel(key)
		if labelled {
			inner.layer = layer
		} else {
			inner.keys = path.Join(at.keys, key)
		}
		list, _ := value.([]any)
		switch {
		case key == promptRoutedKey || key == routedKey:
		case labelled && at.layer != NoLayer && isArray(value):
			r.set(at.keys).fail(fmt.Errorf("%s is a number within a number, so which is the layer cannot be told: give counts by layer alone", key), at)
		case isArray(value) && (labelled || r.holdsCounts(inner) || key == "layers" && len(list) > 0 && isArray(list[0])):
			r.set(inner.keys).addValue(value, inner)
		default:
			if err := r.search(value, inner); err != nil {
				return err
			}
		}
	}
	return nil
}

// within returns the place with what an object says of all that it holds.
func (at place) within(object map[string]any) place {
	layer, unnumbered := layerOf(object, at.layer)
	at.layer, at.unnumbered = layer, cmp.Or(unnumbered, at.unnumbered)
	if numbers := layerListOf(object); numbers != nil {
		at.layerList = numbers
	}
	for key, value := range object {
		if strings.HasSuffix(key, "physical_to_logical_map") {
			at.logical = value
		}
	}
	if usage, ok := object["usage"].(map[string]any); ok {
		at.usage = usage
	} else if object["prompt_tokens"] != nil {
		at.usage = object
	}
	return at
}

func (r *recording) holdsCounts(at place) bool {
	return at.keys == r.part || countsKeys.MatchString(path.Base(at.keys))
}

// addCountRecord takes an object that is one expert's count, or a count for each of some experts, and reports whether it is.
func (r *recording) addCountRecord(object map[string]any, at place) bool {
	has := func(key string) bool { _, present := object[key]; return present }
	expertKey, countKey := slices.IndexFunc(expertColumns, has), slices.IndexFunc(countColumns, has)
	if expertKey >= 0 && countKey >= 0 && !isArray(object[countColumns[countKey]]) {
		object = map[string]any{fmt.Sprint(object[expertColumns[expertKey]]): object[countColumns[countKey]]}
	} else if at.keys != "" && at.layer == NoLayer && !r.holdsCounts(at) || !countsByExpert(object) {
		return false
	}
	set := r.set(at.keys)
	set.keepLayersApart(at)
	for _, key := range sortedKeys(object) {
		expert, labelled := numberIn(expertLabels, wholeNumber(key))
		count, isNumber := number(object[key])
		if !labelled || !isNumber {
			set.fail(fmt.Errorf("expert %s%s has count %s, but both must be numbers", key, InLayer(at.layer), show(object[key])), at)
			break
		}
		set.fail(set.add(at.layer, expert, count), at)
	}
	return true
}

// countsByExpert reports whether an object has experts for keys, and some number for a value.
func countsByExpert(object map[string]any) (some bool) {
	for key, value := range object {
		if !expertLabels.MatchString(key) {
			return false
		}
		some = some || looksLikeNumber(value)
	}
	return some
}
