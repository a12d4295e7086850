package workload

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"
)

// Routing is a way to choose experts for tokens, not yet tied to a shape.
type Routing struct {
	name   string
	counts []float64 // from a file of counts
	trace  *trace    // from a trace
}

// LoadRouting takes "uniform", "skewed" (log-normal popularity) or the path of a file.
//
// The file is either a JSON array with a count for each expert, or a JSON Lines trace. A row of
// a trace has topk_ids and perhaps topk_weights, each one token's list or a list of such lists,
// with -1 for an empty slot. Rows without topk_ids are skipped.
func LoadRouting(routing string) (*Routing, error) {
	r := &Routing{name: routing}
	if routing == "uniform" || routing == "skewed" {
		return r, nil
	}
	text, err := readJSONText(routing)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, fmt.Errorf("routing %q is neither uniform, skewed nor a file", routing)
	case err != nil:
	case bytes.TrimSpace(text)[0] == '[' && !bytes.Contains(text, []byte(idsKey)):
		r.counts, err = parseCounts(text)
	default:
		r.trace, err = parseTrace(text)
	}
	if err != nil {
		return nil, fmt.Errorf("routing %s: %w", routing, err)
	}
	return r, nil
}

func parseCounts(text []byte) ([]float64, error) {
	const maxCount = 1e30 // their sum stays finite
	value, err := decode(text, 1)
	if err != nil {
		return nil, err
	}
	list, _ := value.([]any)
	if len(list) == 0 || len(list) > maxExperts {
		return nil, fmt.Errorf("it has %d counts but needs one for each of 1 to %d experts", len(list), maxExperts)
	}
	counts := make([]float64, len(list))
	for expert, item := range list {
		count, ok := number(item)
		if !ok || count < 0 || count > maxCount {
			return nil, fmt.Errorf("expert %d has count %s: give one flat array of numbers from 0 to %g",
				expert, show(item), maxCount)
		}
		counts[expert] = count
	}
	return counts, nil
}

// String is what LoadRouting was given.
func (r *Routing) String() string { return r.name }

// Implied returns what the routing's file says of the shape. Counts give the number of experts.
// A trace gives the top-k, and the fewest experts that its ids need.
func (r *Routing) Implied() Shape {
	if r.trace != nil {
		return Shape{Experts: max(int(r.trace.highest)+1, r.trace.topK), TopK: r.trace.topK}
	}
	return Shape{Experts: len(r.counts)}
}

// Complete fills in what given lacks, from the routing's file or else from defaults.
// Router reports any conflict between the result and the file.
func (r *Routing) Complete(given, defaults Shape) Shape {
	implied := r.Implied()
	experts := cmp.Or(given.Experts, implied.Experts, defaults.Experts)
	return Shape{
		Hidden:  cmp.Or(given.Hidden, defaults.Hidden),
		Experts: experts,
		TopK:    cmp.Or(given.TopK, implied.TopK, min(defaults.TopK, experts)),
	}
}

// Router ties the routing to the experts and top-k of shape, or says why they do not fit.
func (r *Routing) Router(shape Shape) (*Router, error) {
	if err := r.check(shape.Experts, shape.TopK); err != nil {
		return nil, fmt.Errorf("routing %s: %w", r.name, err)
	}
	return &Router{routing: r, experts: shape.Experts, topK: shape.TopK}, nil
}

func (r *Routing) check(experts, topK int) error {
	switch {
	case experts < 1 || experts > maxExperts:
		return fmt.Errorf("there are %d experts but there must be 1 to %d", experts, maxExperts)
	case topK < 1 || topK > maxTopK:
		return fmt.Errorf("top-k is %d but must be 1 to %d", topK, maxTopK)
	case r.trace != nil:
		return r.trace.check(experts, topK)
	case r.counts != nil && len(r.counts) != experts:
		return fmt.Errorf("it has counts for %d experts but %d were asked for: leave the number out, or use another file",
			len(r.counts), experts)
	case topK > experts:
		return fmt.Errorf("top-k is %d but there are only %d experts: lower it", topK, experts)
	}
	used := 0
	for _, count := range r.counts {
		if count > 0 {
			used++
		}
	}
	if r.counts != nil && used < topK {
		return fmt.Errorf("top-k is %d but only %d experts have a count above 0", topK, used)
	}
	return nil
}

// Router makes the ids and weights of batches. It is safe for concurrent use.
type Router struct {
	routing       *Routing
	experts, topK int
}

// Route returns top-k ids and weights for each of tokens. A shorter batch with the same key is
// the start of a longer one.
//
// A trace is played from a position that the key picks, wrapping round. Otherwise a token's ids
// are distinct, and each expert's share of them follows its popularity, up to once in every
// token. Weights that no trace gives are positive, and sum to about one for each token.
func (r *Router) Route(key Key, tokens int) (ids []int32, weights []float32) {
	slots := max(tokens, 0) * r.topK
	ids, weights = make([]int32, slots), make([]float32, slots)
	drawWeights(weights, r.topK, key.random(forWeights))
	if r.routing.trace != nil {
		r.routing.trace.play(ids, weights, key)
	} else {
		drawIDs(ids, r.topK, r.popularity(key.Seed), key.random(forIDs))
	}
	return ids, weights
}

// popularity is the same for all ranks and rounds of a seed: they share their hot experts.
func (r *Router) popularity(seed uint64) []float64 {
	switch {
	case r.routing.counts != nil:
		return r.routing.counts
	case r.routing.name == "skewed":
		return logNormal(r.experts, Key{Seed: seed}.random(forPopularity))
	}
	return slices.Repeat([]float64{1}, r.experts)
}
