package bench

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/epmesh/epmesh/cmd/epbench/internal/textfile"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/cmd/epbench/internal/workload"
	"github.com/epmesh/epmesh/ep"
)

// ReadPlacement reads a file that Plan has written. Its errors are bad input.
func ReadPlacement(path string) (*ep.PlacementFile, error) {
	file := new(ep.PlacementFile)
	text, err := textfile.Read(path)
	if err == nil {
		err = file.UnmarshalJSON(text)
	}
	if err != nil {
		return nil, usage.Errorf("placement %s: %s", path, strings.TrimPrefix(err.Error(), "ep: "))
	}
	return file, nil
}

// PlacedLayers returns the numbers of the layers that have tables of their own, or nil.
func PlacedLayers(file *ep.PlacementFile) (layers []int) {
	for _, layer := range slices.Sorted(maps.Keys(file.Tables)) {
		if layer != ep.EveryLayer {
			layers = append(layers, layer)
		}
	}
	return layers
}

// tablesOf returns the table of each of the layers in a file, which must be for so many experts and ranks.
func tablesOf(file *ep.PlacementFile, path string, layers []int, experts, ranks int) (tables []ep.Table, err error) {
	tables = make([]ep.Table, len(layers))
	for i, layer := range layers {
		tables[i], err = file.Table(layer)
		switch {
		case file.Experts != experts:
			err = fmt.Errorf("it places %d experts but the layer has %d: plan it with --experts %[2]d", file.Experts, experts)
		case file.Ranks != ranks:
			err = fmt.Errorf("it is for %s but there are %d: plan it with --ranks %[2]d", Count(file.Ranks, "rank"), ranks)
		case err != nil && layer == workload.NoLayer:
			err = errors.New("it has a table for each layer, but the load is not by layer: record it by layer, or leave out --current")
		case err != nil:
			err = fmt.Errorf("it has no table for layer %d, but for %s: pick with --layer, or plan them all", layer, workload.DescribeLayers(PlacedLayers(file)))
		}
		if err != nil {
			return nil, usage.Errorf("placement %s: %w", path, err)
		}
	}
	return tables, nil
}

// upTo returns the numbers of so many ranks.
func upTo(ranks int) []int {
	all := make([]int, ranks)
	for rank := range all {
		all[rank] = rank
	}
	return all
}

func checkReplicas(replicas, ranks int) error {
	if replicas < 1 || replicas > ranks {
		return usage.Errorf("--replicas is %d, outside 1..%d, since a rank holds an expert only once", replicas, ranks)
	}
	return nil
}

// place returns the tables that rounds rotate through, or none for the default placement, and sets the options
// that follow from them.
func (w *Workload) place(ranks int) (tables []ep.Table, err error) {
	switch {
	case w.Placement != "":
		layers := w.Layers
		if len(layers) == 0 {
			layers = []int{workload.NoLayer}
		}
		var file *ep.PlacementFile
		if file, err = ReadPlacement(w.Placement); err == nil {
			tables, err = tablesOf(file, w.Placement, layers, w.Experts, ranks)
		}
	case w.Replicas != 0:
		if err = checkReplicas(w.Replicas, ranks); err == nil {
			tables = []ep.Table{ep.SpreadTable(w.Experts, upTo(ranks), w.Replicas)}
		}
	}
	if tables == nil {
		return nil, err
	}
	used, text := ep.PlacementFile{Tables: map[int]ep.Table{}}, []byte(nil)
	for i, table := range tables {
		for _, holders := range table {
			slices.Sort(holders)
		}
		used.Tables[i], text = table, fmt.Append(text, table)
	}
	w.MaxLocalExperts, w.PlacementDigest = used.MaxLocalExperts(), digest(text)
	return tables, nil
}
