//go:build cudasim

package p2p_test

import "github.com/epmesh/epmesh/internal/sim"

func init() { installSimulator = sim.Install }
