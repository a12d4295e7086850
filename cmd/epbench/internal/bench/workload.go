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
	// Layers lists those of the routing and of the placement that rounds rotate through. Without it they are played as they come.
	Layers    []int  `json:"layers,omitempty"`
	Placement string `json:"placement,omitempty"` // the path of a file of Plan's
	Uneven    bool   `json:"uneven"`
	Seed      uint64 `json:"seed"`
}

// Inputs loads the routing, and returns the inputs of round 0. Set their Round for the others.
func (w Workload) Inputs() (layer.Generated, error) {
	shape := workload.Shape{Hidden: w.Hidden, Experts: w.Experts, TopK: w.TopK}
	routing, err := workload.LoadRoutingFor(w.Routing, shape)
	if err == nil {
		routing, err = routing.Pick(w.Layers)
	}
	if err != nil {
		return layer.Generated{}, usage.Mark(err)
	}
	router, err := routing.Router(shape)
	return layer.Generated{Router: router, Seed: w.Seed, Tokens: w.Tokens, Uneven: w.Uneven}, usage.Mark(err)
}

// placedInputs is Inputs with the tables for so many ranks. It sets the options that follow from them.
func (w *Workload) placedInputs(ranks int) (layer.Generated, error) {
	inputs, err := w.Inputs()
	if err == nil {
		inputs.Tables, err = w.place(ranks)
	}
	return inputs, err
}

// routings returns how many routings the timed rounds rotate through: at least Routings, and as many for each layer.
func (w Workload) routings() int {
	layers := max(len(w.Layers), 1)
	return (Routings + layers - 1) / layers * layers
}

// Settings lists what ranks must agree on. A routing's file may have another path on each host, so the
// routing is known by what it gives.
func (w Workload) Settings(inputs layer.Generated) []harness.Setting {
	return append(w.Options.Settings(),
		harness.Flag("--seed", w.Seed), harness.Flag("--uneven", w.Uneven), harness.Flag("a --routing with the digest", routingDigest(inputs)))
}

func routingDigest(inputs layer.Generated) string {
	const sample = 256
	var parts [][]byte
	for round := range inputs.Router.Period() {
		ids, weights := inputs.Router.Route(workload.Key{Round: round}, sample)
		parts = append(parts, harness.Bytes(ids), harness.Bytes(weights))
	}
	return digest(parts...)
}

func digest(parts ...[]byte) string {
	hash := sha256.New()
	for _, part := range parts {
		hash.Write(part)
	}
	return fmt.Sprintf("%x", hash.Sum(nil)[:6])
}
