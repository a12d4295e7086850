"""A plugin that lets vLLM's package for GPUs serve on a CPU, with its DeepEP and NIXL EP backends.

That package has no CPU kernels, so this has plain PyTorch for those that a greedy Qwen3-MoE needs: attention,
SiLU, sampling, the model runner's indexing and experts that take a row for each token.
Batched experts are vLLM's own NaiveBatchedExperts.
The all-to-all managers, the prepare/finalize classes, the scheduler and the server are vLLM's, unchanged.
"""

import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.distributed.device_communicators import all2all
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.experts.fused_batched_moe import NaiveBatchedExperts
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform

MOE = "vllm.model_executor.layers.fused_moe"
MANAGERS = {
    "deepep_low_latency": all2all.DeepEPLLAll2AllManager,
    "deepep_high_throughput": all2all.DeepEPHTAll2AllManager,
    "nixl_ep": all2all.NixlEPAll2AllManager,
}
LAYERS = {"deepep_ll": "DeepEPLL", "deepep_ht": "DeepEPHT", "nixl_ep": "NixlEP"}


class Communicator(CpuCommunicator):
    """Chooses the all-to-all manager by the backend's name, as the communicator for GPUs does."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if self.use_all2all:
            self.all2all_manager = MANAGERS[self.all2all_backend](self.cpu_group)


class PerTokenExperts(NaiveBatchedExperts):
    """Gives each row the weighted sum of the outputs of its experts that are here."""

    __init__ = modular_kernel.FusedMoEExpertsModular.__init__

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, rows: int, _: int, hidden: int, *__: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (rows, hidden)

    def apply(self, *, output: Tensor, hidden_states: Tensor, w1: Tensor, w2: Tensor, **given: Any) -> None:
        total, local = torch.zeros_like(output, dtype=torch.float32), given["expert_map"][given["topk_ids"]]
        for expert in range(len(w1)):
            gate, up = (hidden_states @ w1[expert].T).chunk(2, -1)
            weights = (given["topk_weights"] * (local == expert)).sum(1, keepdim=True)
            total += (functional.silu(gate) * up) @ w2[expert].T * weights
        output.copy_(total)


def choose_experts(moe_config: Any) -> tuple[Any, type]:
    if moe_config.activation_format.is_batched:
        return UnquantizedMoeBackend.BATCHED_TRITON, NaiveBatchedExperts
    return UnquantizedMoeBackend.TRITON, PerTokenExperts


def requests(indices: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """Gives the index of each request's state, and the first and end of its tokens in the batch."""
    return zip(indices.tolist(), starts.tolist(), starts[1:].tolist(), strict=False)


def gather_block_table_cpu(table: Tensor, output: Tensor, indices: Tensor, blocks: Tensor, _: int) -> None:
    for row, index in enumerate(indices.tolist()):
        output[row, : blocks[index]] = table[index, : blocks[index]]


def compute_slot_mapping_cpu(
    table: Tensor, slots: Tensor, indices: Tensor, starts: Tensor, positions: Tensor, size: int, _: bool, padding: int
) -> None:
    slots.fill_(padding)
    for index, first, end in requests(indices, starts):
        slots[first:end] = table[index, positions[first:end] // size] * size + positions[first:end] % size


def prepare_prefill_inputs_cpu(
    inputs: Tensor, _: Tensor, indices: Tensor, starts: Tensor, tokens: Tensor, prompt: Tensor, done: Tensor
) -> None:
    for index, first, end in requests(indices, starts):
        if done[index] < prompt[index]:
            inputs[first:end] = tokens[index, done[index] :][: end - first]


def prepare_pos_seq_lens_cpu(indices: Tensor, starts: Tensor, done: Tensor, positions: Tensor, lengths: Tensor) -> None:
    lengths.zero_()
    for row, (index, first, end) in enumerate(requests(indices, starts)):
        positions[first:end], lengths[row] = done[index] + torch.arange(end - first), done[index] + end - first


def combine_sampled_and_draft_tokens_cpu(
    inputs: Tensor, indices: Tensor, sampled: Tensor, starts: Tensor, lengths: Tensor, prompt: Tensor, *_: Any
) -> Tensor:
    for row, (index, _first, end) in enumerate(requests(indices, starts)):
        if lengths[row] > prompt[index]:
            inputs[end - 1] = int(sampled[index])
    return starts[1 : len(indices) + 1].long() - 1


def post_update_cpu(indices: Tensor, done: Tensor, last: Tensor, _: Any, sampled: Tensor, *rest: Tensor) -> None:
    counts, _rejected, starts, tokens, lengths = rest
    for row, (index, first, end) in enumerate(requests(indices, starts)):
        done[index] += end - first
        if counts[row]:
            last[index] = tokens[index, lengths[index]] = int(sampled[row, 0])
            lengths[index] += 1


def gumbel_sample_cpu(logits: Tensor, indices: Tensor, temperature: Tensor, *_: Any) -> Tensor:
    assert not temperature[indices].any(), "only greedy sampling has a stand-in"
    return logits.argmax(-1)


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: Any, **__: Any
) -> None:
    real, size = (slots >= 0).nonzero().flatten(), keys.shape[2]
    for cache, new in (keys, key), (values, value):
        cache[slots[real] // size, :, slots[real] % size] = new[real]


def cpu_attention_with_kv_cache(*, query: Tensor, output: Tensor, query_start_loc: Tensor, **given: Any) -> None:
    for row, (length, first, end) in enumerate(requests(given["seq_lens"], query_start_loc)):
        keys, values = (
            given[cache][given["block_table"][row].long()].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for cache in ("key_cache", "value_cache")
        )
        seen = torch.ones(end - first, length, dtype=torch.bool).tril(length - (end - first))
        output[first:end] = functional.scaled_dot_product_attention(
            query[first:end].transpose(0, 1).float(), keys, values, seen, scale=given["scale"], enable_gqa=True
        ).transpose(0, 1)


def silu_and_mul(output: Tensor, x: Tensor) -> None:
    gate, up = x.chunk(2, -1)
    output.copy_(functional.silu(gate) * up)


def register() -> None:
    def replace(module: str, **names: Any) -> None:
        vars(importlib.import_module(module)).update(names)

    # On x86 vLLM's model runner for CPUs needs a Triton for CPUs. Elsewhere it has one that does not.
    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    CpuPlatform.get_device_communicator_cls = classmethod(lambda _: f"{__name__}.Communicator")

    kernels = (
        gather_block_table_cpu, compute_slot_mapping_cpu, prepare_prefill_inputs_cpu, prepare_pos_seq_lens_cpu,
        combine_sampled_and_draft_tokens_cpu, post_update_cpu, gumbel_sample_cpu, cpu_attn_reshape_and_cache,
        cpu_attention_with_kv_cache,
    )  # fmt: skip
    replace("vllm._cpu_ops", **{kernel.__name__: kernel for kernel in kernels})
    replace("vllm._cpu_ops", cpu_attn_get_scheduler_metadata=lambda **_: None)
    vars(torch.ops._C).update(silu_and_mul=silu_and_mul, init_cpu_memory_env=lambda _: None)

    # vLLM imports these only where it finds a GPU.
    for module, prefix in LAYERS.items():
        name = f"{prefix}PrepareAndFinalize"
        layer = getattr(importlib.import_module(f"{MOE}.prepare_finalize.{module}"), name)
        replace(f"{MOE}.all2all_utils", **{name: layer})
    replace(f"{MOE}.experts.fused_batched_moe", _is_capturing_or_compiling=lambda: False)
    replace(f"{MOE}.unquantized_fused_moe_method", select_unquantized_moe_backend=choose_experts)
