"""vLLM's all-to-all managers, which make the buffers, and its prepare/finalize classes. The experts are stand-ins."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import pytest
import torch
from ranks import Job, Rank
from reference import EXPERTS, Batch, assert_near, assert_same, batch, expected, gain, run_per_token
from torch import Tensor
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators import all2all
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.prepare_finalize.deepep_ht import DeepEPHTPrepareAndFinalize
from vllm.model_executor.layers.fused_moe.prepare_finalize.deepep_ll import DeepEPLLPrepareAndFinalize
from vllm.model_executor.layers.fused_moe.prepare_finalize.nixl_ep import NixlEPPrepareAndFinalize
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.platforms.cpu import CpuPlatform

RANKS, LOCAL, MOST_TOKENS = 2, 3, 8
HIDDEN = 2048  # the least that vLLM's low-latency classes take


def wide_batch(seed: int, tokens: int) -> Batch:
    x = torch.randn(tokens, HIDDEN, generator=torch.Generator().manual_seed(seed))
    return batch(seed, tokens)._replace(x=x.bfloat16())


@contextlib.contextmanager
def cpu_group(rank: Rank) -> Iterator[Any]:
    """Sets up the two parallel groups that a manager reads, and gives the process group of the data-parallel one."""
    rank.init_process_group()
    with mock.patch.object(CpuPlatform, "check_and_update_config"):  # which asks for what its model runner needs
        config = VllmConfig()
    with set_current_vllm_config(config):
        for name, members in {"_TP": [[0], [1]], "_DP": [[0, 1]]}.items():
            group = parallel_state.GroupCoordinator(members, rank.number, "gloo", use_device_communicator=False)
            setattr(parallel_state, name, group)
        yield parallel_state.get_dp_group().cpu_group


def batched_layer(rank: Rank, layer: Any, of: Batch) -> Tensor:
    hook, receive = layer.prepare_async(of.x, of.weights, of.ids, EXPERTS, None, False, FUSED_MOE_UNQUANTIZED_CONFIG)
    hook()
    rows, _, counts, _, _ = receive()
    outputs, y = torch.full_like(rows, torch.nan), torch.empty_like(of.x)
    for local, count in enumerate(counts.expert_num_tokens):
        outputs[local, :count] = rows[local, :count].float() * gain(LOCAL * rank.number + local)
    hook, _ = layer.finalize_async(y, outputs, of.weights, of.ids, False, TopKWeightAndReduceDelegate())
    hook()
    return y


def assert_layers(rank: Rank, layer: Any, fp8: bool) -> None:
    for seed in range(3):
        of = wide_batch(seed + 10 * rank.number, 0 if seed == rank.number else MOST_TOKENS - seed)
        assert_near(batched_layer(rank, layer, of), expected(of), 0.04 if fp8 else 0)


SIZES = {"max_num_tokens_per_dp_rank": MOST_TOKENS, "token_hidden_size": HIDDEN, "num_local_experts": LOCAL}


@pytest.mark.parametrize("fp8", [False, True])
def test_deepep_low_latency(cpu: Job, fp8: bool) -> None:
    def main(rank: Rank) -> None:
        with cpu_group(rank) as group:
            manager = all2all.DeepEPLLAll2AllManager(group)
            buffer = manager.get_handle({**SIZES, "num_ep_ranks": RANKS, "num_global_experts": EXPERTS})
            assert_layers(rank, DeepEPLLPrepareAndFinalize(buffer, MOST_TOKENS, RANKS, fp8), fp8)
            manager.destroy()

    cpu.run(RANKS, main)


@pytest.mark.parametrize("fp8", [False, True])
def test_nixl_ep_after_a_warm_up_with_its_peers_masked(cpu: Job, fp8: bool) -> None:
    def main(rank: Rank) -> None:
        torch.accelerator.synchronize = lambda device=None: None  # which raises where there is no GPU
        with cpu_group(rank) as group:
            manager = all2all.NixlEPAll2AllManager(group)
            layer = NixlEPPrepareAndFinalize(manager.get_handle(SIZES), MOST_TOKENS, RANKS, EXPERTS, fp8)
            with manager.mask_remote_ranks():
                of = wide_batch(rank.number, MOST_TOKENS)
                own = of._replace(ids=of.ids.masked_fill(of.ids // LOCAL != rank.number, -1))
                assert_near(batched_layer(rank, layer, of), expected(own), 0.04 if fp8 else 0)
            manager.destroy()  # which takes away the store, and keeps the buffer
            assert_layers(rank, layer, fp8)

    cpu.run(RANKS, main)


def test_deepep_high_throughput(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        with cpu_group(rank) as group:
            manager = all2all.DeepEPHTAll2AllManager(group)
            layer = DeepEPHTPrepareAndFinalize(manager.get_handle({}), RANKS, RANKS, LOCAL * rank.number)
            local = [LOCAL * rank.number + at for at in range(LOCAL)]
            for tokens in [600, 3], [0, 9]:
                of = wide_batch(rank.number, tokens[rank.number])
                rows, _, counts, ids, weights = layer.prepare(
                    of.x, of.weights, of.ids, EXPERTS, None, False, FUSED_MOE_UNQUANTIZED_CONFIG
                )
                assert_same(counts.expert_num_tokens, torch.stack([(ids == expert).sum() for expert in local]).int())
                outputs, y = run_per_token(rows, ids - local[0], weights, local), torch.empty_like(of.x)
                layer.finalize_async(y, outputs, weights, ids, False, TopKWeightAndReduceNoOP())()
                assert_near(y, expected(of))
            manager.destroy()

    cpu.run(RANKS, main)
