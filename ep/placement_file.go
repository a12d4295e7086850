package ep

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/epmesh/epmesh/internal/wire"
)

// EveryLayer is the key in [PlacementFile.Tables] of a table for the layers that have none of their own.
const EveryLayer = -1

const placementFormat, placementVersion = "epmesh-placement", 1

// PlacementFile is the tables of a model's layers, as "epbench plan" writes them. As JSON it is:
//
//	{"format": "epmesh-placement", "format_version": 1, "experts": 3, "ranks": 2, "layers": [
//	  {"layer": 4, "table": [[0], [0, 1], [1]]}
//	]}
//
// An entry without "layer" is that of [EveryLayer]. Other fields are ignored.
type PlacementFile struct {
	Experts, Ranks int
	Tables         map[int]Table // by layer
}

// ReadPlacementFile reads and checks a file. A fault in what it holds is [ErrBadInput].
func ReadPlacementFile(path string) (*PlacementFile, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("ep: %w", err)
	}
	f := new(PlacementFile)
	if err := f.decode(bytes.TrimPrefix(data, []byte("\ufeff"))); err != nil {
		return nil, badInput(fmt.Errorf("%s: %w", path, err))
	}
	return f, nil
}

// Table returns a layer's table, for [Group.NewPlacement] or [Placement.Set].
func (f *PlacementFile) Table(layer int) (Table, error) {
	for _, key := range []int{layer, EveryLayer} {
		if table, found := f.Tables[key]; found {
			return table, nil
		}
	}
	return nil, badInput(fmt.Errorf("the placement has no table for layer %d, but for %v", layer, slices.Sorted(maps.Keys(f.Tables))))
}

// MaxLocalExperts returns the least [Config.MaxLocalExperts] with which a group takes all of the tables.
func (f *PlacementFile) MaxLocalExperts() (most int) {
	for _, table := range f.Tables {
		held := map[int]int{}
		for _, rank := range slices.Concat(table...) {
			held[rank]++
			most = max(most, held[rank])
		}
	}
	return most
}

// MarshalJSON checks the tables, and gives each a line.
func (f PlacementFile) MarshalJSON() ([]byte, error) {
	if err := f.check(); err != nil {
		return nil, badInput(err)
	}
	var entries [][]byte
	for _, layer := range slices.Sorted(maps.Keys(f.Tables)) {
		table, _ := json.Marshal(f.Tables[layer]) // lists of numbers cannot fail
		if layer == EveryLayer {
			entries = append(entries, fmt.Appendf(nil, `  {"table": %s}`, table))
		} else {
			entries = append(entries, fmt.Appendf(nil, `  {"layer": %d, "table": %s}`, layer, table))
		}
	}
	return fmt.Appendf(nil, `{"format": %q, "format_version": %d, "experts": %d, "ranks": %d, "layers": [`+"\n%s\n]}\n",
		placementFormat, placementVersion, f.Experts, f.Ranks, bytes.Join(entries, []byte(",\n"))), nil
}

// UnmarshalJSON is [ReadPlacementFile] for the text of a file.
func (f *PlacementFile) UnmarshalJSON(data []byte) error {
	if err := f.decode(data); err != nil {
		return badInput(err)
	}
	return nil
}

func (f *PlacementFile) decode(data []byte) error {
	var header struct {
		Format  string `json:"format"`
		Version int    `json:"format_version"`
	}
	err := json.Unmarshal(data, &header)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return fmt.Errorf("line %d is not valid JSON: %w", 1+bytes.Count(data[:max(syntax.Offset-1, 0)], []byte("\n")), err)
	}
	switch {
	case header.Format != placementFormat:
		return fmt.Errorf(`it is not a placement, which has "format": %q: make one with epbench plan`, placementFormat)
	case err != nil || header.Version != placementVersion:
		return fmt.Errorf("its format_version is not %d, which is the one that this version of epmesh reads", placementVersion)
	}

	var stored struct {
		Experts, Ranks int
		Layers         []struct {
			Layer *int
			Table [][]*int // a null would otherwise be rank 0
		}
	}
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](json.Unmarshal(data, &stored)); ok {
		return fmt.Errorf("line %d: %s cannot be the %s there: a table lists the ranks of each expert, such as [[0], [0, 1]], and all numbers are whole",
			1+bytes.Count(data[:wrong.Offset], []byte("\n")), bytes.ToLower([]byte(wrong.Field)), wrong.Value)
	}
	read := PlacementFile{Experts: stored.Experts, Ranks: stored.Ranks, Tables: map[int]Table{}}
	for _, entry := range stored.Layers {
		layer, table := EveryLayer, make(Table, len(entry.Table))
		if entry.Layer != nil {
			layer = *entry.Layer
		}
		if _, twice := read.Tables[layer]; twice {
			return fmt.Errorf("%s has two tables", nameLayer(layer))
		}
		for expert, ranks := range entry.Table {
			if slices.Contains(ranks, nil) {
				return fmt.Errorf("%s: expert %d has null for a rank", nameLayer(layer), expert)
			}
			for _, rank := range ranks {
				table[expert] = append(table[expert], *rank)
			}
		}
		read.Tables[layer] = table
	}
	if err := read.check(); err != nil {
		return err
	}
	*f = read
	return nil
}

func nameLayer(layer int) string {
	if layer == EveryLayer {
		return "every layer"
	}
	return fmt.Sprint("layer ", layer)
}

func (f *PlacementFile) check() error {
	if err := checkBounds(bounded{"experts", f.Experts, 1, wire.MaxExperts}, bounded{"ranks", f.Ranks, 1, wire.MaxRanks}); err != nil {
		return err
	}
	if len(f.Tables) == 0 {
		return errors.New("there is no table in layers")
	}
	for _, layer := range slices.Sorted(maps.Keys(f.Tables)) {
		if layer < EveryLayer {
			return fmt.Errorf("layer %d is negative", layer)
		}
		if _, err := wire.NewPlacement(f.Tables[layer], f.Experts, f.Ranks, 0); err != nil {
			return fmt.Errorf("%s: %w", nameLayer(layer), err)
		}
	}
	return nil
}
