package elastic

import (
	"context"
	"math"
	"slices"

	"github.com/epmesh/epmesh/channels/p2p"
	"github.com/epmesh/epmesh/ep"
)

// weights are a rank's stand-in experts, each a gain. One that the rank does not hold is NaN, so that a table
// which is used ahead of its weights gives wrong results.
type weights struct {
	checkpoint, gains []float32
	held              []int
	gained            int
}

func newWeights(checkpoint []float32) *weights {
	return &weights{checkpoint: checkpoint, gains: slices.Repeat([]float32{float32(math.NaN())}, len(checkpoint))}
}

func (w *weights) load(_ context.Context, _, expert int) error {
	w.gains[expert] = w.checkpoint[expert]
	return nil
}

func (w *weights) buffers(_, expert int) ([]p2p.Buffer, error) {
	return []p2p.Buffer{p2p.Host(ep.Data[byte](ep.Host(ep.F32, w.gains[expert:expert+1])))}, nil
}

func (w *weights) keep(_ int, experts []int) error {
	for expert := range w.gains {
		_, held := slices.BinarySearch(w.held, expert)
		if _, holds := slices.BinarySearch(experts, expert); !holds {
			w.gains[expert] = float32(math.NaN())
		} else if !held {
			w.gained++
		}
	}
	w.held = experts
	return nil
}

// takeGained returns how many experts the rank has come to hold since the last call.
func (w *weights) takeGained() (gained int) {
	gained, w.gained = w.gained, 0
	return gained
}
