package main

import (
	"github.com/spf13/pflag"

	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/cmd/epbench/internal/workload"
	"github.com/epmesh/epmesh/internal/wire"
)

// givenShape returns the sizes that the user has chosen, by their own flags or else by --model, and zero for the others.
func givenShape(flags *pflag.FlagSet, values workload.Shape, modelName string) (given workload.Shape, err error) {
	for _, size := range []struct {
		flag        string
		value, most int
		given       *int
	}{
		{"hidden", values.Hidden, wire.MaxHidden, &given.Hidden},
		{"experts", values.Experts, wire.MaxExperts, &given.Experts},
		{"topk", values.TopK, wire.MaxTopK, &given.TopK},
	} {
		if size.value < 1 || size.value > size.most {
			return given, usage.Errorf("--%s is %d, outside 1..%d", size.flag, size.value, size.most)
		}
		if flags.Changed(size.flag) {
			*size.given = size.value
		}
	}
	if !flags.Changed("model") {
		return given, nil
	}
	return loadModel(modelName, given)
}

// loadModel completes a shape from a model, and prints the notes on how.
func loadModel(name string, given workload.Shape) (workload.Shape, error) {
	model, err := workload.LoadModel(name, given)
	for _, note := range model.Notes {
		notice("note: %s", note)
	}
	return model.Shape, usage.Mark(err)
}
