// Package bench is the engine of epbench: it times and replays MoE layers, and sweeps settings.
package bench

import (
	"crypto/sha256"
	"fmt"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/cmd/epbench/internal/workload"
)

// Workload is a layer and the batches that are generated for it.
type Workload struct {
	layer.Options
	Routing string `json:"routing"` // as workload.LoadRouting takes it
	Uneven  bool   `json:"uneven"`
	Seed    uint64 `json:"seed"`
}

// Inputs loads the routing, and returns the inputs of round 0. Set their Round for the others.
func (w Workload) Inputs() (layer.Generated, error) {
	routing, err := workload.LoadRouting(w.Routing)
	if err != nil {
		return layer.Generated{}, usage.Mark(err)
	}
	router, err := routing.Router(workload.Shape{Hidden: w.Hidden, Experts: w.Experts, TopK: w.TopK})
	return layer.Generated{Router: router, Seed: w.Seed, Tokens: w.Tokens, Uneven: w.Uneven}, usage.Mark(err)
}

// Settings lists what ranks must agree on. A routing's file may have another path on each host, so the
// routing is known by what it gives.
func (w Workload) Settings(inputs layer.Generated) []harness.Setting {
	return append(w.Options.Settings(),
		harness.Flag("--seed", w.Seed), harness.Flag("--uneven", w.Uneven), harness.Flag("a --routing with the digest", routingDigest(inputs)))
}

func routingDigest(inputs layer.Generated) string {
	const sample = 256
	ids, weights := inputs.Router.Route(workload.Key{}, sample)
	return digest(harness.Bytes(ids), harness.Bytes(weights))
}

func digest(parts ...[]byte) string {
	hash := sha256.New()
	for _, part := range parts {
		hash.Write(part)
	}
	return fmt.Sprintf("%x", hash.Sum(nil)[:6])
}
