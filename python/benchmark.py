"""Times what an eager decode step costs in Python and the binding.

usage: benchmark.py [cpu|cuda]

A step is a dispatch, the five tensors that the experts need, and a combine into a new tensor. One rank takes it on so
few bytes that the runtime has little to do. That work is still in the time, which is therefore an upper bound. On a
GPU the time is the host's, which only enqueues.
"""

import statistics
import sys
import time

import epmesh
import torch
import torch.distributed as dist

EXPERTS, TOP_K, HIDDEN, TOKENS = 32, 8, 128, 1
ROUTINGS, STEPS, ROUNDS = 8, 200, 100


def main(device: str = "cpu") -> None:
    x, weights = torch.randn(TOKENS, HIDDEN, device=device).bfloat16(), torch.rand(TOKENS, TOP_K, device=device)
    routings = [torch.rand(TOKENS, EXPERTS, device=device).topk(TOP_K).indices for _ in range(ROUTINGS)]
    for empty, ids in enumerate(routings):
        ids[:, :empty] = -1  # so that the rows differ from step to step, as they do in serving
    times = []
    with (
        epmesh.Mesh(dist.HashStore(), rank=0, ranks=1, transport="shm") as mesh,
        epmesh.Group(
            mesh, experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, max_tokens=128, wire="fp8", device=device
        ) as group,
    ):
        for _ in range(ROUNDS):
            for ids in routings * (STEPS // ROUTINGS):
                start = time.perf_counter()
                step = group.dispatch(x, ids, weights)
                _tensors = step.output, step.input, step.scales, step.counts, step.offsets
                step.combine()
                times.append((time.perf_counter() - start) * 1e6)
            if device != "cpu":
                torch.cuda.synchronize()
        group.check()
    print(f"an eager decode step on {device}: median {statistics.median(times):.1f} µs, least {min(times):.1f} µs")


if __name__ == "__main__":
    main(*sys.argv[1:])
