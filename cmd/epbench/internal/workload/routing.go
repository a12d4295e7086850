package workload

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"gonum.org/v1/gonum/floats"
)

// Routing is a way to choose experts for tokens, not yet tied to a shape.
type Routing struct {
	name   string
	layers []recordedLayer // from a file, in the order in which rounds take them
	mixed  *trace          // rows of topk_ids from several layers, in the file's order, until layers are picked

	experts      int // if the file states or shows their number
	leastExperts int // that its ids need
	topK         int // if the file states or shows it
	notes        []string
}

// recordedLayer has either counts, which may stop short of the last expert, or a trace.
type recordedLayer struct {
	number int
	counts []float64
	trace  *trace
}

// IsGenerated reports whether a routing's name is that of a distribution, and not a path.
func IsGenerated(routing string) bool { return routing == "uniform" || routing == "skewed" }

// LoadRouting takes "uniform", "skewed" (log-normal popularity) or the path of counts or a trace, in any of the
// forms that docs/routing.md lists. A path may end in # and the keys of one set of counts within the file.
func LoadRouting(routing string) (*Routing, error) { return LoadRoutingFor(routing, Shape{}) }

// LoadRoutingFor is LoadRouting with the sizes that the user has given. The top-k is for files that hold ids without
// their shape, and the experts are for traces that contradict their own number.
func LoadRoutingFor(routing string, given Shape) (*Routing, error) {
	if IsGenerated(routing) {
		return &Routing{name: routing}, nil
	}
	loaded, err := readRouting(routing, recording{given: given})
	if _, contradicts := errors.AsType[ownCountError](err); contradicts {
		again, errAgain := readRouting(routing, recording{given: given, ownCountIgnored: true})
		switch {
		case errAgain != nil || again.layers[0].trace == nil:
			err = fmt.Errorf("%w: keep one model's records in a file", err)
		case given.Experts == 0:
			err = fmt.Errorf("%w: correct it, or give --experts", err)
		default:
			again.notes = append(again.notes, fmt.Sprintf("the trace's own number of experts is left aside (%v)", err))
			return again, nil
		}
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, fmt.Errorf("routing %q is neither uniform, skewed nor a file", routing)
	case err != nil:
		return nil, fmt.Errorf("routing %s: %w", routing, err)
	}
	return loaded, nil
}

func readRouting(routing string, r recording) (*Routing, error) {
	r.rows, r.traces, r.sets = trace{highest: -1}, map[int]*trace{}, map[string]*countSet{}
	path, part := SplitPart(routing)
	r.part = part
	if err := r.readPath(path); err != nil {
		return nil, err
	}
	return r.finish(routing)
}

// SplitPart returns the path of a routing's file, and the keys after its #. A file whose own name has a # comes first.
func SplitPart(routing string) (path, part string) {
	i := strings.LastIndex(routing, "#")
	if _, err := os.Stat(routing); err == nil || i < 0 {
		return routing, ""
	}
	return routing[:i], strings.Trim(routing[i+1:], "/")
}

// String is what LoadRouting was given.
func (r *Routing) String() string { return r.name }

// Layers returns the numbers of the layers that have tokens, or nil if the routing does not tell layers apart.
func (r *Routing) Layers() (numbers []int) {
	for _, layer := range r.layers {
		if layer.number != NoLayer {
			numbers = append(numbers, layer.number)
		}
	}
	return numbers
}

// Mixed reports whether batches take their tokens from several layers, as rows of topk_ids do until [Routing.Pick].
func (r *Routing) Mixed() bool { return r.mixed != nil }

// Pick returns the routing with only these layers, in this order. One that has no layers stays as it is.
func (r *Routing) Pick(numbers []int) (*Routing, error) {
	have := r.Layers()
	if have == nil || len(numbers) == 0 {
		return r, nil
	}
	picked := *r
	picked.layers, picked.mixed = nil, nil
	for _, number := range numbers {
		i := slices.Index(have, number)
		if i < 0 {
			return nil, fmt.Errorf("routing %s has no tokens in layer %d, but in %s", r.name, number, DescribeLayers(have))
		}
		picked.layers = append(picked.layers, r.layers[i])
	}
	return &picked, nil
}

// played returns the layers that rounds rotate through.
func (r *Routing) played() []recordedLayer {
	if r.mixed != nil {
		return []recordedLayer{{number: NoLayer, trace: r.mixed}}
	}
	return r.layers
}

// Notes returns what a user should know of how the file was read, and of what it holds.
func (r *Routing) Notes() []string {
	const fewestRepeats = 3
	notes := slices.Clone(r.notes)
	var repeating []int
	for _, layer := range r.layers {
		if layer.trace == nil {
			continue
		}
		if row, tokens := layer.trace.commonest(); 2*tokens > layer.trace.tokens() && tokens >= fewestRepeats {
			if repeating = append(repeating, layer.number); len(repeating) == 1 {
				notes = append(notes, fmt.Sprintf("%d of the trace's %d tokens%s are one repeated row, %v, as those of an engine's warm-up are: "+
					"unless real traffic looks so, remove them", tokens, layer.trace.tokens(), InLayer(layer.number), row))
			}
		}
	}
	if len(repeating) > 1 {
		notes[len(notes)-1] += "; one row is also most of " + DescribeLayers(repeating[1:])
	}
	if r.mixed != nil {
		notes = append(notes, fmt.Sprintf("the trace's rows are of %s, and are played in the file's order, so a batch may mix layers: "+
			"use --layer all to give each round one layer", DescribeLayers(r.Layers())))
	}
	return notes
}

// Implied returns what the routing's file says of the shape. Where it does not say how many experts there are,
// they are the fewest that its ids need.
func (r *Routing) Implied() Shape {
	return Shape{Experts: cmp.Or(r.experts, r.leastExperts), TopK: r.topK}
}

