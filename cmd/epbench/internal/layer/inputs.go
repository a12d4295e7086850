package layer

import (
	"github.com/epmesh/epmesh/cmd/epbench/internal/workload"
	"github.com/epmesh/epmesh/ep"
)

// Routing is one rank's ids and weights, each [tokens, top-k]. An id of -1 leaves its slot empty.
type Routing struct {
	IDs     []int64
	Weights []float32
	Table   ep.Table // the step's placement, or nil for the default one
}

// Inputs gives the batch of any rank in one step, so that each rank can check what the others sent it.
type Inputs interface {
	Routing(rank int) Routing
	Row(row []uint16, rank, token int) error
}

// Generated is the inputs that follow from a seed and a round.
type Generated struct {
	Router *workload.Router
	Seed   uint64
	Round  int
	Tokens int
	Uneven bool       // whether Tokens is only the most that a rank has
	Tables []ep.Table // that rounds rotate through, or none for the default placement
}

func (g Generated) key(rank int) workload.Key {
	return workload.Key{Seed: g.Seed, Rank: rank, Round: g.Round}
}

// Routing implements Inputs.
func (g Generated) Routing(rank int) Routing {
	tokens := g.Tokens
	if g.Uneven {
		tokens = g.key(rank).UnevenTokens(tokens)
	}
	ids, weights := g.Router.Route(g.key(rank), tokens)
	routing := Routing{IDs: make([]int64, len(ids)), Weights: weights}
	for i, id := range ids {
		routing.IDs[i] = int64(id)
	}
	if len(g.Tables) > 0 {
		routing.Table = g.Tables[g.Round%len(g.Tables)]
	}
	return routing
}

// Row implements Inputs.
func (g Generated) Row(row []uint16, rank, token int) error {
	g.key(rank).Row(row, token)
	return nil
}

// Gains returns gains for stand-in experts that tell neighbours apart, so that a misrouted output shows.
func Gains(experts int) []float32 {
	gains := make([]float32, experts)
	for expert := range gains {
		gains[expert] = float32(128+expert*37%251) / 256
	}
	return gains
}
