package main

import (
	"cmp"
	"context"
	"fmt"
	"io"

	"github.com/spf13/pflag"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
)

func init() {
	register(command{name: "info", order: 90, define: defineInfo, summary: "Show UCX, the CPU kernels, the GPUs and their topology"})
}

func defineInfo(flags *pflag.FlagSet) action {
	asJSON := addJSONFlag(flags)
	return func(context.Context, []string) error {
		r := bench.Info()
		return emit(*asJSON, r, nil, func(w io.Writer) {
			field(w, "epbench", "%s, built with %s", r.Version, r.Go)
			switch {
			case r.UCX.Error != "":
				field(w, "UCX", "%s", r.UCX.Error)
			case r.UCX.CUDA:
				field(w, "UCX", "%s, with CUDA support", r.UCX.Version)
			default:
				field(w, "UCX", "%s, without CUDA support", r.UCX.Version)
			}
			field(w, "transports", "%s", list(r.UCX.Transports))
			field(w, "CPU", "%s kernels, %s", r.CPU.Kernels, bench.Count(r.CPU.Cores, "core"))
			field(w, "CUDA", "%s", cmp.Or(r.CUDA.Error, r.CUDA.Version))
			if r.Simulator {
				field(w, "simulator", "built in, as --device cuda-sim")
			}
			fmt.Fprintf(w, "\n%v", r.Topology)
		})
	}
}
