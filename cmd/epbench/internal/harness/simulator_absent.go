//go:build !cudasim

package harness

import "github.com/epmesh/epmesh/cmd/epbench/internal/usage"

// Devices are the values of Setup.Device in this build.
var Devices = []string{CPU, CUDA}

var installSimulator = func() error {
	return usage.Errorf("this build has no simulator: use bin/epbench-sim (make bin/epbench-sim)")
}

func countCost([][]byte, func() error) (Cost, error) { return Cost{}, installSimulator() }
