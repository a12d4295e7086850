package workload

import (
	"cmp"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/epmesh/epmesh/cmd/epbench/internal/textfile"
)

// Shape is the size of a MoE layer. Where a shape is partly given, zero means not given.
type Shape struct {
	Hidden  int // the width of the rows that travel
	Experts int
	TopK    int
}

// modelTable has a heading, and then each model's name, shape and config.json keys.
//
//go:embed models.tsv
var modelTable string

func modelRows() [][]string {
	var rows [][]string
	for line := range strings.Lines(modelTable) {
		rows = append(rows, strings.Fields(line))
	}
	return rows[1:]
}

// ModelNames lists the models that LoadModel knows by name.
func ModelNames() []string {
	var names []string
	for _, row := range modelRows() {
		names = append(names, row[0])
	}
	return names
}

// Model is a model's shape, and what a user should know of how it was chosen from the file.
type Model struct {
	Shape
	Notes []string
}

// LoadModel returns the shape of a model, given one of ModelNames, a Hugging Face config.json
// or a directory that holds one. A name wins over a path, so write ./NAME for the path.
// The sizes that flags have given win over the model's, and a file need not have them.
func LoadModel(name string, given Shape) (Model, error) {
	for _, row := range modelRows() {
		if strings.EqualFold(row[0], name) {
			hidden, errHidden := strconv.Atoi(row[1])
			experts, errExperts := strconv.Atoi(row[2])
			topK, errTopK := strconv.Atoi(row[3])
			shape := Shape{cmp.Or(given.Hidden, hidden), cmp.Or(given.Experts, experts), cmp.Or(given.TopK, topK)}
			return Model{Shape: shape}, errors.Join(errHidden, errExperts, errTopK)
		}
	}
	info, err := os.Stat(name)
	if errors.Is(err, fs.ErrNotExist) {
		return Model{}, fmt.Errorf("model %q is neither a file nor one of %s", name, strings.Join(ModelNames(), ", "))
	}
	if err == nil && info.IsDir() {
		name = filepath.Join(name, "config.json")
	}
	model, err := readConfig(name, given)
	if err != nil {
		return Model{}, fmt.Errorf("model %s: %w", name, err)
	}
	return model, nil
}

func readConfig(path string, given Shape) (Model, error) {
	text, err := textfile.Read(path)
	if err != nil {
		return Model{}, err
	}
	value, err := decode(text, 1)
	if err != nil {
		return Model{}, err
	}
	top, ok := value.(map[string]any)
	if !ok {
		return Model{}, fmt.Errorf("the file holds %s, but a config.json holds an object", show(value))
	}
	return readShape(newPart("", top, nil), given)
}
