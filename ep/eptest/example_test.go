package eptest_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"slices"

	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/ep/eptest"
)

// Three ranks take a step on the FP8 wire, and each compares its result with the reference.
func Example() {
	ctx := context.Background()
	layer := eptest.Layer{
		Config: ep.Config{Experts: 6, TopK: 2, Hidden: 2, MaxTokens: 8, Wire: ep.FP8},
		Expert: func(output []float32, expert int, row eptest.Row) {
			for i, value := range row.Values {
				output[i] = value * float32(expert)
			}
		},
	}
	cluster, err := eptest.Open(ctx, 3, layer.Config)
	if err != nil {
		log.Fatal(err)
	}
	defer cluster.Close()

	same := make([]bool, 3)
	err = cluster.Run(ctx, func(ctx context.Context, rank int, group *ep.Group) error {
		batch := ep.Batch{
			Tokens:  eptest.Encode(ep.BF16, []float32{0.3, -7}, 1, 2),
			Experts: ep.Host(ep.I32, []int32{int32(rank), 5}, 1, 2),
			Weights: ep.Host(ep.F32, []float32{0.25, 0.75}, 1, 2),
		}
		step, err := group.Dispatch(ctx, batch)
		if err != nil {
			return err
		}
		if err := layer.RunExperts(step, group.Placement()); err != nil { // or the code under test
			return err
		}
		y := make([]uint16, 2)
		if err := step.Combine(ctx, ep.Host(ep.BF16, y, 1, 2)); err != nil {
			return err
		}
		want, err := layer.Reference(rank, batch, ep.Tensor{})
		same[rank] = slices.Equal(y, ep.Data[uint16](want))
		return err
	})
	fmt.Println(same, err)
	// Output: [true true true] <nil>
}

// Five tokens on each rank stream through a group that has room for two. All choose expert 1, so its rank gets them all.
func ExampleLayer_RunExpertsAlong() {
	ctx := context.Background()
	layer := eptest.Layer{
		Config: ep.Config{Experts: 2, TopK: 1, Hidden: 1, MaxTokens: 2, StreamOnly: true},
		Expert: func(output []float32, _ int, row eptest.Row) { output[0] = 10 * row.Values[0] },
	}
	cluster, err := eptest.Open(ctx, 2, layer.Config)
	if err != nil {
		log.Fatal(err)
	}
	defer cluster.Close()

	column := func(rows int) ep.Tensor { return ep.Host(ep.BF16, make([]uint16, rows), rows, 1) }
	rows, y := make([]int, 2), []ep.Tensor{column(5), column(5)}
	err = cluster.Run(ctx, func(ctx context.Context, rank int, group *ep.Group) error {
		routes, err := group.Route(ctx, ep.Routing{
			Experts: ep.Host(ep.I32, []int32{1, 1, 1, 1, 1}, 5, 1),
			Weights: ep.Host(ep.F32, []float32{1, 1, 1, 1, 0.5}, 5, 1),
		})
		if err != nil {
			return err
		}
		rows[rank] = routes.Rows()
		delivery := ep.Delivery{Tokens: eptest.Encode(ep.BF16, []float32{1, 2, 3, 4, 5}, 5, 1), In: column(routes.Rows())}
		if err := group.DispatchAlong(ctx, routes, delivery); err != nil {
			return err
		}
		outputs := column(routes.Rows())
		if err := layer.RunExpertsAlong(routes, delivery, outputs, group.Placement()); err != nil { // or the code under test
			return err
		}
		return group.CombineAlong(ctx, routes, ep.Return{Outputs: outputs, Y: y[rank]})
	})
	fmt.Println(rows, eptest.Decode(y[0]), err)
	// Output: [0 10] [10 20 30 40 25] <nil>
}

// Rank 1 holds expert 1 and dies, so the token that names that expert loses its slot.
func ExampleCluster_Kill() {
	ctx := context.Background()
	cluster, err := eptest.Open(ctx, 2, ep.Config{Experts: 2, TopK: 1, Hidden: 1, MaxTokens: 2})
	if err != nil {
		log.Fatal(err)
	}
	defer cluster.Close()
	if err := cluster.Kill(1); err != nil {
		log.Fatal(err)
	}

	err = cluster.Run(ctx, func(ctx context.Context, _ int, group *ep.Group) error {
		step, err := group.Dispatch(ctx, ep.Batch{
			Tokens:  eptest.Encode(ep.BF16, []float32{1, 2}, 2, 1),
			Experts: ep.Host(ep.I64, []int64{0, 1}, 2, 1),
			Weights: ep.Host(ep.F32, []float32{1, 1}, 2, 1),
		})
		if err != nil {
			return err
		}
		copy(ep.Data[uint16](step.Out()), ep.Data[uint16](step.In()))
		return step.Combine(ctx, ep.Host(ep.BF16, make([]uint16, 2), 2, 1))
	})
	if partial, ok := errors.AsType[*ep.PartialError](err); ok {
		fmt.Println("ranks:", partial.Ranks, "tokens:", partial.Tokens)
	}
	// Output: ranks: [1] tokens: [1]
}

func ExampleEncode() {
	values := []float32{1.001, 1000}
	for _, to := range []ep.DType{ep.BF16, ep.F16, ep.E4M3} {
		fmt.Println(to, eptest.Decode(eptest.Encode(to, values, 2)))
	}
	// Output:
	// BF16 [1 1000]
	// F16 [1.0009766 1000]
	// F8_E4M3 [1 448]
}
