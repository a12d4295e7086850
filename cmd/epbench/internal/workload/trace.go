package workload

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math"
)

const idsKey, weightsKey = "topk_ids", "topk_weights"

// trace is recorded routing, token after token.
type trace struct {
	topK    int
	ids     []int32
	weights []float32 // NaN where the file gives none

	highest     int32 // the highest id
	highestLine int
}

func parseTrace(text []byte) (*trace, error) {
	t := &trace{highest: -1}
	if text := bytes.TrimSpace(text); text[0] == '[' && json.Valid(text) {
		return nil, errors.New("the trace is one JSON array: put each row on a line of its own, as jq -c '.[]' does")
	}
	line := 0
	for row := range bytes.Lines(text) {
		line++
		if row = bytes.TrimSpace(row); len(row) == 0 {
			continue
		}
		value, err := decode(row, line)
		if err != nil {
			return nil, fmt.Errorf("%w (a trace has one JSON object on each line)", err)
		}
		object, _ := value.(map[string]any)
		if object[idsKey] == nil {
			continue
		}
		if err := t.addRow(object[idsKey], object[weightsKey], line); err != nil {
			return nil, fmt.Errorf("line %d: %w", line, err)
		}
	}
	if len(t.ids) == 0 {
		return nil, errors.New("no line is an object with tokens in " + idsKey +
			": give a trace of such lines, or one flat array with a count for each expert")
	}
	return t, nil
}

// tokenLists returns the tokens of a row's value, which is one token's list or a list of them.
func tokenLists(key string, value any) ([][]any, error) {
	outer, ok := value.([]any)
	if !ok {
		return nil, fmt.Errorf("%s is %s but must be a list", key, show(value))
	}
	var tokens [][]any
	for i, item := range outer {
		inner, nested := item.([]any)
		if !nested && i == 0 {
			return [][]any{outer}, nil
		}
		if !nested {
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

func (t *trace) check(experts, topK int) error {
	if topK != t.topK {
		return fmt.Errorf("its top-k is %d but %d was asked for: leave top-k out, or use another trace", t.topK, topK)
	}
	if int(t.highest) >= experts {
		return fmt.Errorf("line %d: expert %d is outside 0..%d: ask for at least %d experts",
			t.highestLine, t.highest, experts-1, t.highest+1)
	}
	return nil
}

// play fills ids, and overwrites those weights that the trace has.
func (t *trace) play(ids []int32, weights []float32, key Key) {
	start := key.random(forIDs).IntN(len(t.ids)/t.topK) * t.topK
	for i := range ids {
		from := (start + i) % len(t.ids)
		ids[i] = t.ids[from]
		if weight := t.weights[from]; !math.IsNaN(float64(weight)) {
			weights[i] = weight
		}
	}
}
