"""Megatron-LM's fused_dispatch and fused_combine. Only the experts are stand-ins."""

import pytest
import torch
import torch.distributed as dist
from megatron.core.transformer.moe import fused_a2a
from ranks import Job, Rank
from reference import EXPERTS, assert_near, batch, gain, run_per_token
from torch import Tensor


@pytest.mark.parametrize("async_finish", [False, True])
def test_two_layers_have_the_results_and_gradients_of_one_process(cpu: Job, async_finish: bool) -> None:
    def main(rank: Rank) -> None:
        rank.init_process_group()
        group, local = dist.group.WORLD, [2 * rank.number, 2 * rank.number + 1]
        layers = [batch(rank.number + 3 * layer, [700, 5, 40][rank.number]) for layer in range(2)]

        def spread(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            rows, slots, factors, counts, handle = fused_a2a.fused_dispatch(
                x, ids, weights, EXPERTS, group, async_finish, async_finish
            )
            assert counts.tolist() == [int((slots == expert).sum()) for expert in range(2)]
            outputs = run_per_token(rows, slots, factors, local)
            return fused_a2a.fused_combine(outputs, group, handle, async_finish, async_finish)[0]

        def alone(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            return x.float() * (weights * gain(ids) * (ids >= 0)).sum(1, keepdim=True)

        results = []
        for layer in spread, alone:
            x, *weights = (leaf.clone().requires_grad_() for leaf in (layers[0].x, *(of.weights for of in layers)))
            y = layer(layer(x, layers[0].ids, weights[0]), layers[1].ids, weights[1])
            results.append([y.detach(), *torch.autograd.grad(y.float().square().sum(), [x, *weights])])
        for got, want in zip(*results, strict=True):
            assert_near(got, want, 0.02)

    assert fused_a2a.HAVE_DEEP_EP and not fused_a2a.HAVE_HYBRIDEP
    cpu.run(3, main)
