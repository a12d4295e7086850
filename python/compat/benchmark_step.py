"""Times what an eager low-latency step through nixl_ep costs in Python and the binding. deep_ep runs the same code.

usage: benchmark_step.py [cpu|cuda]

One rank takes the step on so few bytes that the runtime has little to do. The same step through epmesh itself takes
turns with it, so the ratio holds on a busy machine too.
"""

import statistics
import sys
import time

import epmesh
import nixl_ep
import torch
import torch.distributed as dist

EXPERTS, TOP_K, HIDDEN, TOKENS, MAX_TOKENS = 32, 8, 128, 1, 4
STEPS, ROUNDS = 200, 50


def main(device: str = "cpu") -> None:
    x, weights = torch.randn(TOKENS, HIDDEN, device=device).bfloat16(), torch.rand(TOKENS, TOP_K, device=device)
    ids = torch.rand(TOKENS, EXPERTS, device=device).topk(TOP_K).indices
    outputs = x.new_zeros(EXPERTS, MAX_TOKENS, HIDDEN)
    buffer = nixl_ep.Buffer()
    buffer.update_memory_buffers(1, EXPERTS, 0)
    mesh = epmesh.Mesh(dist.HashStore(), rank=0, ranks=1, transport="shm")
    group = epmesh.Group(
        mesh,
        experts=EXPERTS,
        top_k=TOP_K,
        hidden=HIDDEN,
        max_tokens=MAX_TOKENS,
        layout="batched",
        wire="fp8",
        device=device,
    )

    def direct() -> None:
        step = group.dispatch(x, ids, weights)
        _tensors = step.input, step.scales, step.counts
        step.combine(outputs)

    def plain() -> None:
        handle = buffer.dispatch(x, ids, MAX_TOKENS, EXPERTS)[2]
        buffer.combine(outputs, ids, weights, handle)

    def hooked() -> None:
        _, _, handle, _, hook = buffer.dispatch(x, ids, MAX_TOKENS, EXPERTS, return_recv_hook=True)
        assert hook is not None
        hook()
        hook = buffer.combine(outputs, ids, weights, handle, return_recv_hook=True)[2]
        assert hook is not None
        hook()

    steps = {"epmesh": direct, "nixl_ep": plain, "nixl_ep with hooks": hooked}
    times: dict[str, list[float]] = {name: [] for name in steps}
    with mesh, group, torch.inference_mode():
        for _ in range(ROUNDS):
            for name, step in steps.items():
                for _ in range(STEPS):
                    start = time.perf_counter()
                    step()
                    times[name].append((time.perf_counter() - start) * 1e6)
                if device != "cpu":
                    torch.cuda.synchronize()
    buffer.destroy()
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, median in medians.items():
        print(f"{name} on {device}: median {median:.1f} µs, {median / medians['epmesh']:.1f} times epmesh's")


if __name__ == "__main__":
    main(*sys.argv[1:])
