package workload

import (
	"fmt"
	"math"
	"slices"
)

const idsKey, weightsKey = "topk_ids", "topk_weights"

// otherIDsKey is the name that DeepEP and replay files give the ids.
const otherIDsKey = "topk_idx"

// trace is recorded routing, token after token.
type trace struct {
	topK    int
	ids     []int32
	weights []float32 // NaN where the file gives none, or nil if its format has none

	highest     int32 // the highest id
	highestLine int   // 0 in a file without lines
}

func (t *trace) tokens() int { return len(t.ids) / max(t.topK, 1) }

// addTextRows adds the values that are rows. Only if there are none does it take the rows within values, since a
// trace's header or summary may mention ids too.
func (r *recording) addTextRows(text []byte) error {
	err := decodeEach(text, func(value any, line int) error {
		object, _ := value.(map[string]any)
		r.skipsRows = idsIn(object) == nil
		return r.addRows(value, NoLayer, line)
	})
	if r.skipsRows = false; err != nil || len(r.rows.ids) > 0 {
		return err
	}
	return decodeEach(text, func(value any, line int) error { return r.addRows(value, NoLayer, line) })
}

// addRows adds every object within value that has topk_ids, and notes what any object says of the shape.
func (r *recording) addRows(value any, layer, line int) error {
	switch value := value.(type) {
	case []any:
		for _, item := range value {
			if err := r.addRows(item, layer, line); err != nil {
				return err
			}
		}
	case map[string]any:
		if err := r.noteShape(value); err != nil {
			return err
		}
		layer, _ = layerOf(value, layer) // rows need not name a layer
		if ids := idsIn(value); ids != nil && !r.skipsRows {
			return r.addRow(ids, value[weightsKey], layer, line)
		}
		for _, key := range sortedKeys(value) {
			inner, labelled := layerLabel(key)
			if !labelled {
				inner = layer
			}
			if err := r.addRowsAt(key, value[key], inner, line); err != nil {
				return err
			}
		}
	}
	return nil
}

// addRowsAt is addRows for a key's value. In a list of layers, an item's position is its layer unless it names one.
func (r *recording) addRowsAt(key string, value any, layer, line int) error {
	list, isList := value.([]any)
	if key != "layers" || !isList {
		return r.addRows(value, layer, line)
	}
	for i, item := range list {
		if err := r.addRows(item, i, line); err != nil {
			return err
		}
	}
	return nil
}

// idsIn returns the ids of an object that is a row, or nil.
func idsIn(object map[string]any) any {
	if object[idsKey] == nil && isArray(object[otherIDsKey]) {
		return object[otherIDsKey]
	}
	return object[idsKey]
}

func (r *recording) addRow(ids, weights any, layer, line int) error {
	if t, ok := ids.(tensor); ok {
		a, err := t.read()
		if ids = (tensor{func() (array, error) { return a, err }}); len(a.shape) > 2 && len(a.values) > 0 && len(r.rows.ids) == 0 {
			r.notes = append(r.notes, fmt.Sprintf("the routing's ids of the shape %v are taken as %d tokens of one layer: "+
				"if they are [tokens, layers, top-k], save them under the name %q", a.shape, len(a.values)/a.width(), routedKey))
		}
	}
	err := r.rows.addRow(ids, weights, line)
	for len(r.rowLayers) < r.rows.tokens() {
		r.rowLayers = append(r.rowLayers, layer)
	}
	return err
}

// splitRows sorts the rows into layers, if each of them names one.
func (r *recording) splitRows() {
	if slices.Contains(r.rowLayers, NoLayer) {
		r.traces[NoLayer] = &r.rows
		return
	}
	k := r.rows.topK
	for token, layer := range r.rowLayers {
		t := r.traceOf(layer, k)
		t.ids, t.weights = append(t.ids, r.rows.ids[token*k:][:k]...), append(t.weights, r.rows.weights[token*k:][:k]...)
		t.highest, t.highestLine = r.rows.highest, r.rows.highestLine
	}
}

