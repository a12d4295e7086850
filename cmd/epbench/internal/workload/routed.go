package workload

import (
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"math"
	"slices"
)

// The fields in which vLLM and SGLang return a request's ids, as [tokens, layers, top-k].
const routedKey, promptRoutedKey = "routed_experts", "prompt_routed_experts"

// addRoutedField takes lists, a tensor, or base64, alone or in an object that has the shape.
func (r *recording) addRoutedField(value any, at place) (err error) {
	var a array
	switch value := value.(type) {
	case nil:
	case string:
		a, err = r.decodeRouted(value, at)
	case map[string]any:
		a, err = decodeShaped(value)
	case []any, tensor:
		a, err = toArray(value)
	default:
		return nil // a model's number of them
	}
	if r.sawEmptyField = true; err != nil || len(a.values) == 0 {
		return err
	}
	return r.addRouted(a, at)
}

// decodeRouted reads vLLM's NumPy array, or SGLang's int32 values, whose shape must be worked out.
func (r *recording) decodeRouted(text string, at place) (array, error) {
	data, err := base64.StdEncoding.DecodeString(text)
	switch {
	case err != nil:
		return array{}, fmt.Errorf("it is text, but not base64: %w", err)
	case len(data) == 0:
		return array{}, nil
	case bytes.HasPrefix(data, []byte(npyMagic)):
		return decodeNumPy(data)
	}
	prompt, hasPrompt := integer(at.usage["prompt_tokens"], 1, math.MaxInt32)
	completion, hasCompletion := integer(at.usage["completion_tokens"], 0, math.MaxInt32)
	switch {
	case !hasPrompt || !hasCompletion:
		return array{}, errors.New("it has no shape, and no prompt_tokens and completion_tokens to give one: save the whole response")
	case r.given.TopK == 0:
		return array{}, errors.New("SGLang's ids have no shape, so give the top-k with --topk or --model")
	}
	tokens := prompt + max(completion, 1) - 1 // the last was never routed
	if len(data)%(4*tokens*r.given.TopK) != 0 {
		return array{}, fmt.Errorf("its %d bytes are not int32 ids for the layers of %d tokens with top-%d: check the top-k, and ask for the ids of all tokens",
			len(data), tokens, r.given.TopK)
	}
	a, err := unpack(data, "I32", []int{tokens, len(data) / (4 * tokens * r.given.TopK), r.given.TopK}, false)
	if err == nil && !couldBeIDs(a) {
		err = fmt.Errorf("with top-%d a token would name an expert twice: check the top-k", r.given.TopK)
	}
	return a, err
}

func decodeShaped(object map[string]any) (array, error) {
	text, _ := object["data"].(string)
	data, err := base64.StdEncoding.DecodeString(text)
	lengths, _ := object["shape"].([]any)
	name, named := object["dtype"].(string)
	if err != nil || !named || lengths == nil {
		return array{}, errors.New("it is an object, which must have data in base64, dtype and shape")
	}
	shape := make([]int, len(lengths))
	for i, length := range lengths {
		var ok bool
		if shape[i], ok = integer(length, 0, math.MaxInt32); !ok {
			return array{}, fmt.Errorf("its shape is %s, which is not a list of lengths", show(lengths))
		}
	}
	return unpack(data, numPyType(name), shape, false)
}

// couldBeIDs reports whether each row could be a token's ids, or the zeros that stand where none were recorded.
func couldBeIDs(a array) bool {
	if a.width() > maxTopK {
		return false
	}
	for i := range a.values {
		start := i - i%a.width()
		row, id := a.values[start:][:a.width()], a.id(i)
		if id != math.Trunc(id) || id < -1 || id >= maxExperts || id >= 0 && slices.Contains(row[:i-start], id) && slices.Max(row) > 0 {
			return false
		}
	}
	return true
}

// addRouted takes ids of [tokens, layers, top-k], or of [tokens, top-k] for the place's layer.
func (r *recording) addRouted(a array, at place) error {
	if len(a.shape) < 2 || a.width() > maxTopK || len(a.shape) > 2 && a.shape[len(a.shape)-2] > maxLayers {
		return fmt.Errorf("it has the shape %v but must be [tokens, layers, top-k], with a top-k of 1 to %d", a.shape, maxTopK)
	}
	topK, numbers := a.width(), []int{at.layer}
	if len(a.shape) > 2 {
		numbers = numberLayers(a.shape[len(a.shape)-2], at.layerList)
	}
	for number, t := range r.traces {
		if t.topK != topK || (number == NoLayer) != (numbers[0] == NoLayer) || len(a.shape) > 2 && len(r.traces) != len(numbers) {
			return fmt.Errorf("it has the shape %v, but earlier tokens have %d layer(s) and top-%d", a.shape, len(r.traces), t.topK)
		}
	}
	for row := range len(a.values) / topK {
		number := numbers[row%len(numbers)]
		t := r.traceOf(number, topK)
		for slot := range topK {
			id := a.id(row*topK + slot)
			if id != math.Trunc(id) || id < -1 || id >= maxExperts {
				return fmt.Errorf("token %d%s, slot %d: expert %g is not a whole number in 0..%d (use -1 for none)",
					row/len(numbers), InLayer(number), slot, id, maxExperts-1)
			}
			if t.ids = append(t.ids, int32(id)); int32(id) > t.highest {
				t.highest, t.highestLine = int32(id), at.line
			}
		}
	}
	return nil
}

func (r *recording) traceOf(layer, topK int) *trace {
	if r.traces[layer] == nil {
		r.traces[layer] = &trace{topK: topK, highest: -1}
	}
	return r.traces[layer]
}

// dropUnrouted removes the rows of routed experts that an engine never wrote, which are all 0 or all -1.
// It returns the layers that had no others, which are the dense ones.
func (r *recording) dropUnrouted() (dense []int) {
	const fewestZeros = 16 // with top-1, fewer than these may be tokens that chose expert 0
	dropped := 0
	for _, number := range sortedKeys(r.traces) {
		t := r.traces[number]
		zerosAreIDs := t.topK == 1 && (t.highest > 0 || t.tokens() < fewestZeros)
		tokens, kept := t.tokens(), t.ids[:0]
		for row := range slices.Chunk(t.ids, t.topK) {
			if highest := slices.Max(row); highest > 0 || highest == 0 && (zerosAreIDs || slices.Min(row) < 0) {
				kept = append(kept, row...)
			}
		}
		if t.ids = kept; len(kept) == 0 {
			delete(r.traces, number)
			dense = append(dense, number)
		} else {
			dropped = max(dropped, tokens-t.tokens())
		}
	}
	if dropped > 0 {
		r.notes = append(r.notes, fmt.Sprintf("the routing leaves out %d token(s) whose ids are all 0 or all -1, as those of padding and of cached prefixes are", dropped))
	}
	return dense
}
