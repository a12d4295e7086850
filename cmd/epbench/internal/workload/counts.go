package workload

import (
	"errors"
	"fmt"
	"math"
	"path"
	"slices"
	"strings"

	"gonum.org/v1/gonum/floats"
)

const logicalKey, physicalKey = "logical_count", "global_physical_count"

// countSet sums the counts that a file gives under one name.
type countSet struct {
	layers  map[int][]float64
	experts int   // the length of its lists, or 0 if it gives counts by expert's number
	err     error // the first, which matters only if this set is the one to read

	unnumbered string // the name of its layer, if that gives no number
}

func (r *recording) set(keys string) *countSet {
	if r.sets[keys] == nil {
		r.sets[keys] = &countSet{layers: map[int][]float64{}}
	}
	return r.sets[keys]
}

func (s *countSet) fail(err error, at place) {
	if err == nil || s.err != nil {
		return
	}
	if s.err = err; at.keys != "" {
		s.err = fmt.Errorf("%s: %w", at.keys, s.err)
	}
	if at.line > 0 {
		s.err = fmt.Errorf("line %d: %w", at.line, s.err)
	}
}

// add counts an expert's tokens. Expert -1 stands for empty slots.
func (s *countSet) add(layer, expert int, count float64) error {
	const maxCount = 1e30 // their sum stays finite
	switch {
	case expert < -1 || expert >= maxExperts:
		return fmt.Errorf("expert %d%s is outside 0..%d", expert, InLayer(layer), maxExperts-1)
	case count < 0 || count > maxCount || math.IsNaN(count):
		return fmt.Errorf("expert %d has count %g%s, but counts are from 0 to %g", expert, count, InLayer(layer), maxCount)
	case expert == -1:
		return nil
	}
	counts := s.layers[layer]
	if expert >= len(counts) {
		counts = padded(counts, expert+1)
		s.layers[layer] = counts
	}
	counts[expert] += count
	return nil
}

func padded(counts []float64, experts int) []float64 {
	return append(counts, make([]float64, experts-len(counts))...)
}

// keepLayersApart refuses to sum layers that differ in name but have no numbers.
func (s *countSet) keepLayersApart(at place) {
	if at.layer != NoLayer || at.unnumbered == "" {
		return
	}
	if s.unnumbered != "" && s.unnumbered != at.unnumbered {
		s.fail(fmt.Errorf("layers %s and %s have no numbers in 0..%d: number them, or name them as in model.layers.3.mlp",
			s.unnumbered, at.unnumbered, maxLayers-1), at)
	}
	s.unnumbered = at.unnumbered
}

func (s *countSet) addValue(value any, at place) {
	s.keepLayersApart(at)
	a, err := toArray(value)
	if err == nil && at.logical != nil && (path.Base(at.keys) == physicalKey || countsReplicas(a, at.logical)) {
		a, err = sumReplicas(a, at.logical)
	}
	if err == nil {
		err = s.addArray(a, at)
	}
	s.fail(err, at)
}

// addArray takes [experts] for the place's layer, [layers, experts], or several of those, as of steps or ranks.
func (s *countSet) addArray(a array, at place) error {
	experts, layers, layer := a.width(), 0, at.layer
	if len(a.shape) > 1 {
		layers = a.shape[len(a.shape)-2]
	}
	switch {
	case experts == 0 || experts > maxExperts:
		return fmt.Errorf("it has %d counts but needs one for each of 1 to %d experts", experts, maxExperts)
	case layers > maxLayers:
		return fmt.Errorf("it has counts for %d layers, but the limit is %d: if they are tokens' ids, name them %s", layers, maxLayers, idsKey)
	case layers > 0 && layer != NoLayer:
		return fmt.Errorf("layer %d has the shape %v, but must be one count for each expert: if they are tokens' ids, name them %s", layer, a.shape, idsKey)
	case s.experts != 0 && experts != s.experts:
		return fmt.Errorf("there are %d counts%s, but earlier lists have %d", experts, InLayer(layer), s.experts)
	}
	s.experts = experts
	numbers := numberLayers(layers, at.layerList)
	for i := range len(a.values) / experts {
		if layers > 0 {
			layer = numbers[i%layers]
		}
		for expert, count := range a.values[i*experts:][:experts] {
			if count == 0 && expert < experts-1 { // SGLang's buffer of steps is mostly unused
				continue
			}
			if err := s.add(layer, expert, count); err != nil {
				return err
			}
		}
	}
	return nil
}