// tokenLists returns the tokens of a row's value, which is one token's list or a list of them.
func tokenLists(key string, value any) ([][]any, error) {
	value, err := nested(value)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", key, err)
	}
	outer, ok := value.([]any)
	if !ok {
		return nil, fmt.Errorf("%s is %s but must be a list", key, show(value))
	}
	var tokens [][]any
	for i, item := range outer {
		inner, isList := item.([]any)
		if !isList && i == 0 {
			return [][]any{outer}, nil
		}
		if !isList {
			return nil, fmt.Errorf("%s has %s among the lists of its tokens", key, show(item))
		}
		tokens = append(tokens, inner)
	}
	return tokens, nil
}

func (t *trace) addRow(idsValue, weightsValue any, line int) error {
	ids, err := tokenLists(idsKey, idsValue)
	if err != nil {
		return err
	}
	weights := make([][]any, len(ids))
	if weightsValue != nil {
		if weights, err = tokenLists(weightsKey, weightsValue); err != nil {
			return err
		}
		if len(weights) != len(ids) {
			return fmt.Errorf("%s has %d tokens but %s has %d", weightsKey, len(weights), idsKey, len(ids))
		}
	}
	for token := range ids {
		if err := t.addToken(ids[token], weights[token], line); err != nil {
			if len(ids) > 1 {
				return fmt.Errorf("token %d: %w", token, err)
			}
			return err
		}
	}
	return nil
}

func (t *trace) addToken(ids, weights []any, line int) error {
	switch {
	case len(ids) < 1 || len(ids) > maxTopK:
		return fmt.Errorf("there are %d ids but top-k must be 1 to %d", len(ids), maxTopK)
	case t.topK != 0 && len(ids) != t.topK:
		return fmt.Errorf("there are %d ids but earlier tokens have %d (use -1 for an empty slot)", len(ids), t.topK)
	case weights != nil && len(weights) != len(ids):
		return fmt.Errorf("there are %d weights for %d ids", len(weights), len(ids))
	}
	t.topK = len(ids)
	for slot, item := range ids {
		id, ok := integer(item, -1, maxExperts-1)
		if !ok {
			return fmt.Errorf("slot %d: expert %s is not a whole number in 0..%d (use -1 for none)", slot, show(item), maxExperts-1)
		}
		weight := math.NaN()
		if weights != nil && id >= 0 {
			if weight, ok = number(weights[slot]); !ok || math.Abs(weight) > math.MaxFloat32 {
				return fmt.Errorf("slot %d: weight %s is not a finite float32", slot, show(weights[slot]))
			}
		}
		if int32(id) > t.highest {
			t.highest, t.highestLine = int32(id), line
		}
		t.ids, t.weights = append(t.ids, int32(id)), append(t.weights, float32(weight))
	}
	return nil
}

// checkIDs refuses an id that is not below experts, and ends its message with remedy.
func (t *trace) checkIDs(experts int, remedy string) error {
	if int(t.highest) < experts {
		return nil
	}
	err := fmt.Errorf("expert %d is outside 0..%d: %s", t.highest, experts-1, remedy)
	if t.highestLine > 0 {
		return fmt.Errorf("line %d: %w", t.highestLine, err)
	}
	return err
}

// commonest returns the row that most tokens have, and their number. That is exact only if they are over half.
func (t *trace) commonest() (row []int32, tokens int) {
	lead := 0 // Boyer and Moore's majority vote
	for other := range slices.Chunk(t.ids, t.topK) {
		switch {
		case lead == 0:
			row, lead = other, 1
		case slices.Equal(row, other):
			lead++
		default:
			lead--
		}
	}
	for other := range slices.Chunk(t.ids, t.topK) {
		if slices.Equal(row, other) {
			tokens++
		}
	}
	return row, tokens
}

// counts returns the rows that each expert receives. A token that names one twice is delivered once.
func (t *trace) counts(experts int) []float64 {
	counts := make([]float64, experts)
	for row := range slices.Chunk(t.ids, t.topK) {
		for slot, id := range row {
			if id >= 0 && !slices.Contains(row[:slot], id) {
				counts[id]++
			}
		}
	}
	return counts
}

// play fills ids, and overwrites those weights that the trace has.
func (t *trace) play(ids []int32, weights []float32, key Key) {
	start := key.random(forIDs).IntN(t.tokens()) * t.topK
	for i := range ids {
		from := (start + i) % len(t.ids)
		ids[i] = t.ids[from]
		if t.weights != nil && !math.IsNaN(float64(t.weights[from])) {
			weights[i] = t.weights[from]
		}
	}
}