// StatesExperts reports whether the file says how many experts there are, and does not only name some.
func (r *Routing) StatesExperts() bool { return r.experts != 0 }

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

// Load is the tokens that each expert of a layer has had.
type Load struct {
	Layer  int // or NoLayer
	Counts []float64
}

// Loads returns the load of each of the file's layers that has any, for so many experts, or says why they do not fit.
func (r *Routing) Loads(experts int) (loads []Load, err error) {
	if err := r.checkExperts(experts); err != nil {
		return nil, fmt.Errorf("routing %s: %w", r.name, err)
	}
	if r.statesOther(experts) {
		return nil, fmt.Errorf("routing %s: it is a trace of %d experts but %d were asked for: %s", r.name, r.experts, experts, useTheFiles)
	}
	for _, layer := range r.layers {
		counts := padded(slices.Clip(layer.counts), experts)
		if layer.trace != nil {
			counts = layer.trace.counts(experts)
		}
		if floats.Sum(counts) > 0 {
			loads = append(loads, Load{layer.number, counts})
		}
	}
	if loads == nil {
		return nil, fmt.Errorf("routing %s: every slot of its tokens is empty, so there is no load", r.name)
	}
	return loads, nil
}

// Router ties the routing to the experts and top-k of shape, or says why they do not fit.
func (r *Routing) Router(shape Shape) (*Router, error) {
	if err := cmp.Or(r.checkExperts(shape.Experts), r.checkTopK(shape.Experts, shape.TopK)); err != nil {
		return nil, fmt.Errorf("routing %s: %w", r.name, err)
	}
	return &Router{routing: r, experts: shape.Experts, topK: shape.TopK}, nil
}

const useTheFiles = "leave out --experts and --model, or use another file"

func (r *Routing) statesOther(experts int) bool { return r.experts != 0 && r.experts != experts }

func (r *Routing) checkExperts(experts int) error {
	switch {
	case experts < 1 || experts > maxExperts:
		return fmt.Errorf("there are %d experts but there must be 1 to %d", experts, maxExperts)
	case r.statesOther(experts) && r.layers[0].trace == nil: // a trace can be played among any experts that its ids fit
		return fmt.Errorf("it has counts for %d experts but %d were asked for: %s", r.experts, experts, useTheFiles)
	}
	enough := fmt.Sprintf("ask for at least %d experts", r.leastExperts)
	for _, layer := range r.layers {
		if len(layer.counts) > experts {
			return fmt.Errorf("expert %d%s is outside 0..%d: %s", len(layer.counts)-1, InLayer(layer.number), experts-1, enough)
		}
		if layer.trace != nil {
			if err := layer.trace.checkIDs(experts, enough); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *Routing) checkTopK(experts, topK int) error {
	traced := r.layers != nil && r.layers[0].trace != nil
	switch {
	case topK < 1 || topK > maxTopK:
		return fmt.Errorf("top-k is %d but must be 1 to %d", topK, maxTopK)
	case traced && topK != r.topK:
		return fmt.Errorf("its top-k is %d but %d was asked for: leave top-k out, or use another trace", r.topK, topK)
	case traced:
		return nil
	case topK > experts:
		return fmt.Errorf("top-k is %d but there are only %d experts: lower it", topK, experts)
	}
	for _, layer := range r.layers {
		used := 0
		for _, count := range layer.counts {
			if count > 0 {
				used++
			}
		}
		if used < topK {
			return fmt.Errorf("top-k is %d but only %d experts have a count above 0%s: lower --topk", topK, used, InLayer(layer.number))
		}
	}
	return nil
}

// Router makes the ids and weights of batches. It is safe for concurrent use.
type Router struct {
	routing       *Routing
	experts, topK int
}

// Period returns the number of layers that rounds rotate through, which is at least 1.
func (r *Router) Period() int { return max(len(r.routing.played()), 1) }

// Notes returns the routing's notes, and one more if the file is of another number of experts.
func (r *Router) Notes() []string {
	notes := r.routing.Notes()
	if r.routing.statesOther(r.experts) {
		notes = append(notes, fmt.Sprintf("the trace is of %d experts but is played among %d, which puts another load on the ranks than was recorded: %s",
			r.routing.experts, r.experts, useTheFiles))
	}
	return notes
}

// Route returns top-k ids and weights for each of tokens, from the layer whose turn the key's round is.
// A shorter batch with the same key is the start of a longer one.
//
// A trace is played from a position that the key picks, wrapping round. Otherwise a token's ids
// are distinct, and each expert's share of them follows its popularity, up to once in every
// token. Weights that no trace gives are positive, and sum to about one for each token.
func (r *Router) Route(key Key, tokens int) (ids []int32, weights []float32) {
	slots := max(tokens, 0) * r.topK
	ids, weights = make([]int32, slots), make([]float32, slots)
	drawWeights(weights, r.topK, key.random(forWeights))
	var layer recordedLayer
	if layers := r.routing.played(); layers != nil {
		layer = layers[key.Round%len(layers)]
	}
	if layer.trace != nil {
		layer.trace.play(ids, weights, key)
	} else {
		drawIDs(ids, r.topK, r.popularity(layer.counts, key.Seed), key.random(forIDs))
	}
	return ids, weights
}

// popularity is the same for all ranks and rounds of a seed and a layer: they share their hot experts.
func (r *Router) popularity(counts []float64, seed uint64) []float64 {
	switch {
	case counts != nil:
		return padded(slices.Clip(counts), r.experts)
	case r.routing.name == "skewed":
		return logNormal(r.experts, Key{Seed: seed}.random(forPopularity))
	}
	return slices.Repeat([]float64{1}, r.experts)
}
