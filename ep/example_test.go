package ep_test

import (
	"context"
	"fmt"
	"log"

	"golang.org/x/sync/errgroup"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/ep"
)

// Two ranks hold two experts each. Every expert returns its rows unchanged, and a token's weights
// add up to 2, so each token comes back doubled.
func Example() {
	store, network := rendezvous.Memory(), &inproc.Network{}
	results := make([][]uint16, 2)

	serve := func(ctx context.Context, rank int) error {
		mesh, err := channels.Connect(ctx, channels.Config{Rank: rank, Ranks: 2, Store: store, Transport: network})
		if err != nil {
			return err
		}
		defer mesh.Close()
		group, err := ep.Open(ctx, mesh, ep.Config{Experts: 4, TopK: 2, Hidden: 2, MaxTokens: 8})
		if err != nil {
			return err
		}
		defer group.Close()

		step, err := group.Dispatch(ctx, ep.Batch{
			Tokens:  ep.Host(ep.BF16, []uint16{0x3f80, 0x4040}, 1, 2), // 1 and 3
			Experts: ep.Host(ep.I64, []int64{int64(rank), 3}, 1, 2),
			Weights: ep.Host(ep.F32, []float32{0.5, 1.5}, 1, 2),
		})
		if err != nil {
			return err
		}
		copy(ep.Data[uint16](step.Out()), ep.Data[uint16](step.In()))

		results[rank] = make([]uint16, 2)
		return step.Combine(ctx, ep.Host(ep.BF16, results[rank], 1, 2))
	}

	ranks, ctx := errgroup.WithContext(context.Background())
	for rank := range 2 {
		ranks.Go(func() error { return serve(ctx, rank) })
	}
	if err := ranks.Wait(); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%#x\n", results) // 2 and 6
	// Output: [[0x4000 0x40c0] [0x4000 0x40c0]]
}

func ExampleSizeOf() {
	size, err := ep.SizeOf(ep.Config{Experts: 256, TopK: 8, Hidden: 7168, MaxTokens: 128, Wire: ep.FP8}, 8)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("window:", size.Window>>20, "MiB; each inbox:", size.Inbox>>20, "MiB")
	// Output: window: 226 MiB; each inbox: 29 MiB
}
