//go:build cudasim

package ep_test

import "github.com/epmesh/epmesh/internal/sim"

func init() {
	if err := sim.Install(); err != nil {
		panic(err)
	}
	simulated = true
}
