// Elastic is one rank of a decode loop that survives the death of other ranks, takes them back when they start
// again, and rebalances its experts. Start each rank in a terminal of its own, then kill and restart some:
//
//	go run ./examples/elastic --dir /tmp/elastic --ranks 4 --rank 0 >/dev/null
//
// It prints its tokens to standard output, and changes of the group to standard error. A prompt's tokens have the
// same bits whatever has happened. The group serves while at least half of the ranks are alive.
//
// The control plane to copy is in serve.go. The rest stands in for an engine and a model.
package main

import (
	"context"
	"flag"
	"fmt"
	"math"
	"os"
	"os/signal"
	"syscall"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/channels/ucx"
	"github.com/epmesh/epmesh/ep"
)

func main() {
	dir := flag.String("dir", "", "the `directory` in which the ranks meet")
	rank := flag.Int("rank", 0, "this process's rank")
	ranks := flag.Int("ranks", 4, "the number of ranks")
	rounds := flag.Uint64("rounds", math.MaxUint64, "the number of rounds after which the job ends")
	flag.Parse()
	if *dir == "" || *rank < 0 || *rank >= *ranks || flag.NArg() > 0 {
		fmt.Fprintln(os.Stderr, "usage: elastic --dir DIR --rank R [--ranks N] [--rounds N], where R is 0 to N-1")
		os.Exit(2)
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx, *dir, *rank, *ranks, *rounds); err != nil && ctx.Err() == nil {
		fmt.Fprintln(os.Stderr, "elastic:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, dir string, rank, ranks int, rounds uint64) error {
	store, err := rendezvous.Dir(dir, "elastic")
	if err != nil {
		return err
	}
	fewest := (ranks + 1) / 2
	group := ep.Config{Experts: experts, TopK: topK, Hidden: hidden, MaxTokens: batchRows, MaxLocalExperts: (experts + fewest - 1) / fewest}
	for member := range ranks {
		group.Members = append(group.Members, member)
	}
	mesh := channels.Config{Rank: rank, MaxRanks: ranks, Store: store, Transport: ucx.Transport{Devices: "lo"}}
	return serve(ctx, mesh, group, &engine{model: newModel(), rank: rank, tokens: os.Stdout, events: os.Stderr}, rounds)
}
