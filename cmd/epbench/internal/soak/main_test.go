// Package soak_test has ranks join, leave and fail as real processes: by plans, at random, and across
// hosts that are network namespaces.
package soak_test

import (
	"context"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/elastic"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/launch"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
)

var transports = []string{"shm", "tcp", "rma"}

// deadline is the ranks' timeout, except while a test waits for it to run out.
const deadline = 30 * time.Second

// TestMain lets this program be a rank too.
func TestMain(m *testing.M) {
	if len(os.Args) < 2 || os.Args[1] != launch.Command {
		os.Exit(m.Run())
	}
	if err := launch.Serve(os.Args[2:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// configFor returns a small layer, whose outputs to a peer still take several messages.
func configFor(transport string, ranks int) elastic.Config {
	return elastic.Config{
		Setup: harness.Setup{Ranks: ranks, Transport: transport, Workers: 1, Channels: 2, Timeout: deadline, Device: harness.CPU},
		Workload: bench.Workload{Routing: "uniform", Seed: 1, Options: layer.Options{
			Tokens: 64, Hidden: 2048, Experts: 24, TopK: 4, IDType: "int32",
			DType: "fp8", Combine: "exact", Layout: "contiguous", Alignment: 1,
		}},
		MaxRanks: ranks, MaxLocalExperts: 24,
	}
}

func newCluster(t *testing.T, config elastic.Config) *elastic.Cluster {
	cluster, err := elastic.NewCluster(config)
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	return cluster
}

func regroup(t *testing.T, cluster *elastic.Cluster, ranks []int, rebalance bool, when ...any) {
	_, err := cluster.Regroup(unlessHung(t), ranks, rebalance)
	require.NoError(t, err, when...)
}

// unlessHung returns a context that outlasts any wait that the ranks may make.
func unlessHung(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 3*deadline)
	t.Cleanup(cancel)
	return ctx
}