// countsReplicas reports whether an array has a count for each replica of a map that has more replicas than experts.
func countsReplicas(a array, mapping any) bool {
	experts, err := toArray(mapping)
	return err == nil && len(a.values) > 0 && len(a.shape) == 2 && slices.Equal(a.shape, experts.shape) && slices.Max(experts.values)+1 < float64(a.width())
}

// sumReplicas turns counts of [layers, replicas] into those of experts, given the expert of each replica.
func sumReplicas(physical array, mapping any) (array, error) {
	experts, err := toArray(mapping)
	if err != nil {
		return array{}, fmt.Errorf("physical_to_logical_map: %w", err)
	}
	if len(experts.shape) != 2 || len(experts.values) == 0 || !slices.Equal(experts.shape, physical.shape) {
		return array{}, fmt.Errorf("it has the shape %v but physical_to_logical_map has %v, and both must be [layers, replicas]", physical.shape, experts.shape)
	}
	highest := slices.Max(experts.values)
	if !(highest >= 0 && highest < maxExperts) {
		return array{}, fmt.Errorf("physical_to_logical_map has expert %g, outside 0..%d", highest, maxExperts-1)
	}
	layers, width := experts.shape[0], int(highest)+1
	logical := array{shape: []int{layers, width}, values: make([]float64, layers*width)}
	for i, expert := range experts.values {
		if expert >= 0 {
			logical.values[i/experts.width()*width+int(expert)] += physical.values[i]
		}
	}
	return logical, nil
}

// chooseSet returns the set that was asked for, or SGLang's, or the only one.
func (r *recording) chooseSet() (*countSet, error) {
	names := sortedKeys(r.sets)
	if r.part != "" && r.sets[r.part] != nil {
		return r.sets[r.part], nil
	}
	for _, key := range []string{logicalKey, physicalKey} {
		known := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return path.Base(name) != key })
		if len(known) == 1 && r.part == "" {
			return r.sets[known[0]], nil
		}
	}
	switch {
	case len(names) == 0 && r.sawEmptyField:
		return nil, errors.New("its routed_experts are null, empty or all zeros: start the server with --enable-return-routed-experts")
	case len(names) == 0:
		return nil, errors.New("it has no tokens in " + idsKey + " or " + routedKey + ", no " + logicalKey +
			", and no counts by layer or expert: if counts are under another key, add #KEY to the path")
	case len(names) == 1 && r.part == "":
		return r.sets[names[0]], nil
	}
	const most = 16
	if len(names) > most {
		names = append(names[:most], "...")
	}
	choices := "#" + strings.Join(names, ", #")
	if r.part != "" {
		return nil, fmt.Errorf("it has no counts at #%s, but at %s", r.part, choices)
	}
	return nil, fmt.Errorf("it has %d sets of counts, so add one of these to the path: %s", len(r.sets), choices)
}

// finishCounts gives the routing the layers that have tokens, and returns the numbers of the others.
func (r *recording) finishCounts(routing *Routing) (empty []int, err error) {
	s, err := r.chooseSet()
	switch {
	case err != nil:
		return nil, err
	case s.err != nil:
		return nil, s.err
	case s.layers[NoLayer] != nil && len(s.layers) > 1:
		return nil, errors.New("some of its counts name a layer and some do not")
	}
	for _, number := range sortedKeys(s.layers) {
		counts := s.layers[number]
		if routing.leastExperts = max(routing.leastExperts, len(counts)); floats.Sum(counts) == 0 {
			empty = append(empty, number)
		} else {
			routing.layers = append(routing.layers, recordedLayer{number: number, counts: counts})
		}
	}
	switch {
	case routing.layers == nil:
		return nil, errors.New("no expert has a count above 0: were any requests served while it was recorded?")
	case r.experts != 0 && (routing.leastExperts > r.experts || s.experts != 0 && s.experts != r.experts):
		return nil, fmt.Errorf("it has counts for %d experts but its %s is %d", routing.leastExperts, r.expertsKey, r.experts)
	case s.experts != 0:
		routing.experts = routing.leastExperts
	}
	return empty, nil
}
