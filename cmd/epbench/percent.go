package main

import (
	"math"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

// percentOf reads a string flag that holds a percentage, with or without its sign. It returns nil for a flag that
// has no default and was not given.
func percentOf(flags *pflag.FlagSet, name string) (*float64, error) {
	text := flags.Lookup(name).Value.String()
	if text == "" && !flags.Changed(name) {
		return nil, nil
	}
	percent, err := strconv.ParseFloat(strings.TrimSpace(strings.TrimSuffix(text, "%")), 64)
	if err != nil || percent < 0 || math.IsNaN(percent) || math.IsInf(percent, 0) {
		return nil, usage.Errorf("--%s is %q but must be a percentage from 0 up, such as 10%%", name, text)
	}
	return &percent, nil
}
