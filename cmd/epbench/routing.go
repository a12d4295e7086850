package main

import (
	"cmp"
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/cmd/epbench/internal/workload"
	"github.com/epmesh/epmesh/ep"
)

// layerFlag is --layer: some numbers, or all.
type layerFlag struct {
	numbers []int
	all     bool
}

func (l *layerFlag) String() string { return "" }
func (l *layerFlag) Type() string   { return "N" }

func (l *layerFlag) Set(text string) error {
	if *l = (layerFlag{all: text == "all"}); l.all {
		return nil
	}
	for word := range strings.SplitSeq(text, ",") {
		number, err := strconv.Atoi(strings.TrimSpace(word))
		if err != nil || number < 0 || slices.Contains(l.numbers, number) {
			return errors.New("give a layer's number, several different ones with commas, or all")
		}
		l.numbers = append(l.numbers, number)
	}
	return nil
}

// check refuses numbers where there are no layers to pick from.
func (l *layerFlag) check(have []int, routing string) error {
	// A file with one list of counts, or one trace, is its own layer 0.
	if have == nil && l.numbers != nil && (workload.IsGenerated(routing) || !slices.Equal(l.numbers, []int{0})) {
		return usage.Errorf("--layer picks from a file's layers, but routing %s does not tell layers apart: leave it out", routing)
	}
	return nil
}

// refuseStream refuses a flag's path that can be read only once.
func refuseStream(flag, path string) error {
	if info, err := os.Stat(path); err == nil && info.Mode()&(os.ModeNamedPipe|os.ModeCharDevice) != 0 {
		return usage.Errorf("%s %s is a stream, but every rank must read it: save it to a file", flag, path)
	}
	return nil
}

// addPlacementFlags adds the flags that replace the default placement. A placement's file sets the default of --ranks.
func addPlacementFlags(flags *pflag.FlagSet, w *workloadFlags, s *setupFlags) {
	flags.IntVar(&w.Replicas, "replicas", 1, "place each expert on `N` ranks")
	flags.StringVar(&w.Placement, "placement", "", "place experts as a `FILE` of epbench plan says; it also gives the ranks and the experts")
	w.ranks = &s.Ranks
}

// resolveRouting completes the shape from the files of the routing and the placement, and settles the layers.
func (w *workloadFlags) resolveRouting(given workload.Shape) (bench.Workload, error) {
	resolved := w.Workload
	placed, err := w.resolvePlacement(&resolved)
	if err == nil && !workload.IsGenerated(w.Routing) {
		path, _ := workload.SplitPart(w.Routing)
		err = refuseStream("--routing", path)
	}
	if err != nil {
		return resolved, err
	}
	routing, err := workload.LoadRoutingFor(w.Routing, given)
	if err != nil {
		return resolved, usage.Mark(err)
	}
	if !routing.StatesExperts() {
		given.Experts = cmp.Or(given.Experts, placed.Experts)
	}
	shape := routing.Complete(given, defaultShape)
	resolved.Hidden, resolved.Experts, resolved.TopK = shape.Hidden, shape.Experts, shape.TopK

	have, placedLayers := routing.Layers(), bench.PlacedLayers(placed)
	if have == nil {
		have = placedLayers
	}
	switch {
	case w.layer.numbers != nil && have != nil:
		resolved.Layers = w.layer.numbers
	case w.layer.all || !routing.Mixed() || placedLayers != nil:
		resolved.Layers = have
	}
	return resolved, w.layer.check(have, w.Routing)
}

// resolvePlacement returns the placement's file, or an empty one, and takes the ranks from it unless a flag gives them.
func (w *workloadFlags) resolvePlacement(resolved *bench.Workload) (*ep.PlacementFile, error) {
	if w.Replicas == 1 { // which is the default placement
		resolved.Replicas = 0
	}
	switch {
	case w.ranks != nil && w.Replicas < 1:
		return nil, usage.Errorf("--replicas is %d but must be at least 1", w.Replicas)
	case !w.flags.Changed("placement"):
		return new(ep.PlacementFile), nil
	case w.Replicas > 1:
		return nil, usage.Errorf("--placement says where replicas go, so it cannot go with --replicas: give that to epbench plan")
	}
	if err := refuseStream("--placement", w.Placement); err != nil {
		return nil, err
	}
	file, err := bench.ReadPlacement(w.Placement)
	if err == nil && !w.flags.Changed("ranks") {
		*w.ranks = file.Ranks
	}
	return file, err
}
