//go:build cudasim

package harness

import (
	"sync"

	"github.com/epmesh/epmesh/internal/sim"
)

// Devices are the values of Setup.Device in this build.
var Devices = []string{CPU, CUDA, Simulator}

var installSimulator = sync.OnceValue(sim.Install)

func countCost(peerMappings [][]byte, work func() error) (Cost, error) {
	cost, err := sim.Count(peerMappings, work)
	return Cost(cost), err
}
